"""Gradients through the data step and through FiRe's iterations, against dense algebra and finite differences."""

import pytest
import torch
from support import batch, degradation, tiny_prior
from torch.testing import assert_close

from fire_train.config.networks import LamaOptions
from fire_train.config.overrides import DegradationSchedule
from fire_train.networks.restorer import scratch_restorer
from fire_train.physics import Physics
from fire_train.prior import Prior
from fire_train.problem import InverseProblem
from fire_train.rng import Rng
from fire_train.solvers.fire import fire_hqs

RNG = Rng.of(0, range(2))


class Dense(Physics):
    """It has no data step of its own."""

    def __init__(self, matrix):
        self.matrix = matrix

    def A(self, x):
        return x @ self.matrix.T

    def A_adjoint(self, y):
        return y @ self.matrix


@pytest.mark.parametrize("weighted", [False, True])
def test_the_conjugate_gradient_data_step_and_its_gradient_are_those_of_a_dense_solve(weighted):
    draw = torch.Generator().manual_seed(0)
    a, u, y, target = (
        torch.rand(shape, generator=draw) for shape in ((4, 6), (2, 1, 1, 6), (2, 1, 1, 4), (2, 1, 1, 6))
    )
    weights, lam = 0.5 + torch.rand(4, generator=draw) if weighted else torch.ones(4), torch.tensor(3.0)
    inputs = [each.requires_grad_() for each in (u, y, lam)]
    ours = InverseProblem(y, Dense(a), weights=weights if weighted else None).prox(u, lam)
    exact = (u + lam * (weights * y) @ a) @ torch.linalg.inv(torch.eye(6) + lam * a.T @ (weights[:, None] * a))
    tolerance = {"atol": 2e-2 if weighted else 1e-3, "rtol": 0}
    assert_close(ours, exact, **tolerance)
    assert_close(*(torch.autograd.grad((x * target).sum(), inputs) for x in (ours, exact)), **tolerance)


def test_an_images_data_step_does_not_depend_on_the_batch():
    problem, u = degradation("ct", angles=5)(batch(2, 12, 12)[:, :1], RNG), batch(2, 12, 12)[:, 1:2]
    loud = InverseProblem(problem.y * torch.tensor([1, 1000]).view(2, 1, 1, 1), problem.physics)
    assert_close(loud.prox(u, 50)[:1], InverseProblem(problem.y[:1], problem.physics).prox(u[:1], 50))


def lama():
    return Prior(scratch_restorer(LamaOptions(width=4, blocks=1), 0), degradation("pixel_mask", p=0.4, noise=0.05))


@pytest.mark.parametrize(
    ("make", "name", "keys"),
    [
        (lambda: tiny_prior(sigma=1, size=7, noise=0.05), "downsample", {}),
        (lambda: tiny_prior(sigma=1, size=7, noise=0.05), "mri", {"acceleration": 2}),
        (lambda: tiny_prior(sigma=1, size=7, noise=0.05), "ct", {"angles": 6}),
        (lama, "gaussian_blur", {"sigma": 1, "size": 7}),
    ],
    ids=["restormer on sr2", "restormer on mri", "restormer on ct", "lama on a blur"],
)
def test_gradients_through_fire_are_its_finite_differences(make, name, keys, monkeypatch):
    monkeypatch.setattr("fire_train.degradations.ct.Radon.tolerance", 1e-6)
    prior, measure = make().eval(), degradation(name, noise=0.01, **keys)
    truth = measure.subject(batch(2, 16, 16), RNG)
    problem, blurs = measure(truth, RNG), prior.degradation.options.name == "gaussian_blur"
    leaves = {"lam": [8, 4, 2], "gamma": [0.7, 0.5, 0.6], "noise": [0.1, 0.05, 0.08]}
    leaves |= {"strength": [1, 0.7, 0.5]} if blurs else {}
    leaves = {key: torch.tensor(values, dtype=torch.float32, requires_grad=True) for key, values in leaves.items()}

    def loss():
        own = {key: list(values) for key, values in leaves.items()}
        lam, gamma = own.pop("lam"), own.pop("gamma")
        used = prior.scheduled(DegradationSchedule.model_construct(**own))
        *_, step = fire_hqs(problem, [used], lam=lam, gammas=[gamma], iterations=3, rng=RNG.split("solver"))
        return (step.x - truth).double().square().mean().log()

    loss().backward()
    groups = {key: [leaf] for key, leaf in leaves.items()}
    groups["weights"] = [weight for weight in prior.parameters() if weight.grad is not None]
    for key, tensors in groups.items():
        slope, values = torch.cat([each.grad.flatten() for each in tensors]).norm().item(), []
        reach = min(2e-3 / slope, 0.05)
        with torch.no_grad():
            for move in (1, -2, 1):
                for each in tensors:
                    each += move * reach * each.grad / slope
                values.append(loss().item())
        assert (values[0] - values[1]) / (2 * reach) == pytest.approx(slope, rel=0.03), key
