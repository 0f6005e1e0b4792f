"""Masks. 1 is observed and 0 is a hole."""

import math

import torch
from torch import Tensor

from fire_train.config.operators import BrushMaskOptions, DemosaicOptions, PixelMaskOptions
from fire_train.degradations.base import Degradation
from fire_train.physics import Mask
from fire_train.registry import DEGRADATIONS
from fire_train.rng import Rng

PARTS_PER_STROKE = 4
VALUES_PER_PASS = 2**24


@DEGRADATIONS.register(PixelMaskOptions)
class PixelMask(Degradation):
    def operator(self, x: Tensor, rng: Rng) -> Mask:
        lost = self.stronger(rng.split("p").between(self.options.p, 1, 1, 1))
        return Mask(rng.split("pixels").uniform(1, *x.shape[-2:]) >= lost)


@DEGRADATIONS.register(DemosaicOptions)
class Demosaic(Degradation):
    """deepinv's Bayer pattern: blue and green in the first row, green and red in the second."""

    def operator(self, x: Tensor, rng: Rng) -> Mask:
        rows, columns = (torch.arange(side, device=x.device) % 2 for side in x.shape[-2:])
        colour = 2 - rows[:, None] - columns
        return Mask((colour == torch.arange(3, device=x.device)[:, None, None]).expand(len(x), -1, -1, -1))


@DEGRADATIONS.register(BrushMaskOptions)
class BrushMask(Degradation):
    """Strokes of a round brush. Each starts anywhere in the image and zigzags on."""

    def operator(self, x: Tensor, rng: Rng) -> Mask:
        (height, width), (fewest, most) = x.shape[-2:], self.options.strokes
        side, shape = min(height, width), (most, PARTS_PER_STROKE)
        drawn = torch.arange(most, device=x.device) < fewest + rng.split("count").below(most - fewest + 1, 1)
        radius = (self.stronger(rng.split("width").between(self.options.width, most)).detach() * side / 2).clamp_min(
            0.5
        )
        reach = torch.where(drawn, radius.square(), -1).repeat_interleave(PARTS_PER_STROKE, 1)
        length = rng.split("length").between(self.options.length, *shape) * side
        angle = rng.split("angle").between((0, math.tau), *shape)
        down, right = length * angle.sin(), length * angle.cos()
        top = rng.split("row").between((0, height - 1), most, 1) + down.cumsum(2) - down
        left = rng.split("column").between((0, width - 1), most, 1) + right.cumsum(2) - right

        rows, columns = torch.arange(height, device=x.device)[:, None], torch.arange(width, device=x.device)
        segments = torch.stack([part.flatten(1) for part in (top, left, down, right, reach)])[..., None, None]
        holes = torch.zeros(len(x), 1, height, width, dtype=torch.bool, device=x.device)
        for top, left, down, right, reach in segments.split(max(1, VALUES_PER_PASS // holes.numel()), dim=2):
            dy, dx, squared = rows - top, columns - left, (down.square() + right.square()).clamp_min(1e-6)
            along = (dy * (down / squared) + dx * (right / squared)).clamp_(0, 1)
            distance = torch.addcmul(dy, along, -down).square_() + torch.addcmul(dx, along, -right).square_()
            holes |= (distance <= reach).any(1, keepdim=True)
        return Mask(~holes)
