"""A running average of the trained weights, which is what is validated and exported."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

ENTRY = "/average"


class WeightAverage:
    """It remembers about the last `span` of the steps taken so far, so one value suits a run of any length.

    With a span of 0 it holds nothing, and the weights stand for themselves.
    """

    def __init__(self, network: nn.Module, span: float, saved: Mapping[str, Tensor]) -> None:
        self.span = span
        self.weights: dict[str, Tensor] = {n: p for n, p in network.named_parameters() if p.requires_grad and span}
        self.means = [
            torch.empty_like(weight).copy_(saved.get(name + ENTRY, weight.detach()))
            for name, weight in self.weights.items()
        ]

    @torch.no_grad()
    def update(self, steps: int) -> None:
        if self.means:
            torch._foreach_lerp_(self.means, list(self.weights.values()), 1 / (1 + self.span * (steps - 1)))

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        """In place, because recorded CUDA graphs hold the weights' addresses."""
        for weight, mean in zip(self.weights.values(), self.means, strict=True):
            held = weight.clone()
            weight.copy_(mean)
            mean.copy_(held)

    def tensors(self) -> dict[str, Tensor]:
        """For a checkpoint, beside the optimisers' state."""
        return {name + ENTRY: mean for name, mean in zip(self.weights, self.means, strict=True)}


def load_average(network: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Replace the weights by their averages in a checkpoint, if it has any."""
    network.load_state_dict({key.removesuffix(ENTRY): saved[key] for key in saved if key.endswith(ENTRY)}, strict=False)
