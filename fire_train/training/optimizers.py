"""The optimisers, their schedule and their saved state. Adam and Muon never make the host wait for the device."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from fire_train.config.training import TrainConfig
from fire_train.training import averaging
from fire_train.training.soap import Soap

WARM_UP_SHARE = 0.03
SCHEDULES = "schedules"


class Muon(Optimizer):
    """Momentum, orthogonalised (Jordan et al. 2024), and scaled so that it shares Adam's learning rate.

    torch's takes neither convolutions nor `found_inf`, and treats one matrix at a time.
    """

    found_inf: Tensor

    def __init__(self, parameters: list[nn.Parameter], lr: float, bf16: bool) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        super().__init__([{"params": alike} for alike in by_shape.values()], {"lr": lr, "momentum": 0.95})
        self.dtype = torch.bfloat16 if bf16 else torch.float32

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        finite = self.found_inf == 0
        for group in self.param_groups:
            if not (parameters := [p for p in group["params"] if p.grad is not None]):
                continue
            buffers = [self.state[p].setdefault("momentum", torch.zeros_like(p)) for p in parameters]
            old, gradient = torch.stack(buffers), torch.stack([p.grad for p in parameters])
            momentum = torch.where(finite, old.lerp(gradient, 1 - group["momentum"]), old)
            torch._foreach_copy_(buffers, momentum.unbind())
            matrices = torch.where(finite, gradient.lerp(momentum, group["momentum"]), 0).flatten(2)
            update = _orthogonalise(matrices, self.dtype).float().reshape(gradient.shape)
            torch._foreach_add_(
                parameters, update.unbind(), alpha=-group["lr"] * 0.2 * math.sqrt(max(matrices.shape[1:]))
            )


def _orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


def build_optimizers(network: nn.Module, config: TrainConfig, bf16: bool, unrolled: Any = None) -> list[Optimizer]:
    matrices: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for parameter in network.parameters():
        # Not depthwise. Muon also leaves out the layers that read or write pixels.
        mixes_features = parameter.ndim > 1 and min(parameter.shape[:2]) > (4 if config.optimizer == "muon" else 1)
        if parameter.requires_grad:
            (matrices if config.optimizer != "adam" and mixes_features else others).append(parameter)
    adam: list[Optimizer] = [Adam(others, config.lr, fused=True)] if others else []
    if unrolled:
        adam.append(Adam([{"params": [unrolled.logs], "schedules": unrolled}], betas=(0.9, 0.99), fused=True))
    if not matrices:
        return adam
    return [*adam, Muon(matrices, config.lr, bf16) if config.optimizer == "muon" else Soap(matrices, config.lr)]


def rate_share(config: TrainConfig, step: int) -> float:
    """The share of the full learning rate at the step with this index, counting from 0."""
    if config.schedule == "constant":
        return 1
    warm_up = math.ceil(WARM_UP_SHARE * config.steps)
    return min((step + 1) / warm_up, (config.steps - step) / max(config.steps - warm_up, 1))


def learning_rate(config: TrainConfig, step: int) -> float:
    return config.lr * rate_share(config, step) * config.phase(step).lr_factor


def _named(network: nn.Module, optimizers: list[Optimizer]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The trained tensors by name, and the tensors of the learned schedules, which no bundle holds exactly."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    unrolled = next((group["schedules"] for group in groups if "schedules" in group), None)
    if unrolled is None:
        return dict(network.named_parameters()), {}
    own = {f"{SCHEDULES}/logs": unrolled.logs, f"{SCHEDULES}/start_values": unrolled.start_values}
    return {**dict(network.named_parameters()), SCHEDULES: unrolled.logs}, own


def state_tensors(network: nn.Module, optimizers: list[Optimizer]) -> dict[str, Tensor]:
    """The optimisers' state, as `PARAMETER/ENTRY`."""
    parameters, own = _named(network, optimizers)
    names = {parameter: name for name, parameter in parameters.items()}
    states = (item for optimizer in optimizers for item in optimizer.state.items())
    return own | {f"{names[parameter]}/{entry}": value for parameter, state in states for entry, value in state.items()}


@torch.no_grad()
def restore_state(network: nn.Module, optimizers: list[Optimizer], tensors: Mapping[str, Tensor]) -> None:
    parameters, own = _named(network, optimizers)
    owners = {p: optimizer for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    for key, value in tensors.items():
        name, _, entry = key.rpartition("/")
        if key in own:
            own[key].copy_(value)
        elif not key.endswith(averaging.ENTRY):
            parameter = parameters[name]
            # The fused kernels walk memory in order, so the state must have its parameter's layout.
            like = torch.empty_like(parameter) if value.shape == parameter.shape else parameter.new_empty(value.shape)
            owners[parameter].state[parameter][entry] = like.copy_(value)
