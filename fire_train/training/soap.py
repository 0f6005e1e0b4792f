"""SOAP (Vyas et al. 2024): Adam in the eigenvectors of each weight's gradient covariances."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

MOMENTUM, MEMORY = 0.9, 0.98
STEPS_BETWEEN_BASES = 10
WIDEST = 1024  # a longer axis keeps its own basis, since its eigenvectors would cost more than they gain


class Soap(Optimizer):
    """A weight has three axes: outputs, inputs and taps. On a GPU, finding the eigenvectors makes the host wait."""

    found_inf: Tensor

    def __init__(self, parameters: list[nn.Parameter], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if self.found_inf:
            return
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                gradient = parameter.grad.reshape(*parameter.shape[:2], -1).contiguous()
                parameter.sub_(_direction(gradient, self.state[parameter]).view(parameter.shape), alpha=group["lr"])


def _direction(gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
    axes = [axis for axis, length in enumerate(gradient.shape) if 1 < length <= WIDEST]
    if not state:
        state |= {"step": torch.zeros(()), "mean": torch.zeros_like(gradient), "square": torch.zeros_like(gradient)}
        for axis in axes:
            basis = torch.eye(gradient.shape[axis], device=gradient.device)
            state |= {f"basis{axis}": basis, f"covariance{axis}": torch.zeros_like(basis)}

    bases = [state.get(f"basis{axis}") for axis in range(gradient.ndim)]
    step = int(state["step"].add_(1))
    mean = state["mean"].lerp_(gradient, 1 - MOMENTUM) / (1 - MOMENTUM**step)
    square = state["square"].lerp_(_turned(gradient, bases).square(), 1 - MEMORY) / (1 - MEMORY**step)
    back = [None if basis is None else basis.T for basis in bases]
    direction = _turned(_turned(mean, bases) / (square.sqrt() + 1e-12), back)
    for axis in axes:
        rows = gradient.movedim(axis, 0).flatten(1)
        covariance = state[f"covariance{axis}"].lerp_(rows @ rows.T, 1 - MEMORY)
        if step % STEPS_BETWEEN_BASES == 0 or step < 4:
            scaled = covariance.double() / covariance.trace().clamp_min(1e-30)
            basis = torch.linalg.eigh(scaled).eigenvectors.float().contiguous()
            change = (state[f"basis{axis}"].T @ basis).square()
            state["square"] = _turned(state["square"], [change if each == axis else None for each in range(3)])
            state[f"basis{axis}"] = basis
    return direction


def _turned(x: Tensor, matrices: list[Tensor | None]) -> Tensor:
    """Each axis through its matrix, if it has one. A product moves the first axis to the end, and copies nothing."""
    for matrix in matrices:
        rows = x.reshape(len(x), -1).T
        x = (rows if matrix is None else rows @ matrix).reshape(*x.shape[1:], -1)
    return x.contiguous()
