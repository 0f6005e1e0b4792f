"""Gradient descent on a solver's settings, through the solver's own iterations. The networks stay as they are."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fire_train.config.learned import with_numbers, with_tensors
from fire_train.evaluation.cases import Case, measure
from fire_train.evaluation.scoring import batches, comparable
from fire_train.networks.memory import fit_micro_batch
from fire_train.networks.planes import to_visible
from fire_train.rng import derive
from fire_train.tuning.task import Settings, Task

CROPS_PER_STEP = 4
RATE, GAMMA_SHARE = 0.1, 0.3  # gamma has less room than the weights have
BETAS = (0.8, 0.95)
LEAST_ERROR = 1e-5  # mean squared: a crop that is already perfect must not lead


class Descent:
    """Adam on logarithms of factors: one for each value of a schedule, and one for all its values together."""

    def __init__(self, task: Task, start: Settings, state: dict[str, Any] | None = None) -> None:
        self.task, self.plan, self.starts = task, task.plan(start), task.free_values(start)
        self.logs = [
            {key: torch.zeros(len(v) + 1, requires_grad=True) for key, v in free.items()} for free in self.starts
        ]
        groups: list[dict[str, Any]] = [
            {"params": [log], "key": key} for logs in self.logs for key, log in logs.items()
        ]
        self.optimizer = torch.optim.Adam(groups, betas=BETAS)
        self.steps = state["steps"] if state else 0
        for group, saved in zip(groups, state["values"] if state else (), strict=False):
            (log,), (values, moments) = group["params"], saved
            log.data = torch.tensor(values)
            self.optimizer.state[log] = {name: torch.tensor(moment) for name, moment in moments.items()}

    def state(self) -> dict[str, Any]:
        """As plain numbers, from which it goes on exactly."""
        logs = [group["params"][0] for group in self.optimizer.param_groups]
        values = [[log.tolist(), {name: t.tolist() for name, t in self.optimizer.state[log].items()}] for log in logs]
        return {"steps": self.steps, "values": values}

    def _values(self) -> list[dict[str, Tensor]]:
        return [
            {
                key: (torch.tensor(starts[key]) * (log[0] + log[1:]).exp()).to(self.task.device)
                for key, log in logs.items()
            }
            for logs, starts in zip(self.logs, self.starts, strict=True)
        ]

    @property
    def settings(self) -> Settings:
        return [with_numbers(*each) for each in zip(self.plan.settings, self._values(), strict=True)]

    def _loss(self, crops: Sequence[Case]) -> Tensor:
        """Minus the PSNR, up to a factor, summed over the crops."""
        cell = self.task.practice[self.steps % len(self.task.practice)]
        settings = [with_tensors(*each) for each in zip(self.plan.settings, self._values(), self.starts, strict=True)]
        truth, problem, rng = measure(
            crops, cell.degradation, derive(self.task.budget.seed, self.steps), self.task.device
        )
        error = comparable(replace(self.plan, settings=settings).solve(problem, rng), truth) - to_visible(truth)
        return (error.square().mean((1, 2, 3)) + LEAST_ERROR).log().sum()

    @cached_property
    def _pixels_per_pass(self) -> int:
        crop = self.task.learning_crops[0]
        side = max(crop.size)
        networks = [prior.restorer.network for prior in self.plan.priors]
        return side**2 * fit_micro_batch(
            networks, lambda count, _: self._loss([crop] * count), side, self.task.device, probe=side
        )

    @torch.enable_grad()
    def step(self, progress: float) -> None:
        """`progress` is the share of the budget that is spent. The rate falls to zero with it."""
        pool = self.task.learning_crops
        crops = [pool[(CROPS_PER_STEP * self.steps + n) % len(pool)] for n in range(min(CROPS_PER_STEP, len(pool)))]
        for batch in batches(crops, self._pixels_per_pass):
            if (loss := self._loss(batch)).requires_grad:
                loss.backward(inputs=[log for logs in self.logs for log in logs.values()])
        gradients = [log.grad for logs in self.logs for log in logs.values() if log.grad is not None]
        if gradients and torch.cat(gradients).isfinite().all():
            torch.nn.utils.clip_grad_norm_([log for logs in self.logs for log in logs.values()], CROPS_PER_STEP)
            for group in self.optimizer.param_groups:
                group["lr"] = RATE * min(1, 1.5 * (1 - progress)) * (GAMMA_SHARE if group["key"] == "gamma" else 1)
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
