"""A small U-Net for use inside a solver: at each call it also sees what it made of the image at the last one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fire_train.networks.layout import pad_to_multiple
from fire_train.networks.unet import Level

USUAL_LEVEL, LEAST_LEVEL = 0.05, 0.002
IMAGE_GAIN, CHANGE_GAIN = 4.0, 10.0  # they bring the inputs to about the size of 1


class MemoryUNet(nn.Module):
    """It starts at half resolution, is told the noise level, and adds its output to the image.

    Its activation is ReLU: with a smooth one, so small a network stays nearly linear for thousands of steps.
    """

    def __init__(self, width: int, blocks: Sequence[int]) -> None:
        super().__init__()
        self.stride = 2 ** len(blocks)
        self.head, self.recall = nn.Conv2d(25, width, 3, padding=1), nn.Conv2d(width, width, 1, bias=False)
        self.body, self.tail = Level(width, blocks, torch.relu_), nn.Conv2d(width, 12, 3, padding=1)
        self.to(memory_format=torch.channels_last)

    def init_for_training(self) -> None:
        """Start as the identity, with nothing recalled."""
        for parameter in (*self.tail.parameters(), self.recall.weight):
            nn.init.zeros_(parameter)

    def forward(self, image: Tensor, noise: Tensor, memory: list[Tensor] | None = None) -> Tensor:
        """`memory` is empty at a solve's first call. The call leaves its result and its last features there."""
        height, width = image.shape[-2:]
        level = (noise.clamp_min(LEAST_LEVEL) / USUAL_LEVEL).view(-1, 1, 1, 1)
        change = image - memory[0] if memory else torch.zeros_like(image)  # what the data step has put right
        x = torch.cat([IMAGE_GAIN * (image - 0.5), CHANGE_GAIN * change], 1)
        x = functional.pixel_unshuffle(pad_to_multiple(x, self.stride), 2)
        x = torch.cat([x, level.log().expand(-1, 1, *x.shape[-2:])], 1)
        x = self.head(x.contiguous(memory_format=torch.channels_last))
        features = self.body(x + self.recall(memory[1]) if memory else x)
        correction = functional.pixel_shuffle(self.tail(features), 2)[..., :height, :width]
        result = image + 2 * USUAL_LEVEL * level.sqrt() * correction
        if memory is not None:
            memory[:] = result, features
        return result
