"""Replays a method's kernels as a CUDA graph, for calls that take longer to launch than to run."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fire_train.restorers.folding import frozen_state, tensor_tables, tensors_in
from fire_train.restorers.layout import working_dtype

WARM_UP_CALLS = 2
MAX_GRAPHS = 4


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    input: Tensor
    output: Tensor


class Replayed:
    """Stands in for `method(x)`, which reads the weights of `modules` and nothing else that changes.

    Calls that need a gradient go straight through, as do inputs of more than `max_elements`: they keep the device
    busy anyway, and a graph holds on to its memory. Copies and pickles start empty.
    """

    def __init__(self, method: Callable[[Tensor], Tensor], modules: list[nn.Module], max_elements: int) -> None:
        self.method, self.max_elements = method, max_elements
        self.tables = [table for module in modules for table in tensor_tables(module)]
        self.recordings: dict[Hashable, Recording] = {}
        self.seen: Counter[Hashable] = Counter()
        self.state: Hashable = None
        self.sources: list[Tensor] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "recordings": {}, "seen": Counter(), "state": None, "sources": []}

    def __call__(self, x: Tensor) -> Tensor:
        tensors = tensors_in(self.tables)
        # A graph reads weights where they lie, but frozen ones may be read through folded copies.
        state = frozen_state(tensors) or tuple([frozen_state([t]) or t.data_ptr() for t in tensors])
        if state != self.state:
            self.recordings, self.seen, self.state, self.sources = {}, Counter(), state, [t.detach() for t in tensors]
        differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *tensors))
        if differentiated or not x.is_cuda or x.numel() > self.max_elements or torch.cuda.is_current_stream_capturing():
            return self.method(x)
        key = x.shape, x.dtype, x.device, working_dtype(x), torch.is_inference_mode_enabled()
        with torch.no_grad(), torch.cuda.device_of(x):
            if key not in self.recordings:
                self.seen[key] += 1
                if self.seen[key] <= WARM_UP_CALLS:
                    return self.method(x)
                del self.seen[key]
                self.recordings[key] = self._record(x)
            recording = self.recordings[key] = self.recordings.pop(key)  # the most recently used comes last
            if len(self.recordings) > MAX_GRAPHS:
                del self.recordings[next(iter(self.recordings))]
            recording.input.copy_(x)
            recording.graph.replay()
            return recording.output.clone()

    def _record(self, x: Tensor) -> Recording:
        # Outputs are copied out at once, so the graphs can share their memory.
        pool = next((recording.graph.pool() for recording in self.recordings.values()), None)
        graph, x = torch.cuda.CUDAGraph(), x.clone()
        # Other threads, such as the loader's and NCCL's, go on calling CUDA.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            return Recording(graph, x, self.method(x))
