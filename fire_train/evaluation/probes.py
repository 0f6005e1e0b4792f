"""What a degradation does to a fixed image. It tells whether stored results still hold, whatever its code is."""

import torch

from fire_train.degradations import Degradation
from fire_train.errors import FireTrainError
from fire_train.physics import Physics
from fire_train.rng import Rng

ADJOINT_TOLERANCE = 0.02


@torch.no_grad()
def probe(degradation: Degradation, gray: bool, size: tuple[int, ...], device: torch.device) -> list[str]:
    """A few rounded numbers that change if the measurement does. An adjoint that does not match A is refused."""
    rng = Rng.of(0, ["probe"], device)
    divisible = (side + -side % degradation.options.downscale for side in size)
    x = degradation.subject(rng.uniform(1 if gray else 3, *divisible), rng)
    problem = degradation(x, rng)
    y, physics = problem.y, problem.physics
    if all(part.linear for part in degradation.options.leaves()):
        _check_adjoint(physics, x - x.mean(), degradation.options.name)
    patterns = rng.split("patterns").uniform(2, *y.shape[1:])[0] - 0.5
    return [f"{value:.3g}" for value in (y * patterns).flatten(1).sum(1).tolist()]


def _check_adjoint(physics: Physics, x: torch.Tensor, name: str) -> None:
    y = physics.A(x)
    back = physics.A_adjoint(y)
    if back.shape != x.shape or abs((back * x).sum() - y.square().sum()) > ADJOINT_TOLERANCE * y.square().sum() + 1e-6:
        raise FireTrainError(
            f"In the operator of {name}, A_adjoint is not the adjoint of A, so the data step would be wrong. "
            "Define both, such that sum(A(x) * y) equals sum(x * A_adjoint(y))."
        )
