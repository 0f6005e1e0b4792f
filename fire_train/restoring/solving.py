"""One measurement to one image. A large one is solved in overlapping tiles, each a problem of its own."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fire_train.config.degradations import DownsampleOptions
from fire_train.degradations import build_degradation
from fire_train.degradations.blurs import Blur
from fire_train.degradations.mask_files import MaskFile
from fire_train.errors import FireTrainError
from fire_train.methods import Plan
from fire_train.networks.tiling import MARGIN, in_tiles
from fire_train.physics import Convolution, Mask
from fire_train.problem import InverseProblem, has_diverged
from fire_train.restoring.borders import continued
from fire_train.rng import Rng


def for_real_images(plan: Plan) -> Plan:
    """Other programs reduce an image on MATLAB's grid, which keeps its centre in place. The benchmark's does not."""
    options = plan.degradation.options
    if len(getattr(options, "values", [])) > 1:
        raise FireTrainError(
            f"{plan.problem.kernel} holds {len(options.values)} kernels. Give the one that blurred it."
        )
    if isinstance(options, DownsampleOptions):
        return replace(plan, degradation=build_degradation(options.model_copy(update={"resize": "matlab"})))
    return plan


@torch.no_grad()
def solve_image(y: Tensor, plan: Plan, wraps: bool, tile: int, rng: Rng, advance: Callable[..., None]) -> Tensor:
    """`y` is (1, C, H, W). `advance` is called as iterations end, with the number of them that there are."""
    measured, noise, factor = plan.degradation, plan.problem.noise, plan.degradation.options.downscale
    if isinstance(measured, Blur):
        kernels, side = measured.normalised_kernels(rng), []
        margin = -(-(MARGIN + max(kernels.shape[-2:]) // 2) // (8 * factor)) * 8
    else:
        assert isinstance(measured, MaskFile)
        mask = measured.operator(y, rng)
        y, side, margin = mask.estimate(y), [mask.observed], MARGIN  # filled as a whole: a hole may cover a tile
    tile = max(tile // (8 * factor), 1) * 8
    whole = y.shape[-2] * y.shape[-1] <= 2 * tile**2
    tiles = 1 if whole else -(-y.shape[-2] // tile) * -(-y.shape[-1] // tile)

    def solve(part: Tensor, observed: Tensor | None = None) -> Tensor:
        height, width = (factor * length for length in part.shape[-2:])
        if observed is not None:
            problem = InverseProblem(part * observed, Mask(observed), noise, x0=part)
        elif wraps and whole:
            problem = InverseProblem(part, Convolution(kernels, (height, width), factor), noise)
        else:
            problem = InverseProblem(*continued(part, kernels, factor, noise), noise)
        for step in plan.steps(problem, rng):  # all tiles draw the same H, so that no seam shows
            result = plan.result(step)[..., :height, :width]
            advance(total=tiles * plan.iterations)
        if has_diverged(result).any():
            raise FireTrainError(
                "The solver has diverged. Run `fire-train tune` for this problem, or lower solver.gamma."
            )
        return result

    return solve(y, *side) if whole else in_tiles(solve, y, side, factor, tile, margin)
