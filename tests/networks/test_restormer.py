import os
import subprocess
import sys
import types
import warnings

import pytest
import torch
from deepinv.models import Restormer as Oracle

from fire_train.networks.restormer.network import Restormer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SMALL = {"width": 16, "blocks": (1, 1, 1, 2), "refinement": 1}


def pair(device, width=16, blocks=(1, 1, 1, 2), refinement=1):
    """Our network in fp32 and deepinv's in fp64, with the same weights and none of them at its default."""
    torch.manual_seed(0)
    oracle = Oracle(
        dim=width, num_blocks=blocks, num_refinement_blocks=refinement, LayerNorm_type="WithBias", pretrained=None
    )
    with torch.no_grad():
        for name, parameter in oracle.named_parameters():
            if "temperature" in name:
                parameter.uniform_(1, 8)
            elif "norm" in name:
                parameter.add_(0.3 * torch.randn_like(parameter))
    network = Restormer(width, blocks, refinement)
    network.load_state_dict(oracle.state_dict())
    return network.to(device), oracle.double().eval()


def error(found, expected):
    return ((found.cpu() - expected.cpu()).norm() / expected.norm().item()).item()


def results(network, x, bf16=False, mean=0):
    """The correction that the network makes, and every gradient of a fixed linear loss."""
    parameters = dict(network.named_parameters())
    x = x.to(parameters["output.weight"]).requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16):
        y = network(x)
    assert y.dtype == x.dtype
    direction = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x) + mean
    gradients = torch.autograd.grad(y, [x, *parameters.values()], direction)
    named = dict(zip(["input", *parameters], gradients, strict=True))
    # Alone, a temperature's gradient is one number that may cancel to nothing.
    temperatures = torch.cat([named.pop(name) for name in parameters if "temperature" in name])
    return {"correction": (y - x).detach(), "temperatures": temperatures, **named}


@pytest.fixture(autouse=True)
def no_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def test_keys_are_the_published_checkpoints():
    with torch.device("meta"):
        network, oracle = Restormer(), Oracle(LayerNorm_type="WithBias", pretrained=None)
    shapes = {key: tensor.shape for key, tensor in network.state_dict().items()}
    assert shapes == {key: tensor.shape for key, tensor in oracle.state_dict().items()}
    assert (len(shapes), sum(p.numel() for p in network.parameters())) == (494, 26_126_644)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("width", "shape"), [(16, (2, 3, 24, 32)), (16, (1, 3, 37, 21)), (6, (3, 3, 16, 24))])
def test_output_and_gradients_equal_deepinvs(device, width, shape):
    network, oracle = pair(device, width)
    x = torch.rand(shape)
    found, expected = results(network, x), results(oracle, x)
    for name in expected:
        assert error(found[name], expected[name]) < 2e-4, name
    with torch.inference_mode():
        assert error(network(x.to(device)).cpu() - x, expected["correction"]) < 2e-5


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_stays_close_at_the_published_widths(device):
    network, oracle = pair(device, 48, (1, 1, 1, 1), 0)
    x = torch.rand(2, 3, 32, 40)
    found, expected = results(network, x, bf16=True), results(oracle.float(), x)
    assert error(found["correction"], expected["correction"]) < 0.02
    for name in expected:
        assert error(found[name], expected[name]) < 0.1, name
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        assert error(network(x.to(device)).cpu() - x, expected["correction"]) < 0.02


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-3), (True, 0.05)])
def test_gradients_summed_over_a_large_patch_stay_accurate(device, bf16, tolerance):
    """PyTorch's CPU LayerNorm fails this in bf16. The patch is also large enough to be cut into strips."""
    network, oracle = pair(device, 16, (1, 0, 0, 0), 0)
    x = torch.rand(1, 3, 200, 256)
    found, expected = results(network, x, bf16, mean=1), results(oracle.float(), x, mean=1)
    for name in expected:
        assert error(found[name], expected[name]) < tolerance, name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [(1, 1), (1, 9), (7, 2)])
def test_tiny_images_work_in_training_mode(device, size):
    network, oracle = pair(device)
    x = torch.rand(1, 3, *size)
    assert error(results(network.train(), x)["correction"], results(oracle, x)["correction"]) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
def test_queries_of_zero_stay_finite(device):
    network = Restormer(**SMALL).to(device)
    assert all(t.isfinite().all() for t in results(network, torch.zeros(1, 3, 8, 8), bf16=True).values())


@pytest.mark.parametrize("device", DEVICES)
def test_recompute_keeps_less_and_changes_nothing(device):
    network, _ = pair(device)
    x = torch.rand(1, 3, 64, 64)

    def run():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            return results(network, x), sum(kept)

    expected, everything = run()
    network.recompute = True
    found, less = run()
    assert less < everything / 4
    for name in expected:
        assert error(found[name], expected[name]) < 1e-5, name


def test_training_starts_from_the_identity():
    with torch.device("meta"):
        network = Restormer(16, (1, 1, 1, 2), 0)
    network.to_empty(device="cpu").init_for_training()
    x = torch.rand(2, 3, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(network(x), x)
    assert results(network, x)["output.weight"].norm() > 0


def test_heads_must_divide_the_width():
    with pytest.raises(ValueError, match="must divide"):
        Restormer(16, heads=(3, 2, 4, 8))


def test_importing_the_networks_is_light():
    code = "import sys, fire_train.networks.acceleration; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"deepinv", "spandrel", "pytorch_lightning", "torch._dynamo"} & set(loaded)


def test_the_cuda_path_equals_the_plain_one_in_tritons_interpreter():
    """Covers the kernels' arithmetic and edges, and tracing for compilation, on machines without a GPU."""
    pytest.importorskip("triton", minversion="3.8")  # the interpreter of 3.6 fails with NumPy 2.4
    code = """
import torch
from fire_train.networks.restormer import network as restormer
from fire_train.networks.cuda import restormer as restormer_cuda
from fire_train.networks.restormer import ops as restormer_ops

from triton.language import int1
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

def typed(builder, *arguments, compute=InterpreterBuilder.binary_op):
    result = compute(builder, *arguments)  # it gives a comparison the type of its operands, which no mask may have
    return TensorHandle(result.data, int1) if result.data.dtype == bool else result

InterpreterBuilder.binary_op = typed
torch.manual_seed(0)
block, x = restormer.Block(12, 2, 2.66), torch.randn(2, 12, 18, 12, requires_grad=True)

def run(function):
    y = function(x)
    with torch.no_grad():
        inferred = block(x.clone())
    return y, inferred, *torch.autograd.grad(y.square().sum(), [x, *block.parameters()])

expected = run(block)
restormer_cuda._gram.register_kernel("cpu")(lambda x: x.flatten(1, 2).mT @ x.flatten(1, 2))  # CUDA alone has out_dtype
restormer_ops.uses_bf16 = lambda *_: False  # the interpreter has no bf16
with torch.inference_mode():
    assert restormer_ops.triton_works(x.device)
restormer_ops._backend = lambda x: restormer_cuda
found = run(torch.compile(block, backend="aot_eager", fullgraph=True))
print(torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]).max().item())
"""
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) < 1e-4


@pytest.mark.parametrize("error", [1, 1.03])
def test_kernels_that_disagree_with_the_plain_operations_are_not_used(error, monkeypatch):
    from fire_train.networks import cuda
    from fire_train.networks.restormer import ops as restormer_ops
    from fire_train.networks.restormer import plain as restormer_plain

    kernels = types.SimpleNamespace(**vars(restormer_plain))
    kernels.gated_features = lambda *inputs: error * restormer_plain.gated_features(*inputs)
    monkeypatch.setattr(cuda, "restormer", kernels, raising=False)
    monkeypatch.setattr(restormer_ops, "uses_bf16", lambda *_: True)
    with warnings.catch_warnings(action="ignore"):
        assert restormer_ops.triton_works(torch.device("cpu")) == (error == 1)


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(1, 1, 1, 6), (2, 70, 37, 48), (3, 128, 200, 160)])
def test_triton_kernels_equal_the_plain_operations(shape, monkeypatch):
    from fire_train.networks.restormer import ops

    torch.manual_seed(0)
    width = shape[3]
    inputs = [torch.randn(size, device="cuda") for size in (shape, (3 * width, width), (3 * width, 1, 3, 3))]
    inputs[1] /= width**0.5

    def run():
        leaves = [t.clone().requires_grad_() for t in inputs]
        outputs = [*ops.products_and_values(*leaves, 2), ops.gated_features(*leaves)]
        with torch.no_grad():
            normalised = ops.layer_norm(inputs[0], inputs[1][0], inputs[1][1], 1e-5)
        torch.manual_seed(1)
        directions = [torch.randn(t.shape, device="cuda") for t in outputs]
        return [*outputs, normalised, *torch.autograd.grad(outputs, leaves, directions)]

    assert ops.triton_works(torch.device("cuda"))
    found = run()
    monkeypatch.setattr(ops.fast_paths, "allowed", False)
    for ours, plain in zip(found, run(), strict=True):
        assert error(ours, plain) < 1e-4
