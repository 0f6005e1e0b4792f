"""Photon noise, and the data term that suits it."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fire_train.problem import InverseProblem
from fire_train.rng import Rng

MEAN_LIGHT = 0.5  # of white: the brightness at which photon noise is reckoned as one level
EXACT_BELOW = 1e4  # photons; above it the first guess is right to within rounding


def poisson(rates: Tensor, rng: Rng) -> Tensor:
    """Counts with these means, by inverting the distribution: a Cornish-Fisher guess, then steps of one."""
    chance = rng.uniform(*rates.shape[1:])
    z = torch.special.ndtri(chance)
    counts = (rates + rates.sqrt() * z + (z.square() - 1) / 6).round().clamp_min(0)
    counts, moving = counts.contiguous(), torch.arange(counts.numel(), device=counts.device)
    for _ in range(4):
        count, rate, drawn = (each.flatten()[moving] for each in (counts, rates, chance))
        at_most, fewer = (torch.special.gammaincc((count + step).clamp_min(1e-30), rate) for step in (1, 0))
        correction = ((at_most < drawn).float() - ((fewer >= drawn) & (count > 0)).float()) * (rate < EXACT_BELOW)
        counts.view(-1)[moving] = count + correction
        if counts.is_cpu:  # few are left, but a GPU would make the host wait for their number
            moving = moving[correction != 0]
    return counts * (rates > 0)


def photon_weights(expected: Tensor, photons: Tensor | float, noise: Tensor | float, sigma: Tensor | float) -> Tensor:
    """sigma^2 over each value's variance, under photon noise and Gaussian `noise`. No value expects under one photon.

    Taken anew from each iterate, they make the fixed points those of the Poisson likelihood.
    """
    return sigma**2 / (noise**2 + expected.abs().clamp_min(1 / photons) / photons)


def total_noise(noise: Any, photons: Any) -> Any:
    """Gaussian and photon noise as one standard deviation."""
    return noise if photons is None else (noise**2 + MEAN_LIGHT / photons) ** 0.5


def with_photon_noise(problem: InverseProblem, clean: Tensor, photons: Tensor | float, rng: Rng) -> InverseProblem:
    """`clean` is Ax, and `photons` the count at white. A negative value gets the noise of its size."""
    rates = photons * clean.detach().abs()
    y = problem.y + clean.detach().sign() * (poisson(rates, rng.split("photons")) - rates) / photons
    noise = (y.new_zeros(len(y)) + problem.sigma).view(-1, *[1] * (y.ndim - 1))
    sigma = total_noise(noise, photons)
    weights = partial(photon_weights, photons=photons, noise=noise, sigma=sigma)
    return replace(problem, y=y, sigma=sigma.flatten(), weights=weights)
