"""Each source's pixels, decoded once into one file that training maps into memory.

Pixels are only ever appended, and the index is replaced after they are on disk. So a kill loses a few seconds of
work, and a job that is training is not disturbed by one that adds to the same entry.
"""

import io
import itertools
import json
import os
import secrets
import shutil
import time
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from fire_train.data.records import RECORD, examine_planes, hash64
from fire_train.data.shards import images_in, is_archive
from fire_train.data.sources import Source
from fire_train.errors import FireTrainError
from fire_train.images.files import parse
from fire_train.images.planes import BadImage
from fire_train.runtime.files import cache_folder, replacing
from fire_train.runtime.terminal import progress, say, size_text

FOLDER = "pixels-v3"  # a change to the layout or to decoding takes a new name
SECONDS_BETWEEN_SAVES = 10.0
ROW = np.dtype([*RECORD, ("offset", "<i8"), ("stamp", "<u8")])
_ELSEWHERE = "Free some space, set FIRE_TRAIN_CACHE to another folder, or stream the images with cache_limit_gb=0."


@dataclass
class Entry:
    pixels: Path
    rows: np.ndarray  # of ROW
    names: list[str]
    stamps: np.ndarray  # of the files that have been read to their end
    end: int  # of the pixels that are safely on disk

    def keeping(self, stamps: np.ndarray) -> "Entry":
        kept = np.isin(self.rows["stamp"], stamps)
        names = list(itertools.compress(self.names, kept))
        return Entry(self.pixels, self.rows[kept], names, self.stamps[np.isin(self.stamps, stamps)], self.end)


def stat(address: str) -> os.stat_result:
    try:
        return os.stat(address)  # noqa: PTH116 - called for every file at every start
    except OSError as error:
        raise FireTrainError(f"Cannot read {address}: {error.strerror}.") from error


def estimate_bytes(source: Source, files: Sequence[str]) -> int:
    """The size of the decoded pixels, from the headers of a fixed sample."""
    total = 0.0
    loose = [file for file in files if not is_archive(file)]
    for file in (sample := loose[:: len(loose) // 1000 + 1]):
        with suppress(BadImage, OSError), Path(source.address(file)).open("rb") as stream:
            total += parse(stream).nbytes * len(loose) / len(sample)
    archives = [source.address(file) for file in files if is_archive(file)]
    decoded = encoded = 0
    for address in archives[:: len(archives) // 8 + 1]:
        with closing(images_in(address, "")) as images:
            for _, data in itertools.islice(images, 16):
                encoded += len(data)
                with suppress(BadImage):
                    decoded += parse(io.BytesIO(data)).nbytes
    return round(total + sum(stat(address).st_size for address in archives) * decoded / max(encoded, 1))


@contextmanager
def exclusively(folder: Path, job: str) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=2)
    except Timeout:
        say(f"Waiting for another process that is {job}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def stamps_of(source: Source) -> np.ndarray:
    """A number for each file that changes when the file does. ctime catches a copy that keeps size and mtime."""
    stats = ((file, stat(source.address(file))) for file in source.files)
    marks = (ascii((file, s.st_size, s.st_mtime_ns, s.st_ctime_ns)).encode() for file, s in stats)
    return np.fromiter(map(hash64, marks), np.uint64, len(source.files))


def up_to_date(source: Source) -> Entry:
    """The source's entry, after decoding the files that are new or changed."""
    folder = cache_folder() / FOLDER / f"{hash64(os.fsencode(source.key)):016x}"
    stamps = stamps_of(source)
    if len((entry := _load(folder).keeping(stamps)).stamps) == len(stamps):
        return entry
    try:
        with exclusively(folder, f"caching {source.label}"):
            entry = _load(folder).keeping(stamps)
            if len(entry.stamps) < len(stamps):
                live = entry.rows["height"].astype(np.int64) * entry.rows["width"] * entry.rows["channels"]
                if 2 * (live * entry.rows["depth"]).sum() < entry.end:  # mostly pixels of files that have changed
                    entry = _empty(folder)
                for stale in set(folder.glob("*.pixels")) - {entry.pixels}:
                    stale.unlink()
                _extend(entry, source, stamps)
            return entry
    except OSError as error:
        raise FireTrainError(f"Cannot write the cache {folder}: {error.strerror or error}.\n{_ELSEWHERE}") from error


def _empty(folder: Path) -> Entry:
    """The name is new, so that an older index can never point into these pixels."""
    return Entry(folder / f"{secrets.token_hex(8)}.pixels", np.empty(0, ROW), [], np.empty(0, np.uint64), 0)


def _load(folder: Path) -> Entry:
    with (
        suppress(OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile),
        (folder / "index.npz").open("rb") as file,
        np.load(file) as index,
    ):
        notes = json.loads(index["notes"].tobytes())
        entry = Entry(folder / notes["pixels"], index["rows"], notes["names"], index["stamps"], notes["end"])
        if entry.pixels.stat().st_size >= entry.end:
            return entry
    return _empty(folder)


def _save(entry: Entry, source: Source) -> None:
    notes = json.dumps({"source": source.key, "pixels": entry.pixels.name, "end": entry.end, "names": entry.names})
    with replacing(entry.pixels.with_name("index.npz")) as draft, draft.open("wb") as file:
        np.savez(file, rows=entry.rows, stamps=entry.stamps, notes=np.frombuffer(notes.encode(), np.uint8))


def _extend(entry: Entry, source: Source, stamps: np.ndarray) -> None:
    missing = ~np.isin(stamps, entry.stamps)
    files, stamps = list(itertools.compress(source.files, missing)), stamps[missing]
    with entry.pixels.open("ab") as out:
        out.truncate(out.seek(entry.end))
        needed, free = estimate_bytes(source, files), shutil.disk_usage(entry.pixels.parent).free
        need = f"Caching {source.label} needs about {size_text(needed)} in {entry.pixels.parent}"
        if needed > free:
            raise FireTrainError(f"{need}, and {size_text(free)} is free.\n{_ELSEWHERE}")
        say(f"{need} ({size_text(free)} free).")

        rows: list[tuple] = []
        earlier, done, saved = entry.stamps, 0, time.monotonic()

        def save(finished: int) -> None:
            out.flush()
            os.fsync(out.fileno())
            entry.rows = np.concatenate([entry.rows, np.array(rows, ROW)])
            entry.stamps, entry.end = np.concatenate([earlier, stamps[:finished]]), out.tell()
            rows.clear()
            _save(entry, source)

        jobs = ((n, *image) for n, file in enumerate(files) for image in images_in(source.address(file), file))
        with progress("Caching", len(files)) as advance:
            for number, image in examine_planes(jobs):
                if number > done and time.monotonic() - saved > SECONDS_BETWEEN_SAVES:
                    save(number)
                    saved = time.monotonic()
                rows.append((*image.record, out.tell(), stamps[number]))
                entry.names.append(image.name)
                out.write(image.pixels.data)
                out.write(bytes(-image.pixels.nbytes % 4))  # keeps floats aligned
                advance(number - done, f"{len(entry.names):,} images")
                done = number
            save(len(files))
            advance(len(files) - done, f"{len(entry.names):,} images")
