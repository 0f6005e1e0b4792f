"""Training on cached pixels, where each sample is a function of the seed and its index."""

import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fire_train.data import cache
from fire_train.data.loading import Batches, Cropping, TrainingData, stack
from fire_train.data.records import fingerprint, hold_out, screen, validation_images, with_copies
from fire_train.data.sources import Source
from fire_train.errors import FireTrainError
from fire_train.rng import Rng
from fire_train.runtime.terminal import say

_TYPES = {1: np.uint8, 2: np.uint16, 4: np.float32}
_PLACE = ("height", "width", "channels", "depth", "offset")


class CachedData(TrainingData):
    exact = True

    def __init__(self, sources: Sequence[Source], patch_size: int, most_held: int, white_level: float | None) -> None:
        paths, tables, origins, names, eligible = [], [], [], [], []
        for number, source in enumerate(sources):
            entry = cache.up_to_date(source)
            usable = np.flatnonzero(screen(source.label, entry.names, entry.rows, patch_size, white_level))
            paths.append(entry.pixels)
            tables.append(entry.rows[usable])
            origins.append(np.full(len(usable), number))
            names += (own := [entry.names[i] for i in usable])
            eligible += [source.may_validate is None or name in source.may_validate for name in own]
        rows = np.concatenate(tables)
        places = np.column_stack([np.concatenate(origins), *(rows[field] for field in _PLACE)])

        # Sorted by content, so that names, folders and shards make no difference.
        digests, order = np.unique(rows["digest"], return_index=True)
        if copies := len(rows) - len(order):
            say(f"Skipped {copies:,} as exact copies of other images.")
        chosen = hold_out(rows["likeness"][order], np.array(eligible)[order], most_held)
        held, held_out = with_copies(rows[order], chosen)

        self._pixels = _Pixels(paths)
        trained = order[~held_out.covers(rows[order])]
        self._places = places[trained]
        self.sketches, self.validation_sketches = (rows["sketch"][part].tolist() for part in (trained, order[held]))
        self.side, self._white_level = patch_size, white_level
        self.count = len(self._places)
        self.fingerprint = fingerprint(digests)
        self.validation = validation_images(
            ((names[i], self._pixels.image(*places[i].tolist())) for i in order[held]), white_level
        )

    def batches(self, seed: int, cropping: Cropping) -> Batches:
        return _Crops(self._pixels, self._places, cropping, self._white_level, seed)


class _Pixels:
    """The mapped cache files. Once mapped they stay readable, even if another job replaces them."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths, self.maps = paths, []
        for path in paths:
            try:
                with path.open("rb") as file:
                    self.maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            except OSError as error:
                raise FireTrainError(f"Cannot map {path}: {error.strerror}. Run the same command again.") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return _Pixels, (self.paths,)

    def image(self, origin: int, height: int, width: int, channels: int, depth: int, offset: int) -> np.ndarray:
        return np.ndarray((height, width, channels), _TYPES[depth], self.maps[origin], offset)


class _Crops:
    """Each run of as many samples as there are images visits every image once, in an order of its own."""

    def __init__(
        self, pixels: _Pixels, places: np.ndarray, cropping: Cropping, white_level: float | None, seed: int
    ) -> None:
        self.pixels, self.places, self.cropping, self.white_level, self.seed = (
            pixels,
            places,
            cropping,
            white_level,
            seed,
        )
        self.epoch, self.order = -1, np.empty(0, np.int64)

    def __call__(self, samples: range) -> np.ndarray:
        draws = Rng.of(self.seed, samples).split("crop").uniform(self.cropping.draws).tolist()
        crops = [self.cropping(self._image(sample), draw) for sample, draw in zip(samples, draws, strict=True)]
        return stack(crops, self.white_level)

    def _image(self, sample: int) -> np.ndarray:
        epoch, position = divmod(sample, len(self.places))
        if epoch != self.epoch:
            keys = Rng.of(self.seed, [epoch]).split("image order").uniform(len(self.places))
            self.epoch, self.order = epoch, keys[0].numpy().argsort(kind="stable")
        return self.pixels.image(*self.places[self.order[position]].tolist())
