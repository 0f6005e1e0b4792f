"""The CUDA code, checked as far as it can be with no GPU. Each check is also shown a fault that it must catch.

The CUDA graphs' tests, which run on a stand-in too, are in test_acceleration.py.
"""

import math
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from stand_ins import compiling_for, fake_cuda
from support import batch, degradation
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend

from fire_train.cells import cells_of
from fire_train.config.evaluation import MethodOptions
from fire_train.config.networks import UNetOptions
from fire_train.config.problems import ProblemOptions
from fire_train.methods import Method
from fire_train.networks.cuda import compiled
from fire_train.networks.lama import network as lama
from fire_train.networks.lama.ops import grid_of
from fire_train.networks.layout import run_block
from fire_train.networks.restorer import scratch_restorer
from fire_train.networks.restormer import network as restormer
from fire_train.networks.restormer import ops
from fire_train.prior import Prior
from fire_train.registry import SOLVERS
from fire_train.rng import Rng
from fire_train.runtime import fast_paths
from fire_train.training.optimizers import build_optimizers

NEEDED_KEYS = {
    "kernels": {"values": [[[1, 2], [3, 4]], [[0, 1, 0]]]},
    "downsample": {"factor": 2},
    "mixture": {"of": ["jpeg", "pixel_mask", "gaussian_blur"]},
}
NAMES = ["noise", "gaussian_blur", "diffraction_blur", "motion_blur", "pixel_mask", "brush_mask", "jpeg", *NEEDED_KEYS]


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    pytest.importorskip("triton", minversion="3.8")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    from fire_train.networks.cuda import restormer

    return restormer


@pytest.mark.parametrize(("capability", "dtype"), [(75, torch.float32), (86, torch.bfloat16), (90, torch.bfloat16)])
def test_the_triton_kernels_compile(kernels, capability, dtype):
    x, weight = torch.zeros(1, 8, 8, 96, dtype=dtype), torch.zeros(96, 1, 3, 3)
    with compiling_for(capability) as built:
        kernels._depthwise(x, weight, [96])
        kernels._depthwise_backward([x], x, weight)
        kernels._gate(x, weight, kernels._gate(x, weight, None))
        kernels.layer_norm(x, weight.flatten()[:96], weight.flatten()[:96], 1e-5)
    assert len(built) == 5
    for kernel in built:
        assert f"sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= 48 * 1024  # what every card gives a block without being asked


def test_a_planted_fault_does_not_compile(kernels, monkeypatch):
    from triton.compiler import CompilationError

    monkeypatch.setitem(kernels.TILES, "plain", kernels.Tile(32, 16, 48, 4))
    with compiling_for(90), pytest.raises(CompilationError):
        kernels._depthwise(torch.zeros(1, 8, 8, 96), torch.zeros(96, 1, 3, 3), [96])


def waits_of(work):
    """Of its second call: the first may move constants to the device."""
    x = batch(2, 32, 32)
    with fake_cuda() as waits:
        x = x.to("cuda")
        work(x, Rng.of(0, range(2), "cuda"))
        waits.clear()
        assert work(x, Rng.of(1, range(2), "cuda")).is_cuda
        return waits


@pytest.mark.parametrize("name", NAMES)
def test_a_degradation_stays_on_the_device_and_never_waits(name):
    sampler = degradation(name, noise=[0.01, 0.1], **NEEDED_KEYS.get(name, {}))
    assert waits_of(lambda x, rng: sampler(x, rng).y) == []


@pytest.mark.parametrize(
    ("solver", "problem"),
    [
        ("fire", "sr2"),
        ("fire", "inpainting"),
        *((name, "motion_blur") for name in SOLVERS.options if name != "diffpir"),
    ],
)
def test_a_solver_stays_on_the_device_and_never_waits(solver, problem):
    """deepinv's DiffPIR needs a driver."""
    (cell,) = cells_of(ProblemOptions.check({"name": problem}))
    prior = Prior(scratch_restorer(UNetOptions(width=8, blocks=[1]), 0), degradation("noise", sigma=0.05))
    prior.restorer.network.forward = lambda image, noise: image * (1 - noise.view(-1, 1, 1, 1))
    keys = {"name": solver} | ({"iterations": 2} if "iterations" in SOLVERS.options[solver].key_names() else {})
    plan = Method("planned", MethodOptions.check({"prior": "a.safetensors", "solver": keys}), [prior]).plan(cell)

    @torch.no_grad()
    def solve(x, rng):
        return plan.solve(cell.degradation(x, rng), rng)

    waits = waits_of(solve)
    assert len(waits) <= {"dpir": 1, "wiener": math.inf}.get(solver, 0)  # for the noise level; to see if it converged


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_an_optimiser_stays_on_the_device_and_never_waits(name):
    def step(x, rng):
        network = torch.nn.Conv2d(8, 8, 3, device="cuda")
        for parameter in network.parameters():
            parameter.grad = torch.ones_like(parameter)
        for optimizer in build_optimizers(network, SimpleNamespace(optimizer=name, lr=1e-3), bf16=True):
            optimizer.found_inf = x.new_zeros(())
            optimizer.step()
        return network.weight

    assert waits_of(step) == []


def test_planted_waits_and_mixed_devices_are_caught():
    assert waits_of(lambda x, rng: x * x.max().item()) == ["item"]
    assert waits_of(lambda x, rng: x * torch.ones(32).to(x.device)) == ["copy"]
    with pytest.raises(RuntimeError, match="device"):
        waits_of(lambda x, rng: x * torch.arange(32))


def block_and_inputs(kind, device="cpu", dtype=torch.bfloat16):
    torch.manual_seed(0)
    x = torch.randn(2, 8, 8, 16).to(device, dtype).requires_grad_()
    if kind == "restormer":
        return restormer.Block(16, 2, 2.66).to(device), "forward", (x,)
    return lama.Block(16).to(device), "add", (x[..., :4].contiguous(), x[..., 4:].contiguous(), grid_of(x))


def total(outputs):
    return torch.cat([outputs] if isinstance(outputs, torch.Tensor) else outputs, 3).float().square().sum()


def traced_graphs(kind, monkeypatch):
    """Traces a block's CUDA branch, forward and backward, on tensors that have no values."""
    monkeypatch.setattr(ops, "on_gpu", lambda x: True)
    ops._tried_dtypes.append(torch.bfloat16)
    block, name, inputs = block_and_inputs(kind, "meta")
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    setattr(block, name, torch.compile(getattr(block, name), backend=counter, dynamic=False))
    total(block(*inputs)).backward()
    return counter.graphs


@pytest.mark.parametrize("kind", ["restormer", "lama"])
def test_a_block_is_traced_without_a_break(kind, kernels, monkeypatch):
    (graph,) = traced_graphs(kind, monkeypatch)
    assert ("fire_train.gate" in graph.code) == (kind == "restormer")


def test_a_planted_break_is_counted(kernels, monkeypatch):
    monkeypatch.setattr(kernels, "gated_features", torch.compiler.disable(kernels.gated_features))
    assert len(traced_graphs("restormer", monkeypatch)) > 1


def as_it_is(graph, inputs):
    return graph


def wrong(graph, inputs):
    """Every matrix product is a fifth too large."""
    for node in graph.graph.nodes:
        if node.target in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            node.target = (lambda product: lambda *operands: product(*operands[:-1], 1.2 * operands[-1]))(node.target)
    return lambda *inputs: torch.fx.Interpreter(graph).run(*inputs)


def failing(graph, inputs):
    raise RuntimeError("no C compiler")


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
@pytest.mark.parametrize(
    ("kind", "forward", "backward"),
    [
        ("restormer", as_it_is, as_it_is),
        ("lama", as_it_is, as_it_is),
        ("restormer", wrong, as_it_is),
        ("restormer", as_it_is, wrong),
        ("restormer", as_it_is, failing),
    ],
)
def test_compiled_blocks_are_used_only_if_they_reproduce_the_plain_ones(kind, forward, backward, monkeypatch, recwarn):
    torch._dynamo.reset()
    monkeypatch.setattr(compiled, "on_gpu", lambda x: True)
    monkeypatch.setattr(compiled, "BACKEND", aot_autograd(fw_compiler=forward, bw_compiler=backward))
    monkeypatch.setattr(compiled, "_compiled", cache(compiled._compiled.__wrapped__))
    block, name, inputs = block_and_inputs(kind)
    expected = torch.autograd.grad(total(block(*inputs)), list(block.parameters()))
    compiled.compile_blocks([block], name, training=True)
    found = torch.autograd.grad(total(run_block(block, *inputs, recompute=True)), list(block.parameters()))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)
    works = forward is backward
    assert (fast_paths.COMPILED in fast_paths.passed, fast_paths.COMPILED in fast_paths.failed) == (works, not works)
    assert any("without compiled blocks" in str(warning.message) for warning in recwarn) != works
