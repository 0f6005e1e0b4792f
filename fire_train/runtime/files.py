"""Where files live, and how they are written so that a kill or a full disk loses nothing."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fire_train.errors import FireTrainError


def shipped(folder: str) -> Path:
    """`recipes` or `data`: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    packaged = package / "shipped" / folder
    return packaged if packaged.is_dir() else package.parent / folder


def cache_folder() -> Path:
    """Downloads and packed pixels: `$FIRE_TRAIN_CACHE`, else `fire-train` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fire-train"
    return Path(os.environ.get("FIRE_TRAIN_CACHE") or default).expanduser()


def digest_of(value: object) -> str:
    """A file name for a result, from everything that the result depends on."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write. `target` is then either what it was or the whole new file, whatever happens.

    The draft has a fixed name, so a killed writer's leftovers are reused: one writer per target at a time.
    """
    draft = target.with_name(f".{target.name[:60]}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FireTrainError(f"Cannot write {target}: {error.strerror or error}.") from error


def write_text(target: Path, text: str) -> None:
    """Replace `target` with UTF-8 text. Bytes of a file name that are not UTF-8 are written as escapes."""
    with replacing(target) as draft:
        draft.write_bytes(text.encode("utf-8", "backslashreplace"))


def safe_names(labels: Iterable[Any], name: Callable[[Any], str] = str) -> dict[Any, str]:
    """File names that any file system takes, and that differ even where capitals do not count."""
    names: dict[Any, str] = {}
    for label in dict.fromkeys(labels):
        safe = re.sub(r"[^\w+.-]+", "_", name(label)).strip("_.")[:100] or "unnamed"
        names[label] = f"{safe}.{len(names)}" if safe.lower() in map(str.lower, names.values()) else safe
    return names
