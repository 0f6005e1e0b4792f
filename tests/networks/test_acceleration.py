import contextlib
import copy
import platform
import subprocess
import sys

import pytest
import torch
from torch import nn

from fire_train.networks.acceleration import accelerate
from fire_train.networks.lama.network import LaMa
from fire_train.networks.restormer.network import Restormer

MANY = 10**6


def build(kind, device):
    torch.manual_seed(0)
    if kind == "restormer":
        return Restormer(16, (2, 0, 0, 0), 0).to(device)
    network = LaMa(16, 2, 2).to(device)
    if kind == "frozen lama":
        network.requires_grad_(False)
        for layer in network.last_convolutions():
            layer.requires_grad_(True)
    return network


def call(network, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        inner = getattr(network, "module", network)
        return network(x, (x[:, :1] > 0.5).float()) if isinstance(inner, LaMa) else network(x)


def gradient(network):
    return torch.cat([p.grad.flatten() for p in network.parameters() if p.requires_grad])


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", ["restormer", "frozen lama"])
@pytest.mark.parametrize("training", [False, True])
def test_keys_copies_and_cpu_results_are_untouched(kind, training):
    network, plain, x = build(kind, "cpu"), build(kind, "cpu"), torch.rand(1, 3, 16, 16)
    for device in ("cpu", "cuda", "cuda"):  # a network set up for a GPU may be moved back
        accelerate(nn.Sequential(network), device, 60, training)
    assert list(network.state_dict()) == list(plain.state_dict())
    clone = copy.deepcopy(network)
    assert torch.equal(call(network, x), call(plain, x))
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.zero_()
    assert torch.equal(call(clone, x), call(plain, x))


def test_other_networks_are_left_alone():
    network = nn.Sequential(nn.Conv2d(3, 3, 1))
    before = [dict(vars(module)) for module in network.modules()]
    accelerate(network, "cuda", 60, training=False)
    assert [vars(module) for module in network.modules()] == before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
def test_a_prepared_process_reuses_its_pages():
    code = """
import resource, torch
from fire_train.networks.acceleration import prepare_process
prepare_process("cpu")
for _ in range(20):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(1 << 24)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    assert int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout) < 30


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["restormer", "frozen lama"])
def test_graphs_follow_inputs_shapes_and_weights(kind):
    network, plain = build(kind, "cuda"), build(kind, "cuda")
    accelerate(network, "cuda", 60, training=False)
    sizes = [(32, 32), (17, 40), (8, 8), (9, 9), (24, 24), (32, 32)]
    for round_, size in enumerate(sizes + sizes[:2]):
        with torch.inference_mode() if round_ % 2 else torch.no_grad():
            inputs = torch.rand(5, 2, 3, *size, device="cuda")
            outputs = [call(network, x) for x in inputs[:4]]
            with no_synchronisation():
                outputs.append(call(network, inputs[4]))
            torch.testing.assert_close(outputs, [call(plain, x) for x in inputs])
        assert (network.forward if kind == "restormer" else network.encode).recordings
        if round_ >= 5:
            weights = {key: 1.2 * tensor for key, tensor in plain.state_dict().items()}
            for target in (network, plain):
                target.load_state_dict({key: t.clone() for key, t in weights.items()}, assign=round_ == 6)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["restormer", "frozen lama", "lama"])
@pytest.mark.parametrize("calls", [60, MANY])
def test_training_under_ddp_with_accumulation_and_validation(kind, calls, tmp_path):
    network, plain = build(kind, "cuda"), build(kind, "cuda")
    accelerate(network, "cuda", calls, training=True)
    torch.distributed.init_process_group("nccl", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(network, broadcast_buffers=False)
        optimiser = torch.optim.Adam([p for p in network.parameters() if p.requires_grad], 1e-3, fused=True)
        for step in range(6):
            network.recompute = step == 5
            first, second = torch.rand(2, 2, 3, 32, 32, device="cuda")
            plain.load_state_dict(network.state_dict())
            plain.zero_grad()
            network.zero_grad()
            with no_synchronisation() if step == 4 else contextlib.nullcontext():
                with wrapped.no_sync():
                    call(wrapped, first).square().mean().backward()
                call(wrapped, second).square().mean().backward()
            for x in (first, second):
                call(plain, x).square().mean().backward()
            assert (gradient(network) - gradient(plain)).norm() < 0.03 * gradient(plain).norm()
            with torch.no_grad():
                x = torch.rand(1, 3, 19, 45, device="cuda")
                torch.testing.assert_close(call(network, x), call(plain, x), atol=0.02, rtol=0.02)
            optimiser.step()
        assert (network.forward if kind == "restormer" else network.encode).recordings
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.cuda
def test_graphs_allow_two_forward_passes_before_the_backward_pass():
    network, plain = build("restormer", "cuda"), build("restormer", "cuda")
    accelerate(network, "cuda", 60, training=True)
    for first, second in torch.rand(4, 2, 1, 3, 16, 16, device="cuda"):
        for target in (network, plain):
            target.zero_grad()
            call(target, first)  # its result is dropped
            (call(target, first) - call(target, second)).square().mean().backward()
        assert (gradient(network) - gradient(plain)).norm() < 0.01 * gradient(plain).norm()
    loss = call(network, first).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="only one backward pass"):
        loss.backward()
