"""A network with its input conventions: R in the paper."""

import hashlib
import itertools
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fire_train.config.networks import (
    ImportedOptions,
    LamaOptions,
    MemoryUNetOptions,
    NetworkOptions,
    RestormerOptions,
    UNetOptions,
)
from fire_train.errors import FireTrainError
from fire_train.images.tensors import as_rgb
from fire_train.networks import onednn
from fire_train.networks.imported import ZooNetwork, native_options, recognise
from fire_train.networks.lama.network import LaMa
from fire_train.networks.memory_unet import MemoryUNet
from fire_train.networks.planes import from_planes, to_planes
from fire_train.networks.restormer.network import Restormer
from fire_train.networks.tiling import tiled
from fire_train.networks.turning import Kept
from fire_train.networks.unet import UNet
from fire_train.physics import mask_of
from fire_train.problem import InverseProblem
from fire_train.registry import NETWORKS
from fire_train.runtime.devices import uses_bf16
from fire_train.weights.files import load_weights

Memory = dict[int, Kept]

FREE_VALUES = 60_000_000  # a network may be this much larger than its weights before it is refused unbuilt

NETWORKS.register(RestormerOptions)(lambda options: Restormer(**options.model_dump(exclude={"name", "input"})))
NETWORKS.register(LamaOptions)(lambda options: LaMa(**options.model_dump(exclude={"name", "input"})))
NETWORKS.register(UNetOptions)(lambda options: UNet(options.width, options.blocks))
NETWORKS.register(MemoryUNetOptions)(lambda options: MemoryUNet(options.width, options.blocks))


class Restorer(nn.Module):
    """Turns a measurement into an image. Whatever the network's precision, what comes out is fp32."""

    def __init__(self, network: nn.Module, options: NetworkOptions) -> None:
        super().__init__()
        self.network, self.options, self.precision, self.calls = network, options, "fp32", 0

    def choose_precision(self, asked: str, device: torch.device) -> None:
        """`auto` is bf16 where the device has it. It is fp32 for a network that is not proven in bf16.

        An imported network is not: bf16 cost DnCNN up to 0.35 dB in FiRe.
        """
        roundable = getattr(self.network, "supports_int8", False) and not self.training and device.type == "cpu"
        proven = self.options.name != "imported" or self.training or asked != "auto"
        self.precision = "fp32"
        if uses_bf16(asked, device) and proven and getattr(self.network, "supports_bf16", True):
            self.precision = "bf16"
        elif asked == "int8" and roundable and onednn.is_available():
            self.precision = "int8"

    def forward(self, problem: InverseProblem, memory: Memory | None = None, noise: Tensor | float = 0) -> Tensor:
        """`memory` is what a network that remembers keeps between the calls of one solve.

        `noise` is that of the measurement which is being solved. int8 is used only where that hides its rounding.
        """
        image = problem.y
        if image.ndim != 4:
            raise FireTrainError(f"A prior takes images of shape (N, C, H, W), but got {tuple(image.shape)}.")
        if self.options.input == "adjoint":
            image = problem.physics.A_adjoint(image)
        elif self.options.input == "inverse":
            image = problem.inverse()
        elif self.options.upscale == 1 and problem.reduces:
            image = problem.start()
        channels, side = image.shape[1], self._side_input(problem)
        if channels not in (1, 3):
            shrunk = [each / 2 if channels == 2 and each.ndim == 1 else each for each in side]  # as the planes are
            image, side = to_planes(image), [each.repeat_interleave(channels, 0) for each in shrunk]
        self.calls += 1
        int8 = self.precision == "int8" and bool(torch.as_tensor(noise).min() >= onednn.LEAST_NOISE)
        with torch.autocast(image.device.type, torch.bfloat16, enabled=self.precision == "bf16"):
            result = tiled(self._remembering(memory, int8), as_rgb(image), side, self.options.upscale).float()
        return result if channels == 3 else from_planes(result.mean(1, keepdim=True), channels)

    def _remembering(self, memory: Memory | None, int8: bool) -> Callable[..., Tensor]:
        """The tiles of a large image come in the same order at each call, and each has a memory of its own."""
        if not self.options.memory:
            return self.network
        tiles = itertools.count()

        def call(*inputs: Tensor) -> Tensor:
            fresh = {onednn.INT8: int8}
            return self.network(*inputs, fresh if memory is None else memory.setdefault(next(tiles), fresh))

        return call

    def _side_input(self, problem: InverseProblem) -> list[Tensor]:
        if self.options.side_input == "noise_level":
            return [problem.noise_levels()]
        if self.options.side_input != "mask":
            return []
        if (observed := mask_of(problem.physics)) is None:
            raise FireTrainError(
                "An inpainting network needs a mask: give it fire_train.physics.Mask or deepinv's Inpainting."
            )
        return [observed.expand_as(problem.y).amin(1, keepdim=True)]

    def tensors(self) -> dict[str, Tensor]:
        """The weights, under the keys of the network's authors."""
        return (self.network.model if isinstance(self.network, ZooNetwork) else self.network).state_dict()

    @cached_property
    def digest(self) -> str:
        """Names a network whose weights no longer change. Bundles that were tuned together know each other by it."""
        digest = hashlib.sha256(self.options.input.encode())
        for name, tensor in sorted(self.tensors().items()):
            digest.update(name.encode())
            digest.update(tensor.detach().cpu().contiguous().numpy().data)
        return digest.hexdigest()[:16]


def scratch_restorer(options: NetworkOptions, seed: int) -> Restorer:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = NETWORKS.build(options)
        getattr(network, "init_for_training", lambda: None)()
    return Restorer(network, options)


class _WithoutDraws(TorchFunctionMode):
    """On the meta device a random draw does nothing, yet the first one imports SymPy, for a third of a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").endswith(("uniform_", "normal_")):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def loaded_restorer(options: NetworkOptions, tensors: Mapping[str, Tensor], source: str) -> Restorer:
    if isinstance(options, ImportedOptions):
        network = recognise(tensors)
        if _describe(network).plain() != {**options.plain(), "input": "y"}:
            raise FireTrainError(
                f"{source} holds a {network.architecture} x{network.scale}, not the {options.architecture} described."
            )
        return Restorer(network, options)
    with torch.device("meta"), _WithoutDraws():
        needed = sum(tensor.numel() for tensor in NETWORKS.build(options).state_dict().values())
    found = sum(tensor.numel() for tensor in tensors.values())
    if needed > found + FREE_VALUES:
        raise FireTrainError(
            f"The weights in {source} hold {found:,} values, but this {options.name} needs {needed:,}."
        )
    with torch.random.fork_rng(devices=[]):
        network = NETWORKS.build(options)
    load_weights(network, tensors, source)
    return Restorer(network, options)


def detect_network(tensors: Mapping[str, Tensor]) -> tuple[NetworkOptions, Mapping[str, Tensor]]:
    """Which network these weights belong to, and the weights under that network's keys."""
    if native := native_options(tensors):
        return NETWORKS.find(native["name"]).check(native, under="network"), tensors
    network = recognise(tensors)
    return _describe(network), network.model.state_dict()


def _describe(network: ZooNetwork) -> ImportedOptions:
    takes = "mask" if network.takes_mask else "noise_level" if network.takes_noise_level else None
    return ImportedOptions.check({"architecture": network.architecture, "scale": network.scale, "takes": takes})
