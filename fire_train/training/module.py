"""The one LightningModule: it minimises the error of R(Hx + w), equation 13, or that of FiRe's result."""

import random
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, distributed
from torch.optim import Optimizer

from fire_train.config.settings import merged
from fire_train.config.training import Phase, TrainConfig
from fire_train.prior import Prior
from fire_train.registry import LOSSES
from fire_train.rng import Rng
from fire_train.training.averaging import WeightAverage
from fire_train.training.optimizers import build_optimizers, learning_rate, rate_share, restore_state
from fire_train.training.tones import with_other_tones
from fire_train.training.unrolled import Unrolled

LARGEST_GRADIENT = 0.3  # through the solver, one unstable patch can give a gradient hundreds of times the usual
BLOWN_UP = 100.0  # white is 1


class PriorTraining(LightningModule):
    """One `training_step` is one optimiser step. This rank has the samples `share` of each global batch."""

    def __init__(
        self,
        prior: Prior,
        config: TrainConfig,
        to_float: Callable[[Any], Tensor],
        share: range,
        step: int = 0,
        optimizer_state: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.trainee, self.config, self.to_float, self.share = prior, config, to_float, share
        self.unrolled = Unrolled(prior, config.unroll) if config.unrolls else None
        self.inherited = prior.stored
        self.step, self.optimizer_state = step, optimizer_state or {}
        self.micro_batch, self.asked_to_stop = len(share), False

    @property
    def passes(self) -> int:
        return -(-len(self.share) // self.micro_batch)

    @property
    def prior(self) -> Prior:
        """As it stands, with the schedules that have been learned so far."""
        solved = [p for p in self.config.phases() if p.objective == "solver" and p.steps.start < self.step]
        if self.unrolled and solved:
            learned = self.unrolled.entries(solved[-1].calls)
            kept = [
                entry
                for entry in self.inherited
                if (entry.solver.name, entry.origin) != ("fire", "training")
                or not any(map(entry.serves, self.unrolled.names))
            ]
            self.trainee.stored = merged(kept, learned)
        return self.trainee

    def error(self, x: Tensor, rng: Rng, phase: Phase) -> Tensor:
        """The loss, summed over the patches."""
        through = self.unrolled if phase.objective == "solver" else None
        pairs = through(x, rng, self.step, phase) if through else [(self.trainee(x, rng), x)]
        loss = self.config.loss or LOSSES.find("l2" if self.unrolled else "l1").check({})
        function = partial(LOSSES.builders[loss.name], **{key: value for key, value in loss if key != "name"})
        return torch.cat([function(result, truth).expand(len(truth)) for result, truth in pairs]).sum()

    def configure_optimizers(self) -> list[Optimizer]:
        network, bf16 = self.trainee.restorer.network, self.trainee.restorer.precision == "bf16"
        self.own_optimizers = build_optimizers(network, self.config, bf16, self.unrolled)
        restore_state(network, self.own_optimizers, self.optimizer_state)
        self.average = WeightAverage(network, self.config.weight_average, self.optimizer_state)
        self.optimizer_state = {}
        self.trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return self.own_optimizers

    def training_step(self, batch: Any, batch_index: int) -> dict[str, Tensor]:
        """Returns the global loss, whether any rank was asked to stop, and whether the step was skipped."""
        x, batch_size, ranks = self.to_float(batch), self.config.batch_size, self.trainer.world_size
        rng = Rng.of(self.config.seed, (self.step * batch_size + i for i in self.share), x.device)
        if self.config.augment.tones:
            x = with_other_tones(x, rng.split("tones"), self.config.augment.tones)
        loss, phase = x.new_zeros(()), self.config.phase(self.step)
        if random.Random(rng.split("objective", self.step).salt).random() < self.config.unroll.restoration:
            phase = phase._replace(objective="restoration")
        for number in range(self.passes):
            part = slice(len(x) * number // self.passes, len(x) * (number + 1) // self.passes)
            with self._reducing_gradients(number == self.passes - 1):
                error = self.error(x[part], rng[part], phase) / batch_size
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
        gradients = [parameter.grad for parameter in self.trained if parameter.grad is not None]
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        skipped = (norm + loss).isfinite().logical_not().float()
        if self.unrolled:
            torch._foreach_mul_(gradients, (LARGEST_GRADIENT / norm).clamp(max=1))
        for optimizer in self.own_optimizers:
            for group in optimizer.param_groups:
                own = group.get("schedules")
                group["lr"] = (
                    self.config.unroll.lr * rate_share(self.config, self.step)
                    if own
                    else learning_rate(self.config, self.step)
                )
            optimizer.found_inf = skipped  # type: ignore[attr-defined]
            optimizer.step()
            optimizer.zero_grad()
        return skipped

    @torch.no_grad()
    def gives_sane_output(self) -> bool:
        """A step with a finite loss can still leave weights that have blown up."""
        return bool(self.trainee(*self.last_sample).abs().mean() < BLOWN_UP)
