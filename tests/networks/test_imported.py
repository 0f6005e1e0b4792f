import copy
import functools

import pytest
import torch
from published_forms import publish, small_network, small_weights, write_torchscript
from spandrel import MAIN_REGISTRY, architectures
from torch.nn import functional

from fire_train.errors import FireTrainError
from fire_train.networks.imported import native_options, recognise
from fire_train.weights.files import load_weights, read_weights

NAMES = {"drunet": "DRUNet", "scunet": "SCUNet", "swinir_x2": "SwinIR", "swinir_x3": "SwinIR", "restormer": "Restormer"}
oracle = functools.cache(small_network)


def image(count, height, width):
    return torch.rand(count, 3, height, width, generator=torch.Generator().manual_seed(0)) * 1.4 - 0.2


def levels(network, count):
    return torch.linspace(0.02, 0.3, count) if network.takes_noise_level else None


@pytest.fixture(scope="module", params=NAMES)
def named(request, tmp_path_factory):
    name = request.param
    return name, recognise(read_weights(publish(tmp_path_factory.mktemp(name), name, oracle(name).state_dict())))


@torch.no_grad()
def test_outputs_equal_deepinvs_at_an_odd_size(named):
    name, network = named
    assert (network.architecture, network.takes_noise_level) == (NAMES[name], name == "drunet")
    assert network.scale == {"swinir_x2": 2, "swinir_x3": 3}.get(name, 1) and not network.takes_mask
    assert network.model.state_dict().keys() == oracle(name).state_dict().keys()
    x, sigma = image(2, 43, 45), levels(network, 2)
    padded = functional.pad(x, (0, 3, 0, 5), "reflect") if name in ("drunet", "restormer") else x
    expected = oracle(name)(padded, sigma)[..., : 43 * network.scale, : 45 * network.scale]
    torch.testing.assert_close(network(x, sigma), expected, atol=2e-5, rtol=1e-4)


@torch.no_grad()
def test_a_rebuilt_or_copied_network_is_the_same(named):
    network = named[1]
    x, sigma = image(1, 1, 3), levels(network, 1)
    out = network(x, sigma)
    assert out.shape == (1, 3, network.scale, 3 * network.scale)
    state = torch.get_rng_state()
    for other in (recognise(dict(network.model.state_dict())), copy.deepcopy(network)):
        assert torch.equal(other(x, sigma), out)
    assert torch.equal(torch.get_rng_state(), state)


def test_training_reaches_every_weight_and_keeps_samples_apart(named):
    network = copy.deepcopy(named[1]).train()
    x, sigma = image(2, 9, 7), levels(network, 2)
    out = network(x, sigma)
    out.square().mean().backward()
    assert network.training and all(weight.grad is not None for weight in network.parameters())
    with torch.no_grad():
        torch.testing.assert_close(network(x[:1], levels(network, 1)), out[:1], atol=2e-5, rtol=1e-4)


@torch.no_grad()
def test_bf16_does_not_round_the_output(named):
    network = named[1]
    x, sigma = image(1, 17, 16), levels(network, 1)
    with torch.autocast("cpu", torch.bfloat16):
        out = network(x, sigma)
    exact = network(x, sigma)
    assert out.dtype == torch.float32 and (out != out.bfloat16()).float().mean() > 0.9
    assert 0 < (out - exact).norm() < 0.02 * exact.norm()


@torch.no_grad()
def test_the_real_dncnn_denoises_as_its_layers_say(testdata):
    tensors = read_weights(testdata / "weights/dncnn_color_blind.pth")
    theirs = torch.load(testdata / "weights/dncnn_color_blind.pth", weights_only=False)  # its format is old
    torch.testing.assert_close(tensors, dict(theirs), rtol=0, atol=0)
    network = recognise(tensors)
    clean = functional.interpolate(image(1, 4, 4), (41, 37), mode="bilinear").clamp(0, 1)
    noise = noisy = clean + 0.05 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(1))
    for layer in range(0, 40, 2):
        weight, bias = tensors[f"model.{layer}.weight"], tensors[f"model.{layer}.bias"]
        noise = functional.conv2d(noise.relu() if layer else noise, weight, bias, padding=1)
    torch.testing.assert_close(network(noisy), noisy - noise)
    error = (network(noisy) - clean).norm()
    assert error < 0.5 * (noisy - clean).norm()
    with torch.autocast("cpu", torch.bfloat16):
        assert abs(20 * torch.log10((network(noisy) - clean).norm() / error)) < 0.05


@torch.no_grad()
def test_a_gray_network_sees_each_channel_with_its_samples_noise_level():
    model = architectures.DnCNN.DnCNN(in_nc=2, out_nc=1, nc=8, nb=5, act_mode="BR", mode="FDnCNN").eval()
    network = recognise(model.state_dict()).train()
    x, sigma = image(2, 6, 5), torch.tensor([0.1, 0.9])
    plane = sigma.view(2, 1, 1, 1).expand(2, 1, 6, 5)
    expected = torch.cat([model(torch.cat([channel, plane], 1)) for channel in x.split(1, 1)], 1)
    torch.testing.assert_close(network(x, sigma), expected)
    torch.testing.assert_close(network.model.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SPAN", {"num_in_ch": 3, "num_out_ch": 3, "feature_channels": 8}),
        ("PLKSR", {"dim": 16, "n_blocks": 2}),
        ("SeemoRe", {"num_layers": 2}),
        ("RCAN", {"n_resgroups": 2, "n_resblocks": 2}),
    ],
)
def test_networks_written_for_inference_take_batches_and_gradients(name, options):
    tensors = getattr(getattr(architectures, name), name)(**options).state_dict()
    network, x = recognise(tensors), image(2, 16, 16)
    out = network(x)
    out.sum().backward()
    assert torch.equal(x, image(2, 16, 16))
    assert next(weight for weight in network.parameters() if weight.requires_grad).grad is not None
    stock = MAIN_REGISTRY.load(tensors)
    expected = torch.cat([stock(one.clone()) for one in x.split(1)])
    torch.testing.assert_close(out.clamp(0, 1), expected, atol=1e-3, rtol=0)


@torch.no_grad()
def test_big_lama_is_native_and_takes_a_mask_of_observed_pixels(tmp_path):
    model = architectures.LaMa.LaMa(in_nc=4).eval()
    tensors = read_weights(write_torchscript(model.model.state_dict(), tmp_path / "big-lama.pt"))
    assert len(tensors) == 989
    assert native_options(tensors) == {"name": "lama", "width": 64, "blocks": 18, "downsamplings": 3}
    network = recognise(tensors)
    assert network.takes_mask and network.model.state_dict().keys() == tensors.keys()
    x, mask = image(2, 16, 24), (image(2, 16, 24)[:, :1] > 0.3).float()
    with torch.autocast("cpu", torch.bfloat16):
        out = network(x, mask)
    torch.testing.assert_close(out, model(x, 1 - mask))


def test_only_the_published_kind_of_restormer_is_native():
    from deepinv.models import Restormer

    with torch.device("meta"):
        published = Restormer(LayerNorm_type="WithBias", pretrained=None).state_dict()
    sizes = {"width": 48, "blocks": [4, 6, 6, 8], "refinement": 4, "heads": [1, 2, 4, 8], "expansion": 2.66}
    assert len(published) == 494 and native_options(published) == {"name": "restormer", **sizes}
    assert native_options(small_weights("drunet")) is None and native_options({}) is None
    for options in ({"LayerNorm_type": "BiasFree"}, {"LayerNorm_type": "WithBias", "bias": True}):
        model = Restormer(dim=8, num_blocks=(1, 1, 1, 1), ffn_expansion_factor=1.7, pretrained=None, **options).eval()
        assert native_options(model.state_dict()) is None
        torch.testing.assert_close(recognise(model.state_dict())(image(1, 8, 16)), model(image(1, 8, 16)))


INDEX = "layers.0.residual_group.blocks.0.attn.relative_position_index"


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("drunet", {"m_head.weight": None}, "no known architecture"),
        ("drunet", {"m_body.1.res.0.weight": None}, "do not fit"),
        ("drunet", {"m_head.weight": torch.ones(8, 7, 3, 3)}, "6 channels into 3"),
        ("drunet", {"m_tail.weight": torch.full((3, 8, 3, 3), torch.inf)}, "infinite"),
        ("drunet", {"m_body.99999999.res.0.weight": torch.ones(1)}, "limits are"),
        ("drunet", {"m_body.0.res.0.weight": torch.ones(20_000, 1, 1, 1)}, "far larger"),
        ("swinir_x2", {INDEX: torch.ones(40_000, 1)}, "far larger"),
        ("restormer", {"latent.1.ffn.dwconv.weight": None}, "1 missing"),
    ],
)
def test_unusable_weights_are_refused_in_a_few_lines(name, change, words):
    tensors = {key: tensor for key, tensor in (oracle(name).state_dict() | change).items() if tensor is not None}
    with pytest.raises(FireTrainError, match=words) as caught:
        recognise(tensors)
    assert len(str(caught.value).splitlines()) <= 5


def test_native_options_build_networks_that_take_the_weights():
    from fire_train.networks.lama.network import LaMa
    from fire_train.networks.restormer.network import Restormer

    for build, tensors in [(Restormer, small_weights("restormer")), (LaMa, LaMa(8, 2, 2).state_dict())]:
        options = native_options(tensors)
        assert options.pop("name") == build.__name__.lower()
        load_weights(build(**options), tensors, "a.pth")
