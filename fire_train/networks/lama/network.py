"""LaMa (Suvorov et al., WACV 2022), with the keys of big-lama's generator.

The convolution and BatchNorm modules only hold tensors under those keys. BatchNorm always uses its stored statistics,
so it is folded into the weights, and no sample depends on its batch.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fire_train.networks import winograd
from fire_train.networks.folding import Folded, affine
from fire_train.networks.lama.ops import Grid, add_spectral, grid_of, reflect, reflection, to_colours
from fire_train.networks.layout import (
    as_filters,
    convolve,
    pad_to_multiple,
    run_block,
    to_nchw,
    to_nhwc,
    working_dtype,
)

MAX_CHANNELS = 1024


def _conv(inputs: int, outputs: int, size: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, bias=False)


def _scaled(module: nn.Module, name: str, scale: Tensor) -> Tensor:
    return module.get_parameter(f"{name}.weight") * scale.view(-1, 1, 1, 1)


def _split(channels: int) -> tuple[int, int]:
    """The local and the global share of the trunk's channels."""
    wide = int(channels * 0.75)
    return channels - wide, wide


class Encode(nn.Module):
    """Convolution, BatchNorm and ReLU. The last one also has the trunk's global channels, after the local ones."""

    def __init__(self, inputs: int, local: int, wide: int, size: int, stride: int) -> None:
        super().__init__()
        self.margin, self.stride = size // 2, stride
        self.ffc = nn.ModuleDict({"convl2l": _conv(inputs, local, size)})
        self.bn_l = nn.BatchNorm2d(local)
        self.norms = {"convl2l": self.bn_l}
        if wide:
            self.ffc["convl2g"] = _conv(inputs, wide, size)
            self.bn_g = self.norms["convl2g"] = nn.BatchNorm2d(wide)
        self.folded = Folded(self)

    def fold(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        scales, shifts = zip(*map(affine, self.norms.values()), strict=True)
        weight = torch.cat([_scaled(self.ffc, name, scale) for name, scale in zip(self.norms, scales, strict=True)])
        return as_filters(weight, dtype), torch.cat(shifts).to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        padded = reflect(x, reflection(x, self.margin))
        return convolve(padded, *self.folded.get(self.fold, x.dtype), stride=self.stride).relu_()


class FourierWeights(NamedTuple):
    from_local: Tensor
    global_to_local: Tensor
    local_shift: Tensor
    global_shift: Tensor
    squeeze: Tensor
    squeeze_shift: Tensor
    spectral: Tensor
    spectral_shift: Tensor
    expand: Tensor
    by_tiles: tuple[winograd.Layer, ...]  # the two 3 x 3 convolutions, if they are frozen and on a CPU


class FourierConvolution(nn.Module):
    """The parameters of a fast Fourier convolution (FFC) and its BatchNorms."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        local, wide = _split(channels)
        half = wide // 2
        squeeze_norm, spectral_norm = self.inner_norms = nn.BatchNorm2d(half), nn.BatchNorm2d(2 * half)
        spectral = {
            "conv1": nn.Sequential(_conv(wide, half, 1), squeeze_norm),
            "fu": nn.ModuleDict({"conv_layer": _conv(2 * half, 2 * half, 1), "bn": spectral_norm}),
            "conv2": _conv(half, wide, 1),
        }
        paths = {
            "convl2l": _conv(local, local, 3),
            "convl2g": _conv(local, wide, 3),
            "convg2l": _conv(wide, local, 3),
            "convg2g": nn.ModuleDict(spectral),
        }
        self.ffc = nn.ModuleDict(paths)
        self.bn_l = nn.BatchNorm2d(local)
        self.bn_g = nn.BatchNorm2d(wide)
        self.folded = Folded(self)

    def fold(self, dtype: torch.dtype) -> FourierWeights:
        (local, local_shift), (wide, wide_shift) = affine(self.bn_l), affine(self.bn_g)
        (squeeze, squeeze_shift), (spectral, spectral_shift) = map(affine, self.inner_norms)
        from_local = torch.cat([_scaled(self.ffc, "convl2l", local), _scaled(self.ffc, "convl2g", wide)])
        # The checkpoint interleaves real and imaginary channels; `add_spectral` has all the real ones first.
        half = len(squeeze)
        mix = _scaled(self.ffc, "convg2g.fu.conv_layer", spectral).reshape(half, 2, half, 2).permute(1, 0, 3, 2)
        filters = [as_filters(each, dtype) for each in (from_local, _scaled(self.ffc, "convg2l", local))]
        tiled = self.folded.keeps and from_local.is_cpu
        return FourierWeights(
            from_local=filters[0],
            global_to_local=filters[1],
            local_shift=local_shift.to(dtype),
            global_shift=wide_shift.to(dtype),
            squeeze=_scaled(self.ffc, "convg2g.conv1.0", squeeze).flatten(1).to(dtype),
            squeeze_shift=squeeze_shift.to(dtype),
            spectral=mix.reshape(2 * half, 2 * half).to(dtype),
            spectral_shift=spectral_shift.view(half, 2).T.flatten().to(dtype),
            expand=_scaled(self.ffc, "convg2g.conv2", wide).flatten(1).to(dtype),
            by_tiles=tuple(winograd.Layer(each, mirrored=True) for each in filters if tiled),
        )


def fourier_convolution(local: Tensor, wide: Tensor, grid: Grid, w: FourierWeights) -> tuple[Tensor, Tensor]:
    if w.by_tiles and winograd.suits(local, w.from_local):
        from_local, from_wide = w.by_tiles[0](local), w.by_tiles[1](wide)
    else:
        from_local = convolve(reflect(local, grid.border), w.from_local)
        from_wide = convolve(reflect(wide, grid.border), w.global_to_local)
    squeezed = F.linear(wide, w.squeeze, w.squeeze_shift).relu_()
    from_spectrum = F.linear(add_spectral(squeezed, grid, w.spectral, w.spectral_shift), w.expand, w.global_shift)
    to_local, to_wide = from_local.split([local.shape[3], wide.shape[3]], dim=3)
    return (from_wide + to_local).add_(w.local_shift).relu_(), (from_spectrum + to_wide).relu_()


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = FourierConvolution(channels)
        self.conv2 = FourierConvolution(channels)

    def forward(self, local: Tensor, wide: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        return self.add(
            local, wide, grid, *(conv.folded.get(conv.fold, local.dtype) for conv in (self.conv1, self.conv2))
        )

    def add(
        self, local: Tensor, wide: Tensor, grid: Grid, first: FourierWeights, second: FourierWeights
    ) -> tuple[Tensor, Tensor]:
        more_local, more_wide = fourier_convolution(*fourier_convolution(local, wide, grid, first), grid, second)
        return local + more_local, wide + more_wide


class LaMa(nn.Module):
    """Fills the holes of NCHW RGB images of any size. The defaults are big-lama's.

    Layers without `requires_grad` keep their folded weights between calls. Set `recompute` to keep only each block's
    input for the backward pass.
    """

    def __init__(self, width: int = 64, blocks: int = 18, downsamplings: int = 3) -> None:
        super().__init__()
        if width < 2 or downsamplings < 1:
            raise ValueError(f"width {width} must be at least 2, and downsamplings {downsamplings} at least 1")
        widths = [min(width << level, MAX_CHANNELS) for level in range(downsamplings + 1)]
        self.recompute = False
        self.multiple = 1 << downsamplings
        self.shares = _split(widths[-1])
        self.encoder = [Encode(4, widths[0], 0, size=7, stride=1)]
        for level in range(1, downsamplings + 1):
            outputs = self.shares if level == downsamplings else (widths[level], 0)
            self.encoder.append(Encode(widths[level - 1], *outputs, size=3, stride=2))
        self.trunk = [Block(widths[-1]) for _ in range(blocks)]
        self.decoder = [
            (nn.ConvTranspose2d(widths[level + 1], widths[level], 3), nn.BatchNorm2d(widths[level]))
            for level in reversed(range(downsamplings))
        ]
        # The gaps are where the original has layers without parameters.
        upsampling = [layer for conv, norm in self.decoder for layer in (conv, norm, None)]
        layers = [None, *self.encoder, *self.trunk, None, *upsampling, None, nn.Conv2d(widths[0], 3, 7)]
        self.model = nn.ModuleDict({str(index): layer for index, layer in enumerate(layers) if layer is not None})
        self.head = str(len(layers) - 1)

    def last_convolutions(self) -> list[nn.Module]:
        """The up to 4 layers that the paper fine-tunes."""
        return [*(conv for conv, _ in self.decoder), self.model[self.head]][-4:]

    @torch.no_grad()
    def init_for_training(self) -> None:
        """Draws new weights that keep the activations' variance without the help of batch statistics."""
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.reset_parameters()
            elif isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        for layer in self.encoder:
            for weight in layer.ffc.parameters():
                nn.init.kaiming_normal_(weight, nonlinearity="relu")
        # The first filters favour near pixels, and see colours from -1.5 to 1.5 with the holes at 0.
        first = self.encoder[0].get_parameter("ffc.convl2l.weight")
        bell = (-0.5 * torch.arange(-3, 4, device=first.device) ** 2).exp()
        first.mul_(3 * torch.outer(bell, bell) / bell.square().mean())
        first[:, 3] = first[:, :3].sum(1) / 2
        self.encoder[0].bn_l.bias.copy_(-first[:, 3].sum((1, 2)))
        for block in self.trunk:  # each starts near the identity; at zero its ReLU would pass no gradient
            block.conv2.bn_l.weight.fill_(0.1)
            block.conv2.bn_g.weight.fill_(0.1)
        tent = first.new_tensor([0.5, 1, 0.5])
        for conv, _ in self.decoder:  # bilinear upsampling, so that no checkerboard has to be unlearnt
            mix = torch.randn_like(conv.weight[..., :1, :1]) * (2 / conv.in_channels) ** 0.5
            conv.weight.copy_(mix * torch.outer(tent, tent))
            conv.get_parameter("bias").zero_()
        for tensor in self.model[self.head].parameters():
            tensor.zero_()

    def forward(self, image: Tensor, observed: Tensor) -> Tensor:
        """Keeps the pixels where `observed` (N1HW) is 1 and predicts those where it is 0."""
        dtype = working_dtype(image)
        with torch.autocast(image.device.type, enabled=False):
            known, holes = image * observed, 1 - observed
            x = to_nhwc(pad_to_multiple(torch.cat([known, holes], dim=1), self.multiple)).to(dtype)
            logits = self.decode(self.encode(x))[..., : image.shape[2], : image.shape[3]]
            return known + holes * logits.sigmoid()

    def encode(self, x: Tensor) -> Tensor:
        for layer in self.encoder:
            x = layer(x)
        local, wide = (part.contiguous() for part in x.split(list(self.shares), dim=3))
        grid = grid_of(x)
        for block in self.trunk:
            local, wide = run_block(block, local, wide, grid, recompute=self.recompute)
        return torch.cat([local, wide], dim=3)

    def decode(self, x: Tensor) -> Tensor:
        for conv, norm in self.decoder:
            scale, shift = affine(norm)
            weight = as_filters(conv.weight * scale.view(-1, 1, 1), x.dtype)
            bias = (conv.get_parameter("bias") * scale + shift).to(x.dtype)
            x = F.conv_transpose2d(to_nchw(x), weight, stride=2, padding=1, output_padding=1)
            # Within the convolution, oneDNN takes longer over the bias's gradient than over all the rest.
            x = to_nhwc(x.add_(bias.view(-1, 1, 1)).relu_())
        return to_colours(x, *self.model[self.head].parameters())
