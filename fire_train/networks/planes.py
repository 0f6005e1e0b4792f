"""Images with neither 1 nor 3 channels meet a network one gray plane at a time.

Two channels are the real and imaginary parts of a complex image. They lie in [-1, 1], and are moved into [0, 1].
"""

from torch import Tensor


def to_planes(x: Tensor) -> Tensor:
    """(N, C, H, W) as (N * C, 1, H, W)."""
    return ((x + 1) / 2 if x.shape[1] == 2 else x).flatten(0, 1)[:, None]


def from_planes(planes: Tensor, channels: int) -> Tensor:
    x = planes.reshape(-1, channels, *planes.shape[-2:])
    return 2 * x - 1 if channels == 2 else x


def to_visible(x: Tensor) -> Tensor:
    """What is scored and shown: of a complex image its magnitude, and any other as it is."""
    return (x.square().sum(1, keepdim=True) + 1e-12).sqrt() if x.shape[1] == 2 else x
