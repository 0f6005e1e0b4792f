"""The solvers that need no network, against scikit-image and dense linear algebra."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import restoration
from support import batch, degradation, plan_for

from fire_train.physics import Convolution
from fire_train.problem import InverseProblem
from fire_train.rng import Rng

RNG = Rng.of(0, [0])
KERNEL = np.array([[1, 2, 0], [0, 4, 1], [1, 0, 1]]) / 10


def solved(problem, **solver):
    return plan_for([None], "blur", solver=solver).solve(problem, RNG)[0].numpy()


def dense(apply, shape):
    """The matrix of a linear map of gray images."""
    return apply(torch.eye(shape[0] * shape[1]).view(-1, 1, *shape)).flatten(1).T.double().numpy()


def test_wiener_is_scikit_images_on_a_blur():
    problem = degradation("kernels", values=[KERNEL.tolist()], noise=0.02)(batch(1), RNG)
    expected = [restoration.wiener(plane, KERNEL, 0.05, clip=False) for plane in problem.y[0].double().numpy()]
    np.testing.assert_allclose(solved(problem, name="wiener", balance=0.05), expected, atol=1e-4)


@pytest.mark.parametrize(("name", "keys"), [("pixel_mask", {"p": 0.5}), ("downsample", {}), ("ct", {"angles": 6})])
def test_wiener_minimises_the_same_objective_on_other_operators(name, keys):
    problem = degradation(name, noise=0.01, **keys)(batch(1, 10, 12)[:, :1], RNG)
    a = dense(problem.physics.A, (10, 12))
    rough = np.stack([ndimage.laplace(pixel, mode="wrap").ravel() for pixel in np.eye(120).reshape(-1, 10, 12)])
    expected = np.linalg.solve(a.T @ a + 0.01 * rough.T @ rough, a.T @ problem.y.numpy().ravel())
    np.testing.assert_allclose(solved(problem, name="wiener", balance=0.01).ravel(), expected, atol=2e-3)


def test_tv_is_scikit_images_on_denoising():
    problem = degradation("noise", noise=0.1)(batch(1, 20, 24)[:, :1], RNG)
    expected = restoration.denoise_tv_chambolle(problem.y[0, 0].double().numpy(), 0.08, eps=1e-12, max_num_iter=2000)
    np.testing.assert_allclose(solved(problem, name="tv", weight=0.08, iterations=400)[0], expected, atol=1e-3)
    assert np.sqrt(np.mean((solved(problem, name="tv", weight=0.08)[0] - expected) ** 2)) < 2e-3


def test_tv_reaches_the_minimum_that_a_general_optimiser_finds_on_a_coloured_blur():
    problem = degradation("kernels", values=[KERNEL.tolist()], noise=0.03)(batch(1, 8, 10), RNG)
    physics = Convolution(torch.from_numpy(KERNEL)[None], (8, 10))

    def objective(x):
        down, across = (x.diff(dim=axis, append=x.narrow(axis, -1, 1)) for axis in (2, 3))
        variation = ((down.square() + across.square()).sum(1) + 1e-10).sqrt().sum()
        return (physics.A(x) - problem.y).square().sum() / 2 + 0.01 * variation

    x = problem.y.double().requires_grad_()
    optimiser = torch.optim.LBFGS([x], max_iter=400, line_search_fn="strong_wolfe")
    optimiser.step(lambda: (optimiser.zero_grad(), value := objective(x), value.backward())[1])
    ours = torch.from_numpy(solved(problem, name="tv", weight=0.01, iterations=400))[None].double()
    assert objective(ours).item() == pytest.approx(objective(x).item(), rel=1e-3)


def test_richardson_lucy_is_scikit_images_where_the_border_is_dark():
    x = torch.nn.functional.pad(batch(1, 16, 20)[:, :1], (6, 6, 6, 6))
    physics = Convolution(torch.tensor(KERNEL, dtype=torch.float32)[None], x.shape[-2:])
    y = physics.A(x).clamp_min(0)
    expected = restoration.richardson_lucy(y[0, 0].double().numpy(), KERNEL, 12, clip=False)
    ours = solved(InverseProblem(y, physics), name="richardson_lucy", iterations=12)
    np.testing.assert_allclose(ours[0], expected, atol=1e-4)
