import deepinv
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from support import batch, degradation
from torch.testing import assert_close

from fire_train.physics import Choice, Convolution, Identity, Mask, Physics, iterative_prox


def operators(height, width, factor, kernel_size, seed):
    generator = torch.Generator().manual_seed(seed)
    kernels = torch.rand(2, kernel_size, kernel_size + 1, generator=generator)
    kernels /= kernels.sum((1, 2), keepdim=True)
    size = (height * factor, width * factor)
    mask = Mask(torch.rand(2, 1, *size, generator=generator) > 0.5)
    mixed = Choice([mask, Convolution(kernels, size)], torch.tensor([1, 0]))
    return [Physics(), Identity(), mask, Convolution(kernels, size, factor), mixed], torch.rand(
        2, 3, *size, generator=generator
    )


SHAPES = (st.integers(1, 9), st.integers(1, 9), st.integers(1, 4), st.integers(1, 12), st.integers(0, 99))


@given(*SHAPES)
def test_adjoints(height, width, factor, kernel_size, seed):
    all_physics, x = operators(height, width, factor, kernel_size, seed)
    for physics in all_physics:
        y = physics.A(x.flip(1)).cos()
        assert_close((physics.A(x) * y).sum(), (x * physics.A_adjoint(y)).sum(), rtol=1e-4, atol=1e-4)


@given(*SHAPES, st.sampled_from([0.01, 1, 400]))
def test_the_prox_zeroes_its_objectives_gradient(height, width, factor, kernel_size, seed, lam):
    all_physics, z = operators(height, width, factor, kernel_size, seed)
    for physics in all_physics:
        y = physics.A(z.flip(1))
        x = physics.prox_l2(z, y, lam)
        assert (lam * physics.A_adjoint(physics.A(x) - y) + x - z).abs().max() < 1e-5 * (1 + lam)


@pytest.mark.parametrize("shape", [(5, 5), (4, 6), (45, 51)])
def test_it_is_a_true_convolution_that_wraps_large_kernels(shape):
    x, kernel = batch(1, 12, 14), torch.rand(shape, generator=torch.Generator().manual_seed(0))
    expected = ndimage.convolve(x[0, 0].numpy(), kernel.numpy(), mode="grid-wrap")
    np.testing.assert_allclose(Convolution(kernel[None], (12, 14)).A(x)[0, 0], expected, rtol=1e-4)


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_downsampling_is_deepinvs(factor):
    x = batch(2, 48, 60)
    theirs = deepinv.physics.Downsampling((3, 48, 60), "bicubic", factor)
    ours = degradation("downsample", factor=factor, resize="deepinv")(x)
    assert_close(ours.y, theirs.A(x), atol=1e-5, rtol=0)
    assert_close(ours.prox(x.flip(0), 50), theirs.prox_l2(x.flip(0), ours.y, 50), atol=1e-4, rtol=0)
    assert_close(ours.start(), theirs.A_dagger(ours.y, tol=1e-7), atol=1e-3, rtol=0)


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_downsampling_is_matlabs_away_from_the_border(factor):
    x = batch(2, 48, 60)
    expected = torch.nn.functional.interpolate(x, scale_factor=1 / factor, mode="bicubic", antialias=True)
    assert_close(
        degradation("downsample", factor=factor)(x).y[..., 2:-2, 2:-2], expected[..., 2:-2, 2:-2], atol=1e-5, rtol=0
    )


def test_blur_is_deepinvs():
    x, kernel = batch(), torch.rand(7, 7, generator=torch.Generator().manual_seed(0)) / 25
    ours, theirs = Convolution(kernel[None], (40, 48)), deepinv.physics.BlurFFT((3, 40, 48), kernel[None, None])
    assert_close(ours.A(x), theirs.A(x))
    assert_close(ours.prox_l2(x, x.flip(0), 30), theirs.prox_l2(x, x.flip(0), 30), atol=1e-4, rtol=0)


def test_holes_are_filled_from_their_surroundings():
    observed = torch.ones(1, 1, 33, 47)
    observed[..., 5:30, 3:20] = 0
    x = torch.full((1, 3, 33, 47), 0.7)
    assert_close(Mask(observed).estimate(x * observed), x)


@pytest.mark.parametrize("size", [(6, 8), (7, 5), (4, 1)])
def test_a_weighted_prox_and_its_gradient_are_those_of_dense_algebra(size, monkeypatch):
    monkeypatch.setattr("fire_train.physics.WEIGHTED_TOLERANCE", 1e-6)
    generator, count = torch.Generator().manual_seed(0), size[0] * size[1]
    physics = Convolution(torch.rand(1, 3, 4, generator=generator) / 6, size)
    z, y, weights = (torch.rand(1, 1, *size, generator=generator) for _ in range(3))
    a, lam = physics.A(torch.eye(count).view(-1, 1, *size)).flatten(1).T, torch.tensor(9.0, requires_grad=True)
    pulled = lam * a.T * weights.flatten()
    expected = torch.linalg.solve(torch.eye(count) + pulled @ a, z.requires_grad_().flatten() + pulled @ y.flatten())
    ours = iterative_prox(physics, z, y, lam, weights).flatten()
    assert_close(ours, expected, atol=1e-4, rtol=0)
    assert_close(*(torch.autograd.grad(x.square().sum(), (z, lam)) for x in (ours, expected)), atol=1e-4, rtol=1e-3)
