"""Several degradations, of which each sample gets one."""

from itertools import accumulate

import torch
from torch import Tensor

from fire_train.config.operators import MixtureOptions
from fire_train.degradations.base import Degradation
from fire_train.physics import Choice, Convolution, Padded
from fire_train.registry import DEGRADATIONS
from fire_train.rng import Rng


@DEGRADATIONS.register(MixtureOptions)
class Mixture(Degradation):
    """The mixture's own noise comes on top of a part's."""

    def __init__(self, options: MixtureOptions) -> None:
        super().__init__(options)
        self.parts: list[Degradation] = [DEGRADATIONS.build(part) for part in options.of]
        weights = options.weights or [1.0] * len(options.of)
        self.edges = [total / sum(weights) for total in accumulate(weights[:-1])]

    def chosen(self, rng: Rng) -> Tensor:
        draw = rng.split("part").uniform()
        return sum((draw >= edge for edge in self.edges), torch.zeros_like(draw, dtype=torch.int64))

    def operator(self, x: Tensor, rng: Rng) -> Choice:
        operators = [part.at(self.strength).operator(x, rng.split(n)) for n, part in enumerate(self.parts)]
        if not self.options.one_size:
            operators = [Padded(h) if isinstance(h, Convolution) and h.factor > 1 else h for h in operators]
        return Choice(operators, self.chosen(rng))

    def noise_level(self, rng: Rng) -> Tensor:
        if not any(part.options.noise[1] for part in self.parts):
            return super().noise_level(rng)
        levels = torch.stack([part.noise_level(rng.split(n)) for n, part in enumerate(self.parts)], 1)
        return torch.hypot(super().noise_level(rng), levels.gather(1, self.chosen(rng)[:, None])[:, 0])
