"""A restoration network together with the degradation that it undoes."""

from collections.abc import Mapping
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from fire_train.config.degradations import check_pair
from fire_train.config.manifest import Provenance
from fire_train.config.problems import ProblemName
from fire_train.config.solvers import FireSettings, narrow
from fire_train.degradations import Degradation, Measured, Undegraded, build_degradation
from fire_train.devices import uses_bf16
from fire_train.errors import FireTrainError, nearest
from fire_train.problem import InverseProblem
from fire_train.restorers.restorer import Restorer
from fire_train.seeds import Rng


class Prior(nn.Module):
    """`prior(x, rng)` is R(Hx + w): what is trained, saved and solved with.

    `solvers` holds its FiRe settings per problem. Priors derived from it share its network.
    """

    def __init__(
        self,
        restorer: Restorer,
        degradation: Degradation,
        solvers: Mapping[ProblemName, FireSettings] | None = None,
        provenance: Provenance | None = None,
    ) -> None:
        super().__init__()
        self.restorer, self.degradation = restorer, degradation
        self.solvers = dict(solvers or {})
        self.provenance = provenance or Provenance.check({})

    def forward(self, x: Tensor, rng: Rng | torch.Generator | None = None) -> Tensor:
        return self.draw(x, rng)[1]

    def draw(self, x: Tensor, rng: Rng | torch.Generator | None = None) -> tuple[InverseProblem, Tensor]:
        """A degraded copy of `x`, and what the network makes of it."""
        degraded = self.degradation(x, rng)
        return degraded, self.restorer(degraded)[..., : x.shape[-2], : x.shape[-1]]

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

    def settings(self, problem: ProblemName) -> FireSettings:
        """The FiRe settings for `problem`. `sr2` and `sr3` borrow those of `sr4` when they have none."""
        if problem not in get_args(ProblemName):
            raise FireTrainError(
                f"There is no problem {problem}. Did you mean {nearest(problem, get_args(ProblemName))}?"
            )
        borrowed = self.solvers.get("sr4") if problem.startswith("sr") else None
        return self.solvers.get(problem) or borrowed or FireSettings.check({})

    def undegraded(self) -> "Prior":
        """R alone, as plug-and-play methods use it."""
        return self._with(Undegraded(self.degradation.options))

    def conditioned(self, problem: InverseProblem) -> "Prior":
        """With the problem's own operator as H."""
        return self._with(Measured(self.degradation.options, problem.physics))

    def _with(self, degradation: Degradation) -> "Prior":
        return Prior(self.restorer, degradation, self.solvers, self.provenance)
