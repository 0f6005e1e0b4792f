"""Fused and int8 convolutions, against the plain ones."""

from functools import partial

import cv2
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, batch, degradation, tiny_prior
from torch.nn import functional
from torch.testing import assert_close

import fire_train
from fire_train.networks import memory_unet, onednn
from fire_train.physics import Identity

pytestmark = pytest.mark.skipif(not onednn.is_available(), reason="needs an x86 CPU with AVX2")


def shipped(precision):
    return fire_train.load_bundle("unet_general", precision=precision)


def denoised(prior, x, level=0.03):
    return prior.restorer(fire_train.InverseProblem(x, Identity(), level), noise=level)


def noisy(count, side):
    return batch(count, side, side) + 0.03 * torch.randn(count, 3, side, side, generator=torch.manual_seed(0))


@given(st.integers(0, 999))
def test_rounding_keeps_each_filters_sum_and_stays_within_one(seed):
    taps = (2 * torch.rand(5, 4, 9, generator=torch.manual_seed(seed)) - 1) * onednn.LARGEST_WEIGHT
    whole = onednn.rounded_keeping_sums(taps)
    assert torch.equal(whole, whole.round())
    assert (whole - taps).abs().max() < 1
    assert (whole - taps).sum(-1).abs().max() <= 0.501


@pytest.mark.parametrize("extreme", [False, True])
def test_int8_is_the_plain_convolution_and_never_overflows(extreme):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(1, 24, 9, 11), torch.randn(48, 24, 3, 3), torch.randn(48)
    x, weight = (torch.ones_like(x), torch.ones_like(weight)) if extreme else (x, weight)
    expected = functional.conv2d(x, weight, bias, padding=1).relu()
    assert (onednn.Int8Layer(weight, bias)(x) - expected).norm() < (1e-5 if extreme else 0.03) * expected.norm()


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 9))
def test_fused_bands_give_what_the_plain_network_does(height, width, rows):
    torch.manual_seed(0)
    network, x, level = memory_unet.MemoryUNet(8, [1, 2]).requires_grad_(False), batch(2), torch.tensor([0.02, 0.1])
    x, results = x[..., :height, :width], []
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"BAND_VALUES": 0, "LEAST_BAND_ROWS": rows, "LEAST_BANDED_WORK": 0}.items():
            patch.setattr(memory_unet, name, value)
        for fused in (False, True):
            patch.setattr(onednn, "is_available", lambda _, fused=fused: fused)
            results.append(network(network(x, level, memory := {}), level, memory))
    assert_close(*results)


@pytest.mark.parametrize(("problem", "noise"), [("gaussian_blur", 0.01), ("gaussian_blur", 0.005), ("denoise", 0.05)])
def test_int8_loses_at_most_three_hundredths_of_a_decibel_on_a_photo(problem, noise):
    photo = cv2.imread(ROOT / "data/photos/astronaut.png")[:160, :160, ::-1] / 255
    x = torch.from_numpy(photo).float().permute(2, 0, 1)[None]
    keys = {"name": "noise"} if problem == "denoise" else {"name": problem, "sigma": 1.5}
    measured = degradation(**keys, noise=noise)(x, torch.manual_seed(0))
    exact, quick = (fire_train.solve(measured, shipped(each), problem) for each in ("fp32", "int8"))
    assert not torch.equal(exact, quick)
    assert 10 * ((quick - x).square().mean() / (exact - x).square().mean()).log10() < 0.03


def test_under_autocast_only_the_first_fused_convolution_has_fp32_operands(monkeypatch):
    """With a stand-in, since only a CPU with bf16 has the operation itself."""

    def unary(x, weight, bias, padding, stride, dilation, groups, then, *_):
        assert x.dtype == weight.dtype == bias.dtype == (torch.float32 if x.shape[1] == 7 else torch.bfloat16)
        y = functional.conv2d(x, weight, bias, stride, padding)
        return y.relu() if then == "relu" else y

    unary.binary = lambda x, plus, *layer: unary(x, *layer) + plus
    x, prior = noisy(1, 128), shipped("bf16")
    exact = denoised(shipped("fp32"), x)
    monkeypatch.setattr(onednn, "is_available", lambda _: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_convolution_pointwise", unary)
    assert 0 < (denoised(prior, x) - exact).abs().mean() < 1e-3


def test_an_image_is_rounded_whatever_else_is_in_its_batch():
    prior, x = shipped("int8"), noisy(2, 128)
    x[1] *= 10
    assert (denoised(prior, x)[:1] - denoised(prior, x[:1])).abs().mean() < 2e-4


def test_gradients_pass_through_the_exact_network():
    x = noisy(1, 128).requires_grad_()
    gradients = (torch.autograd.grad(denoised(shipped(each), x).square().sum(), x) for each in ("fp32", "int8"))
    assert_close(*gradients, atol=0, rtol=0)


def test_forward_derivatives_and_exports_are_of_the_exact_network():
    x, exact, quick = noisy(1, 128), shipped("fp32"), shipped("int8")
    assert_close(*(torch.func.jvp(partial(denoised, each), (x,), (x.flip(2),)) for each in (exact, quick)))
    exported = torch.export.export(exact.restorer.network, (x, torch.ones(1)))
    assert "mkldnn" not in str(exported.graph)
    assert_close(exported.module()(3 * x, torch.ones(1)), exact.restorer.network(3 * x, torch.ones(1)))


def test_a_hot_pixel_does_not_coarsen_the_rest_of_a_dim_image():
    x = 0.1 * noisy(1, 128)
    x[..., 5:8, 5:8] = 6
    exact, quick = (denoised(shipped(each), x, 0.005)[..., 48:, 48:] for each in ("fp32", "int8"))
    assert (quick - exact).std() < 2e-4


def test_a_nearly_noiseless_measurement_is_solved_in_fp32():
    measured = degradation("gaussian_blur", sigma=1.5, noise=0.001)(batch(1, 128, 128))
    assert torch.equal(*(fire_train.solve(measured, shipped(each)) for each in ("fp32", "int8")))


def test_a_value_that_is_not_finite_stays_visible():
    x = noisy(1, 128)
    x[0, 0, 5, 5] = torch.nan
    assert denoised(shipped("int8"), x).isnan().any()


def test_int8_is_only_for_solving_with_a_network_that_has_it():
    assert shipped("int8").restorer.precision == "int8"
    assert shipped("fp32").train().place("cpu", "int8").restorer.precision == "fp32"
    assert tiny_prior().eval().place("cpu", "int8").restorer.precision == "fp32"
