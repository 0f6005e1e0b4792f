"""Errors that y = Ax + white noise does not describe, and real measurements have.

The solver is told one noise level that stands for all of the error, as `restore` tells it.
"""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from fire_train.config.operators import GaussianBlurOptions, JpegOptions
from fire_train.degradations import Degradation, build_degradation
from fire_train.degradations.photons import MEAN_LIGHT, with_photon_noise
from fire_train.physics import Convolution, Identity
from fire_train.problem import InverseProblem
from fire_train.rng import Rng

SHARE_OF_LEVEL = (0.3, 0.9)  # such an error harms more than white noise of its size, so it is told as more
KERNEL_ERROR_SIZE = 7


def with_model_error(kind: int, degradation: Degradation, x: Tensor, sigma: Tensor, rng: Rng) -> InverseProblem:
    """Masks, MRI and CT have none of these errors, and get white noise."""
    clean = degradation.at(noise=0.0)(x, rng)
    if not isinstance(clean.physics, Convolution | Identity) or degradation.options.photons:
        return degradation.at(noise=sigma)(x, rng)
    return MODEL_ERRORS[kind](replace(clean, sigma=sigma), sigma.view(-1, 1, 1, 1), rng.split("error"))


def _size(error: Tensor) -> Tensor:
    return error.square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-6)


def _with(clean: InverseProblem, error: Tensor, sigma: Tensor, rng: Rng) -> InverseProblem:
    """`error` at a share of the level, over a little white noise."""
    white = rng.split("white").normal(*error.shape[1:]) * rng.split("white share").between((0, 0.4), 1, 1, 1)
    return replace(clean, y=clean.y + sigma * (white + error / _size(error) * rng.between(SHARE_OF_LEVEL, 1, 1, 1)))


@cache
def _smoothing() -> Degradation:
    return build_degradation(GaussianBlurOptions.check({"sigma": [0.4, 1.1], "size": 7}))


@cache
def _compression() -> Degradation:
    return build_degradation(JpegOptions.check({"quality": [45, 95]}))


def _correlated_noise(clean: InverseProblem, sigma: Tensor, rng: Rng) -> InverseProblem:
    return _with(clean, _smoothing()(rng.split("noise").normal(*clean.y.shape[1:]), rng).y, sigma, rng)


def _kernel_error(clean: InverseProblem, sigma: Tensor, rng: Rng) -> InverseProblem:
    taps = rng.split("taps").normal(KERNEL_ERROR_SIZE, KERNEL_ERROR_SIZE)
    error = Convolution(taps - taps.mean((1, 2), keepdim=True), clean.y.shape[-2:]).A(clean.y)
    return _with(clean, error, sigma.minimum(0.2 * _size(error)), rng)


def _jpeg(clean: InverseProblem, sigma: Tensor, rng: Rng) -> InverseProblem:
    noisy = clean.y + 0.3 * sigma * rng.split("noise").normal(*clean.y.shape[1:])
    y = _compression()(noisy.expand(-1, 3, -1, -1), rng).y[:, : noisy.shape[1]]
    return replace(clean, y=y, sigma=(_size(y - clean.y) * rng.between((1, 1.5), 1, 1, 1)).flatten())


def _photon_noise(clean: InverseProblem, sigma: Tensor, rng: Rng) -> InverseProblem:
    exact = replace(clean, sigma=torch.zeros_like(sigma).flatten())
    return with_photon_noise(exact, clean.y, MEAN_LIGHT / sigma.square(), rng)


MODEL_ERRORS = (_correlated_noise, _kernel_error, _jpeg, _photon_noise)
