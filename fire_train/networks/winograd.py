"""3 x 3 convolutions in a quarter of the multiplications, by Winograd's F(4, 3) (Lavin and Gray 2016).

Each tile of 6 x 6 pixels is transformed into 36 values, each value has its own matrix product over the channels, and
the 36 results are transformed into 4 x 4 pixels. The transforms are sparse matrices, which also do the tiling and the
padding. `embedding_bag` multiplies by them, since it is PyTorch's quickest sparse product on a CPU.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fire_train.networks import onednn
from fire_train.networks.layout import needs_gradient, runs_eagerly_on_cpu, working_dtype

SIDE, STEP = 6, 4  # of a tile, and from one tile to the next
POINTS = np.array([0, 1, -1, 2, -2])  # and infinity
EVEN = slice(SIDE + 1, None, SIDE**2)  # the values at the points (1, 1), which count once in each pixel of their tile
LEAST_CHANNELS, LEAST_CHANNELS_WITH_GRADIENTS = 48, 24  # with fewer, the transforms cost more than they save
MOST_CHANNELS_IN_HALVES = 96


def _powers(count: int) -> np.ndarray:
    """The matrix that evaluates a polynomial with `count` coefficients at the points."""
    return np.vstack([np.vander(POINTS, count, increasing=True), np.eye(count)[-1]])


FOR_PIXELS, FOR_TAPS, FOR_RESULTS = np.linalg.inv(_powers(SIDE)).T.round(12), _powers(3), _powers(STEP)


@dataclass
class Sparse:
    """A sparse matrix of this `shape`, given by its entries, with `copies` of it along the diagonal."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    shape: tuple[int, int]
    copies: int = 1

    @cached_property
    def transposed(self) -> "Sparse":
        return Sparse(self.columns, self.rows, self.values, self.shape[::-1], self.copies)

    @cached_property
    def _by_row(self) -> list[Tensor]:
        order, firsts = self.rows.argsort(stable=True), self.shape[1] * np.arange(self.copies, dtype=np.int32)[:, None]
        columns, values = firsts + self.columns[order].astype(np.int32), self.values[order].astype(np.float32)
        counts = np.tile(np.bincount(self.rows, minlength=self.shape[0]), self.copies)
        starts = np.append(0, counts).cumsum(dtype=np.int32)
        return [torch.from_numpy(each) for each in (columns.ravel(), starts, np.tile(values, self.copies))]

    def __matmul__(self, x: Tensor) -> Tensor:
        columns, starts, values = self._by_row
        x = x.view(self.copies * self.shape[1], -1)
        return torch._embedding_bag_forward_only(x, columns, starts, False, 0, False, values, True)[0]  # weighted sums


class Tiling(NamedTuple):
    """A transform of images of this `size`: first `across` each row of pixels, and then `down`."""

    size: tuple[int, int, int]
    parts: int
    across: Sparse
    down: Sparse


def _along(matrix: np.ndarray, length: int, mirrored: bool) -> list[np.ndarray]:
    """The point, tile, pixel and value of each entry on one axis. `matrix` has a column for each pixel of a tile."""
    point, tile, place = np.broadcast_to(matrix[:, None], (SIDE, -(-length // STEP), matrix.shape[1])).nonzero()
    pixel = STEP * tile + place - (matrix.shape[1] - STEP) // 2
    if mirrored:
        pixel = np.where(pixel == length, max(length - 2, 0), np.where(pixel < 0, min(1, length - 1), pixel))
    return [each[(pixel >= 0) & (pixel < length)] for each in (point, tile, pixel, matrix[point, place])]


def _tiling(matrix: np.ndarray, size: tuple[int, int, int], parts: int, mirrored: bool) -> Tiling:
    """`across` leads to (image, row, point, tile), and `down` to (part, both points, row of tiles, tile)."""
    (batch, height, width), (high, wide) = size, (-(-length // STEP) for length in size[1:])
    point, tile, pixel, value = _along(matrix, width, mirrored)
    across = Sparse(point * wide + tile, pixel, value, (SIDE * wide, width), batch * height)

    point, tile, pixel, value = _along(matrix, height, mirrored)
    image, other, in_part = np.arange(batch)[:, None, None], np.arange(SIDE)[:, None], -(-batch * high // parts)
    part, row = np.divmod(image * high + tile, in_part)
    rows, columns = ((part * SIDE + point) * SIDE + other) * in_part + row, (image * height + pixel) * SIDE + other
    shape = parts * SIDE**2 * in_part, batch * height * SIDE
    return Tiling(size, parts, across, Sparse(rows.ravel(), columns.ravel(), np.tile(value, batch * SIDE), shape))


@lru_cache(maxsize=32)
def _tilings(size: tuple[int, int, int], parts: int, mirrored: bool) -> tuple[Tiling, Tiling]:
    return _tiling(FOR_PIXELS, size, parts, mirrored), _tiling(FOR_RESULTS, size, parts, False)


class _ToTiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tiling: Tiling) -> Tensor:
        ctx.tiling = tiling
        return (tiling.down @ (tiling.across @ x.contiguous())).view(tiling.parts * SIDE**2, -1, x.shape[3])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _FromTiles.apply(gradient, ctx.tiling, None), None


class _FromTiles(torch.autograd.Function):
    """The transpose of `_ToTiles`. A `bias` is written into the tiles, where it takes a sixteenth of the additions."""

    @staticmethod
    def forward(ctx: Any, tiles: Tensor, tiling: Tiling, bias: Tensor | None) -> Tensor:
        ctx.tiling, tiles = tiling, tiles.contiguous()
        if bias is not None:
            tiles[EVEN] += bias
        x = tiling.across.transposed @ (tiling.down.transposed @ tiles)
        return torch.ops.aten._unsafe_view(x, (*tiling.size, x.shape[1]))  # a plain view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor | None]:
        tiles = _ToTiles.apply(gradient, ctx.tiling)
        return tiles, None, tiles[EVEN].sum((0, 1)) if ctx.needs_input_grad[2] else None


def suits(x: Tensor, weight: Tensor) -> bool:
    """Only in fp32: the transforms would magnify bf16's rounding. Only x86 has the quick `embedding_bag`."""
    least = LEAST_CHANNELS_WITH_GRADIENTS if needs_gradient(x, weight) else LEAST_CHANNELS
    wide = weight.shape[2:] == (3, 3) and min(weight.shape[:2]) >= least
    return wide and runs_eagerly_on_cpu(x, weight) and working_dtype(x) == torch.float32 and onednn.is_available()


class Layer:
    """A convolution of NHWC images that are padded with zeros, or `mirrored`. It keeps its transformed filters."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, mirrored: bool = False) -> None:
        self.weight, self.bias, self.mirrored = weight, bias, mirrored
        self.filters: dict[int, Tensor] = {}

    def __call__(self, x: Tensor) -> Tensor:
        """Where the tiles outweigh the filters, each half of them has its own filters, and stays with its own core."""
        batch, height, width, channels = x.shape
        parts = 2 if channels <= MOST_CHANNELS_IN_HALVES and batch * height * width > 2 * STEP**2 * channels else 1
        if parts not in self.filters:
            with torch.inference_mode(False):  # which enables gradients: a later call may need them
                taps, matrix = self.weight.permute(2, 3, 1, 0), x.new_tensor(np.kron(FOR_TAPS, FOR_TAPS))
                self.filters[parts] = (matrix.repeat(parts, 1) @ taps.reshape(9, -1)).view(-1, *taps.shape[2:])
        inward, outward = _tilings((batch, height, width), parts, self.mirrored)
        return _FromTiles.apply(_ToTiles.apply(x, inward).bmm(self.filters[parts]), outward, self.bias)
