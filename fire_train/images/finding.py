"""Finding the images in the files and folders that a user names."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fire_train.errors import FireTrainError, some
from fire_train.images.files import open_image, pixels_of, read_pixels
from fire_train.images.levels import Span, check_spans
from fire_train.images.planes import plane_name
from fire_train.runtime.terminal import say

SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".webp", ".avif"),
    *(".bmp", ".gif", ".jp2", ".ppm", ".pgm", ".pnm"),
)
_CLUTTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")


def is_clutter(name: str) -> bool:
    """Whether a relative path is hidden, or something that an operating system leaves in folders."""
    return any(part.startswith(_CLUTTER) and part not in (".", "..") for part in name.split("/"))


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def walk(folder: Path) -> Iterator[str]:
    """The relative names of the files below `folder`, in a fixed order. Links are followed, each folder once."""

    def refuse(error: OSError) -> None:
        raise FireTrainError(f"Cannot read {error.filename}: {error.strerror}.") from error

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        yield from (prefix + name for name in sorted(files) if not is_clutter(name))


def find_images(sources: Sequence[str]) -> list[tuple[str, Path]]:
    """The images among files and nested folders, sorted by a name that is unique among them.

    A name is relative to its folder. Those that clash take as many parent folders as tell them apart.
    """
    names: dict[Path, str] = {}
    for source in sources:
        root = Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100 - a link keeps its own name
        if not root.exists():
            raise FireTrainError(f"There is no file or folder {source}.")
        files = list(walk(root)) if root.is_dir() else []
        found = {root / name: name for name in files if is_image(name)} if root.is_dir() else {root: root.name}
        if not found:
            raise FireTrainError(
                f"No images in {source}: it holds {some(files) or 'nothing'}.\nImages end in {' '.join(SUFFIXES)}."
            )
        if others := [name for name in files if not is_image(name)]:
            say(f"Passed over {len(others):,} in {source} as not images: {some(others)}")
        names = found | names
    if not names:
        raise FireTrainError("No images were given. Name a folder or an image file.")
    while True:
        owners: dict[str, list[Path]] = {}
        for path, name in names.items():
            owners.setdefault(name, []).append(path)
        if len(owners) == len(names):
            return sorted((name, path) for path, name in names.items())
        for name, paths in owners.items():
            if len(paths) > 1:
                names.update({path: "/".join(path.parts[-name.count("/") - 2 :]) for path in paths})


def survey(sources: Sequence[Path], white_level: float | None) -> Iterator[tuple[str, Path, np.ndarray]]:
    """Each plane's name, path and stored pixels. After the last, a set that is saturated or near-black is refused."""
    spans = []
    for file, path in find_images([str(source) for source in sources]):
        with open_image(path) as image:
            for number in range(image.count):
                name, pixels = plane_name(file, number, image.count), pixels_of(image, number)
                if pixels.itemsize > 1:
                    spans.append(Span.of(name, pixels))
                yield name, path, pixels
    check_spans(spans, white_level)


def read_plane(path: Path, name: str) -> np.ndarray:
    """The stored pixels that `survey` gave with this path and name."""
    return read_pixels(path, 0 if name.endswith(path.name) else int(name.rpartition(" ")[2]) - 1)
