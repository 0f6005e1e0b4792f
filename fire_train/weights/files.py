"""Other people's weights files, read as plain state dicts. No file's code ever runs."""

import io
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import IO

import safetensors.torch
from torch import Tensor, nn

from fire_train.config.manifest import Wrapping
from fire_train.errors import FireTrainError, some
from fire_train.runtime.terminal import size_text
from fire_train.weights import pickles

MOST_BYTES = 8_000_000_000  # of a file, and of the memory that reading it takes
MOST_GROWTH, FREE_BYTES = 64, 256_000_000  # that memory is also at most 64 times the file's size, plus 256 MB
SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors", ".bin")
FORMS = "Give a .pth, .pt, .ckpt, TorchScript or safetensors file, or a .zip that holds one."
GENERATOR = re.compile(r"((model|module)\.)*generator\.")
WRAPPER = re.compile(r"(module|netG|backbone_net)\.|(model|net|network)\.(?!\d)")  # `model.0` is a network's own


def read_weights(path: Path) -> dict[str, Tensor]:
    """The network's tensors in a file of any accepted form, under the network's own keys."""
    return read_wrapped(path)[0]


def read_wrapped(path: Path) -> tuple[dict[str, Tensor], Wrapping]:
    """`read_weights`, and what stood around the tensors in the file."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, io.SEEK_END)
            spend = _allowance(size)
            spend(size)
            tensors, under = _read(file, spend, may_unzip=True)
        if not tensors:
            raise FireTrainError("it holds no named tensors")
    except FireTrainError as error:
        raise FireTrainError(f"Cannot read weights from {path}: {error}.\n{FORMS}") from error
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise FireTrainError(f"Cannot read weights from {path}: {error.strerror}.\n{FORMS}") from error
    except Exception as error:  # damaged bytes can make a parser raise anything
        raise FireTrainError(
            f"Cannot read weights from {path}: it is truncated or damaged.\nDownload or copy it again."
        ) from error
    own = _without_wrappers(tensors)
    first, tensor = next(iter(own.items()))
    prefix = next(key for key in tensors if tensors[key] is tensor).replace("_orig_mod.", "").removesuffix(first)
    return own, Wrapping.check({"under": [key for key in under[-4:] if key.isprintable()], "prefix": prefix})


def _allowance(size: int) -> Callable[[int], None]:
    limit, spent = min(MOST_BYTES, MOST_GROWTH * size + FREE_BYTES), 0

    def spend(count: int) -> None:
        nonlocal spent
        if (spent := spent + count) > limit:
            raise FireTrainError(f"it would take more than {size_text(limit)} of memory, the limit at its size")

    return spend


def _read(file: IO[bytes], spend: Callable[[int], None], may_unzip: bool) -> pickles.Found:
    file.seek(0)
    start = file.read(64)
    file.seek(0)
    if start[4:9] == b"\0\0\0\0{":
        return pickles.Found(safetensors.torch.load(file.read()))
    if start.startswith(b"\x80"):
        return pickles.read_legacy(file, spend)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            if index := pickles.index_name(archive):
                return pickles.read_archive(archive, index, spend)
            if may_unzip:
                member = _only_checkpoint(archive)
                spend(member.file_size)
                return _read(io.BytesIO(archive.read(member)), spend, may_unzip=False)
    if start.startswith(b"version https://git-lfs"):
        raise FireTrainError("it is a Git LFS pointer, which `git lfs pull` replaces with the weights")
    if start.lstrip().startswith(b"<"):
        raise FireTrainError("it is a web page, perhaps saved in place of a download")
    raise FireTrainError(f"it is not a weights file (it starts with {start[:8]!r})" if start else "it is empty")


def _only_checkpoint(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    paths = {name: PurePosixPath(name) for name in archive.namelist() if not name.endswith("/")}
    found = [name for name, path in paths.items() if path.suffix.lower() in SUFFIXES and path.name[0] != "."]
    if not found:
        raise FireTrainError(f"the archive holds no checkpoint, only {some(paths) or 'folders'}")
    if len(found) > 1:
        raise FireTrainError(f"the archive holds several checkpoints ({some(found)}), so unpack it and choose one")
    return archive.getinfo(found[0])


def _without_wrappers(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo the renaming by `torch.compile`, data parallelism and training modules, and keep only a GAN's generator."""
    tensors = {key.replace("_orig_mod.", ""): tensor for key, tensor in tensors.items()}
    tensors = {key[found.end() :]: t for key, t in tensors.items() if (found := GENERATOR.match(key))} or tensors
    while (found := WRAPPER.match(min(tensors))) and all(key.startswith(found[0]) for key in tensors):
        tensors = {key[found.end() :]: tensor for key, tensor in tensors.items()}
    return tensors


def load_weights(network: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
    """Copy `tensors` into `network`, or change nothing and say how they do not fit."""
    own = network.state_dict()
    faults = {
        "missing": [key for key in own if key not in tensors and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in tensors if key not in own],
        "of the wrong shape": [
            f"{key} is {list(tensor.shape)}, not {list(own[key].shape)}"
            for key, tensor in tensors.items()
            if key in own and tensor.shape != own[key].shape
        ],
    }
    if lines := [f"  {len(found):,} {fault}: {some(found)}" for fault, found in faults.items() if found]:
        raise FireTrainError(
            f"The weights in {source} ({len(tensors):,} tensors) do not fit this network ({len(own):,} tensors):\n"
            + "\n".join(lines)
            + "\nGive weights of this architecture and size, or make a bundle of them with `fire-train import`."
        )
    converted = {key: tensor.to(own[key].dtype) for key, tensor in tensors.items()}
    check_finite(converted, source)
    network.load_state_dict(own | converted)


def check_finite(tensors: Mapping[str, Tensor], source: str) -> None:
    if broken := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise FireTrainError(
            f"The weights in {source} hold NaN or infinite values, in {some(broken)}.\n"
            "The run that saved them probably diverged: use an earlier checkpoint."
        )
