"""A small U-Net for use inside a solver: at each call it also sees what it made of the image at the last one."""

from collections.abc import Sequence
from itertools import chain, pairwise

import torch
from torch import Tensor, nn

from fire_train.networks.layout import embedded, pad_to_multiple
from fire_train.networks.tiling import spans_of
from fire_train.networks.turning import Kept, TurningConv

USUAL_LEVEL, LEAST_LEVEL = 0.05, 0.002
IMAGE_GAIN, CHANGE_GAIN = 4.0, 10.0  # they bring the inputs to about the size of 1
BAND_VALUES, LEAST_BAND_ROWS = 3 << 19, 16  # a band of rows stays in the cache from one layer to the next
LEAST_BANDED_WORK = (24 * 128) ** 2  # squared channels times pixels; with less, a whole batch at once is quicker


class Block(nn.Module):
    """With a smooth activation in place of ReLU, so small a network stays nearly linear for thousands of steps."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = TurningConv(width, 2 * width, 3), TurningConv(2 * width, width, 1)

    def forward(self, x: Tensor, kept: Kept) -> Tensor:
        """It may write its result into `x`. Each image of a batch gets what it would get alone."""
        _, channels, height, width = x.shape
        if not self.first.is_fused(x, self.second.weight) or channels**2 * height * width < LEAST_BANDED_WORK:
            return self.second(self.first(x, kept, relu=True), kept, plus=x)
        rows = max(BAND_VALUES // (channels * width), LEAST_BAND_ROWS)
        first, bands = self.first.rectified(kept), spans_of(height, 1, rows, margin=1, stride=1)
        for image in x.split(1):
            hidden = (first(image[:, :, band.read])[:, :, band.kept] for band in bands)
            # A band is written only after the next one has read its last row.
            for band, (own, _) in zip(bands, pairwise(chain(hidden, [image])), strict=True):
                image[:, :, band.into] += self.second(own, kept)
        return x


class Level(nn.Module):
    """Blocks, then all coarser levels, then blocks again. The coarsest level has only the first blocks."""

    def __init__(self, width: int, blocks: Sequence[int]) -> None:
        super().__init__()
        self.encode = nn.ModuleList(Block(width) for _ in range(blocks[0]))
        self.coarser = Level(2 * width, blocks[1:]) if blocks[1:] else None
        if self.coarser:
            self.down, self.up = TurningConv(width, 2 * width, 2), TurningConv(2 * width, width, 2, enlarges=True)
            self.decode = nn.ModuleList(Block(width) for _ in range(blocks[0]))

    def forward(self, x: Tensor, kept: Kept) -> Tensor:
        for block in self.encode:
            x = block(x, kept)
        if self.coarser:
            x = self.up(self.coarser(self.down(x, kept), kept), kept, plus=x)
            for block in self.decode:
                x = block(x, kept)
        return x


class MemoryUNet(nn.Module):
    """It starts at full resolution, is told the noise level, and adds its output to the image."""

    supports_int8 = True

    def __init__(self, width: int, blocks: Sequence[int]) -> None:
        super().__init__()
        self.stride = 2 ** (len(blocks) - 1)
        self.head, self.recall = TurningConv(7, width, 3, pixels="in"), TurningConv(width, width, 1)
        self.body, self.tail = Level(width, blocks), TurningConv(width, 3, 3, pixels="out")

    def init_for_training(self) -> None:
        """Start as the identity, with nothing recalled."""
        for parameter in (*self.tail.parameters(), *self.recall.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, image: Tensor, noise: Tensor, memory: Kept | None = None) -> Tensor:
        """`memory` is empty at a solve's first call. The call leaves its result and its last features there."""
        memory, (height, width) = {} if memory is None else memory, image.shape[-2:]
        level = (noise.clamp_min(LEAST_LEVEL) / USUAL_LEVEL).view(-1, 1, 1, 1)
        change = image - memory.get("result", image)  # what the data step has put right
        x = torch.cat([IMAGE_GAIN * (image - 0.5), CHANGE_GAIN * change, level.log().expand(-1, 1, height, width)], 1)
        x = embedded(self.head, pad_to_multiple(x, self.stride).contiguous(memory_format=torch.channels_last), memory)
        if "features" in memory:
            x = self.recall(memory.pop("features"), memory, plus=x)
        memory["features"] = self.body(x, memory)
        correction = self.tail(memory["features"], memory)[..., :height, :width]
        memory["result"] = image + 2 * USUAL_LEVEL * level.sqrt() * correction
        return memory["result"]
