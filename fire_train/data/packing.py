"""Write WebDataset shards. Files are checked by decoding them and stored byte for byte, so no pixel can change."""

import copy
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fire_train.data.cache import exclusively, stat
from fire_train.data.records import Decoded, examine_all, fingerprint, hash64
from fire_train.data.shards import images_in
from fire_train.data.sources import MANIFEST, SHARD_FORMAT, Source, lost_images, read_manifest, resolve
from fire_train.errors import FireTrainError, some
from fire_train.images.finding import walk
from fire_train.runtime.addresses import is_remote
from fire_train.runtime.files import replacing, write_text
from fire_train.runtime.terminal import progress, say

File = tuple[str, str]  # address and name
Sample = tuple[int, bytes, Decoded]  # position among the inputs, the file, and its pixels


def pack(sources: Sequence[str], out: Path, *, workers: int | None = None, shard_size_mb: float = 256.0) -> None:
    """Pack the images of `sources` into the folder `out`. After an interruption, the same call carries on."""
    for text in sources:
        if not is_remote(text) and out.resolve().is_relative_to(Path(text).expanduser().resolve()):
            raise FireTrainError(f"{out} is inside {text}, which would then hold each image twice. Give another out=.")
    files = _shuffled(resolve(sources))
    try:
        with exclusively(out, f"packing into {out}"):
            manifest = _start(out, files)
            if not manifest["finished"]:
                _write(out, manifest, files, workers, shard_size_mb * 1e6)
    except OSError as error:
        raise FireTrainError(f"Cannot write in {out}: {error.strerror or error}.") from error
    if skipped := manifest["unreadable"]:
        say(f"Skipped {len(skipped):,} unreadable: {some(skipped)}")
    say(f"{out} holds {sum(manifest['shards'].values()):,} images in {len(manifest['shards']):,} shards.")


def _shuffled(sources: list[Source]) -> list[File]:
    """In a fixed order that mixes the folders, since a stream reads each shard from start to end."""
    files = {source.address(file): file for source in sources for file in source.files}
    return sorted(files.items(), key=lambda file: hash64(os.fsencode(file[1])))


def _start(out: Path, files: list[File]) -> dict:
    stats = ((name, None if is_remote(address) else stat(address)) for address, name in files)
    marks = (ascii((name, s and (s.st_size, s.st_mtime_ns))).encode() for name, s in stats)
    inputs = fingerprint(np.fromiter(map(hash64, marks), np.uint64))
    manifest = read_manifest(out / MANIFEST) if (out / MANIFEST).is_file() else None
    if manifest and manifest.get("inputs") == inputs and manifest["shards"]:
        if missing := [name for name in manifest["shards"] if not (out / name).is_file()]:
            raise FireTrainError(f"{out} has lost {some(missing)}. Pack into a new folder with out=.")
        if lost := lost_images(manifest):
            raise FireTrainError(
                f"An earlier release left {lost:,} of the images out of {out}. Pack into a new folder with out=."
            )
        return manifest
    if (present := list(walk(out))) and not (manifest and manifest.get("inputs") == inputs):
        what = "shards of other images" if manifest else some(present)
        raise FireTrainError(f"{out} already holds {what}, and pack overwrites nothing. Give a new folder with out=.")
    blank = {"finished": False, "inputs": inputs, "read": 0, "shards": {}, "unreadable": []}
    return {"fire_train_shards": SHARD_FORMAT, **blank}


def _write(out: Path, manifest: dict, files: list[File], workers: int | None, shard_bytes: float) -> None:
    """The manifest on disk never counts an image as read until it is in a whole shard, or is listed as unreadable."""
    from webdataset import TarWriter

    def save(values: dict) -> None:
        write_text(out / MANIFEST, json.dumps(values, indent=1) + "\n")

    at_start = copy.deepcopy(manifest)
    samples = _readable(files, manifest, workers)
    for first in samples:
        if not manifest["shards"]:
            save(at_start)  # before any shard, so that part of a pack is never taken for the whole
        name, count = f"shard-{len(manifest['shards']):06}.tar", 0
        with replacing(out / name) as draft, draft.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as shard:
            for position, data, image in itertools.chain([first], samples):
                notes = {"name": image.name, "height": image.record.height, "width": image.record.width}
                suffix = image.name.rpartition(".")[2].lower()
                shard.write({"__key__": f"{position:09}", suffix: data, "json": json.dumps(notes).encode()})
                count += 1
                if shard.tarstream.offset >= shard_bytes:
                    break
        manifest["shards"][name] = count
        save(manifest)
    if not manifest["shards"]:
        raise FireTrainError(f"There are no readable images to pack: found {some(manifest['unreadable']) or 'none'}.")
    save(manifest | {"finished": True})


def _readable(files: list[File], manifest: dict, workers: int | None) -> Iterator[Sample]:
    """The images that the manifest has not yet seen. It is kept up to date with each."""
    images = ((number, *image) for number, file in enumerate(files) for image in images_in(*file))
    jobs = (((number, data), name, data) for number, name, data in itertools.islice(images, manifest["read"], None))
    done = 0
    with progress("Packing", len(files)) as advance:
        for (number, data), image in examine_all(jobs, workers):
            advance(number - done)
            done = number
            manifest["read"] += 1
            if image.record.height:
                yield manifest["read"] - 1, data, image
            else:
                manifest["unreadable"].append(image.name)
        advance(len(files) - done)
