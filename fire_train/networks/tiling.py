"""Work on a large image, one overlapping tile at a time, so that its memory does not grow with the image."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from torch import Tensor

LARGEST_WHOLE_IMAGE = 1 << 21  # pixels; the same on every machine, so that a score does not depend on its memory
TILE, MARGIN = 1024, 64  # multiples of every network's stride and window


class Span(NamedTuple):
    """Along one axis: what a tile reads, what is kept of its output, and where that goes."""

    read: slice
    kept: slice
    into: slice


Tile = tuple[Span, Span]


def tiled(network: Callable[..., Tensor], image: Tensor, side: Sequence[Tensor], scale: int) -> Tensor:
    """`network(image, *side)`, in tiles if the image is large."""
    if image.shape[-2] * image.shape[-1] <= LARGEST_WHOLE_IMAGE:
        return network(image, *side)
    return in_tiles(network, image, side, scale, tiles_of(image.shape[-2:], scale, TILE, MARGIN, MARGIN))


def tiles_of(size: Sequence[int], scale: int, most: int, margin: int, stride: int) -> list[Tile]:
    """The fewest tiles that are at most `most` pixels apart, all of about one size, at multiples of `stride`."""
    rows, columns = (spans_of(length, scale, most, margin, stride) for length in size)
    return list(product(rows, columns))


def in_tiles(
    work: Callable[..., Tensor], image: Tensor, side: Sequence[Tensor], scale: int, tiles: Sequence[Tile]
) -> Tensor:
    """Each tile is given a margin of its surroundings, which is then thrown away."""
    result = image.new_empty(*image.shape[:2], *(length * scale for length in image.shape[-2:]))
    for rows, columns in tiles:
        parts = (tensor[..., rows.read, columns.read] if tensor.ndim == 4 else tensor for tensor in (image, *side))
        result[..., rows.into, columns.into] = work(*parts)[..., rows.kept, columns.kept]
    return result


def spans_of(length: int, scale: int, most: int, margin: int, stride: int) -> list[Span]:
    inner = max(length - 2 * margin, 1)  # at the image's own edges nothing is thrown away
    apart = stride * math.ceil(inner / math.ceil(inner / most) / stride)
    spans = []
    for first in range(0, inner, apart):
        start, end = first + margin if first else 0, first + margin + apart if first + apart < inner else length
        kept = slice((start - first) * scale, (end - first) * scale)
        spans.append(Span(slice(first, end + margin), kept, slice(start * scale, end * scale)))
    return spans
