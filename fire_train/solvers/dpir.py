"""DPIR (Zhang et al., TPAMI 2021), with a prior whose network is told the noise level."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from fire_train.config.degradations import DegradationOptions
from fire_train.config.schedules import Scheduled
from fire_train.config.solvers import Positive, SolverOptions
from fire_train.errors import FireTrainError
from fire_train.registry import SOLVERS
from fire_train.solvers import Step

if TYPE_CHECKING:
    from fire_train.prior import Prior
    from fire_train.problem import InverseProblem
    from fire_train.rng import Rng


LEAST_NOISE = 1e-3  # the schedules of DPIR and DiffPIR give NaN at noise 0
FIRST_LEVEL, PRIOR_WEIGHT = 49 / 255, 0.23


class DenoisingOptions(SolverOptions):
    networks: ClassVar[tuple[int, int]] = (1, 1)

    def check_use(self, priors: Sequence[Prior], measured: DegradationOptions) -> None:
        network, trained = priors[0].restorer.options, priors[0].degradation.options
        if network.side_input != "noise_level":
            raise FireTrainError(
                f"solver={self.name} needs a denoiser that is told the noise level, such as prior=drunet."
            )
        if network.input == "inverse" and not any(part.name == "noise" for part in trained.leaves()):
            raise FireTrainError(
                f"solver={self.name} needs a denoiser, but this network was never trained on noise alone. "
                "Leave it out, or train on a mixture that has `noise`, as recipe=unet_cpu does."
            )


class DpirOptions(DenoisingOptions):
    learned: ClassVar[tuple[str, ...]] = ("data_weight",)
    searched: ClassVar[Mapping[str, Sequence[Any]]] = {"data_weight": (0.1, 0.3, 1, 3, 10)}

    name: str = "dpir"
    data_weight: Scheduled[Positive] = Field(1.0, description="factor on the weight of the data term")

    @property
    def iterations(self) -> int:
        return 8


@SOLVERS.register(DpirOptions)
def dpir(problem: InverseProblem, priors: Sequence[Prior], *, data_weight: Sequence[Any], rng: Rng) -> Iterator[Step]:
    """HQS with DPIR's noise levels and weights, as deepinv has them. Gradients flow through it."""
    from fire_train.physics import Identity
    from fire_train.problem import InverseProblem

    noise, u = max(problem.highest_noise(), LEAST_NOISE), problem.start()
    for k, weight in enumerate(data_weight):
        level = FIRST_LEVEL * (noise / FIRST_LEVEL) ** (k / (len(data_weight) - 1))
        x = problem.prox(u, weight * (level / max(noise, 0.01)) ** 2 / PRIOR_WEIGHT)
        u = priors[0].restorer(InverseProblem(x, Identity(), level), noise=noise)
        yield Step(u, u)
