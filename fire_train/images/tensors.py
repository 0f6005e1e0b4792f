"""Between pictures, which are (H, W, C) arrays, and the tensors that everything else works on."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def to_batch(pictures: Sequence[np.ndarray], device: torch.device | str = "cpu") -> Tensor:
    return torch.from_numpy(np.stack(pictures)).to(device).permute(0, 3, 1, 2).contiguous()


def as_rgb(images: Tensor) -> Tensor:
    return images.repeat(1, 3, 1, 1) if images.shape[1] == 1 else images


def to_picture(image: Tensor) -> np.ndarray:
    """One (C, H, W) image, clamped for showing or saving."""
    return image.detach().nan_to_num().clamp(0, 1).permute(1, 2, 0).cpu().numpy()


def detail(pixels: np.ndarray) -> float:
    """How much neighbouring pixels differ."""
    return sum(float(np.abs(np.diff(pixels[::2, ::2].astype(np.float32), axis=axis)).sum()) for axis in (0, 1))
