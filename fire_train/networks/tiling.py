"""Work on a large image, one overlapping tile at a time, so that its memory does not grow with the image."""

from collections.abc import Callable, Sequence

from torch import Tensor

LARGEST_WHOLE_IMAGE = 1 << 21  # pixels; the same on every machine, so that a score does not depend on its memory
TILE, MARGIN = 1024, 64  # multiples of every network's stride and window


def tiled(network: Callable[..., Tensor], image: Tensor, side: Sequence[Tensor], scale: int) -> Tensor:
    """`network(image, *side)`, in tiles if the image is large."""
    if image.shape[-2] * image.shape[-1] <= LARGEST_WHOLE_IMAGE:
        return network(image, *side)
    return in_tiles(network, image, side, scale, TILE, MARGIN)


def in_tiles(
    work: Callable[..., Tensor], image: Tensor, side: Sequence[Tensor], scale: int, tile: int, margin: int
) -> Tensor:
    """Each tile is given a margin of its surroundings, which is then thrown away."""
    height, width = image.shape[-2:]
    result = image.new_empty(*image.shape[:2], height * scale, width * scale)
    for rows, kept_rows, into_rows in _spans(height, scale, tile, margin):
        for columns, kept_columns, into_columns in _spans(width, scale, tile, margin):
            parts = (tensor[..., rows, columns] if tensor.ndim == 4 else tensor for tensor in (image, *side))
            result[..., into_rows, into_columns] = work(*parts)[..., kept_rows, kept_columns]
    return result


def _spans(length: int, scale: int, tile: int, margin: int) -> list[tuple[slice, slice, slice]]:
    """Along one axis: what a tile reads, what is kept of its output, and where that goes."""
    spans = []
    for start in range(0, length, tile):
        first, end = max(start - margin, 0), min(start + tile, length)
        kept = slice((start - first) * scale, (end - first) * scale)
        spans.append((slice(first, end + margin), kept, slice(start * scale, end * scale)))
    return spans
