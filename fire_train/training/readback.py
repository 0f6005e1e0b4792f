"""Each step's outcome on the host, without making the host wait for the step."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

STEPS_AHEAD_ON_A_GPU = 2


class Outcome(NamedTuple):
    step: int
    seconds: float
    loss: float
    stop: float
    skipped: float


class Readback:
    """Outcomes come back a fixed number of steps late, so all ranks act on the same one at the same step."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.waiting: deque[tuple[int, Tensor, Any]] = deque()
        self.previous = self._now()

    def _now(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def put(self, step: int, values: Tensor) -> None:
        self.waiting.append((step, values.to("cpu", non_blocking=self.on_gpu), self._now()))

    def take(self, everything: bool) -> Iterator[Outcome]:
        while len(self.waiting) > (STEPS_AHEAD_ON_A_GPU if self.on_gpu and not everything else 0):
            step, values, end = self.waiting.popleft()
            if self.on_gpu:
                end.synchronize()
            seconds = self.previous.elapsed_time(end) / 1000 if self.on_gpu else end - self.previous
            self.previous = end
            yield Outcome(step, seconds, *values.tolist())
