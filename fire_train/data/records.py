"""What is noted about each decoded image, and what is decided from those notes: what to use and what to hold out."""

import hashlib
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from fire_train.config.manifest import SKETCH_BYTES
from fire_train.errors import FireTrainError, some
from fire_train.images.files import NamedImage, central_crop, decode
from fire_train.images.hashes import resembling, sketch
from fire_train.images.levels import Span, check_spans, to_unit
from fire_train.images.planes import BadImage, plane_name
from fire_train.runtime.terminal import say

VALIDATION_SIDE = 256
MAX_THREADS = 16
MOST_WAITING_BYTES = 1_000_000_000


class Record(NamedTuple):
    """All zeros for an unreadable file."""

    height: int = 0
    width: int = 0
    channels: int = 0
    depth: int = 0  # bytes per value
    low: float = 0.0
    high: float = 0.0
    digest: int = 0  # of the exact pixels
    likeness: int = 0  # shared by copies of one picture at any depth, gray or RGB
    sketch: bytes = bytes(SKETCH_BYTES)  # nearly shared by resized and recompressed copies too


RECORD = list(
    zip(Record._fields, ["<i4", "<i4", "u1", "u1", "<f4", "<f4", "<u8", "<u8", f"V{SKETCH_BYTES}"], strict=True)
)


class Decoded(NamedTuple):
    name: str  # with the reason, if it is unreadable
    pixels: np.ndarray
    record: Record


def hash64(*parts: bytes | memoryview) -> int:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return int.from_bytes(hasher.digest()[:8])


def examine(name: str, data: bytes) -> list[Decoded]:
    """Every plane of a file, or one entry for a file that is unreadable."""
    try:
        planes = decode(data)
    except BadImage as error:
        return [Decoded(f"{name} ({error})", np.empty(0, np.uint8), Record())]
    return [_noted(plane_name(name, number, len(planes)), pixels) for number, pixels in enumerate(planes)]


def _noted(name: str, pixels: np.ndarray) -> Decoded:
    height, width, channels = pixels.shape
    low, high = Span.of(name, pixels)[2:] if pixels.itemsize > 1 else (0.0, 0.0)
    step = max(1, min(height, width) // 128)
    sparse = pixels[::step, ::step].astype(np.float32).clip(0)
    # The offset is above the rounding error and below 1/255, so every copy of an 8-bit picture lands on the same side.
    sample = (sparse * (255 / max(float(sparse.max()), 1e-30)) + 0.002).astype(np.uint8).repeat(3 // channels, axis=2)
    shape = f"{height}x{width}".encode()
    digest, likeness = hash64(shape, pixels.data), hash64(shape, sample.tobytes())
    return Decoded(
        name, pixels, Record(height, width, channels, pixels.itemsize, low, high, digest, likeness, sketch(pixels))
    )


def examine_all[T](jobs: Iterable[tuple[T, str, bytes]], threads: int | None = None) -> Iterator[tuple[T, Decoded]]:
    """For each (tag, name, bytes), the first plane under the file's name, once every plane has been read."""
    for (tag, name), (first, *_) in _in_parallel((((tag, name), name, data) for tag, name, data in jobs), threads):
        yield tag, first._replace(name=name) if first.record.height else first


def examine_planes[T](jobs: Iterable[tuple[T, str, bytes]]) -> Iterator[tuple[T, Decoded]]:
    return ((tag, plane) for tag, planes in _in_parallel(jobs, None) for plane in planes)


def _in_parallel[T](jobs: Iterable[tuple[T, str, bytes]], threads: int | None) -> Iterator[tuple[T, list[Decoded]]]:
    """Examine each (tag, name, bytes) in parallel and in order, holding only a few at a time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = threads or min(cores, MAX_THREADS)
    waiting: deque[tuple[T, int, Future[list[Decoded]]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for tag, name, data in jobs:
            waiting.append((tag, len(data), pool.submit(examine, name, data)))
            while len(waiting) > 2 * threads or sum(size for _, size, _ in waiting) > MOST_WAITING_BYTES:
                tag, _, future = waiting.popleft()
                yield tag, future.result()
        for tag, _, future in waiting:
            yield tag, future.result()


def screen(label: str, names: list[str], records: np.ndarray, patch_size: int, white_level: float | None) -> np.ndarray:
    """Which of a source's images can be trained on. The others are counted and named."""
    side = np.minimum(records["height"], records["width"])
    usable = side >= patch_size
    notes = [
        f"{mask.sum():,} {what}: {some(names[i] for i in np.flatnonzero(mask))}"
        for what, mask in (("unreadable", side == 0), (f"smaller than {patch_size} pixels", (side > 0) & ~usable))
        if mask.any()
    ]
    if not usable.any():
        advice = f"Give larger images, or patch_size={side.max()} or less." if side.any() else "Give other data."
        raise FireTrainError("\n".join([f"No usable images in {label}.", *notes, advice]))
    for note in notes:
        say(f"Skipped in {label}, {note}")
    deep = np.flatnonzero(usable & (records["depth"] > 1))
    check_spans([Span(names[i], *records[["depth", "low", "high"]][i].item()) for i in deep], white_level)
    return usable


class HeldOut(NamedTuple):
    """The pictures that are kept out of training."""

    likeness: np.ndarray
    sketches: np.ndarray

    def covers(self, records: np.ndarray) -> np.ndarray:
        """Which records are those pictures, at any depth, size or compression."""
        alike = resembling(records["sketch"].tobytes(), self.sketches.tobytes())
        return alike | np.isin(records["likeness"], self.likeness)


def hold_out(likeness: np.ndarray, eligible: np.ndarray, most: int) -> np.ndarray:
    """The positions of the validation images: the eligible pictures with the lowest hashes, one copy of each."""
    distinct = len(np.unique(likeness))
    if most and distinct == 1:
        raise FireTrainError(
            "The data has only one distinct image, so none can be held out for validation.\n"
            "Add images, or give validate=false."
        )
    candidates = np.flatnonzero(eligible)
    _, first = np.unique(likeness[candidates], return_index=True)
    return candidates[first[: min(most, max(1, distinct // 5))]]


def with_copies(records: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, HeldOut]:
    """The validation images take their resized and recompressed copies out of training with them.

    Where those would be most of the data, as a time-lapse's frames may, fewer of `chosen` are held out.
    """
    likeness, sketches = records["likeness"], records["sketch"]
    _, pictures = np.unique(likeness, return_index=True)
    held, gone = [], np.zeros(len(records), bool)
    for n in chosen:
        with_it = gone | HeldOut(likeness[[n]], sketches[[n]]).covers(records)
        if with_it[pictures].mean() <= 0.5:
            held.append(n)
            gone = with_it
    if len(chosen) and not held:
        say("Most of the images look alike, so validation cannot show how the prior does on other ones.")
        return chosen, HeldOut(likeness[chosen], sketches[:0])
    return np.array(held, int), HeldOut(likeness[held], sketches[held])


def centre(pixels: np.ndarray) -> np.ndarray:
    return central_crop(pixels, VALIDATION_SIDE)


def validation_images(images: Iterable[tuple[str, np.ndarray]], white_level: float | None) -> list[NamedImage]:
    """The centres of the held-out images, under unique names."""
    held: dict[str, np.ndarray] = {}
    for name, pixels in images:
        held[f"{name} ({len(held) + 1})" if name in held else name] = to_unit(centre(pixels), white_level)
    return [NamedImage(*image) for image in held.items()]


def fingerprint(*numbers: np.ndarray) -> str:
    return f"{hash64(*(array.astype('<u8').tobytes() for array in numbers)):016x}"
