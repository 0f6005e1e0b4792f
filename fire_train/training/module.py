"""The one LightningModule: minimise |R(Hx + w) - x|, equation 13."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, distributed
from torch.nn import functional
from torch.optim import Optimizer

from fire_train.config.training import TrainConfig
from fire_train.prior import Prior
from fire_train.rng import Rng
from fire_train.training.averaging import WeightAverage
from fire_train.training.optimizers import build_optimizers, learning_rate, restore_state

BLOWN_UP = 100.0  # white is 1


class PriorTraining(LightningModule):
    """One `training_step` is one optimiser step. This rank has the samples `share` of each global batch."""

    def __init__(
        self,
        prior: Prior,
        config: TrainConfig,
        to_float: Callable[[Any], Tensor],
        share: range,
        micro_batch: int,
        step: int = 0,
        optimizer_state: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.prior, self.config, self.to_float, self.share, self.micro_batch = (
            prior,
            config,
            to_float,
            share,
            micro_batch,
        )
        self.step, self.optimizer_state = step, optimizer_state or {}
        self.passes = -(-len(share) // micro_batch)
        self.asked_to_stop = False

    def configure_optimizers(self) -> list[Optimizer]:
        network = self.prior.restorer.network
        self.own_optimizers = build_optimizers(network, self.config, self.prior.restorer.bf16)
        restore_state(network, self.own_optimizers, self.optimizer_state)
        self.average = WeightAverage(network, self.config.weight_average, self.optimizer_state)
        self.optimizer_state = {}
        self.trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        return self.own_optimizers

    def training_step(self, batch: Any, batch_index: int) -> dict[str, Tensor]:
        """Returns the global loss, whether any rank was asked to stop, and whether the step was skipped."""
        x, batch_size, ranks = self.to_float(batch), self.config.batch_size, self.trainer.world_size
        rng = Rng.of(self.config.seed, (self.step * batch_size + i for i in self.share), x.device)
        loss = x.new_zeros(())
        for number in range(self.passes):
            part = slice(len(x) * number // self.passes, len(x) * (number + 1) // self.passes)
            with self._reducing_gradients(number == self.passes - 1):
                clean = x[part]
                error = functional.l1_loss(self.prior(clean, rng[part]), clean) * (len(clean) / batch_size)
                self.manual_backward(error * ranks)  # DDP divides by the ranks
            loss += error.detach()
        shared = torch.stack([loss, torch.full_like(loss, self.asked_to_stop)])
        if ranks > 1:
            distributed.all_reduce(shared)
        skipped = self._update(shared[0])
        self.step += 1
        self.average.update(self.step)
        self.last_sample = x[:1], rng[:1]
        return {"outcome": torch.cat([shared, skipped[None]])}

    def _reducing_gradients(self, now: bool) -> AbstractContextManager[Any]:
        return nullcontext() if now or self.trainer.world_size == 1 else self.trainer.strategy.block_backward_sync()  # type: ignore[attr-defined]

    def _update(self, loss: Tensor) -> Tensor:
        """The optimisers themselves leave everything as it is when the loss or a gradient is not finite."""
        norms = torch._foreach_norm([parameter.grad for parameter in self.trained if parameter.grad is not None])
        skipped = (torch.stack(norms).sum() + loss).isfinite().logical_not().float()
        for optimizer in self.own_optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(self.config, self.step)
            optimizer.found_inf = skipped  # type: ignore[attr-defined]
            optimizer.step()
            optimizer.zero_grad()
        return skipped

    @torch.no_grad()
    def gives_sane_output(self) -> bool:
        """A step with a finite loss can still leave weights that have blown up."""
        return bool(self.prior(*self.last_sample).abs().mean() < BLOWN_UP)
