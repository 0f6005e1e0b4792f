import contextlib
import copy

import pytest
import torch
from stand_ins import record_graphs_on_the_cpu
from torch import nn

from fire_train.config.machine import MachineOptions
from fire_train.networks.acceleration import accelerate
from fire_train.networks.lama.network import LaMa
from fire_train.networks.restormer import ops
from fire_train.networks.restormer.network import Restormer
from fire_train.runtime import fast_paths
from fire_train.runtime.cluster import join_cluster

MANY = 10**6


@pytest.fixture
def stand_in(monkeypatch):
    return record_graphs_on_the_cpu(monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """On the CPU, the graphs are stand-ins."""
    if request.param == "cpu":
        request.getfixturevalue("stand_in")
    return request.param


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
def no_synchronisation(device):
    if device == "cpu":
        yield
        return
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


@pytest.mark.parametrize("kind", ["restormer", "frozen lama"])
def test_graphs_follow_inputs_shapes_and_weights(kind, device):
    network, plain = build(kind, device), build(kind, device)
    accelerate(network, "cuda", 60, training=False)
    sizes = [(32, 32), (17, 40), (8, 8), (9, 9), (24, 24), (32, 32)]
    for round_, size in enumerate(sizes + sizes[:2]):
        with torch.inference_mode() if round_ % 2 else torch.no_grad():
            inputs = torch.rand(5, 2, 3, *size, device=device)
            outputs = [call(network, x) for x in inputs[:4]]
            with no_synchronisation(device):
                outputs.append(call(network, inputs[4]))
            torch.testing.assert_close(outputs, [call(plain, x) for x in inputs])
        assert (network.forward if kind == "restormer" else network.encode).recordings
        if round_ >= 5:
            weights = {key: 1.2 * tensor for key, tensor in plain.state_dict().items()}
            for target in (network, plain):
                target.load_state_dict({key: t.clone() for key, t in weights.items()}, assign=round_ == 6)


@pytest.mark.parametrize("kind", ["restormer", "frozen lama", "lama"])
@pytest.mark.parametrize(
    ("device", "calls"),
    [("cpu", 60), *(pytest.param("cuda", calls, marks=pytest.mark.cuda) for calls in (60, MANY))],
    indirect=["device"],
)
@pytest.mark.filterwarnings("ignore:`broadcast_buffers`")
def test_training_under_ddp_with_accumulation_and_validation(kind, calls, device, tmp_path):
    network, plain = build(kind, device), build(kind, device)
    accelerate(network, "cuda", calls, training=True)
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(network, broadcast_buffers=False)
        optimiser = torch.optim.Adam([p for p in network.parameters() if p.requires_grad], 1e-3, fused=True)
        for step in range(6):
            network.recompute = step == 5
            first, second = torch.rand(2, 2, 3, 32, 32, device=device)
            plain.load_state_dict(network.state_dict())
            plain.zero_grad()
            network.zero_grad()
            with no_synchronisation(device) if step == 4 else contextlib.nullcontext():
                with wrapped.no_sync():
                    call(wrapped, first).square().mean().backward()
                call(wrapped, second).square().mean().backward()
            for x in (first, second):
                call(plain, x).square().mean().backward()
            assert (gradient(network) - gradient(plain)).norm() < 0.03 * gradient(plain).norm()
            with torch.no_grad():
                x = torch.rand(1, 3, 19, 45, device=device)
                torch.testing.assert_close(call(network, x), call(plain, x), atol=0.02, rtol=0.02)
            optimiser.step()
        assert (network.forward if kind == "restormer" else network.encode).recordings
        assert (fast_paths.COMPILED in fast_paths.passed) == (calls == MANY)
    finally:
        torch.distributed.destroy_process_group()


def test_graphs_allow_two_forward_passes_before_the_backward_pass(device):
    network, plain = build("restormer", device), build("restormer", device)
    accelerate(network, "cuda", 60, training=True)
    for first, second in torch.rand(4, 2, 1, 3, 16, 16, device=device):
        for target in (network, plain):
            target.zero_grad()
            call(target, first)  # its result is dropped
            (call(target, first) - call(target, second)).square().mean().backward()
        assert (gradient(network) - gradient(plain)).norm() < 0.01 * gradient(plain).norm()
    loss = call(network, first).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="only one backward pass"):
        loss.backward()


def outputs_and_expected(network, count=4):
    accelerate(network, "cuda", 60, training=False)
    with torch.no_grad():
        inputs = torch.rand(count, 1, 3, 16, 16)
        return [network(x) for x in inputs], [type(network).forward(network, x) for x in inputs]


@pytest.mark.parametrize("fault", ["reads a value", "freezes a value", "returns its input", "cannot end"])
def test_a_planted_fault_in_a_graph_is_caught_and_the_plain_network_runs(fault, stand_in, monkeypatch):
    forward, stream = Restormer.forward, stand_in.stream

    def faulty(network, x):
        if fault == "returns its input" and stand_in.stream is not stream:
            return x.clone()
        scale = {"reads a value": lambda: x.max().item(), "freezes a value": lambda: float(x.numpy().max())}
        return x + 0.01 * scale.get(fault, lambda: 1)() * (forward(network, x) - x)

    monkeypatch.setattr(Restormer, "forward", faulty)
    stand_in.capture_fails = fault == "cannot end"
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        torch.testing.assert_close(*outputs_and_expected(build("restormer", "cpu")))
    assert stand_in.stream is stream
    assert not fast_paths.passed


@pytest.mark.parametrize(("free", "recorded"), [(12e9, True), (10e9, False)])
def test_a_graph_is_recorded_only_if_its_peak_leaves_room(free, recorded, stand_in):
    network, stand_in.free = build("restormer", "cpu"), free
    network.encoder_level1[0].register_forward_hook(lambda *_: setattr(stand_in, "reserved", 4.5e9))
    torch.testing.assert_close(*outputs_and_expected(network, 6))
    assert bool(network.forward.recordings) == recorded


def test_one_key_turns_every_fast_path_off(stand_in, monkeypatch):
    monkeypatch.setattr(ops, "on_gpu", lambda x: True)
    join_cluster(MachineOptions.check({"accelerator": "cpu", "fast_paths": "false"}))
    network = build("restormer", "cpu")
    accelerate(network, "cuda", MANY, training=True)
    for x in torch.rand(4, 1, 3, 16, 16):
        call(network, x).sum().backward()
    assert not any("forward" in vars(module) for module in network.modules())
    assert not fast_paths.passed and not fast_paths.failed
