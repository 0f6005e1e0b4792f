import pytest
import torch
from support import batch, degradation

import fire_train
from fire_train.config.networks import MemoryUNetOptions
from fire_train.networks import tiling
from fire_train.networks.memory_unet import MemoryUNet
from fire_train.networks.restorer import Restorer
from fire_train.physics import Identity
from fire_train.problem import InverseProblem

LEVEL = torch.tensor([0.02, 0.1])


def network(blocks=(1, 1, 1)):
    torch.manual_seed(0)
    return MemoryUNet(8, blocks).requires_grad_(False)


def twice(call, x):
    memory = {}
    return call(0.5 * (call(x, memory) + x), memory)


def test_it_commutes_with_quarter_turns_also_through_its_memory():
    net, x = network(), batch(2, 16, 24)
    upright, turned = (twice(lambda x, memory: net(x, LEVEL, memory), each) for each in (x, x.rot90(1, (2, 3))))
    assert (upright - x).abs().mean() > 0.01
    torch.testing.assert_close(turned, upright.rot90(1, (2, 3)))


def test_the_memory_changes_the_second_call_alone():
    net, x, memory = network(), batch(2, 13, 10), {}
    assert torch.equal(net(x, LEVEL, memory), net(x, LEVEL))
    assert (net(x, LEVEL, memory) - net(x, LEVEL)).abs().mean() > 1e-3


def test_each_tile_has_its_own_memory(monkeypatch):
    restorer, x = Restorer(network([1]), MemoryUNetOptions()), batch(2, 40, 48)
    whole = twice(lambda x, memory: restorer(InverseProblem(x, Identity(), LEVEL), memory), x)
    for name, value in {"LARGEST_WHOLE_IMAGE": 0, "TILE": 16, "MARGIN": 8}.items():
        monkeypatch.setattr(tiling, name, value)
    torch.testing.assert_close(
        twice(lambda x, memory: restorer(InverseProblem(x, Identity(), LEVEL), memory), x), whole
    )


@pytest.mark.parametrize(("precision", "side"), [("auto", 128), ("bf16", 64)])
def test_rounding_costs_the_shipped_prior_at_most_three_hundredths_of_a_decibel_on_a_dim_ramp(precision, side):
    x = torch.linspace(0.03, 0.27, side)[:, None].expand(1, 3, side, side)
    measured = degradation("gaussian_blur", sigma=1.5, noise=0.01)(x, torch.manual_seed(0))
    priors = (fire_train.load_bundle("unet_general", precision=each) for each in ("fp32", precision))
    exact, quick = ((fire_train.solve(measured, prior, "gaussian_blur") - x).square().mean() for prior in priors)
    assert 10 * (quick / exact).log10() < 0.03
