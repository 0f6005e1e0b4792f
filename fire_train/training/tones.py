"""Other brightnesses for a patch.

`restore` rescales a picture, and under photon noise shows the prior its square root. A prior that has seen its
specimens on only one shade of ground takes any other shade for specimens, and draws them there.
"""

import torch
from torch import Tensor

from fire_train.rng import Rng

LEAST_GAIN, MOST_GAIN = 0.5, 8.0


def with_other_tones(x: Tensor, rng: Rng, share: float) -> Tensor:
    """This share of the patches lose some of their ground, get a gain that clips nothing, and a power from 1/2 to 1."""
    chosen, ground, gain, power = rng.uniform(4, 1, 1, 1).unbind(1)
    light = x.clamp_min(0)
    light = light - ground.square() * light.amin((1, 2, 3), keepdim=True)
    most = light.amax((1, 2, 3), keepdim=True).reciprocal().clamp(1, MOST_GAIN)
    toned = (light * LEAST_GAIN * (most / LEAST_GAIN) ** gain) ** (0.5 + 0.5 * power)
    return torch.where(chosen < share, toned, x)
