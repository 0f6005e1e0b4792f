"""Where results go. None is ever overwritten, by this command or by another that runs at the same time."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fire_train.errors import FireTrainError, some

KEPT_SUFFIXES = (".png", ".tif", ".tiff")  # any other kind of file becomes a PNG, which loses nothing


def default_out(source: Path) -> Path:
    if source.is_dir():
        return source.with_name(f"{source.name}-restored")
    stem, ome = (source.stem[:-4], source.stem[-4:]) if source.stem.lower().endswith(".ome") else (source.stem, "")
    return source.with_name(f"{stem}-restored{ome}{_suffix(source)}")


def targets_of(source: Path, out: Path, files: dict[str, Path]) -> dict[str, Path]:
    if source.is_file() and not out.is_dir():
        if out.exists() and out.samefile(source):
            raise FireTrainError("out is the input itself, which is never overwritten. Name a new file.")
        return dict.fromkeys(files, out)
    if out.resolve().is_relative_to(source.resolve()):
        raise FireTrainError(f"out is inside {source}, so a later run would restore the results. Choose another out=.")
    if out.is_file():
        raise FireTrainError(f"{source} is a folder, so out must be one too, but {out} is a file.")
    short = {name: str(Path(name).with_suffix(_suffix(path))) for name, path in files.items()}
    claims = Counter(name.lower() for name in short.values())
    return {
        name: out / (short[name] if claims[short[name].lower()] == 1 or short[name] == name else f"{name}.png")
        for name in files
    }


def _suffix(path: Path) -> str:
    return path.suffix if path.suffix.lower() in KEPT_SUFFIXES else ".png"


def refuse_to_overwrite(taken: list[Path]) -> None:
    if taken:
        raise FireTrainError(f"Restoring would overwrite {some(taken)}. Name another out=, or delete what is there.")


@contextmanager
def holding(target: Path, lock: Path | None = None) -> Iterator[None]:
    """Keep other jobs from a file or folder. The lock dies with its process."""
    lock = lock or target.with_name(f".{target.name[:60]}.lock")
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise FireTrainError(f"Another job is writing {target}. Wait for it to end, or choose another out=.") from None
    except OSError as error:
        raise FireTrainError(f"Cannot write {target}: {error.strerror or error}.") from error
    try:
        with held:
            yield
    finally:
        with suppress(OSError):
            lock.unlink()
