"""A residual U-Net made of dense 3x3 convolutions, which is the work that a CPU does fastest."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fire_train.networks.layout import embedded

NOISE_GAIN = 10.0  # brings the noise levels in use, up to 0.1, to the size of the image's values


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = _convolution(width, width), _convolution(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(functional.silu(self.first(x)))


class Level(nn.Module):
    """Blocks, then all coarser levels, then blocks again. The coarsest level has only the first blocks."""

    def __init__(self, width: int, blocks: Sequence[int]) -> None:
        super().__init__()
        self.encode = nn.Sequential(*(Block(width) for _ in range(blocks[0])))
        self.coarser = self.decode = None
        if blocks[1:]:
            self.coarser = nn.Sequential(
                nn.Conv2d(width, 2 * width, 2, stride=2),
                Level(2 * width, blocks[1:]),
                nn.Conv2d(2 * width, 4 * width, 1),
                nn.PixelShuffle(2),
            )
            self.decode = nn.Sequential(*(Block(width) for _ in range(blocks[0])))

    def forward(self, x: Tensor) -> Tensor:
        x = self.encode(x)
        return self.decode(x + self.coarser(x)) if self.coarser and self.decode else x


class UNet(nn.Module):
    """It starts at half resolution, is told the noise level, and adds its output to the image."""

    def __init__(self, width: int, blocks: Sequence[int]) -> None:
        super().__init__()
        self.stride = 2 ** len(blocks)
        self.head, self.body, self.tail = _convolution(16, width), Level(width, blocks), _convolution(width, 12)
        self.to(memory_format=torch.channels_last)

    def init_for_training(self) -> None:
        """Start as the identity."""
        for parameter in self.tail.parameters():
            nn.init.zeros_(parameter)

    def forward(self, image: Tensor, noise: Tensor) -> Tensor:
        height, width = image.shape[-2:]
        level = (NOISE_GAIN * noise).view(-1, 1, 1, 1).expand(-1, 1, height, width)
        x = torch.cat([image - 0.5, level], 1)
        x = functional.pad(x, (0, -width % self.stride, 0, -height % self.stride), "replicate")
        x = embedded(self.head, functional.pixel_unshuffle(x, 2).contiguous(memory_format=torch.channels_last))
        return image + functional.pixel_shuffle(self.tail(self.body(x)), 2)[..., :height, :width]
