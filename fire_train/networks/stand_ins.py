"""Restormer and LaMa in standard operations, from the libraries' classes. Ours have some that no exporter can trace."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fire_train.config.networks import LamaOptions, RestormerOptions
from fire_train.networks.restorer import Restorer


def in_standard_operations(restorer: Restorer) -> tuple[nn.Module, int]:
    """The network, and the number that must divide an image's sides."""
    options, network = restorer.options, restorer.network
    multiple: Any = getattr(network, "multiple", getattr(network, "stride", 1))
    if isinstance(options, RestormerOptions):
        network, multiple = _restormer(options), 8
    elif isinstance(options, LamaOptions):
        network = _Lama(options)
    else:
        return network, multiple
    network.load_state_dict(restorer.tensors())
    return network, multiple


def _restormer(options: RestormerOptions) -> nn.Module:
    from deepinv.models import Restormer

    network = Restormer(
        dim=options.width,
        num_blocks=options.blocks,
        num_refinement_blocks=options.refinement,
        heads=options.heads,
        ffn_expansion_factor=options.expansion,
        LayerNorm_type="WithBias",
        pretrained=None,
    )
    network.forward = network.forward_restormer  # without its own padding
    return network


class _Lama(nn.Module):
    def __init__(self, options: LamaOptions) -> None:
        from spandrel.architectures.LaMa.__arch.LaMa import FFCResNetGenerator, SpectralTransform

        super().__init__()
        self.model = FFCResNetGenerator(4, 3, options.width, options.downsamplings, options.blocks).model
        for module in list(self.model.modules()):
            if isinstance(module, SpectralTransform):
                module.fu = _FourierUnit(module.fu.conv_layer, module.fu.bn)

    def forward(self, image: Tensor, observed: Tensor) -> Tensor:
        return image * observed + (1 - observed) * self.model(torch.cat([image * observed, 1 - observed], 1))


class _FourierUnit(nn.Module):
    """Its transforms are matrix products, since ONNX's inverse real transform fails at a size that is left open."""

    def __init__(self, convolution: nn.Module, norm: nn.Module) -> None:
        super().__init__()
        self.conv_layer, self.bn = convolution, norm

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = (torch.arange(side) for side in x.shape[-2:])
        kept = torch.arange(x.shape[-1] // 2 + 1)
        (down_cos, down_sin), (cos, sin) = _waves(rows, rows), _waves(columns, kept)
        real, imaginary = x @ cos, -(x @ sin)
        spectrum = [down_cos @ real + down_sin @ imaginary, down_cos @ imaginary - down_sin @ real]
        mixed = self.bn(self.conv_layer(torch.stack(spectrum, 2).flatten(1, 2))).relu()
        twice = 2 - (2 * kept % (columns[-1] + 1) == 0).float()  # each frequency also stands for its mirror image
        real, imaginary = (mixed * twice).unflatten(1, (-1, 2)).unbind(2)
        return (down_cos @ real - down_sin @ imaginary) @ cos.T - (down_cos @ imaginary + down_sin @ real) @ sin.T


def _waves(places: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    length = places[-1] + 1
    angles = (places[:, None] * frequencies % length).float() * math.tau / length
    return angles.cos() / length.float().sqrt(), angles.sin() / length.float().sqrt()
