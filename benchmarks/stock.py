"""The baselines: deepinv's Restormer and spandrel's LaMa, as the paper used them or with PyTorch's switches on.

Their training steps are given one ready batch, so they pay nothing for loading, degradation or logging.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import deepinv
import torch
from torch import Tensor
from torch.nn.functional import l1_loss
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.works import STOCK_BYTES_PER_PIXEL, WARM_UP, Work
from fire_train.images.files import read_image
from fire_train.images.tensors import to_batch
from fire_train.runtime.devices import free_memory
from fire_train.runtime.files import shipped


def stock_network(name: str) -> Any:
    if name != "lama":
        return deepinv.models.Restormer(LayerNorm_type="WithBias", pretrained=None).train(name == "restormer")
    from spandrel.architectures.LaMa import LaMa

    network = LaMa(in_nc=4).eval().requires_grad_(False)
    for index in (24, 27, 30, 34):
        network.model.model[index].requires_grad_(True)
    return network


def flops(work: Work) -> float:
    """Of the stock network's matrix products and convolutions."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        network, x = stock_network(work.name), torch.empty(work.batch, 3, work.size, work.size)
        if work.name == "lama":
            network(x, x[:, :1]).sum().backward()
        else:  # the counter overrates a depthwise convolution's backward pass
            network(x)
    return counter.get_total_flops() * (3 if work.name == "restormer" else 1)


def _switched_on(work: Work, switches: str, folder: Path) -> tuple[Any, Callable[..., Tensor]]:
    """Restormer is compiled block by block, which takes minutes less than the whole and runs the same kernels."""
    layout = torch.channels_last if "last" in switches else torch.contiguous_format
    network = stock_network(work.name)
    (network.model if work.name == "lama" else network).load_state_dict(torch.load(folder / "weights.pth")["params"])
    network.to(work.device, memory_format=layout)
    if "compile" in switches:
        torch._dynamo.config.recompile_limit = 64
        for module in network.modules():
            if type(module).__name__ in ("TransformerBlock", "FFCResnetBlock"):
                module.compile(dynamic=False)
        if work.name == "lama":
            layers, compiled = network.model.model, partial(torch.compile, dynamic=False)
            network.model.model = torch.nn.Sequential(compiled(layers[:5]), *layers[5:23], compiled(layers[23:]))

    def forward(y: Tensor, *holes: Tensor) -> Tensor:
        with torch.autocast(work.device, torch.bfloat16, enabled="bf16" in switches):
            return network(y.contiguous(memory_format=layout), *holes).float()

    return network, forward


def _passes(work: Work, switches: str) -> int:
    """The paper's batch does not fit a card, so it is accumulated in as few equal parts as do."""
    share = 0 if work.name == "lama" else 0.5 if "compile" in switches else 0.9 if "bf16" in switches else 1.1
    fits = free_memory(torch.device(work.device)) / max(share * STOCK_BYTES_PER_PIXEL * work.size**2, 1)
    return next((n for n in range(1, work.batch) if work.batch % n == 0 and work.batch / n <= fits), work.batch)


def now(work: Work) -> float:
    if work.device == "cuda":
        torch.cuda.synchronize()
    return time.time()


def _timed(work: Work, step: Callable[[], None]) -> tuple[float, list[float]]:
    """When the first step ended, and the time per step. A GPU is left to run ahead, as it would be in use."""
    ends = []
    for count in [1] * WARM_UP + ([work.steps] if work.device == "cuda" else [1] * work.steps):
        for _ in range(count):
            step()
        ends.append((now(work), count))
    return ends[0][0], [(end - ends[n - 1][0]) / count for n, (end, count) in enumerate(ends) if n >= WARM_UP]


def training(work: Work, switches: str, folder: Path) -> tuple[float, list[float]]:
    network, forward = _switched_on(work, switches, folder)
    adam = torch.optim.Adam(
        [p for p in network.parameters() if p.requires_grad], 1e-4, fused=switches != "stock" or None
    )
    x, y = torch.rand(2, work.batch, 3, work.size, work.size, device=work.device)
    inputs, passes = [y, (y[:, :1] > 0.5).float()] if work.name == "lama" else [y], _passes(work, switches)

    def step() -> None:
        for clean, *degraded in zip(*(tensor.chunk(passes) for tensor in (x, *inputs)), strict=True):
            (l1_loss(forward(*degraded), clean) / passes).backward()
        adam.step()
        adam.zero_grad()

    return _timed(work, step)


@torch.no_grad()
def fire(work: Work, switches: str, folder: Path) -> tuple[float, list[float]]:
    """Algorithm 1 as a plain loop on deepinv's physics, one image at a time."""
    _, forward = _switched_on(work, switches, folder)
    images = [to_batch([read_image(path)], work.device) for path in sorted((folder / "images").iterdir())]
    kernel = partial(deepinv.physics.functional.gaussian_blur, device=work.device)
    physics, blur = (
        deepinv.physics.BlurFFT(images[0].shape[1:], kernel((25, 25), (2.0, 2.0)), work.device) for _ in "AH"
    )
    measured = [physics.A(image) + 0.01 * torch.randn_like(image) for image in images]
    iterates = [physics.A_adjoint(y) for y in measured]

    def iteration() -> None:
        for n, (x, y) in enumerate(zip(iterates, measured, strict=True)):
            sigma = 0.01 + 3 * torch.rand(()).item()
            degraded = blur.A(x, filter=kernel((31, 31), (sigma, sigma))) + 0.005 * torch.randn_like(x)
            iterates[n] = physics.prox_l2(forward(degraded), y, 20)

    return _timed(work, iteration)


def deepinv_trainer(work: Work, folder: Path) -> tuple[float, list[float]]:
    """`deepinv.Trainer` in fp32, with its own loading, generators and metrics. It cannot accumulate, so a batch
    that does not fit is timed as several smaller steps."""
    from torchvision.transforms import v2

    network, forward = _switched_on(work, "stock", folder)
    passes, shape, starts = _passes(work, "stock"), (3, work.size, work.size), []

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, y: Tensor, physics: Any, **unused: Any) -> Tensor:
            starts.append(now(work))
            network.train(work.name != "lama")
            return forward(y, 1 - physics.mask[:, :1]) if work.name == "lama" else forward(y)

    generators = deepinv.physics.generator
    if work.name == "lama":
        physics = deepinv.physics.Inpainting(shape, 0.5, device=work.device)
        generator = generators.BernoulliSplittingMaskGenerator(
            shape, 0.5, random_split_ratio=True, min_split_ratio=0.1, max_split_ratio=0.9, device=work.device
        )
    else:
        physics = deepinv.physics.BlurFFT(shape, noise_model=deepinv.physics.GaussianNoise(0.05), device=work.device)
        generator = generators.DiffractionBlurGenerator((31, 31), device=work.device)
    crop = v2.Compose(
        [v2.RandomCrop(work.size, pad_if_needed=True), v2.RGB(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    )
    photos = deepinv.datasets.ImageFolder(shipped("data") / "photos", x_path="*", transform=crop)
    order = [n % len(photos) for n in range((WARM_UP + work.steps + 1) * work.batch)]
    on_gpu = work.device == "cuda"
    loader = torch.utils.data.DataLoader(
        photos, work.batch // passes, sampler=order, num_workers=12 * on_gpu, pin_memory=on_gpu
    )
    adam = torch.optim.Adam([p for p in network.parameters() if p.requires_grad], 1e-4)
    deepinv.Trainer(
        Model(),
        physics,
        adam,
        loader,
        epochs=1,
        losses=deepinv.loss.SupLoss(torch.nn.L1Loss()),
        online_measurements=True,
        physics_generator=generator,
        device=work.device,
        save_path=None,
    ).train()
    starts = starts[::passes]
    return starts[1], [(starts[WARM_UP + work.steps] - starts[WARM_UP]) / work.steps]
