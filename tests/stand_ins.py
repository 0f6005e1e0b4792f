"""What stands in for a GPU on a machine that has none: fake CUDA tensors, a CUDA graph, and a driver for Triton."""

import contextlib
import types
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class _Waits(TorchDispatchMode):
    """Lists the operations for which the host would wait for the device."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, kinds, args=(), kwargs=None):
        kwargs = kwargs or {}
        devices = {t.device.type for t in tree_leaves(args) if isinstance(t, torch.Tensor)}
        if func is aten._local_scalar_dense.default:
            self.found += ["item"] * ("cuda" in devices)
            return 1
        if func is aten.nonzero.default:
            self.found += ["nonzero"] * ("cuda" in devices)
            return args[0].new_empty((args[0].numel(), args[0].ndim), dtype=torch.int64)
        if func is aten._to_copy.default and kwargs.get("device"):
            devices.add(kwargs["device"].type)
        blocking = not (kwargs.get("non_blocking") or (args[-1:] and args[-1] is True))
        if func in (aten._to_copy.default, aten.copy_.default) and len(devices) > 1 and blocking:
            self.found.append("copy")
        return func(*args, **kwargs)


@contextlib.contextmanager
def fake_cuda():
    """Tensors on `cuda` have a shape and no values, and mixing devices raises. Yields the list of waits."""
    if torch.cuda.is_available():
        pytest.skip("fake tensors would stay in caches, where the tests on the real device would find them")

    def tensor(values, *, device=None, make=torch.tensor, **keys):
        return make(values, **keys).to(device)

    waits = _Waits()
    stream = types.SimpleNamespace(synchronize=lambda: waits.found.append("synchronize"))
    with (
        mock.patch.object(torch, "tensor", tensor),
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        mock.patch.object(torch.cuda, "current_stream", lambda *_: stream),
        FakeTensorMode(allow_non_fake_inputs=True),
        waits,
    ):
        yield waits.found


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the operations that it saw on the same memory, and runs no Python of theirs."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, kinds, args=(), kwargs=None):
        if func is aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = func(*args, **(kwargs or {}))
        outputs = [] if func._schema.is_mutable else tree_leaves(result)
        if not (func.is_view and outputs[0].untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()):
            self.calls.append((func, args, kwargs or {}, outputs))
        return result

    def forget_values(self):
        """A capture computes nothing."""
        for *_, outputs in self.calls:
            for output in outputs:
                if isinstance(output, torch.Tensor) and output.is_floating_point():
                    output.data.fill_(torch.nan)

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, outputs in self.calls:
                for output, new in zip(outputs, tree_leaves(func(*args, **kwargs)), strict=False):
                    if isinstance(output, torch.Tensor):
                        output.data.copy_(new)

    def pool(self):
        return None


def record_graphs_on_the_cpu(monkeypatch):
    """Returns the device's state, for a test to read and change."""
    from fire_train.networks.cuda import graphs

    gpu = types.SimpleNamespace(stream=mock.Mock(), reserved=0, free=10**12, capture_fails=False)

    @contextlib.contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        before, gpu.stream = gpu.stream, stream
        with graph:
            yield
        if gpu.capture_fails:
            raise RuntimeError("operation failed due to a previous error during capture")
        graph.forget_values()
        gpu.stream = before

    cuda = types.SimpleNamespace(
        CUDAGraph=RecordedGraph,
        graph=capture,
        stream=lambda stream: contextlib.nullcontext(),
        device_of=lambda x: contextlib.nullcontext(),
        current_stream=lambda: gpu.stream,
        set_stream=lambda stream: setattr(gpu, "stream", stream),
        is_current_stream_capturing=lambda: False,
        empty_cache=lambda: setattr(gpu, "reserved", 0),
        memory_reserved=lambda: gpu.reserved,
    )
    monkeypatch.setattr(graphs, "cuda", cuda)
    monkeypatch.setattr(graphs, "on_gpu", lambda x: True)
    monkeypatch.setattr(graphs, "free_memory", lambda device: gpu.free)
    monkeypatch.setattr(graphs, "_stream", lambda device: mock.Mock())
    return gpu


@contextlib.contextmanager
def compiling_for(capability):
    """Triton compiles each kernel that is launched, down to a cubin for this card, and runs none. Yields them."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = types.SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    compiled, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, **keys):
        compiled.append(run(kernel, *args, **keys | {"warmup": True}))

    with (
        mock.patch.object(type(triton.runtime.driver), "active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield compiled
