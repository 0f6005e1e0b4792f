"""Training on what is remote or too large for the cache: each worker reads the files in an endless random order."""

import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from fire_train.data.cache import stat
from fire_train.data.loading import Batches, Cropping, TrainingData, stack
from fire_train.data.records import (
    RECORD,
    Decoded,
    HeldOut,
    centre,
    examine,
    fingerprint,
    hold_out,
    screen,
    validation_images,
    with_copies,
)
from fire_train.data.shards import images_in, is_remote
from fire_train.data.sources import Source
from fire_train.errors import FireTrainError
from fire_train.images.levels import Span, check_range, check_spans
from fire_train.rng import derive
from fire_train.runtime.terminal import say

CROPS_PER_IMAGE = 8
POOL_BYTES = 128_000_000  # of crops that each worker mixes
PROBED_IMAGES = 32  # at least; they decide the white level, the fingerprint and what is held out
MOST_PROBED = 10_000  # an endless search for a usable image would look like a hang
MOST_SKIPPED_BYTES = 32_000_000
MOST_NAMED = 10
RETRIES_AT_START = 3  # a mistyped address should not take minutes to fail


class StreamedData(TrainingData):
    exact, count = False, None

    def __init__(self, sources: Sequence[Source], patch_size: int, most_held: int, white_level: float | None) -> None:
        images: list[Decoded] = []
        eligible = []
        for source in sources:
            first = list(itertools.islice(_probe(source, patch_size, max(PROBED_IMAGES, 5 * most_held)), MOST_PROBED))
            records = np.array([image.record for image in first], RECORD)
            usable = screen(source.label, [image.name for image in first], records, patch_size, white_level)
            images += (own := list(itertools.compress(first, usable)))
            eligible += [source.may_validate is None or image.name in source.may_validate for image in own]
        records = np.array([image.record for image in images], RECORD)
        held, held_out = with_copies(records, hold_out(records["likeness"], np.array(eligible), most_held))

        files = [source.address(file) for source in sources for file in source.files]
        sizes = np.array([0 if is_remote(file) else stat(file).st_size for file in files])
        self.fingerprint = fingerprint(np.unique(records["digest"]), np.sort(sizes))
        self.validation = validation_images((images[i][:2] for i in held), white_level)
        trained = ~held_out.covers(records)
        self.sketches, self.validation_sketches = (records["sketch"][part].tolist() for part in (trained, held))
        self.side, self._stream = patch_size, (files, held_out, patch_size, white_level)

    def batches(self, seed: int, cropping: Cropping) -> Batches:
        return _Reader(*self._stream, seed, cropping)


def _probe(source: Source, patch_size: int, wanted: int) -> Iterator[Decoded]:
    """A source's first images, until enough are usable and distinct. Only their centres are kept."""
    seen = set()
    for file in source.files:
        with closing(images_in(source.address(file), file, RETRIES_AT_START)) as images:
            for image in itertools.chain.from_iterable(itertools.starmap(examine, images)):
                usable = min(image.record[:2]) >= patch_size
                yield image._replace(pixels=centre(image.pixels).copy() if usable else np.empty(0))
                if usable:
                    seen.add(image.record.likeness)
                if len(seen) == wanted:
                    return


@dataclass
class _Reader:
    """Its first sample seeds it, and no two ranks, workers or resumed runs share a first sample."""

    files: list[str]
    held_out: HeldOut
    side: int
    white_level: float | None
    seed: int
    cropping: Cropping
    images: Iterator[np.ndarray] | None = None
    rng: random.Random = field(default_factory=random.Random)
    pool: list[np.ndarray] = field(default_factory=list)
    served: int = 0
    skipped: set[str] = field(default_factory=set)
    spans: list[Span] = field(default_factory=list)

    def __call__(self, samples: range) -> np.ndarray:
        if self.images is None:
            self.rng.seed(derive(self.seed, "stream", samples.start))
            self.images = self._endless()
        # The pool grows as training goes, so that the first step does not wait for it.
        self.served += len(samples)
        full = POOL_BYTES // max(self.pool[0].nbytes if self.pool else 0, 3 * 128**2)
        while len(self.pool) < len(samples) + min(full, CROPS_PER_IMAGE * len(samples) + self.served):
            pixels = next(self.images)
            for _ in range(CROPS_PER_IMAGE):
                self.pool.append(self.cropping(pixels, [self.rng.random() for _ in range(self.cropping.draws)]).copy())
        return stack([self.pool.pop(self.rng.randrange(len(self.pool))) for _ in samples], self.white_level)

    def _endless(self) -> Iterator[np.ndarray]:
        skip = self.rng.randrange(MOST_SKIPPED_BYTES)  # or readers of one shard would all begin with its first images
        while True:
            whole, found = skip <= 0, False
            for file in self.rng.sample(self.files, len(self.files)):
                for name, data in images_in(file, file):
                    skip -= len(data)
                    planes = examine(name, data) if skip <= 0 else []
                    if planes[1:]:
                        self.rng.shuffle(planes)
                    for image in filter(self._accepts, planes):
                        found = True
                        yield image.pixels
                skip = 0
            if whole and not found:
                raise FireTrainError("The streamed data no longer holds any usable image. Check that it is unchanged.")

    def _accepts(self, image: Decoded) -> bool:
        name, _, record = image
        if min(record.height, record.width) < self.side:
            if name not in self.skipped and len(self.skipped) < MOST_NAMED:
                self.skipped.add(name)
                size = f" (smaller than {self.side} pixels)" if record.height else ""
                say(f"Skipped {name}{size}." + " No more will be named." * (len(self.skipped) == MOST_NAMED))
            return False
        if record.depth > 1:  # the first images may not have been typical
            check_range(span := Span(name, record.depth, record.low, record.high), self.white_level)
            if len(self.spans) < PROBED_IMAGES:
                self.spans.append(span)
                if len(self.spans) == PROBED_IMAGES:
                    check_spans(self.spans, self.white_level)
        return not self.held_out.covers(np.array([record], RECORD))[0]
