"""Parallel-beam CT from few views: deepinv's `Tomography`, of norm 1, as a sparse matrix.

The data step applies it hundreds of times, and the matrix is far quicker than turning the image for each view.
"""

import math
import warnings
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fft import irfft, rfft

from fire_train.config.operators import CtOptions
from fire_train.degradations.base import Degradation
from fire_train.errors import FireTrainError
from fire_train.physics import Physics
from fire_train.registry import DEGRADATIONS
from fire_train.rng import Rng

MOST_PIXEL_VIEWS = 200_000_000  # the matrix and its transpose take about 35 bytes for each


class _Product(torch.autograd.Function):
    """torch would transpose the sparse matrix at each backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, matrix: Tensor, transpose: Tensor) -> Tensor:
        context.matrices = transpose, matrix
        return torch.stack([matrix @ plane for plane in x.flatten(0, 1).flatten(1)]).unflatten(0, x.shape[:2])

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return _Product.apply(gradients[0], *context.matrices), None, None


class Radon(Physics):
    """y is (N, C, detectors, angles). An image that is not square is extended with zeros, to the right or below."""

    gives_pictures = False
    tolerance = 2e-3

    def __init__(self, height: int, width: int, angles: int, device: torch.device) -> None:
        self.size, self.angles = (height, width), angles
        matrix = _projections(height, width, angles)
        x = np.ones(height * width, np.float32)
        for _ in range(20):  # the power method
            x = matrix.T @ (matrix @ (x / np.linalg.norm(x)))
        self.norm = float(np.linalg.norm(x)) ** 0.5
        with warnings.catch_warnings(action="ignore"):  # torch calls its sparse matrices a beta
            self.matrices = [
                torch.sparse_csr_tensor(m.indptr, m.indices, m.data / self.norm, m.shape, device=device)
                for m in (matrix, matrix.T.tocsr())
            ]

    def A(self, x: Tensor) -> Tensor:
        return _Product.apply(x.flatten(2), *self.matrices).unflatten(2, (self.angles, -1)).mT

    def A_adjoint(self, y: Tensor) -> Tensor:
        return _Product.apply(y.mT.flatten(2), *reversed(self.matrices)).unflatten(2, self.size)

    def estimate(self, y: Tensor) -> Tensor:
        """Filtered back-projection, with the ramp filter of Kak and Slaney."""
        length = 2 * y.shape[2]
        distance = torch.fft.fftfreq(length, 1 / length, device=y.device).abs().round()
        taps = torch.where(distance == 0, 0.25, -(distance % 2) / (math.pi * distance.clamp_min(1)).square())
        filtered = irfft(rfft(y, length, 2) * rfft(taps).real[:, None], length, 2)[:, :, : y.shape[2]]
        return self.A_adjoint(filtered) * (math.pi / self.angles * self.norm**2)


def _projections(height: int, width: int, angles: int) -> Any:
    """Row (angle, detector) sums the image along that ray, sampled bilinearly at steps of one pixel."""
    from scipy import sparse

    side = max(height, width)
    count = math.ceil(math.sqrt(2) * side)
    centre = (count - 1) / 2 - (count // 2 - side // 2)
    along, across = (np.mgrid[:count, :count] - (count - 1) / 2).astype(np.float32)
    detectors, views = np.broadcast_to(np.arange(count, dtype=np.int32), (count, count)), []
    for angle in np.arange(angles) * math.pi / angles:
        cos, sin = math.cos(angle), math.sin(angle)
        down, right = centre + cos * along - sin * across, centre + sin * along + cos * across
        near = (down > -1) & (down < height) & (right > -1) & (right < width)
        rows, columns = down[near], right[near]
        row = np.floor(rows) + np.array([[0], [0], [1], [1]], np.float32)
        column = np.floor(columns) + np.array([[0], [1], [0], [1]], np.float32)
        weights = (1 - abs(rows - row)) * (1 - abs(columns - column))
        kept = (row >= 0) & (row < height) & (column >= 0) & (column < width) & (weights > 0)
        pixels = row[kept].astype(np.int32) * width + column[kept].astype(np.int32)
        rays = np.broadcast_to(detectors[near], kept.shape)[kept]
        views.append(sparse.csr_matrix((weights[kept], (rays, pixels)), (count, height * width)))
    return sparse.vstack(views, "csr")


_radon = lru_cache(maxsize=3)(Radon)


@DEGRADATIONS.register(CtOptions)
class Ct(Degradation):
    def operator(self, x: Tensor, rng: Rng) -> Radon:
        height, width = x.shape[-2:]
        if height * width * self.options.angles > MOST_PIXEL_VIEWS:
            raise FireTrainError(
                f"CT of {width}x{height} pixels from {self.options.angles} angles is over the limit of "
                f"{MOST_PIXEL_VIEWS:,} for pixels times angles. Use smaller images or fewer angles."
            )
        return _radon(height, width, self.options.angles, x.device)
