"""A restoration network together with the degradation that it undoes."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from fire_train.config.degradations import check_pair
from fire_train.config.manifest import Provenance
from fire_train.config.problems import STANDARD_NOISE, ProblemName
from fire_train.config.solvers import FireSettings, Tuned, at_noise, narrow
from fire_train.degradations import Degradation, Measured, Undegraded, build_degradation
from fire_train.errors import FireTrainError, nearest
from fire_train.images.tensors import as_rgb
from fire_train.networks.restorer import Restorer
from fire_train.problem import InverseProblem, noise_in_rgb
from fire_train.rng import Rng
from fire_train.runtime.devices import uses_bf16


class Prior(nn.Module):
    """`prior(x, rng)` is R(Hx + w): what is trained, saved and solved with.

    `solvers` holds its recipe's FiRe settings per problem, and `tuned` what `tune` found.
    Priors derived from it share its network.
    """

    def __init__(
        self,
        restorer: Restorer,
        degradation: Degradation,
        solvers: Mapping[ProblemName, FireSettings] | None = None,
        provenance: Provenance | None = None,
        tuned: Sequence[Tuned] = (),
    ) -> None:
        super().__init__()
        self.restorer, self.degradation = restorer, degradation
        self.solvers, self.tuned = dict(solvers or {}), list(tuned)
        self.provenance = provenance or Provenance.check({})

    def forward(self, x: Tensor, rng: Rng | torch.Generator | None = None) -> Tensor:
        return self.draw(x, rng)[1]

    def draw(self, x: Tensor, rng: Rng | torch.Generator | None = None) -> tuple[InverseProblem, Tensor]:
        """A degraded copy of `x`, and what the network makes of it.

        Gray is degraded as RGB, as in training, unless by a problem's operator, which may know only its own channels.
        """
        degraded = self.degradation(x if x.ndim != 4 or isinstance(self.degradation, Measured) else as_rgb(x), rng)
        restored = self.restorer(degraded)[..., : x.shape[-2], : x.shape[-1]]
        return degraded, restored.mean(1, keepdim=True) if x.shape[1] == 1 else restored

    def place(self, device: torch.device | str, precision: str = "auto") -> Self:
        """Move to `device` and choose the network's precision: `auto`, `bf16` or `fp32`.

        `auto` solves with imported networks in fp32: bf16 cost DnCNN up to 0.35 dB in FiRe.
        """
        proven = self.restorer.options.name != "imported" or self.training or precision != "auto"
        capable = getattr(self.restorer.network, "supports_bf16", True)
        self.restorer.bf16 = uses_bf16(precision, torch.device(device)) and proven and capable
        return self.to(device)

    def narrowed(self, **keys: Any) -> "Prior":
        """With some keys of the degradation changed: `prior.narrowed(sigma=(0.01, 1), noise=0.05)`."""
        options = narrow(self.degradation.options, keys)
        check_pair(self.restorer.options, options)
        return self._with(build_degradation(options))

    def settings(self, problem: ProblemName, noise: float = STANDARD_NOISE, gray: bool = False) -> FireSettings:
        """The FiRe settings for `problem` at this noise: those that `tune` found, or else the recipe's."""
        if problem not in get_args(ProblemName):
            raise FireTrainError(
                f"There is no problem {problem}. Did you mean {nearest(problem, get_args(ProblemName))}?"
            )
        noise = noise_in_rgb(noise, gray)
        if tuned := self.tuned_for(problem, "fire", []):
            return FireSettings.check(at_noise(tuned.settings(), noise, tuned.noise))
        own = next((self.solvers[name] for name in _lenders(problem) if name in self.solvers), FireSettings.check({}))
        return FireSettings.check(at_noise(own.plain(), noise, STANDARD_NOISE))

    def tuned_for(self, problem: ProblemName, solver: str, ensemble: Sequence[str]) -> Tuned | None:
        found = {each.purpose: each for each in self.tuned}
        lenders = [problem] if problem in self.solvers else _lenders(problem)
        return next(filter(None, (found.get((name, solver, *ensemble)) for name in lenders)), None)

    def undegraded(self) -> "Prior":
        """R alone, as plug-and-play methods use it."""
        return self._with(Undegraded(self.degradation.options))

    def conditioned(self, problem: InverseProblem) -> "Prior":
        """With the problem's own operator as H."""
        options = self.narrowed(condition=True).degradation.options
        return self._with(Measured(options, problem.physics, gray=problem.y.shape[1] == 1))

    def facing(self, problem: InverseProblem) -> "Prior":
        """Ready for a solver: a prior that was narrowed with `condition=True` is given the problem's operator."""
        waiting = isinstance(self.degradation, Measured) and self.degradation.physics is None
        return self.conditioned(problem) if waiting else self

    def _with(self, degradation: Degradation) -> "Prior":
        return Prior(self.restorer, degradation, self.solvers, self.provenance, self.tuned)


def _lenders(problem: ProblemName) -> list[ProblemName]:
    """`sr2` and `sr3` borrow the settings of `sr4` when they have none."""
    return [problem, "sr4"] if problem.startswith("sr") else [problem]
