"""Each solver against dense linear algebra under a linear prior, or against deepinv."""

import deepinv
import pytest
import torch
from published_forms import small_network
from support import batch, degradation, plan_for, tiny_prior
from torch.testing import assert_close

from fire_train.config.networks import LamaOptions, NetworkOptions
from fire_train.errors import FireTrainError
from fire_train.networks.restorer import Restorer, detect_network, loaded_restorer, scratch_restorer
from fire_train.physics import Convolution
from fire_train.prior import Prior
from fire_train.problem import InverseProblem
from fire_train.rng import Rng, derive
from fire_train.solvers.diffpir import diffpir
from fire_train.solvers.dpir import dpir
from fire_train.solvers.fire import fire_hqs

SIZE = (6, 8)
EYE = torch.eye(48, dtype=torch.float64)
RNG = Rng.of(0, range(2))
KERNEL = torch.tensor([[0.1, 0.2, 0.0], [0.0, 0.4, 0.1], [0.1, 0.0, 0.1]])
BLURS = ([[0, 1, 0], [1, 5, 2], [0, 1, 0]], [[1, 6, 1]])


class Shrink(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, y):
        return self.factor * y


def linear_prior(kernel, factor=0.9):
    return Prior(Restorer(Shrink(factor), NetworkOptions(name="shrink")), degradation("kernels", values=[kernel]))


def matrix(kernel):
    """The circular convolution, from its definition."""
    kernel = torch.as_tensor(kernel, dtype=torch.float64)
    rows, columns = kernel.shape
    shifts = [(i, j) for i in range(rows) for j in range(columns)]
    moved = (kernel[i, j] * EYE.view(*SIZE, 48).roll((i - rows // 2, j - columns // 2), (0, 1)) for i, j in shifts)
    return sum(moved).view(48, 48) / kernel.sum()


A, (H, G) = matrix(KERNEL), map(matrix, BLURS)
PROBLEM = InverseProblem(batch(2, *SIZE), Convolution(KERNEL[None], SIZE))
Y = PROBLEM.y.double().reshape(6, 48).T


def check(image, expected):
    assert_close(image.double().reshape(6, 48).T, expected, atol=2e-4, rtol=0)


def last(steps):
    return list(steps)[-1]


@pytest.mark.parametrize(
    "physics",
    [
        PROBLEM.physics,
        deepinv.physics.BlurFFT((3, *SIZE), KERNEL[None, None]),
        deepinv.physics.Blur(KERNEL[None, None], "circular", tol=1e-7),
    ],
)
def test_fire_reaches_the_fixed_point_of_an_ensemble_on_any_physics(physics):
    priors = [linear_prior(kernel) for kernel in BLURS]
    step = last(
        fire_hqs(InverseProblem(PROBLEM.y, physics), priors, lam=5, gammas=[0.6, 0.3], iterations=40, shift=True)
    )
    residual = 0.6 * (EYE - 0.9 * H) + 0.3 * (EYE - 0.9 * G)
    x = torch.linalg.solve(5 * A.T @ A + residual, 5 * A.T @ Y)
    check(step.x, x)
    check(step.u, x - residual @ x)


def test_a_schedule_gives_each_iteration_its_own_values_and_a_constant_one_is_algorithm_1():
    prior, lams, gammas = linear_prior(BLURS[0]), [0.5, 8, 2], [0, 0.9, 0.4]
    x, steps = A.T @ Y, plan_for([prior], "blur", solver={"lam": lams, "gamma": gammas, "average": False}).steps
    for step, lam, gamma in zip(steps(PROBLEM, RNG), lams, gammas, strict=True):
        x = torch.linalg.solve(lam * A.T @ A + EYE, lam * A.T @ Y + x - gamma * (x - 0.9 * H @ x))
        check(step.x, x)
    assert prior.restorer.calls == 2

    noisy = tiny_prior(sigma=[0.5, 2], noise=0.03)
    scheduled = noisy.narrowed(schedule={"strength": [1] * 3, "noise": [0.03] * 3})
    constant = last(fire_hqs(PROBLEM, [noisy], lam=5, gammas=[0.5], iterations=3, rng=RNG))
    assert_close(last(fire_hqs(PROBLEM, [scheduled], lam=[5] * 3, gammas=[[0.5] * 3], iterations=3, rng=RNG)), constant)


def test_the_last_data_step_is_left_out_when_the_result_comes_before_it():
    keys = {"lam": 5, "gammas": [0.5], "iterations": 3, "rng": RNG}
    whole, short = (last(fire_hqs(PROBLEM, [tiny_prior()], **keys, output=output)) for output in "xu")
    assert torch.equal(short.u, whole.u) and torch.equal(short.x, short.u) and not torch.equal(whole.x, whole.u)


def test_a_schedule_sets_the_degradations_strength_and_noise_and_the_level_told():
    x, prior = batch(), tiny_prior(sigma=2, noise=0.1)
    terms = prior.narrowed(schedule={"strength": [0.25, 1], "noise": [0.04, 0], "level": [0.2, 0.3]}).through(
        PROBLEM, 2
    )
    for term, sigma, noise, level in zip(terms, (0.5, 2), (0.04, 0), (0.2, 0.3), strict=True):
        drawn = term.degradation(x, RNG)
        assert_close(drawn.y, degradation("gaussian_blur", sigma=sigma, noise=noise)(x, RNG).y)
        assert drawn.sigma.tolist() == pytest.approx([level] * 2)


@pytest.mark.parametrize("photons", [None, 50])
def test_drp_adds_no_noise_of_a_mixtures_parts_and_no_photon_noise(photons):
    parts = [{"name": "kernels", "values": [BLURS[0]], "noise": 0.1}] * 2
    noisy = Prior(linear_prior(BLURS[0]).restorer, degradation("mixture", of=parts, photons=photons))
    keys = {"name": "drp", "iterations": 3}
    results = [plan_for([prior], "blur", solver=keys).solve(PROBLEM, RNG) for prior in (noisy, linear_prior(BLURS[0]))]
    assert_close(*results)


def test_pnp_applies_no_degradation():
    step = last(fire_hqs(PROBLEM, [linear_prior(BLURS[0], 0.5).undegraded()], lam=5, gammas=[1], iterations=30))
    check(step.x, torch.linalg.solve(5 * A.T @ A + 0.5 * EYE, 5 * A.T @ Y))


def test_conditioning_uses_the_problems_operator_and_is_never_shifted():
    step = last(fire_hqs(PROBLEM, [linear_prior(BLURS[0]).conditioned(PROBLEM)], lam=5, gammas=[0.5], iterations=40))
    check(step.x, torch.linalg.solve(5 * A.T @ A + 0.5 * (EYE - 0.9 * A), 5 * A.T @ Y))
    masked = degradation("pixel_mask")(batch(), RNG)
    priors = [tiny_prior().conditioned(masked)]
    assert torch.equal(
        *(last(fire_hqs(masked, priors, lam=5, gammas=[1], iterations=3, shift=on, rng=RNG)).x for on in (True, False))
    )


def test_the_running_mean_starts_halfway_and_is_fed_back():
    x, kept = A.T @ Y, []
    for k, step in enumerate(fire_hqs(PROBLEM, [], lam=0.5, gammas=[], iterations=7, average=True)):
        x = torch.linalg.solve(0.5 * A.T @ A + EYE, 0.5 * A.T @ Y + x)
        if k >= 4:
            kept.append(x)
            x = sum(kept) / len(kept)
        check(step.x, x)


def test_the_shift_is_at_most_a_tenth_and_absent_last_time():
    x0 = torch.zeros(1, 3, 50, 80)
    x0[..., 25, 40] = 1
    prior, seen = linear_prior([[1]], 1.0), []
    prior.restorer.register_forward_hook(lambda _, __, out: seen.append(divmod(out[0, 0].argmax().item(), 80)))
    steps = fire_hqs(
        degradation("noise", noise=0)(x0), [prior], lam=1, gammas=[1], iterations=100, shift=True, rng=RNG[:1]
    )
    assert_close(last(steps).u, x0)
    assert (torch.tensor(seen) - torch.tensor([25, 40])).abs().amax(0).tolist() == [5, 8]
    assert seen[-1] == (25, 40)


def test_sharp_reaches_its_stationary_point():
    plan = plan_for([linear_prior(BLURS[0], 0.5)], "blur", solver={"name": "sharp", "tau": 0.8, "iterations": 600})
    step = last(plan.steps(PROBLEM, RNG))
    check(step.x, torch.linalg.solve(A.T @ A + 0.8 * H.T @ H @ (EYE - 0.5 * H), A.T @ Y))


def test_drp_takes_each_priors_scaled_proximal_steps_in_turn():
    keys = {"name": "drp", "mu": 0.5, "gamma": [0.4, 0.2], "stages": [3, 2], "cg_iterations": 80}
    steps = plan_for([linear_prior(k) for k in BLURS], "blur", solver=keys).steps(PROBLEM, RNG)
    x = A.T @ Y
    for step, (blur, gamma) in zip(steps, [(H, 0.4)] * 3 + [(G, 0.2)] * 2, strict=True):
        z = x - gamma * (x - 0.9 * blur @ x)
        x = torch.linalg.solve(A.T @ A + 0.5 * blur.T @ blur, A.T @ Y + 0.5 * blur.T @ blur @ z)
        check(step.x, x)


@pytest.fixture(scope="module")
def denoising():
    network = small_network("drunet")
    prior = Prior(loaded_restorer(*detect_network(network.state_dict()), "test"), degradation("noise"))
    y = batch(1, 32, 32)
    return (
        network,
        prior,
        InverseProblem(y, Convolution(KERNEL[None], (32, 32)), 0.03),
        deepinv.physics.BlurFFT((3, 32, 32), KERNEL[None, None]),
    )


@torch.no_grad()
def test_dpir_is_deepinvs(denoising):
    network, prior, problem, physics = denoising
    assert_close(
        last(dpir(problem, [prior], data_weight=[1] * 8, rng=RNG[:1])).x,
        deepinv.optim.DPIR(0.03, network)(problem.y, physics),
        atol=1e-4,
        rtol=1e-3,
    )


@torch.no_grad()
def test_diffpir_is_deepinvs_and_follows_the_seed(denoising):
    network, prior, problem, physics = denoising
    ours = last(diffpir(problem, [prior], lam=7, zeta=0.3, iterations=5, rng=RNG[:1])).x
    torch.manual_seed(derive(RNG.salt, int(RNG.keys[0])))
    theirs = deepinv.sampling.DiffPIR(network, deepinv.optim.L2(), 0.03, 5, 0.3, 7)(problem.y, physics)
    assert_close(ours, theirs, atol=2e-3, rtol=0)


def test_both_are_finite_without_noise(denoising):
    _, prior, problem, _ = denoising
    noiseless = InverseProblem(problem.y, problem.physics, 0.0)
    assert last(dpir(noiseless, [prior], data_weight=[1] * 8, rng=RNG[:1])).x.isfinite().all()
    assert last(diffpir(noiseless, [prior], lam=7, zeta=0.3, iterations=3, rng=RNG[:1])).x.isfinite().all()


@pytest.mark.cuda
def test_a_fire_iteration_never_waits_for_the_gpu():
    prior = tiny_prior(noise=0.05).place("cuda").requires_grad_(False)
    problem = degradation("downsample", factor=4, noise=0.01)(batch().cuda(), Rng.of(0, range(2), "cuda"))
    steps = fire_hqs(
        problem, [prior], lam=5, gammas=[1], iterations=6, average=True, shift=True, rng=Rng.of(0, range(2), "cuda")
    )
    next(steps)
    torch.cuda.set_sync_debug_mode("error")
    try:
        x = last(steps).x
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.isfinite().all()


def test_deepinvs_inpainting_is_a_mask_like_ours():
    ours = degradation("pixel_mask", p=0.5)(batch(1), RNG[:1])
    theirs = InverseProblem(ours.y, deepinv.physics.Inpainting((3, 40, 48), ours.physics.observed.expand(1, 3, -1, -1)))
    lama = Prior(scratch_restorer(LamaOptions(width=4, blocks=1), 0), degradation("pixel_mask", noise=0.01))
    results = [
        last(fire_hqs(p, [lama.conditioned(p)], lam=5, gammas=[0.1], iterations=2, rng=RNG[:1])).x
        for p in (ours, theirs)
    ]
    assert_close(*results)


def test_the_api_refuses_what_it_would_misread():
    prior = tiny_prior()
    mistakes = {
        "shape": lambda: prior(batch()[0]),
        "Did you mean motion_blur": lambda: prior.settings("motionblur"),
        "not fp16": lambda: prior.place("cpu", "fp16"),
        "one gamma for each": lambda: last(fire_hqs(PROBLEM, [prior, prior], lam=1, gammas=[1], iterations=1)),
    }
    for said, mistake in mistakes.items():
        with pytest.raises(FireTrainError, match=said):
            mistake()
