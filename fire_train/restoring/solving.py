"""One measurement to one image. A large one is solved in overlapping tiles, each a problem of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fire_train.errors import FireTrainError
from fire_train.images.tensors import to_batch
from fire_train.methods import Plan
from fire_train.networks.tiling import MARGIN, Tile, in_tiles, tiles_of
from fire_train.physics import Convolution, Identity, Mask
from fire_train.problem import InverseProblem, has_diverged
from fire_train.restoring.borders import STRIDE, continued
from fire_train.restoring.measurements import Measurement
from fire_train.restoring.photons import Light
from fire_train.rng import Rng

LEAST_OUTLIER = 0.02


@dataclass(frozen=True)
class Solver:
    """What is the same for every plane. With `wraps`, a blur is circular."""

    rng: Rng
    tile: int
    wraps: bool

    def tiles(self, measurement: Measurement) -> list[Tile]:
        """Half the margin would save 8% of the time, but a motion blur then rings at the seams."""
        (height, width), factor, kernel = measurement.pixels.shape[:2], measurement.factor, measurement.kernel
        margin = MARGIN if kernel is None else -(-(MARGIN + max(kernel.shape) // 2) // factor)
        whole = measurement.physics or height * width * factor**2 <= (self.tile + MARGIN) ** 2
        most = max(height, width) if whole else max(self.tile // (STRIDE * factor), 1) * STRIDE
        return tiles_of((height, width), factor, most, margin, STRIDE)

    @torch.no_grad()
    def __call__(
        self, measurement: Measurement, plan: Plan, light: Light | None, advance: Callable[[], None]
    ) -> np.ndarray:
        """H x W x C. `light` is for photon noise, and `advance` is called as each iteration ends."""
        device, factor, tiles = self.rng.keys.device, measurement.factor, self.tiles(measurement)
        y, kernels = torch.from_numpy(measurement.pixels).to(device).permute(2, 0, 1)[None], None  # not copied
        marks = {
            name: to_batch([mark], device)
            for name in ("seen", "clipped")
            if (mark := getattr(measurement, name)) is not None
        }
        if "seen" in marks:
            y = Mask(marks["seen"]).estimate(y)  # filled as a whole: a hole may cover a tile
        if measurement.kernel is not None:
            kernels = torch.from_numpy(measurement.kernel.astype(np.float32))[None].to(device)

        def posed(part: Tensor, seen: Tensor | None = None, clipped: Tensor | None = None) -> InverseProblem:
            noise = plan.cell.noise
            if kernels is None and seen is not None:
                return InverseProblem(part * seen, measurement.physics or Mask(seen), noise, x0=part)
            if kernels is None:
                return InverseProblem(part, measurement.physics or Identity(), noise)
            if self.wraps and len(tiles) == 1:
                physics = Convolution(kernels, [factor * length for length in part.shape[-2:]], factor)
            else:
                part, physics = continued(part, kernels, factor, noise)
            problem = InverseProblem(part, physics, noise)
            if measurement.whitening is not None and not light and takes_any_data_term(plan):
                problem = _whitened(problem, kernels, torch.from_numpy(measurement.whitening).to(kernels)[None])
            return replace(problem, weights=_weights(problem.y, seen, clipped, kernels.shape[1:], noise))

        def solve(part: Tensor, *own: Tensor) -> Tensor:
            problem = posed(part.contiguous(), **dict(zip(marks, own, strict=True)))
            for step in plan.steps(light.posed(problem) if light else problem, self.rng):  # one H, so no seam shows
                result = plan.result(step)[..., : factor * part.shape[-2], : factor * part.shape[-1]]
                advance()
            if has_diverged(result / part.abs().amax().clamp_min(1)).any():
                raise FireTrainError(
                    "The solver has diverged. Run `fire-train tune` for this problem, or lower solver.gamma."
                )
            return light.image(result) if light else result

        image = in_tiles(solve, y, list(marks.values()), factor, tiles)
        return image[0].permute(1, 2, 0).cpu().numpy()


def takes_any_data_term(plan: Plan) -> bool:
    """Whether the solver meets the operator only in its data step."""
    return plan.solver == "fire" and not any(prior.is_conditioned for prior in plan.priors)


def _whitened(problem: InverseProblem, kernels: Tensor, taps: Tensor) -> InverseProblem:
    """The measurement and the kernel through one filter. Correlated noise leaves the finest detail nearly clean."""
    size, reach = problem.y.shape[-2:], len(taps[0]) - 1
    both = functional.conv2d(kernels[None], taps.flip(1, 2)[None], padding=reach)[0]
    return InverseProblem(Convolution(taps, size).A(problem.y), Convolution(both, size), problem.sigma, problem.start())


def _weights(
    y: Tensor, seen: Tensor | None, clipped: Tensor | None, kernel: Sequence[int], noise: float
) -> Callable[[Tensor], Tensor] | None:
    """How much each value of a blurred `y` counts. It may go on past the marks, to the right and below.

    A clipped value says only that the light is no less. A lamp may be far brighter than a prior can draw, so the values
    around it count the less, the worse they fit (Cho, Wang and Lee 2011). Otherwise it would ring.
    """

    def extended(mark: Tensor) -> Tensor:
        return functional.pad(mark.float(), (0, y.shape[-1] - mark.shape[-1], 0, y.shape[-2] - mark.shape[-2]))

    kept = torch.ones_like(y) if seen is None else 1 - extended(~seen).expand_as(y)
    if clipped is None or not clipped.any():
        return None if kept.all() else lambda expected: kept
    cut = extended(clipped)
    window = np.ones((kernel[0] | 1, kernel[1] | 1), np.uint8)
    near = torch.from_numpy(np.stack([cv2.dilate(plane, window) for plane in cut[0].byte().cpu().numpy()])).to(y)
    near /= max(LEAST_OUTLIER, 4 * noise) ** 2
    return lambda expected: kept * (1 - cut * (expected >= y)) / (1 + near * (expected - y).square())
