"""Replays a method's kernels as CUDA graphs, for calls that take longer to launch than to run."""

import gc
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, cuda, nn
from torch.autograd.function import once_differentiable

from fire_train.networks.cuda.trials import check_close
from fire_train.networks.folding import frozen_state, tensor_tables, tensors_in
from fire_train.networks.layout import on_gpu, working_dtype
from fire_train.runtime import fast_paths
from fire_train.runtime.devices import free_memory

WARM_UP_CALLS = 2
MAX_GRAPHS = 4
MAX_ELEMENTS = 1 << 22
MEMORY_HEADROOM = 2.5
NO_ROOM = -1


@cache
def _stream(device: int) -> cuda.Stream:
    """One for all captures on a device, as cuBLAS keeps a workspace for each stream that it meets."""
    return cuda.Stream(device)


@contextmanager
def _capture(graph: cuda.CUDAGraph, pool: Any, stream: cuda.Stream) -> Iterator[None]:
    collecting, before = gc.isenabled(), cuda.current_stream()
    gc.disable()  # collecting an old graph would break this capture
    try:
        # Other threads, such as the loader's and NCCL's, go on calling CUDA.
        with cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            yield
    finally:
        cuda.set_stream(before)  # torch stays on the capture's stream if ending the capture fails
        if collecting:
            gc.enable()


def _flat_gradient(output: Tensor, leaves: list[Tensor], upstream: Tensor) -> Tensor:
    with torch.autocast("cuda", enabled=False):
        return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(output, leaves, upstream)])


@contextmanager
def _aliased(tables: list[dict[str, Any]]) -> Iterator[list[Tensor]]:
    """New leaves on the trained parameters' memory. DDP ties the real ones to a stream that is not being captured."""
    trained = [(table, name, t) for table in tables for name, t in table.items() if t is not None and t.requires_grad]
    try:
        for table, name, parameter in trained:
            table[name] = nn.Parameter(parameter.detach())
        yield [table[name] for table, name, _ in trained]
    finally:
        for table, name, parameter in trained:
            table[name] = parameter


class Recording:
    """A forward graph and, if anything is trained, its backward graph. Both must first reproduce a plain call.

    They are captured on another input than they are tried on, so a value that the capture froze would show.
    """

    def __init__(self, replayed: "Replayed", x: Tensor, trained: bool, pool: Any) -> None:
        self.forward, self.backward, self.input = cuda.CUDAGraph(), cuda.CUDAGraph(), torch.zeros_like(x)
        self.waiting: weakref.WeakSet[Any] = weakref.WeakSet()
        stream = _stream(x.device.index)
        with _aliased(replayed.tables if trained else []) as leaves:
            # Whatever is set up on first use must be so before the capture, on its stream, for both passes.
            cuda.empty_cache()
            stream.wait_stream(cuda.current_stream())
            with cuda.stream(stream):
                output = replayed.run(x.clone())
                plain_output, self.upstream = output.detach(), output.detach().sign()
                plain_gradients = _flat_gradient(output, leaves, self.upstream) if trained else None
            del output
            with _capture(self.forward, pool, stream):
                output = replayed.run(self.input)
            self.output = output.detach()
            if trained:
                with _capture(self.backward, self.forward.pool(), stream):
                    self.gradients = _flat_gradient(output, leaves, self.upstream)
        cuda.current_stream().wait_stream(stream)
        check_close(self.replay(x), plain_output, given=x if x.shape == plain_output.shape else None)
        if plain_gradients is not None:
            self.backward.replay()
            check_close(self.gradients, plain_gradients)
        fast_paths.passed.add(fast_paths.GRAPHS)
        self.shapes, self.sizes = [leaf.shape for leaf in leaves], [leaf.numel() for leaf in leaves]

    def replay(self, x: Tensor) -> Tensor:
        self.input.copy_(x)
        self.forward.replay()
        return self.output.clone()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.recording = recording
        recording.waiting.add(ctx)
        return recording.replay(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        if ctx not in recording.waiting:
            raise RuntimeError("an accelerated network's activations serve only one backward pass")
        recording.waiting.remove(ctx)
        recording.upstream.copy_(upstream)
        recording.backward.replay()
        # A copy, as autograd may keep these tensors as the parameters' `grad`.
        gradients = recording.gradients.clone().split(recording.sizes)
        return None, None, *map(Tensor.view, gradients, recording.shapes)


class Replayed:
    """Stands in for `network.<name>(x)`, which reads the weights of `modules` and nothing else that changes.

    A graph holds on to its memory. So in training only one shape is recorded, if there is plenty of room, and
    validation runs as it is; in inference the last few shapes are, unless they are large enough to keep the device
    busy anyway. Copies and pickles start empty.
    """

    def __init__(self, network: nn.Module, name: str, modules: list[nn.Module], training: bool) -> None:
        self.network, self.name, self.training = network, name, training
        self.tables = [table for module in modules for table in tensor_tables(module)]
        self.recordings: dict[Hashable, Recording] = {}
        self.seen: Counter[Hashable] = Counter()
        self.state: Hashable = None
        self.sources: list[Tensor] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "recordings": {}, "seen": Counter(), "state": None, "sources": []}

    def run(self, x: Tensor) -> Tensor:
        return getattr(type(self.network), self.name)(self.network, x)

    def __call__(self, x: Tensor) -> Tensor:
        tensors = tensors_in(self.tables)
        # A graph reads weights where they lie, but frozen ones may be read through folded copies.
        state = frozen_state(tensors) or tuple(
            [t.data_ptr() if t.requires_grad else (frozen_state([t]), t.data_ptr()) for t in tensors]
        )
        if state != self.state:
            self.recordings, self.seen, self.state = {}, Counter(), state
            self.sources = [t.detach() for t in tensors]
        trained = [t for t in tensors if t.requires_grad] if torch.is_grad_enabled() else []
        if not fast_paths.usable(fast_paths.GRAPHS) or not self._suits(x, bool(trained)):
            return self.run(x)
        key = x.shape, x.dtype, x.device, working_dtype(x), torch.is_inference_mode_enabled()
        with cuda.device_of(x):
            if key not in self.recordings:
                if (self.training and self.recordings) or self.seen[key] == NO_ROOM:
                    return self.run(x)
                if self.seen[key] < WARM_UP_CALLS:
                    return self._warm_up(x, key)
                del self.seen[key]
                # Outputs are copied out at once, so the graphs can share their memory.
                pool = next((recording.forward.pool() for recording in self.recordings.values()), None)
                try:
                    self.recordings[key] = Recording(self, x, bool(trained), pool)
                except RuntimeError as error:
                    fast_paths.give_up(fast_paths.GRAPHS, error)
            if key not in self.recordings:  # outside the handler, whose traceback holds the failed graph's memory
                return self.run(x)
            recording = self.recordings[key] = self.recordings.pop(key)  # the most recently used comes last
            if len(self.recordings) > MAX_GRAPHS:
                del self.recordings[next(iter(self.recordings))]
            if recording.waiting:  # an earlier call's backward pass still needs the graph's activations
                return self.run(x)
            return _Replay.apply(recording, x, *trained) if trained else recording.replay(x)

    def _suits(self, x: Tensor, trained: bool) -> bool:
        if not on_gpu(x) or x.requires_grad or x.numel() > MAX_ELEMENTS or cuda.is_current_stream_capturing():
            return False
        return torch.is_grad_enabled() and not self.network.recompute if self.training else not trained

    def _warm_up(self, x: Tensor, key: Hashable) -> Tensor:
        """A plain call. The last one rules recording out unless a graph that holds its peak would leave enough room.

        With the allocator's cache emptied first, what it has reserved afterwards is that peak.
        """
        self.seen[key] += 1
        if self.seen[key] < WARM_UP_CALLS:
            return self.run(x)
        cuda.empty_cache()
        before, room = cuda.memory_reserved(), free_memory(x.device)
        output = self.run(x)
        if MEMORY_HEADROOM * (cuda.memory_reserved() - before) >= room:
            self.seen[key] = NO_ROOM
        return output
