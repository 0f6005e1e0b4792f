"""A network as an ONNX file that takes images of any size."""

import contextlib
import io
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from fire_train.errors import FireTrainError
from fire_train.networks.restorer import Restorer
from fire_train.networks.stand_ins import in_standard_operations
from fire_train.physics import Identity, Mask
from fire_train.problem import InverseProblem, noise_in_rgb
from fire_train.runtime.files import replacing

TRACED_SIZE, CHECKED_SIZES = (2, 3, 75, 91), ((1, 3, 37, 53), (3, 1, 64, 80))
TOLERANCE = 1e-3  # white is 1


class _AnySize(nn.Module):
    """Pads, and takes gray or RGB, by arithmetic alone, since a branch on a size would be frozen into the file."""

    def __init__(self, network: nn.Module, multiple: int, scale: int) -> None:
        super().__init__()
        self.network, self.multiple, self.scale = network, multiple, scale

    def forward(self, image: Tensor, side: Tensor | None = None) -> Tensor:
        channels, height, width = image.shape[1:]
        own = torch.arange(channels)
        gray = (own.max() == 0).float()
        inputs = [self._padded(image.index_select(1, torch.arange(3).minimum(own.max())))]
        if side is not None:
            inputs.append(self._padded(side) if side.ndim == 4 else side * noise_in_rgb(1, gray=True) ** gray)
        result = self.network(*inputs).narrow(2, 0, height * self.scale).narrow(3, 0, width * self.scale)
        return (gray * result.mean(1, keepdim=True) + (1 - gray) * result).index_select(1, own)

    def _padded(self, x: Tensor) -> Tensor:
        for axis in (2, 3):
            length = x.shape[axis]
            places = torch.arange((length + self.multiple - 1) // self.multiple * self.multiple)
            x = x.index_select(axis, places.clamp(max=length - 1))
        return x


def _inputs(side_input: str | None, count: int, channels: int, height: int, width: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(count, channels, 8, 8, generator=generator)
    sides = {
        "noise_level": torch.full((count,), 0.05),
        "mask": (torch.rand(count, 1, height, width, generator=generator) > 0.3).float(),
    }
    image = functional.interpolate(coarse, (height, width), mode="bilinear")
    return {"image": image, **({side_input: sides[side_input]} if side_input else {})}


def write_onnx(restorer: Restorer, path: Path) -> None:
    """The file is written only if onnxruntime gives PyTorch's results with it at other sizes."""
    import onnxruntime

    module = _AnySize(*in_standard_operations(restorer), restorer.options.upscale).eval()
    side_input, free = restorer.options.side_input, torch.export.Dim.AUTO
    inputs, name = _inputs(side_input, *TRACED_SIZE), restorer.options.title
    axes = [{axis: free for axis, length in enumerate(each.shape) if length > 1} for each in inputs.values()]
    as_given = Restorer(restorer.network, restorer.options.model_copy(update={"input": "y"}))
    for logger in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
            names = {"input_names": list(inputs), "output_names": ["restored"]}
            program = torch.onnx.export(module, tuple(inputs.values()), dynamic_shapes=axes, verbose=False, **names)  # type: ignore[arg-type]
            assert program is not None
            content = program.model_proto.SerializeToString()
            session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
            for size in CHECKED_SIZES:
                given = _inputs(side_input, *size)
                (result,) = session.run(None, {key: value.numpy() for key, value in given.items()})
                mask = Mask(given["mask"]) if "mask" in given else Identity()
                problem = InverseProblem(given["image"], mask, given.get("noise_level", 0.0))
                torch.testing.assert_close(torch.from_numpy(result), as_given(problem), atol=TOLERANCE, rtol=0)
    except Exception as error:  # an exporter can raise anything
        raise FireTrainError(
            f"{name} cannot be written as an ONNX file for images of any size: {' '.join(str(error).split())[:300]}\n"
            "Export its weights instead, with out=NAME.pth."
        ) from error
    with replacing(path) as draft:
        draft.write_bytes(content)
