"""Winograd's convolutions, against PyTorch's own in double precision."""

import copy

import cv2
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import batch
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.nn import functional
from torch.testing import assert_close

from fire_train.networks import onednn, winograd
from fire_train.networks.lama.network import LaMa
from fire_train.networks.layout import to_nchw
from fire_train.networks.memory_unet import MemoryUNet

pytestmark = pytest.mark.skipif(not onednn.is_available(), reason="needs an x86 CPU with AVX2")

LEVEL = torch.tensor([0.02, 0.1])


@pytest.fixture
def calls(monkeypatch):
    """One entry for each convolution by tiles."""
    made, call = [], winograd.Layer.__call__
    monkeypatch.setattr(winograd.Layer, "__call__", lambda layer, x: made.append(layer) or call(layer, x))
    return made


def plain(x, weight, bias, mirrored):
    if not mirrored:
        return functional.conv2d(x, weight, bias, padding=1)
    rows, columns = (
        [cv2.borderInterpolate(i, n, cv2.BORDER_REFLECT_101) for i in range(-1, n + 1)] for n in x.shape[2:]
    )
    return functional.conv2d(x[:, :, rows][..., columns], weight, bias)


def assert_near(found, expected, share=1e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= share * theirs.norm()


@given(st.integers(1, 3), st.integers(1, 21), st.integers(1, 21), st.booleans(), st.booleans())
def test_results_and_two_derivatives_equal_the_plain_ones(count, height, width, mirrored, channels_last):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(count, 5, height, width), torch.randn(7, 5, 3, 3), torch.randn(7)
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x

    def results(convolve, dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in (x, weight, bias)]
        y = convolve(*leaves)
        first = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        return y, *first, *torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    found = results(
        lambda x, weight, bias: to_nchw(winograd.Layer(weight, bias, mirrored)(x.movedim(1, 3))), torch.float32
    )
    assert_near(found, results(lambda *leaves: plain(*leaves, mirrored), torch.float64))


def unrolled(network, x, untraced):
    memory = {}
    for call in range(3):
        with torch.set_grad_enabled(call >= untraced):
            x = 0.5 * (x + network(x, LEVEL.to(x.dtype), memory))
    return x, *torch.autograd.grad(x.square().sum(), list(network.parameters()))


@pytest.mark.parametrize("untraced", [0, 2])
def test_the_unet_learns_the_same_also_after_calls_without_gradients(calls, untraced):
    torch.manual_seed(0)
    network, x = MemoryUNet(48, [1, 1]), batch(2, 26, 38)
    expected = unrolled(copy.deepcopy(network).double(), x.double(), untraced)
    assert not calls
    assert_near(unrolled(network, x, untraced), expected, 1e-3)  # a ReLU near zero may fall on its other side
    assert len(calls) == 9


def test_what_tiles_cannot_serve_gets_the_plain_convolution(calls):
    torch.manual_seed(0)
    network, x = MemoryUNet(24, [1]), batch(2, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        network(x, LEVEL)
    with forward_ad.dual_level():
        network(forward_ad.make_dual(x, x), LEVEL)
    by_func = torch.func.grad(lambda x: network(x, LEVEL).square().sum())(x)
    assert not calls
    assert_close(by_func, torch.autograd.grad(network(x.requires_grad_(), LEVEL).square().sum(), x)[0])
    assert calls


def test_a_vectorised_jacobian_passes_through_the_tiles(calls):
    torch.manual_seed(0)
    network, x = MemoryUNet(24, [1]), batch(2, 5, 6)
    jacobians = (jacobian(lambda x: network(x, LEVEL).sum((2, 3)), x, vectorize=each) for each in (False, True))
    assert_close(*jacobians)
    assert calls


def test_a_frozen_lama_transforms_its_filters_once_and_passes_gradients_later(calls):
    torch.manual_seed(0)
    network, x = LaMa(width=48, blocks=1, downsamplings=2), batch(2, 21, 30)
    network.init_for_training()
    torch.nn.init.normal_(network.last_convolutions()[-1].weight, std=0.02)
    observed = (torch.rand(2, 1, 21, 30) > 0.5).float()

    def results():
        y = network(x.requires_grad_(), observed)
        return y, *torch.autograd.grad(y.square().sum(), x)

    expected = results()
    assert not calls
    network.requires_grad_(False)
    with torch.inference_mode():
        network(x, observed)
    assert_near(results(), expected, 1e-4)
    assert len(calls) == 8
    assert len(set(calls)) == 4
