"""One measurement to one image. A large one is solved in overlapping tiles, each a problem of its own."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fire_train.errors import FireTrainError
from fire_train.images.tensors import to_batch
from fire_train.methods import Plan
from fire_train.networks.tiling import MARGIN, in_tiles
from fire_train.physics import Convolution, Identity, Mask
from fire_train.problem import InverseProblem, has_diverged
from fire_train.restoring.borders import continued
from fire_train.restoring.measurements import Measurement
from fire_train.rng import Rng

Weights = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Solver:
    """What is the same for every plane. With `wraps`, a blur is circular."""

    rng: Rng
    tile: int
    wraps: bool

    def tiles(self, measurement: Measurement) -> int:
        height, width = measurement.pixels.shape[:2]
        side = self._side(measurement)
        return 1 if measurement.physics or height * width <= 2 * side**2 else -(-height // side) * -(-width // side)

    def _side(self, measurement: Measurement) -> int:
        return max(self.tile // (8 * measurement.factor), 1) * 8

    @torch.no_grad()
    def __call__(
        self, measurement: Measurement, plan: Plan, weights: Weights | None, advance: Callable[[], None]
    ) -> np.ndarray:
        """H x W x C. `advance` is called as each iteration ends."""
        device, factor, whole = self.rng.keys.device, measurement.factor, self.tiles(measurement) == 1
        y, side, margin, kernels = to_batch([measurement.pixels], device), [], MARGIN, None
        if measurement.seen is not None:
            side = [to_batch([measurement.seen], device)]
            y = Mask(side[0]).estimate(y)  # filled as a whole: a hole may cover a tile
        if measurement.kernel is not None:
            kernels = torch.from_numpy(measurement.kernel.astype(np.float32))[None].to(device)
            margin = -(-(MARGIN + max(kernels.shape[1:]) // 2) // (8 * factor)) * 8

        def posed(part: Tensor, seen: Tensor | None) -> InverseProblem:
            noise = plan.cell.noise
            if kernels is None and seen is not None:
                return InverseProblem(part * seen, measurement.physics or Mask(seen), noise, part, weights)
            if kernels is None:
                return InverseProblem(part, measurement.physics or Identity(), noise, weights=weights)
            if self.wraps and whole:
                physics = Convolution(kernels, [factor * length for length in part.shape[-2:]], factor)
            else:
                part, physics = continued(part, kernels, factor, noise)
            return InverseProblem(part, physics, noise, weights=_without_unseen(weights, seen, part))

        def solve(part: Tensor, seen: Tensor | None = None) -> Tensor:
            for step in plan.steps(posed(part, seen), self.rng):  # all tiles draw the same H, so that no seam shows
                result = plan.result(step)[..., : factor * part.shape[-2], : factor * part.shape[-1]]
                advance()
            if has_diverged(result / part.abs().amax().clamp_min(1)).any():
                raise FireTrainError(
                    "The solver has diverged. Run `fire-train tune` for this problem, or lower solver.gamma."
                )
            return result

        image = solve(y, *side) if whole else in_tiles(solve, y, side, factor, self._side(measurement), margin)
        return image[0].permute(1, 2, 0).cpu().numpy()


def _without_unseen(weights: Weights | None, seen: Tensor | None, y: Tensor) -> Weights | Tensor | None:
    """`y` may go on past `seen`, to the right and below."""
    if seen is None or seen.all():
        return weights
    kept = functional.pad(seen.float(), (0, y.shape[-1] - seen.shape[-1], 0, y.shape[-2] - seen.shape[-2]), value=1)
    return (lambda expected: kept * weights(expected)) if weights else kept.expand_as(y)
