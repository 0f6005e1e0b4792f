"""Restormer (Zamir et al., CVPR 2022), with the keys of its published checkpoints.

The convolution modules only hold parameters under those keys. The arithmetic is rearranged to pass over the large
activations as few times as possible.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fire_train.networks.layout import convolve, pad_to_multiple, run_block, to_nchw, to_nhwc, working_dtype
from fire_train.networks.restormer import ops


def _conv(inputs: int, outputs: int, size: int, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False)


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.body.weight, self.body.bias, self.body.eps)


class Attention(nn.Module):
    """Attention between channels (MDTA), added to `residual`."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.qkv = _conv(width, 3 * width, 1)
        self.qkv_dwconv = _conv(3 * width, 3 * width, 3, groups=3 * width)
        self.project_out = _conv(width, width, 1)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        pointwise, depthwise = self.qkv.weight.flatten(1), self.qkv_dwconv.weight
        products, squares, values = ops.products_and_values(x, pointwise, depthwise, self.heads)
        # Normalising the small q^T k is the same as normalising the large q and k.
        q_scale, k_scale = squares.clamp_min(1e-24).rsqrt()[..., None].unbind(1)
        attention = (products * (q_scale * self.temperature) * k_scale.mT).softmax(-1)
        # Attention and the projection are both linear in the values, so one matrix per sample does both.
        projection = self.project_out.weight.flatten(1).T.unflatten(0, (self.heads, -1))
        mix = (attention.mT @ projection).flatten(1, 2).to(x.dtype)
        return ops.add_product(residual, values, mix)


class FeedForward(nn.Module):
    """The gated feed-forward network (GDFN), added to `residual`."""

    def __init__(self, width: int, expansion: float) -> None:
        super().__init__()
        self.hidden = int(width * expansion)
        self.project_in = _conv(width, 2 * self.hidden, 1)
        self.dwconv = _conv(2 * self.hidden, 2 * self.hidden, 3, groups=2 * self.hidden)
        self.project_out = _conv(self.hidden, width, 1)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        # The published widths (127, 255, 510, 1021) are off every vectorised path; channels of zeros change nothing.
        spare = -self.hidden % 16
        pointwise = F.pad(self.project_in.weight.reshape(2, self.hidden, -1), (0, 0, 0, spare))
        depthwise = F.pad(self.dwconv.weight.reshape(2, self.hidden, 9), (0, 0, 0, spare))
        projection = F.pad(self.project_out.weight.flatten(1), (0, spare)).to(x.dtype)
        gated = ops.gated_features(x, pointwise.flatten(0, 1), depthwise.view(-1, 1, 3, 3))
        return ops.add_product(residual, gated, projection.T)


class Block(nn.Module):
    """A transformer block. Without autograd it may overwrite its input."""

    def __init__(self, width: int, heads: int, expansion: float) -> None:
        super().__init__()
        self.norm1 = Norm(width)
        self.attn = Attention(width, heads)
        self.norm2 = Norm(width)
        self.ffn = FeedForward(width, expansion)

    def forward(self, x: Tensor) -> Tensor:
        x = self.attn(self.norm1(x), x)
        return self.ffn(self.norm2(x), x)


class Downsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_conv(width, width // 2, 3))

    def forward(self, x: Tensor) -> Tensor:
        x = convolve(x, self.get_parameter("body.0.weight"), padding=1)
        batch, height, width, _ = x.shape
        cells = x.view(batch, height // 2, 2, width // 2, 2, -1)
        return cells.permute(0, 1, 3, 5, 2, 4).flatten(3).contiguous()


class Upsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_conv(width, 2 * width, 3))

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        # With the filters ordered by subpixel, the pixel shuffle moves whole runs of channels.
        weight = self.get_parameter("body.0.weight").unflatten(0, (-1, 4)).transpose(0, 1).flatten(0, 1)
        cells = convolve(x, weight, padding=1).unflatten(3, (2, 2, -1))
        return torch.cat([cells.transpose(2, 3).reshape(skip.shape), skip], dim=-1)


class Restormer(nn.Module):
    """Maps NCHW RGB images of any size to the same. The defaults are the published network's.

    Under autocast the embedding and the final sum keep the input's precision. Set `recompute` to keep only each
    block's input for the backward pass.
    """

    def __init__(
        self,
        width: int = 48,
        blocks: Sequence[int] = (4, 6, 6, 8),
        refinement: int = 4,
        heads: Sequence[int] = (1, 2, 4, 8),
        expansion: float = 2.66,
    ) -> None:
        super().__init__()
        if width % 2 or any((width << level) % count for level, count in enumerate(heads)):
            raise ValueError(f"width {width} must be even, and heads {tuple(heads)} must divide 1, 2, 4 and 8 times it")

        def stage(level: int, channels: int, count: int) -> nn.ModuleList:
            return nn.ModuleList(Block(channels, heads[level], expansion) for _ in range(count))

        self.recompute = False
        self.patch_embed = nn.ModuleDict({"proj": _conv(3, width, 3)})
        self.encoder_level1 = stage(0, width, blocks[0])
        self.down1_2 = Downsample(width)
        self.encoder_level2 = stage(1, 2 * width, blocks[1])
        self.down2_3 = Downsample(2 * width)
        self.encoder_level3 = stage(2, 4 * width, blocks[2])
        self.down3_4 = Downsample(4 * width)
        self.latent = stage(3, 8 * width, blocks[3])
        self.up4_3 = Upsample(8 * width)
        self.reduce_chan_level3 = _conv(8 * width, 4 * width, 1)
        self.decoder_level3 = stage(2, 4 * width, blocks[2])
        self.up3_2 = Upsample(4 * width)
        self.reduce_chan_level2 = _conv(4 * width, 2 * width, 1)
        self.decoder_level2 = stage(1, 2 * width, blocks[1])
        self.up2_1 = Upsample(2 * width)
        self.decoder_level1 = stage(0, 2 * width, blocks[0])
        self.refinement = stage(0, 2 * width, refinement)
        self.output = _conv(2 * width, 3, 3)

    def init_for_training(self) -> None:
        """Draws new weights, with which the network starts as the identity."""
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.LayerNorm):
                module.reset_parameters()
            elif isinstance(module, Attention):
                nn.init.ones_(module.temperature)
        nn.init.zeros_(self.output.weight)

    def forward(self, x: Tensor) -> Tensor:
        dtype = working_dtype(x)
        with torch.autocast(x.device.type, enabled=False):
            embedded = convolve(
                to_nhwc(pad_to_multiple(x, 8)), self.get_parameter("patch_embed.proj.weight"), padding=1
            )
            level1 = self._run(self.encoder_level1, embedded.to(dtype))
            level2 = self._run(self.encoder_level2, self.down1_2(level1))
            level3 = self._run(self.encoder_level3, self.down2_3(level2))
            h = self._run(self.latent, self.down3_4(level3))
            h = F.linear(self.up4_3(h, level3), self.reduce_chan_level3.weight.flatten(1).to(dtype))
            h = self._run(self.decoder_level3, h)
            h = F.linear(self.up3_2(h, level2), self.reduce_chan_level2.weight.flatten(1).to(dtype))
            h = self._run(self.decoder_level2, h)
            h = self._run(self.decoder_level1, self.up2_1(h, level1))
            h = self._run(self.refinement, h)
            correction = to_nchw(convolve(h, self.output.weight, padding=1))
            return x + correction[..., : x.shape[2], : x.shape[3]]

    def _run(self, stage: nn.ModuleList, x: Tensor) -> Tensor:
        for block in stage:
            x = run_block(block, x, recompute=self.recompute)
        return x
