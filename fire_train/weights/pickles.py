"""The tensors of `torch.save` files and TorchScript archives, read without running or importing anything they name.

`torch.load(weights_only=True)` refuses TorchScript and most training checkpoints. Here every class and function
that a file names is replaced by an inert one, and only the tensors that are wanted are read from disk.
Any exception means that the file is damaged or foreign.
"""

import io
import math
import pickle
import pickletools
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from fire_train.errors import FireTrainError, some

MOST_INDEX_BYTES = 16_000_000
MOST_ENTRIES = 1_000_000
MOST_NESTING = 64
WRAPPERS = ("params_ema", "params-ema", "params", "state_dict", "model_state_dict", "generator", "model", "net")
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}


class Found(NamedTuple):
    tensors: dict[str, Tensor]
    under: tuple[str, ...] = ()
    """The keys that lead to them in the file."""


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    start: int


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class _Inert:
    """Stands in for any class, function or object. It keeps its attributes, since a module's weights are there."""

    state: object = None

    def __init__(self, *args: object, **kwargs: object) -> None: ...

    def __call__(self, *args: object) -> "_Inert":
        return _Inert()

    def __setstate__(self, state: object) -> None:
        self.state = state

    __setitem__ = append = extend = add = __call__


class _Index(pickle.Unpickler):
    """Reads one pickle into plain containers, `_View`s and `_Inert`s."""

    def __init__(self, stream: io.BytesIO) -> None:
        start = stream.tell()
        for opcode, argument, _ in pickletools.genops(stream):  # the unpickler allocates what it is told to
            if opcode.name.endswith("PUT") and int(argument or 0) > MOST_INDEX_BYTES:
                raise ValueError("a reference out of range")
        super().__init__(io.BytesIO(stream.getvalue()[start : stream.tell()]), encoding="utf-8", errors="replace")
        self.dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        # The lambdas are made afresh because a pickle can set attributes on whatever it is given.
        if module in ("torch", "torch.cuda") and name in DTYPES:
            return DTYPES[name]
        if (module, name) == ("collections", "OrderedDict"):
            return lambda pairs=(): OrderedDict(pairs)
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, stride, *_: _View(storage, offset, tuple(shape), tuple(stride))
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda view, *_: view
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return lambda rebuild, _, arguments, __: rebuild(*arguments)
        return _Inert

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] != "storage":
            return _Inert
        _, dtype, key, _, _, *legacy_view = reference
        self.dtypes[key] = dtype if isinstance(dtype, torch.dtype) else torch.uint8
        return _Storage(key, self.dtypes[key], legacy_view[0][1] if any(legacy_view) else 0)


def index_name(archive: zipfile.ZipFile) -> str | None:
    """The member that lists the tensors, if torch wrote this archive."""
    return next((name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"), None)


def read_archive(archive: zipfile.ZipFile, index: str, spend: Callable[[int], None]) -> Found:
    """The format of torch 1.6 and later, and of TorchScript. `spend` is told of bytes before they are allocated."""
    folder = index.removesuffix("data.pkl")

    def start_of(name: str) -> bytes:
        with archive.open(name) as member:
            return member.read(MOST_INDEX_BYTES)

    def read(key: str) -> bytes:
        spend(archive.getinfo(f"{folder}data/{key}").file_size)
        return archive.read(f"{folder}data/{key}")

    if f"{folder}byteorder" in archive.namelist() and start_of(f"{folder}byteorder") != b"little":
        raise FireTrainError("it was saved on a big-endian machine")
    return _tensors(_Index(io.BytesIO(start_of(index))).load(), read, spend)


def read_legacy(file: IO[bytes], spend: Callable[[int], None]) -> Found:
    """The format before torch 1.6: five pickles, then each storage behind its length."""
    stream = io.BytesIO(file.read(MOST_INDEX_BYTES))
    if _Index(stream).load() != LEGACY_MAGIC:
        raise FireTrainError("it is a Python pickle that torch.save did not write")
    _version, _system, index, keys = (_Index(stream) for _ in range(4))
    content, places = index.load(), {}
    file.seek(stream.tell())
    for key in keys.load():
        size = int.from_bytes(file.read(8), "little") * index.dtypes[key].itemsize
        places[key] = (file.tell(), size)
        file.seek(size, io.SEEK_CUR)
    if file.tell() > file.seek(0, io.SEEK_END):
        raise EOFError

    def read(key: str) -> bytes:
        start, size = places[key]
        spend(size)
        file.seek(start)
        return file.read(size)

    return _tensors(content, read, spend)


def _tensors(content: object, read: Callable[[str], bytes], spend: Callable[[int], None]) -> Found:
    under, views = _network(_groups(content))
    spend(sum(math.prod(max(int(n), 1) for n in v.shape) * v.storage.dtype.itemsize for v in views.values()))
    names = defaultdict(list)
    for name, view in views.items():
        names[view.storage.key, view.storage.dtype].append(name)
    tensors = {}
    for (key, dtype), sharing in names.items():
        data = bytearray(read(key))
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        for name in sharing:
            storage, offset, shape, stride = views[name]
            tensor = flat.as_strided(shape, stride, storage.start + offset)
            tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
    return Found({name: tensors[name] for name in views}, under)


def _groups(content: object) -> dict[tuple[str, ...], dict[str, _View]]:
    """Every state dict in a checkpoint, by the keys that lead to it. A saved module counts as its state dict."""
    groups: dict[tuple[str, ...], dict[str, _View]] = defaultdict(dict)
    seen = 0

    def walk(node: object, keys: tuple[str, ...], prefix: str | None, above: tuple[int, ...]) -> None:
        nonlocal seen
        if isinstance(node, _Inert):
            node, prefix = node.state, prefix or ""
        if not isinstance(node, dict) or id(node) in above or len(above) > MOST_NESTING:
            return
        above = (*above, id(node))  # configuration objects point back to their parents
        if (seen := seen + len(node)) > MOST_ENTRIES:
            raise FireTrainError(f"it has more than {MOST_ENTRIES:,} entries")
        for name, child in dict.items(node):
            if not isinstance(name, str) or len(name) > 256:
                continue
            if isinstance(child, _View):
                groups[keys][(prefix or "") + name] = child
            elif prefix is None:
                walk(child, (*keys, name), None, above)
            elif name in ("_modules", "_parameters", "_buffers"):
                walk(child, keys, prefix, above)
            elif isinstance(child, _Inert):
                walk(child, keys, f"{prefix}{name}.", above)

    walk(content, (), None, ())
    return groups


def _network(groups: dict[tuple[str, ...], dict[str, _View]]) -> tuple[tuple[str, ...], dict[str, _View]]:
    """The state dict under the best-known key, else the only one, with the keys that lead to it."""
    for wrapper in WRAPPERS:
        if found := [keys for keys in groups if keys[-1:] == (wrapper,)]:
            return (keys := min(found, key=len)), groups[keys]
    if len(groups) > 1:
        names = some(".".join(keys) or "the top level" for keys in groups)
        raise FireTrainError(f"it holds several sets of tensors ({names}), and none under a key such as state_dict")
    return next(iter(groups.items()), ((), {}))
