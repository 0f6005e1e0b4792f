import copy
import io

import pytest
import torch
import torch.nn.functional as F
from spandrel.architectures.LaMa.__arch.LaMa import FFCResNetGenerator
from torch import nn

from fire_train.networks.lama.network import FourierConvolution, LaMa
from fire_train.networks.lama.ops import add_spectral, grid_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


class Oracle(nn.Module):
    """spandrel's generator at any size, called as ours is."""

    def __init__(self, width=64, blocks=18, downsamplings=3):
        super().__init__()
        self.model = FFCResNetGenerator(4, 3, width, downsamplings, blocks).model.eval()

    def forward(self, image, observed):
        return image * observed + (1 - observed) * self.model(torch.cat([image * observed, 1 - observed], 1))


def pair(device="cpu", width=8, blocks=2, downsamplings=2, seed=0):
    """Our network in fp32 and spandrel's in fp64, with weights under which every layer matters."""
    torch.manual_seed(seed)
    oracle = Oracle(width, blocks, downsamplings)
    with torch.no_grad():
        for module in oracle.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.weight.uniform_(1, 2)
                module.bias.normal_(std=0.2)
                module.running_mean.normal_(std=0.2)
                module.running_var.uniform_(0.3, 1.2)
    network = LaMa(width, blocks, downsamplings)
    network.load_state_dict(oracle.state_dict())
    return network.to(device), oracle.double()


def masked(batch, height, width):
    return torch.rand(batch, 3, height, width), (torch.rand(batch, 1, height, width) > 0.5).float()


def error(found, expected):
    return ((found.cpu() - expected.cpu()).norm() / expected.norm().item()).item()


def results(network, inputs, bf16=False):
    """The output, and the gradients of a fixed linear loss for all that is trained."""
    trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
    image, observed = (t.to(next(network.parameters())) for t in inputs)
    with torch.autocast(image.device.type, torch.bfloat16, enabled=bf16):
        y = network(image, observed)
    assert y.dtype == image.dtype
    direction = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    gradients = torch.autograd.grad(y, list(trained.values()), direction)
    return {"output": y.detach(), **dict(zip(trained, gradients, strict=True))}


def train_only_the_end(network):
    network.requires_grad_(False)
    for layer in network.last_convolutions():
        layer.requires_grad_(True)
    return network


@pytest.fixture(autouse=True)
def no_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def test_keys_are_big_lamas():
    with torch.device("meta"):
        network, oracle = train_only_the_end(LaMa()), Oracle()
    shapes = {key: tensor.shape for key, tensor in network.state_dict().items()}
    assert shapes == {key: tensor.shape for key, tensor in oracle.state_dict().items()}
    assert (len(shapes), sum(p.numel() for p in network.parameters())) == (989, 50_975_875)
    trained = {name: p.numel() for name, p in network.named_parameters() if p.requires_grad}
    assert {name.split(".")[1] for name in trained} == {"24", "27", "30", "34"}
    assert sum(trained.values()) == 1_558_147


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("downsamplings", "shape"), [(1, (2, 16, 12)), (2, (1, 28, 20)), (3, (2, 16, 40))])
def test_output_and_gradients_equal_spandrels(device, frozen, downsamplings, shape):
    network, oracle = pair(device, downsamplings=downsamplings)
    inputs = masked(*shape)
    found, expected = results(train_only_the_end(network) if frozen else network, inputs), results(oracle, inputs)
    assert len(found) == (1 + 2 * (downsamplings + 1) if frozen else len(expected))
    for name in found:
        assert error(found[name], expected[name]) < 1e-4, name


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_stays_close(device):
    network, oracle = pair(device, width=16)
    image, observed = inputs = masked(2, 32, 40)
    found, expected = results(network, inputs, bf16=True), results(oracle, inputs)
    assert torch.equal(found["output"].cpu() * observed, image * observed)
    assert error(found["output"], expected["output"]) < 0.005
    for name in expected:
        assert error(found[name], expected[name]) < 0.3, name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (16, 16), (15, 9), (21, 40)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fourier_transforms_are_as_exact_as_an_fp32_fft(device, size, dtype):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape).to(device, dtype) for shape in [(2, *size, 8), (16, 16), (16,)])
    spectrum = torch.fft.rfft2(x.cpu().float(), dim=(1, 2), norm="ortho")
    mixed = F.linear(torch.cat([spectrum.real, spectrum.imag], 3).to(x), weight, bias).relu().cpu().float()
    expected = x + torch.fft.irfft2(torch.complex(*mixed.chunk(2, 3)), size, dim=(1, 2), norm="ortho").to(x)
    assert error(add_spectral(x, grid_of(x), weight, bias).float(), expected.float()) < 1e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [(1, 1), (3, 2), (1, 17), (21, 30)])
def test_any_size_works_and_holes_are_never_read(device, size):
    network, _ = pair(device, downsamplings=3)
    image, observed = (t.to(device) for t in masked(2, *size))
    y = network(image, observed)
    assert y.shape == image.shape and y.isfinite().all()
    assert torch.equal(y * observed, image * observed)
    torch.testing.assert_close(network(image + 1 - observed, observed), y)


def test_training_mode_uses_the_stored_statistics():
    network, _ = pair()
    before, (image, observed) = copy.deepcopy(network.state_dict()), masked(3, 16, 16)
    torch.testing.assert_close(network.train()(image, observed)[:1], network.eval()(image[:1], observed[:1]))
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_frozen_layers_fold_once_and_record_no_graph(monkeypatch):
    network, _ = pair()
    folds, fold = [], FourierConvolution.fold
    monkeypatch.setattr(FourierConvolution, "fold", lambda *arguments: folds.append(1) or fold(*arguments))
    with torch.inference_mode():
        train_only_the_end(network)(*masked(1, 8, 8))
    network(*masked(1, 8, 8)).sum().backward()
    assert not network.encode(torch.rand(1, 8, 8, 4)).requires_grad
    assert len(folds) == 4


def fused_step(network, other):
    optimiser = torch.optim.Adam(network.requires_grad_(True).parameters(), 0.01, fused=True)
    network(*masked(1, 8, 8)).sum().backward()
    network.requires_grad_(False)(*masked(1, 8, 8))
    optimiser.step()
    optimiser.zero_grad()


CHANGES = {
    "load": lambda network, other: network.load_state_dict(other.state_dict()),
    "assign": lambda network, other: network.load_state_dict(other.state_dict(), assign=True),
    "copy": lambda network, other: network.trunk[0].conv1.bn_g.weight.copy_(other.trunk[0].conv1.bn_g.weight),
    "statistics": lambda network, other: network.state_dict()["model.1.bn_l.running_var"].mul_(4),
    "round trip": lambda network, other: network.to(torch.bfloat16).float(),
    "fused step": fused_step,
}


@pytest.mark.parametrize("change", CHANGES)
def test_folded_weights_never_go_stale(change):
    network, fresh, inputs = pair()[0].requires_grad_(False), pair()[0], masked(1, 16, 16)
    before = network(*inputs)
    CHANGES[change](network, pair(seed=1)[0].requires_grad_(False))
    fresh.load_state_dict(network.state_dict())
    assert not torch.equal(network(*inputs), before)
    assert torch.equal(network(*inputs), fresh.requires_grad_(False)(*inputs))


def test_copies_follow_their_own_weights():
    network, other, inputs = pair()[0].requires_grad_(False), pair(seed=1)[0], masked(1, 16, 16)
    before, file = network(*inputs), io.BytesIO()
    torch.save(network, file)
    for clone in copy.deepcopy(network), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        clone(*inputs)
        clone.load_state_dict(other.state_dict())
        torch.testing.assert_close(clone(*inputs), other(*inputs))
    assert torch.equal(network(*inputs), before)


def test_a_network_made_in_inference_mode_runs():
    with torch.inference_mode():
        assert LaMa(8, 1, 1).requires_grad_(False)(*masked(1, 8, 8)).isfinite().all()


def test_recompute_changes_nothing():
    (network, _), inputs = pair(), masked(2, 16, 16)
    expected = results(network, inputs)
    network.recompute = True
    torch.testing.assert_close(results(network, inputs), expected, rtol=0, atol=0)


def test_a_deep_network_starts_at_a_steady_scale():
    torch.manual_seed(0)
    network = LaMa(8, 18, 3)
    network.init_for_training()
    image, observed = masked(2, 32, 32)
    x = torch.cat([image * observed, 1 - observed], 1).permute(0, 2, 3, 1)
    assert 0.2 < network.encode(x).square().mean().sqrt().item() < 5


def test_a_small_network_learns_from_scratch():
    torch.manual_seed(0)
    network = LaMa(8, 1, 1)
    network.init_for_training()
    optimiser, losses = torch.optim.Adam(network.parameters(), 3e-3), []
    for _ in range(120):
        image, observed = torch.rand(8, 3, 1, 1).expand(8, 3, 12, 12), masked(8, 12, 12)[1]
        loss = F.l1_loss(network(image, observed), image)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert sum(losses[-5:]) < 0.5 * sum(losses[:5])
