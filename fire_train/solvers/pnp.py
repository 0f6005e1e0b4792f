"""Plug-and-play HQS: FiRe's iterations with no degradation before the network (section 5.2 of the paper)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from fire_train.config.degradations import DegradationOptions
from fire_train.config.solvers import SolverOptions
from fire_train.errors import FireTrainError
from fire_train.registry import SOLVERS
from fire_train.solvers import Step
from fire_train.solvers.fire import TUNED_ITERATIONS, FireOptions, fire_hqs

if TYPE_CHECKING:
    from fire_train.prior import Prior
    from fire_train.problem import InverseProblem


class PnpOptions(FireOptions):
    name: str = "pnp"

    @classmethod
    def untuned(cls, recipe: SolverOptions | None, ratio: float) -> Self:
        options = super().untuned(recipe, ratio)
        return options.changed(degradation=options.degradation.changes)

    @classmethod
    def starts(cls, prior: Prior | None, noise: float, iterations: int = TUNED_ITERATIONS) -> Iterator[dict[str, Any]]:
        """FiRe's, in which the noise is now only told to the network."""
        for keys in super().starts(prior, noise, iterations):
            schedule = keys["degradation"]["schedule"]
            if not keys["degradation"].get("condition"):
                yield {**keys, "degradation": {"schedule": {"level": schedule.get("level", schedule.get("noise"))}}}

    def steady(self, drawn: DegradationOptions) -> dict[str, Any]:
        return {}

    def check_use(self, priors: Sequence[Prior], measured: DegradationOptions) -> None:
        for prior in priors:
            if prior.is_conditioned:
                raise FireTrainError("solver=pnp applies no degradation, so there is none to condition.")
            if prior.restorer.options.side_input == "mask" or prior.restorer.options.upscale > 1:
                raise FireTrainError(
                    "solver=pnp applies no degradation, without which an inpainting or enlarging network cannot work."
                )


@SOLVERS.register(PnpOptions)
def pnp(problem: InverseProblem, priors: Sequence[Prior], **settings: Any) -> Iterator[Step]:
    return fire_hqs(problem, [prior.undegraded() for prior in priors], **settings)
