"""Any network that spandrel recognises, as a plain module with one calling convention."""

import math
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fire_train.errors import FireTrainError, some
from fire_train.weights.files import check_finite, load_weights

MOST_TENSORS, MOST_INDEX = 20_000, 999  # a number in a key becomes a count of layers
MOST_GROWTH, FREE_VALUES = 8, 200_000_000  # building makes at most 8 values per weight, plus 200 million
MOST_OPERATIONS = 500_000
MOST_SCALE = 16
NEEDS_FP32 = {"DnCNN", "LaMa"}  # bf16 costs the published DnCNN up to 0.35 dB in FiRe; LaMa has FFTs
CHANNELS_LAST = {"Compact", "DnCNN", "DRUNet", "ESRGAN", "Restormer", "SCUNet"}
# In evaluation mode these layers give the same values by a shortcut that breaks gradients or batches.
SHORTCUT_LAYERS = {"Conv3XC", "MoELayer", "PLKConv2d", "RectSparsePLKConv2d"}
RESTORMER_LEVELS = ("encoder_level1", "encoder_level2", "encoder_level3", "latent")

Tensors = Mapping[str, Tensor]


class ZooNetwork(nn.Module):
    """`forward(image, side)` on fp32 RGB of any size, unclamped. `model` holds the weights under their upstream keys.

    `side` is the noise level, of shape (N,), if `takes_noise_level`, and the N1HW mask, 1 where observed, if
    `takes_mask`.
    """

    def __init__(self, descriptor: Any) -> None:
        super().__init__()
        self.architecture: str = str(descriptor.architecture.id)
        self.scale: int = descriptor.scale
        self.takes_noise_level: bool = self.architecture == "DRUNet" or "FDnCNN" in descriptor.tags
        self.takes_mask: bool = descriptor.purpose == "Inpainting"
        self.supports_bf16: bool = descriptor.supports_bfloat16 and self.architecture not in NEEDS_FP32
        self.model: nn.Module = descriptor.model.model if self.takes_mask else descriptor.model
        self._channels: int = descriptor.input_channels
        self._sizes = descriptor.size_requirements
        self.multiple: int = 64 if self.architecture == "SCUNet" else self._sizes.multiple_of
        self._run = descriptor._call_fn  # the descriptor's own call clamps and forbids gradients
        self._layout = torch.channels_last if self.architecture in CHANNELS_LAST else torch.contiguous_format
        for module in self.model.modules():
            if type(module) is nn.Conv2d and (
                module.weight.shape[1] * module.groups in (self._channels, self._channels + 1)
                or module.out_channels in (self._channels, self._channels * self.scale**2)
            ):
                module.__class__ = _PixelConv2d
        self.model.to(memory_format=self._layout)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Batch statistics, dropout and drop-path stay off in either mode."""
        super().train(False)
        self.training = mode
        for module in self.model.modules():
            if type(module).__name__ in SHORTCUT_LAYERS:
                module.training = True
        return self

    def forward(self, image: Tensor, side: Tensor | None = None) -> Tensor:
        count, channels, height, width = image.shape
        x = image.reshape(-1, self._channels, height, width)
        if self.takes_noise_level or self.takes_mask:
            assert side is not None, f"{self.architecture} needs a noise level or a mask"
            plane = side if self.takes_mask else side.reshape(-1, 1, 1, 1)
            plane = plane.to(x).expand(count, 1, height, width).repeat_interleave(channels // self._channels, dim=0)
            x = torch.cat([x * plane, 1 - plane] if self.takes_mask else [x, plane], dim=1)
        x = self._padded(x).clone(memory_format=self._layout)  # some networks scale their input in place
        with nullcontext() if self.supports_bf16 else torch.autocast(x.device.type, enabled=False):
            if self.takes_mask:
                kept, holes = x[:, :-1], x[:, -1:]
                out = kept + holes * self.model(kept, holes)
            elif self.takes_noise_level:
                out = self.model(x)
            else:
                out = self._run(self.model, x)
        height, width = height * self.scale, width * self.scale
        return out[..., :height, :width].float().reshape(count, channels, height, width).contiguous()

    def _padded(self, x: Tensor) -> Tensor:
        """Mirrored to the right and below, as far as the image reaches, then repeated."""
        height, width = x.shape[-2:]
        if self.architecture == "SCUNet":  # as its authors do, where spandrel would mirror
            return functional.pad(x, (0, -width % 64, 0, -height % 64), "replicate")
        right, below = self._sizes.get_padding(width, height)
        if not right and not below:
            return x
        mirrored_right, mirrored_below = min(right, width - 1), min(below, height - 1)
        x = functional.pad(x, (0, mirrored_right, 0, mirrored_below), "reflect")
        return functional.pad(x, (0, right - mirrored_right, 0, below - mirrored_below), "replicate")


class _PixelConv2d(nn.Conv2d):
    """A layer that reads or writes pixels. It stays in fp32, since bf16 holds no more than 8 bits of one."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype))


def recognise(tensors: Tensors) -> ZooNetwork:
    """The network that these weights belong to, with them loaded. `network.model.state_dict()` rebuilds it."""
    descriptor = _describe(tensors)
    name, taken, given = descriptor.architecture.id, descriptor.input_channels, descriptor.output_channels
    advice = "\nA prior needs a network that restores gray or RGB images of any content, the same each time."
    if descriptor.purpose == "FaceSR":
        raise FireTrainError(f"These weights are {name}'s, which restores only aligned faces.{advice}")
    if name == "AuraSR":
        raise FireTrainError(f"These weights are {name}'s, whose output is random.{advice}")
    if name == "DnCNN" and taken in (4, 12):  # spandrel's reading of a network that works on 2x2 blocks of pixels
        raise FireTrainError("These weights look like FFDNet's, which is not supported. DRUNet and DnCNN are.")
    if taken != given or taken not in (1, 3) or not 1 <= descriptor.scale <= MOST_SCALE:
        raise FireTrainError(f"This {name} turns {taken} channels into {given}, at x{descriptor.scale}.{advice}")
    network = ZooNetwork(descriptor)
    own = network.model.state_dict()
    check_finite(own, f"this {name}")
    if own.keys() != tensors.keys():  # spandrel renamed keys, and may have read an option from the old names
        again = _describe(own)
        if (again.scale, again.input_channels, again.tags) != (descriptor.scale, taken, descriptor.tags):
            raise FireTrainError(f"This variant of {name} cannot be rebuilt from a bundle. Use a standard one.")
    return network


def _describe(tensors: Tensors) -> Any:
    import spandrel

    indices = (part for key in tensors for part in key.split(".") if re.fullmatch(r"[\d_\s+]*\d\s*", part))
    if len(tensors) > MOST_TENSORS or any(len(index) > len(str(MOST_INDEX)) for index in indices):
        raise FireTrainError(
            f"These weights describe too large a network: the limits are {MOST_TENSORS:,} tensors "
            f"and {MOST_INDEX + 1:,} layers in a row."
        )
    build: Callable[[dict[str, Tensor]], Any] = spandrel.MAIN_REGISTRY.load
    if "model.1.bn_l.running_mean" in tensors:  # spandrel knows LaMa by its training checkpoint's prefix
        tensors = {f"generator.{key}": tensor for key, tensor in tensors.items()}
    elif "encoder_level1.0.attn.temperature" in tensors and "refinement.0.attn.qkv_dwconv.weight" in tensors:
        build = _restormer_builder()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
            _Budget(sum(tensor.numel() for tensor in tensors.values())),
        ):
            return build(dict(tensors))
    except spandrel.UnsupportedModelError:
        raise FireTrainError(
            f"These weights are of no known architecture ({len(tensors):,} tensors: {some(tensors)}).\n"
            "Give weights of Restormer or of a network that spandrel supports, such as DRUNet, SCUNet or SwinIR."
        ) from None
    except FireTrainError:
        raise
    except Exception as error:  # spandrel trusts the keys and shapes that it is given
        detail = " ".join(str(error).split())[:240]
        raise FireTrainError(
            f"These weights resemble a known architecture but do not fit it:\n  {type(error).__name__}: {detail}\n"
            "Give the complete weights of an unmodified network."
        ) from error


class _Budget(TorchFunctionMode):
    """Stops a constructor that makes far more than the weights could fill, before the large allocation."""

    SIZED = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)

    def __init__(self, weights: int) -> None:
        super().__init__()
        self.values, self.operations = MOST_GROWTH * weights + FREE_VALUES, MOST_OPERATIONS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if func in self.SIZED:
            expected = torch.empty(*args, **kwargs | {"device": "meta"}).numel()
        else:  # the size of a broadcast
            expected = math.prod(map(max, zip(*((*reversed(t.shape), *[1] * 8) for t in given), strict=False)))
        self.operations -= 1
        if expected > self.values or self.operations < 0:
            raise FireTrainError(
                "These weights describe a network far larger than they can fill.\nThe file is damaged or incomplete."
            )
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not any(result.is_set_to(t) or result._is_view() for t in given):
            self.values -= result.numel()
        return result


def _restormer_builder() -> Callable[[dict[str, Tensor]], Any]:
    """spandrel leaves Restormer out, so deepinv's class is described to it."""
    from deepinv.models import Restormer
    from spandrel import Architecture, ImageModelDescriptor, SizeRequirements

    class RestormerArchitecture(Architecture):
        def load(self, state_dict: dict[str, Tensor]) -> Any:
            sizes = _restormer_sizes(state_dict)
            taken, given = state_dict["patch_embed.proj.weight"].shape[1], len(state_dict["output.weight"])
            model = Restormer(
                in_channels=taken,
                out_channels=given,
                dim=sizes["width"],
                num_blocks=sizes["blocks"],
                num_refinement_blocks=sizes["refinement"],
                heads=sizes["heads"],
                ffn_expansion_factor=sizes["expansion"],
                bias="output.bias" in state_dict,
                LayerNorm_type="WithBias" if "latent.0.norm1.body.bias" in state_dict else "BiasFree",
                dual_pixel_task="skip_conv.weight" in state_dict,
                pretrained=None,
            )
            load_weights(model, state_dict, "this Restormer")
            return ImageModelDescriptor(
                model,
                state_dict,
                architecture=self,
                purpose="Restoration",
                tags=[],
                supports_half=False,
                supports_bfloat16=True,
                scale=1,
                input_channels=taken,
                output_channels=given,
                size_requirements=SizeRequirements(multiple_of=8),
            )

    return RestormerArchitecture(id="Restormer", detect=lambda _: True).load


def native_options(tensors: Tensors) -> dict[str, Any] | None:
    """The options of this package's own Restormer or LaMa, if these weights have the layout of one."""
    try:
        if "latent.0.norm1.body.bias" in tensors and not {"output.bias", "skip_conv.weight"} & tensors.keys():
            colour = tensors["patch_embed.proj.weight"].shape[1] == len(tensors["output.weight"]) == 3
            return {"name": "restormer", **_restormer_sizes(tensors)} if colour else None
        width, channels = tensors["model.1.ffc.convl2l.weight"].shape[:2]
        blocks = [
            int(m[1]) for key in tensors if (m := re.fullmatch(r"model\.(\d+)\.conv1\.ffc\.convg2l\.weight", key))
        ]
        local, spectral = tensors[f"model.{min(blocks)}.conv1.ffc.convg2l.weight"].shape[:2]
    except (KeyError, IndexError, TypeError, ValueError, ZeroDivisionError):
        return None
    if channels != 4 or spectral != 3 * local or any(".lfu." in key for key in tensors):
        return None
    return {"name": "lama", "width": width, "blocks": len(blocks), "downsamplings": min(blocks) - 2}


def _restormer_sizes(tensors: Tensors) -> dict[str, Any]:
    def count(stage: str) -> int:
        return sum(key.startswith(f"{stage}.") and key.endswith(".attn.temperature") for key in tensors)

    # Each level has int(width * expansion) hidden channels: take the shortest decimal that gives them all.
    layers = [tensors[f"{level}.0.ffn.project_out.weight"].shape[:2] for level in RESTORMER_LEVELS]
    least = max(hidden / width for width, hidden in layers)
    decimals = (math.ceil(least * 10**digits) / 10**digits for digits in range(7))
    return {
        "width": len(tensors["patch_embed.proj.weight"]),
        "blocks": [count(level) for level in RESTORMER_LEVELS],
        "refinement": count("refinement"),
        "heads": [len(tensors[f"{level}.0.attn.temperature"]) for level in RESTORMER_LEVELS],
        "expansion": next((d for d in decimals if all(int(width * d) == hidden for width, hidden in layers)), least),
    }
