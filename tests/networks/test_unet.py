import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import batch, degradation

from fire_train.config.networks import UNetOptions
from fire_train.networks.restorer import scratch_restorer
from fire_train.physics import Convolution
from fire_train.problem import INVERSE_SPREAD, InverseProblem
from fire_train.rng import Rng

OPTIONS = UNetOptions(width=4, blocks=[1, 1, 1], input="inverse")


@given(st.integers(1, 30), st.integers(1, 30), st.sampled_from([1, 3]))
def test_it_starts_as_the_inverse_at_any_size(height, width, channels):
    problem = degradation("gaussian_blur", noise=0.01)(
        batch(2, 30, 30)[:, :channels, :height, :width], Rng.of(0, [0, 1])
    )
    torch.testing.assert_close(scratch_restorer(OPTIONS, 0)(problem), problem.inverse())


def test_the_inverse_is_wieners_with_each_samples_noise():
    y, kernel = batch(2, 8, 8), np.array([[0.2, 0.5, 0.3]])
    problem = InverseProblem(
        y, Convolution(torch.tensor(kernel, dtype=torch.float32)[None], (8, 8)), torch.tensor([0.01, 0.05])
    )
    h = np.fft.fft2(np.roll(np.pad(kernel, ((0, 7), (0, 5))), -1, 1))
    for n, sigma in enumerate((0.01, 0.05)):
        lam = (INVERSE_SPREAD / sigma) ** 2
        expected = np.fft.ifft2((1 + lam) * h.conj() * np.fft.fft2(y[n].numpy()) / (1 + lam * abs(h) ** 2)).real
        assert problem.inverse()[n].numpy() == pytest.approx(expected, abs=1e-5)


def test_a_reduction_in_a_mixture_is_the_reduction_itself():
    x, rng = batch(1, 24, 36), Rng.of(0, [0])
    parts = [{"name": "downsample", "factor": 3}, {"name": "downsample", "factor": 4}, "gaussian_blur"]
    mixed, alone = (
        degradation("mixture", of=parts, weights=[1, 0, 0])(x, rng),
        degradation("downsample", factor=3)(x, rng),
    )
    torch.testing.assert_close(mixed.inverse(), alone.inverse())
    other = torch.randn(mixed.y.shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close((mixed.y * other).sum(), (x * mixed.physics.A_adjoint(other)).sum())
