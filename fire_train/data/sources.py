"""What `data=` can name, and the files behind each name."""

import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from braceexpand import braceexpand

from fire_train.config.training import NAMED_SETS
from fire_train.data import demo
from fire_train.data.shards import is_archive, is_tar
from fire_train.errors import FireTrainError, nearest, some
from fire_train.images.files import read_bytes
from fire_train.images.finding import SUFFIXES, is_image, walk
from fire_train.runtime import downloads
from fire_train.runtime.addresses import HIDDEN, is_remote, shown
from fire_train.runtime.hub import HubFile
from fire_train.runtime.terminal import say

DIV2K_URL = "https://data.vision.ee.ethz.ch/cvl/DIV2K/DIV2K_train_HR.zip"
DIV2K_BYTES = 3_530_603_713
DIV2K_SHA256 = "9d0b9c463f6e35b6c62cc6a930ee2224f670b34c1df841a57670f9acf0f6c335"
MAX_SHARDS = 1_000_000
MANIFEST, SHARD_FORMAT = "shards.json", 1


@dataclass(frozen=True)
class Source:
    label: str  # for messages
    key: str  # which entry of the cache is its own
    root: Path
    files: list[str]  # images and archives, relative to `root`, or absolute; remote shards
    may_validate: tuple[str, ...] | None = None  # the only images that may be held out

    def address(self, file: str) -> str:
        return file if is_remote(file) else os.path.join(self.root, file)  # noqa: PTH118 - ten times quicker


def check_sources(sources: Sequence[str]) -> None:
    """Refuse a source that is not there, without reading or downloading anything large."""
    if not sources:
        raise FireTrainError("No data was given. Name a folder of images with data=FOLDER, or use data=div2k.")
    for text in sources:
        if text not in NAMED_SETS:
            _expand(text, Path())


def resolve(sources: Sequence[str]) -> list[Source]:
    """List the files of each source. A named set is fetched or generated if it has not been."""
    check_sources(sources)
    return [source for text in dict.fromkeys(sources) for source in _resolve(text)]


def _resolve(text: str) -> list[Source]:
    if text in NAMED_SETS and Path(text).is_dir():
        say(f"data={text} is the named set. For the folder of that name, give data=./{text}")
    if text == "demo":
        return [
            Source("the demo photos", str(demo.PHOTOS), demo.PHOTOS, list(walk(demo.PHOTOS)), demo.HELD_OUT),
            Source("dead leaves", str(leaves := demo.dead_leaves()), leaves, list(walk(leaves)), ()),
        ]
    if text == "generated":
        return [Source("the generated images", str(folder := demo.generated()), folder, list(walk(folder)), ())]
    if text == "div2k":
        archive = downloads.fetch(
            DIV2K_URL,
            mirror=os.environ.get("FIRE_TRAIN_DIV2K_URL"),
            title="DIV2K, which is for academic research only",
            size=DIV2K_BYTES,
            sha256=DIV2K_SHA256,
            instead="Give a folder of images with data=FOLDER, or try preset=demo, which needs no download.",
        )
        return [Source("DIV2K", str(archive), archive.parent, [archive.name])]
    if is_remote(text):
        return [Source(shown(text), shown(text), Path(), _expand(text, Path()))]

    path = Path(text).expanduser().absolute()
    root = path if path.is_dir() else path.parent
    prefix = f"{root}{os.sep}"
    files = []
    for address in _expand(text, Path()):
        files += _listing(address) if not is_remote(address) and Path(address).is_dir() else [address]
    return [Source(text, str(path.resolve()), root, [file.removeprefix(prefix) for file in dict.fromkeys(files)])]


def _expand(text: str, base: Path) -> list[str]:
    """The existing paths and the remote shards that a name, a brace pattern or a list file stands for."""
    if is_remote(text):
        if HIDDEN in text:
            raise FireTrainError(f"{shown(text)} was saved without its secret parts. Give it in full with data=.")
        if text.startswith("hf://") and ("*" in text or not HubFile.at(text)):
            raise FireTrainError(
                f"{shown(text)} names no shards. Write them as hf://datasets/OWNER/NAME/train-{{000..099}}.tar."
            )
        return _braces(text)
    if "://" in text:
        raise FireTrainError(
            f"Cannot read {shown(text)}: only http, https and hf addresses are read directly.\n"
            "Give a command that prints the shard, such as data='pipe:aws s3 cp s3://bucket/{000..099}.tar -'."
        )
    path = (base / os.path.expanduser(text)).absolute()  # noqa: PTH111 - it leaves an unknown ~name alone
    if not text or not os.path.exists(path):  # noqa: PTH110 - it never raises
        names = _braces(text)
        if names == [text] or not text:
            raise FireTrainError(
                f"There is no file or folder {path if text else 'with an empty name'}.\n"
                f"Give a folder of images, a list of them, shards, or a named set such as {nearest(text, NAMED_SETS)}."
            )
        return [address for name in names for address in _expand(name, base)]
    if path.is_dir() or is_image(path.name) or is_archive(path.name):
        return [str(path)]
    return _read_list(path)


def _braces(pattern: str) -> list[str]:
    try:
        names = list(itertools.islice(braceexpand(pattern, escape=False), MAX_SHARDS + 1))
    except ValueError:  # a lone brace is part of the name
        return [pattern]
    if len(names) > MAX_SHARDS:
        raise FireTrainError(f"{shown(pattern)} names more than the limit of {MAX_SHARDS:,} shards.")
    return names


def _read_list(path: Path) -> list[str]:
    try:
        lines = [line.strip().strip('"') for line in read_bytes(path).decode("utf-8-sig").splitlines()]
    except UnicodeDecodeError as error:
        raise FireTrainError(
            f"{path} is not an image, a .tar or .zip archive, or a UTF-8 list of them.\n"
            f"Images end in {' '.join(SUFFIXES)}."
        ) from error
    addresses = []
    for number, line in enumerate(lines, 1):
        if not line or line.startswith("# "):
            continue
        try:
            if line.startswith("pipe:"):
                raise FireTrainError("pipe: runs a command, so only the command line may give it.")
            if not (is_remote(line) or is_image(line) or is_archive(line) or os.path.isdir(path.parent / line)):  # noqa: PTH112
                raise FireTrainError(f"{shown(line)[:100]!r} is not an image, a shard or a folder.")
            addresses += _expand(line, path.parent)
        except FireTrainError as error:
            raise FireTrainError(f"{path}, line {number}: {error}") from error
    if not addresses:
        raise FireTrainError(f"{path} is empty. List one image, shard or folder on each line.")
    return addresses


def _listing(folder: str) -> list[str]:
    files, others = [], []
    for name in walk(Path(folder)):
        if is_image(name) or is_tar(name):
            files.append(f"{folder}{os.sep}{name}")
        elif not (name.rpartition("/")[2] == MANIFEST and _is_finished_pack(Path(folder, name))):
            others.append(name)
    if not files:
        raise FireTrainError(
            f"No images or .tar shards in {folder}: it holds {some(others) or 'nothing'}.\n"
            f"Images end in {' '.join(SUFFIXES)}."
        )
    if others:
        say(f"Passed over {len(others):,} in {folder} as not images: {some(others)}")
    return files


def read_manifest(path: Path) -> dict | None:
    """What `pack` noted beside its shards, or None if the file is not its own."""
    try:
        manifest = json.loads(read_bytes(path))
        version = int(manifest["fire_train_shards"])
    except (ValueError, KeyError, TypeError):
        return None
    if version > SHARD_FORMAT:
        raise FireTrainError(
            f"{path.parent} holds shards of format {version}, and this version reads up to {SHARD_FORMAT}.\n"
            "Upgrade fire-train."
        )
    return manifest


def lost_images(manifest: dict) -> int:
    """Release 0.2 dropped an image at each stop before the first shard was whole, and still counted it as read."""
    return manifest.get("read", 0) - sum(manifest.get("shards", {}).values()) - len(manifest.get("unreadable", ()))


def _is_finished_pack(path: Path) -> bool:
    """False for another tool's file. A pack with a part missing is an error."""
    if (manifest := read_manifest(path)) is None:
        return False
    if not manifest.get("finished"):
        raise FireTrainError(f"Packing into {path.parent} has not finished. Run the same pack command again.")
    if (lost := lost_images(manifest)) > 0:
        raise FireTrainError(
            f"An interrupted pack by an earlier release left {lost:,} of its images out of {path.parent}.\n"
            f"Pack them again into a new folder, or delete {MANIFEST} to do without."
        )
    if missing := [name for name in manifest.get("shards", ()) if not (path.parent / name).is_file()]:
        raise FireTrainError(f"{path.parent} lacks {some(missing)}. Copy them, or delete {MANIFEST} to do without.")
    return True
