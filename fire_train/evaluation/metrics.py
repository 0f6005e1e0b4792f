"""Scores per image, in fp32 on a range of 1, and the protocol under which they are taken."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from fire_train.errors import FireTrainError
from fire_train.runtime.downloads import fetch
from fire_train.weights.files import load_weights, read_weights

HIGHEST_PSNR = 100.0  # for means: an image that comes through untouched must not make one infinite
SSIM_MARGIN = 5  # half of Wang's 11x11 window
SSIM_STRIP_PIXELS = 1 << 18  # torchmetrics needs a kilobyte a pixel, so large images go in strips
LPIPS_SMALLEST = 31  # AlexNet's last feature map is empty below this
ALEXNET_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"


def psnr(x: Tensor, truth: Tensor) -> Tensor:
    """In dB, of shape (N,). Infinite for an image that equals its truth."""
    return -10 * (x.float() - truth.float()).square().mean((1, 2, 3)).log10()


def ssim(x: Tensor, truth: Tensor) -> Tensor:
    """Wang et al. (2004), of shape (N,), over the windows that lie inside the image. NaN where there are none."""
    from torchmetrics.functional.image import structural_similarity_index_measure

    if min(x.shape[-2:]) <= 2 * SSIM_MARGIN:
        return torch.full((len(x),), math.nan, device=x.device)
    dtype = torch.float64 if x.is_cuda else torch.float32  # cuDNN would round fp32 to TF32, too coarse for variances
    (height, width), inner = x.shape[-2:], slice(SSIM_MARGIN, -SSIM_MARGIN)
    rows, sums = max(SSIM_STRIP_PIXELS // width, 64), []
    with torch.autocast(x.device.type, enabled=False):
        for top in range(0, height - 2 * SSIM_MARGIN, rows):
            ours, true = (image[..., top : top + rows + 2 * SSIM_MARGIN, :].to(dtype) for image in (x, truth))
            _, similarity = structural_similarity_index_measure(
                ours, true, data_range=1.0, reduction="none", return_full_image=True
            )
            sums.append(similarity[..., inner, inner].mean(dim=(1, 3)).sum(1))
    return torch.stack(sums).sum(0).float() / (height - 2 * SSIM_MARGIN)


@dataclass(frozen=True)
class Protocol:
    """What is done to an image and to its truth before they are compared."""

    clamp: bool = True
    y_channel: bool = False
    border: Any = 0
    """In pixels, or "scale_squared" until `at_scale` has decided it."""
    quantize: bool = False

    def at_scale(self, factor: int) -> "Protocol":
        """For a problem that enlarges by this factor."""
        return replace(self, border=factor**2) if self.border == "scale_squared" else self

    def prepare(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        if not 0 <= 2 * self.border < min(height, width):
            raise FireTrainError(
                f"Cannot leave out a border of {self.border} pixels from a {width}x{height} image.\n"
                f"Use a border from 0 to {(min(height, width) - 1) // 2}."
            )
        x = x[..., self.border : height - self.border, self.border : width - self.border].float()
        if self.clamp or self.quantize:
            x = x.clamp(0, 1)
        if self.quantize:
            x = (255 * x).round() / 255
        if self.y_channel:  # MATLAB's rgb2ycbcr, unrounded
            red, green, blue = x.expand(-1, 3, -1, -1).split(1, dim=1)
            x = (16 + 65.481 * red + 128.553 * green + 24.966 * blue) / 255
        return x

    def describe(self, gray: bool = False) -> str:
        channels = "the BT.601 luma of RGB" if self.y_channel else "gray values" if gray else "RGB"
        clamping = "clamped to [0, 1]" if self.clamp else "without clamping"
        clamping = "rounded to 8 bits" if self.quantize else clamping
        width = "a border of the scale squared" if self.border == "scale_squared" else f"a {self.border}-pixel border"
        region = f"leaving out {width}" if self.border else "over the whole image"
        return f"PSNR and SSIM are taken per image on {channels} {clamping}, {region}, then averaged."


class Lpips:
    """LPIPS with AlexNet (Zhang et al., 2018). Creating it fetches the backbone, unless torchvision has it cached."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        from torchmetrics.functional.image import lpips

        path = Path(torch.hub.get_dir(), "checkpoints", PurePosixPath(ALEXNET_URL).name)
        if not path.is_file():
            instead = f"Put that file in {path.parent}, or evaluate without LPIPS."
            path = fetch(ALEXNET_URL, title="AlexNet for LPIPS", size=None, instead=instead)
        # The public class downloads the backbone itself, and torch refuses the old format of its calibration file.
        with torch.random.fork_rng(devices=[]):
            network = lpips._LPIPS(pretrained=False, net="alex", pnet_rand=True)
        network.load_state_dict(read_weights(Path(lpips.__file__).with_name("lpips_models") / "alex.pth"), strict=False)
        slices = {key.partition(".")[2]: key for key in network.net.state_dict()}
        features = {
            slices.get(key.removeprefix("features."), key): tensor
            for key, tensor in read_weights(path).items()
            if not key.startswith("classifier.")
        }
        load_weights(network.net, features, str(path))
        self.network, self.device = network.to(device), torch.device(device)

    def __call__(self, x: Tensor, truth: Tensor) -> Tensor:
        """Of shape (N,), on images clamped to [0, 1], gray taken as RGB. NaN for images under 31 pixels."""
        if min(x.shape[-2:]) < LPIPS_SMALLEST:
            return torch.full((len(x),), math.nan, device=x.device)
        pair = (image.to(self.device).float().clamp(0, 1).expand(-1, 3, -1, -1) for image in (x, truth))
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            return self.network(*pair, normalize=True).reshape(len(x)).to(x.device)


def paired_interval(differences: Sequence[float]) -> tuple[float, float, float]:
    """The mean and its 95% Student t interval. The bounds are NaN for one difference, or if any is not finite."""
    from scipy.special import stdtrit

    count = len(differences)
    mean = sum(differences) / count if count else math.nan
    if count < 2 or not math.isfinite(mean):
        return mean, math.nan, math.nan
    half = float(stdtrit(count - 1, 0.975)) * statistics.stdev(map(float, differences)) / math.sqrt(count)
    return mean, mean - half, mean + half
