import cv2
import numpy as np
import pytest
import torch
from deepinv.physics.functional import gaussian_blur
from deepinv.physics.generator import DiffractionBlurGenerator, MotionBlurGenerator
from scipy import stats
from support import batch, degradation
from torch.testing import assert_close

from fire_train.config.recipes import train_config
from fire_train.degradations import build_degradation
from fire_train.evaluation.metrics import psnr
from fire_train.rng import Rng

EVERY_KIND = {
    "noise": {},
    "gaussian_blur": {},
    "diffraction_blur": {},
    "motion_blur": {},
    "camera_shake": {},
    "oval_blur": {"factor": 2},
    "demosaic": {"photons": 100},
    "ct": {"angles": 3},
    "kernels": {"values": [[[1, 2], [3, 4]], [[0, 1, 0]], [[1]]]},
    "downsample": {"factor": 3},
    "pixel_mask": {},
    "brush_mask": {},
    "jpeg": {},
    "mixture": {"of": ["jpeg", "pixel_mask", {"name": "gaussian_blur", "noise": 0.02}]},
}


def normalised(kernels):
    return kernels / kernels.sum((-2, -1), keepdim=True)


def widths(kernels):
    offsets = torch.arange(kernels.shape[-1]) - kernels.shape[-1] // 2
    return (normalised(kernels).sum(1) * offsets**2).sum(1).sqrt()


@pytest.mark.parametrize("name", EVERY_KIND)
def test_a_sample_depends_on_seed_and_index_alone(name):
    sampler, x = degradation(name, noise=[0.01, 0.1], **EVERY_KIND[name]), batch(1, 37, 41).expand(4, -1, -1, -1)
    together = sampler(x, Rng.of(1, [10, 11, 12, 13])).y
    assert_close(sampler(x[:2], Rng.of(1, [13, 10])).y, together[[3, 0]])
    assert not torch.allclose(together[0], together[1])
    assert not torch.allclose(sampler(x, Rng.of(2, [10, 11, 12, 13])).y, together)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(sampler(x, Rng.of(1, [10, 11, 12, 13])).y, together)


@pytest.mark.parametrize("name", EVERY_KIND)
def test_any_size_works(name):
    for size in ((1, 1), (2, 67)):
        assert degradation(name, **EVERY_KIND[name])(torch.rand(2, 3, *size)).y.isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize("name", EVERY_KIND)
def test_a_gpu_draws_the_same_without_waiting(name):
    sampler, x = degradation(name, noise=[0.01, 0.1], **EVERY_KIND[name]), batch(4, 37, 41)
    expected, x = sampler(x, Rng.of(1, range(4))).y, x.cuda()
    sampler(x, Rng.of(1, range(4), "cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = sampler(x, Rng.of(1, range(4), "cuda")).y
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (y.cpu() - expected).abs().mean() < 1e-4


def test_gaussian_kernels_are_deepinvs_and_sharp_at_zero():
    ours = degradation("gaussian_blur", sigma=2, size=25).kernels(Rng.of(0, [0]))
    assert_close(normalised(ours), gaussian_blur((25, 25), (2.0, 2.0))[0])
    assert_close(degradation("gaussian_blur", sigma=0)(batch()).y, batch())


def test_diffraction_kernels_are_deepinvs():
    rng = Rng.of(0, range(3))
    theirs = DiffractionBlurGenerator((31, 31)).step(coeff=rng.between((-0.075, 0.075), 8))["filter"][:, 0]
    assert_close(normalised(degradation("diffraction_blur").kernels(rng)), theirs, atol=1e-5, rtol=0)


def test_motion_kernels_are_deepinvs_given_the_same_noise(monkeypatch):
    rng, generator = Rng.of(0, range(50)), MotionBlurGenerator((31, 31), l=0.6, sigma=1.0, dtype=torch.float64)
    white = iter(rng.split("path").normal(2, 1000).double().unbind(1))
    monkeypatch.setattr(torch, "randn", lambda *_, **__: next(white))
    difference = normalised(degradation("motion_blur").kernels(rng)) - generator.step(50)["filter"][:, 0]
    assert difference.abs().sum((1, 2)).mean() < 1e-3


def test_a_path_that_misses_the_kernel_leaves_a_usable_one():
    assert degradation("motion_blur", sigma=10).kernels(Rng.of(0, range(500))).sum((1, 2)).min() > 0


def test_the_gaussian_recipes_draws_are_as_stated_and_independent():
    mixture, rng = build_degradation(train_config({"recipe": "restormer_gauss"}).degradation), Rng.of(0, range(3000))
    chosen, noise = mixture.chosen(rng).float(), mixture.noise_level(rng)
    blur = widths(mixture.parts[0].kernels(rng.split(0).split("kernel")))
    aberration = widths(mixture.parts[1].kernels(rng.split(1).split("kernel")))
    assert stats.binomtest(int(chosen.sum()), 3000).pvalue > 0.01
    assert stats.kstest(noise, "uniform", (0.001, 0.099)).pvalue > 0.01
    assert stats.kstest(blur[blur > 0.8], "uniform", (0.8, 3.2)).pvalue > 0.01  # below that, sampling narrows it
    assert np.abs(stats.spearmanr(np.stack([chosen, noise, blur, aberration], 1)).statistic - np.eye(4)).max() < 0.06


def test_noise_is_white_gaussian_at_the_level_reported():
    problem = degradation("noise", sigma=[0.01, 0.1])(torch.zeros(4, 3, 64, 64), Rng.of(0, range(4)))
    unit = problem.y / problem.sigma.view(-1, 1, 1, 1)
    assert stats.kstest(unit.flatten(), "norm").pvalue > 0.01
    assert all(abs((unit * unit.roll(1, axis)).mean()) < 0.02 for axis in range(4))


def test_pixel_masks_lose_a_uniform_share_in_all_channels_alike():
    problem = degradation("pixel_mask", noise=[0.01, 0.02])(torch.ones(400, 3, 64, 64), Rng.of(0, range(400)))
    lost = 1 - problem.physics.observed.mean((1, 2, 3))
    assert stats.kstest(lost, "uniform", (0.1, 0.8)).pvalue > 0.01
    assert torch.equal(problem.y != 0, problem.physics.observed.bool().expand(-1, 3, -1, -1))
    assert abs(stats.spearmanr(lost, problem.sigma).statistic) < 0.15


def test_a_brush_paints_strokes_of_its_width():
    x, rng = torch.ones(50, 3, 100, 100), Rng.of(0, range(50))
    dots = 1 - degradation("brush_mask", strokes=1, length=0, width=0.2)(x, rng).physics.observed
    assert dots.sum((1, 2, 3)).median() == pytest.approx(np.pi * 10**2, rel=0.03)
    strokes = 1 - degradation("brush_mask", strokes=1, length=0.05, width=0.06)(x, rng).physics.observed
    assert np.median([cv2.connectedComponents(mask[0].byte().numpy())[0] for mask in strokes]) == 2
    assert strokes.sum((1, 2, 3)).max() <= np.pi * 3.5**2 + 4 * 5 * 7
    assert degradation("brush_mask", strokes=0)(x, rng).physics.observed.all()


def test_jpeg_is_close_to_libjpeg():
    x = batch(1, 64, 64)
    pixels = (x[0].permute(1, 2, 0).flip(2) * 255).round().byte().numpy()
    coded = cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 30])[1], cv2.IMREAD_COLOR_RGB)
    theirs = torch.from_numpy(coded).permute(2, 0, 1)[None] / 255
    ours = degradation("jpeg", quality=30)(x).y
    assert psnr(ours, theirs) > psnr(theirs, x) + 5
    assert psnr(ours, x).item() == pytest.approx(psnr(theirs, x).item(), abs=1.5)


def test_mixture_weights_and_own_kernels_are_drawn_per_sample():
    x, rng = torch.zeros(2000, 3, 5, 5), Rng.of(0, range(2000))
    x[..., 2, 2] = 1
    parts = [{"name": "kernels", "values": [[[0, 0, 2]], [[1], [0]]]}, "noise"]
    y = degradation("mixture", of=parts, weights=[3, 1])(x, rng).y[:, 0].flatten(1).argmax(1)
    moved_right, moved_up, unmoved = ((y == place).sum().item() for place in (13, 7, 12))
    assert stats.chisquare([moved_right, moved_up, unmoved], [750, 750, 500]).pvalue > 0.01
