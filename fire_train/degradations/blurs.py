"""Blurs and bicubic downsampling. The generated kernels follow deepinv's generators, with this package's randomness."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from fire_train.config import operators as config
from fire_train.degradations.base import Degradation
from fire_train.physics import Convolution
from fire_train.registry import DEGRADATIONS
from fire_train.rng import Rng

PUPIL_SIZE = 256
ZERNIKE_TERMS = range(4, 12)  # Noll's numbers: defocus to spherical aberration
TRAJECTORY_STEPS, SHAKE_STEPS = 1000, 64


class Blur(Degradation):
    def kernels(self, rng: Rng) -> Tensor:
        """(N, h, w), in any scale."""
        raise NotImplementedError

    def normalised_kernels(self, rng: Rng) -> Tensor:
        kernels = self.kernels(rng.split("kernel"))
        return kernels / kernels.sum((1, 2), keepdim=True)

    def operator(self, x: Tensor, rng: Rng) -> Convolution:
        return Convolution(self.normalised_kernels(rng), x.shape[-2:], self.options.downscale)


def _offsets(size: int, device: torch.device) -> Tensor:
    return torch.arange(-(size // 2), size // 2 + 1, device=device, dtype=torch.float32)


def _outer(taps: Tensor) -> Tensor:
    return taps[:, :, None] * taps[:, None, :]


@DEGRADATIONS.register(config.GaussianBlurOptions)
class GaussianBlur(Blur):
    def kernels(self, rng: Rng) -> Tensor:
        sigma = self.stronger(rng.between(self.options.sigma, 1)).clamp_min(1e-6)
        return _outer(torch.exp(-0.5 * (_offsets(self.options.size, sigma.device) / sigma).square()))


@DEGRADATIONS.register(config.DiffractionBlurOptions)
class DiffractionBlur(Blur):
    """The squared Fourier transform of a round pupil with random aberrations."""

    def kernels(self, rng: Rng) -> Tensor:
        basis, aperture, transform = _pupil(self.options.cutoff, self.options.size, rng.keys.device)
        half = self.options.aberration / 2
        waves = (rng.between((-half, half), len(basis))[:, :, None, None] * basis).sum(1)
        field = transform @ torch.polar(aperture.expand_as(waves), -2 * math.pi * waves) @ transform.T
        return field.abs().square()


@cache
def _pupil(cutoff: float, size: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Only the aperture's square and only the kernel's frequencies are kept, which is most of the speed."""
    from deepinv.physics.generator.blur import bump_function
    from deepinv.physics.generator.zernike import Zernike

    line = torch.linspace(-0.5, 0.5, PUPIL_SIZE) / cutoff
    edge = (line[1] - line[0]) / 2
    inside = (line.abs() <= 1).nonzero()[:, 0]
    x, y = torch.meshgrid(line[inside], line[inside], indexing="xy")
    orders = (Zernike.index_conversion(term, convention="noll") for term in ZERNIKE_TERMS)
    basis = torch.stack([Zernike.cartesian_evaluate(n, m, x, y) for n, m in orders])
    aperture = bump_function(torch.hypot(x, y), 1 - edge, edge)
    transform = torch.exp(-2j * math.pi / PUPIL_SIZE * (_offsets(size, inside.device)[:, None] * inside % PUPIL_SIZE))
    return basis.to(device), aperture.to(device), transform.to(device)


@DEGRADATIONS.register(config.MotionBlurOptions)
class MotionBlur(Blur):
    """The histogram of a path drawn from a Matérn Gaussian process. What leaves the kernel is dropped."""

    def kernels(self, rng: Rng) -> Tensor:
        size, device = self.options.size, rng.keys.device
        if self.options.fixed is not None:
            rng = Rng.of(self.options.fixed, ["kernel"] * torch.as_tensor(self.strength).numel(), device)
        white = torch.fft.rfft(rng.split("path").normal(2, TRAJECTORY_STEPS))
        path = torch.fft.irfft(white * _matern(self.options.l, device))[..., : int(TRAJECTORY_STEPS / math.tau)]
        path = (path - path.mean(-1, keepdim=True)) * self.stronger(
            rng.split("spread").between(self.options.sigma, 1, 1)
        ).detach()
        rows, columns = ((path + 1) * (size / 2)).long().clamp(0, size - 1).unbind(1)
        counts = path.new_zeros(len(path), size * size)
        counts.scatter_add_(1, rows * size + columns, (path.abs().amax(1) <= 1).float())
        counts[:, size * size // 2] += counts.sum(1) == 0  # a path that lies wholly outside leaves the image sharp
        return counts.view(-1, size, size)


@cache
def _matern(length: float, device: torch.device) -> Tensor:
    """The filter that turns white noise into a Matérn 5/2 process of spread 1."""
    distance = math.sqrt(5) * torch.linspace(-math.pi, math.pi, TRAJECTORY_STEPS, dtype=torch.float64).abs() / length
    covariance = (1 + distance + distance.square() / 3) * torch.exp(-distance)
    return torch.fft.rfft(covariance).sqrt().to(device, torch.complex64)


@DEGRADATIONS.register(config.CameraShakeOptions)
class CameraShake(Blur):
    """A path with inertia and a varying speed, drawn with a soft pen. It is centred, and never leaves the kernel."""

    def kernels(self, rng: Rng) -> Tensor:
        velocity = rng.split("heading").normal(2, 1) + 0.25 * rng.split("turns").normal(2, SHAKE_STEPS).cumsum(2)
        path = (velocity * (0.12 * rng.split("speed").normal(1, SHAKE_STEPS).cumsum(2)).exp()).cumsum(2)
        path = path - path.mean(2, keepdim=True)
        reach = self.stronger(rng.split("extent").between(self.options.extent, 1, 1)) / 2
        path = path * reach / path.abs().amax((1, 2), keepdim=True)
        offsets = _offsets(2 * math.ceil(self.options.extent[1] / 2) + 5, path.device)
        pen = rng.split("pen").between((0.3, 0.8), 1, 1, 1)
        rows, columns = torch.exp(-0.5 * ((offsets - path[..., None]) / pen).square()).unbind(1)
        return rows.mT @ columns


@DEGRADATIONS.register(config.OvalBlurOptions)
class OvalBlur(Blur):
    def kernels(self, rng: Rng) -> Tensor:
        widths = self.stronger(rng.split("widths").between(self.options.sigma, 2, 1, 1)).clamp_min(0.05)
        angle = rng.split("angle").between((0, math.pi), 1, 1)
        across = _offsets(2 * math.ceil(4 * self.options.sigma[1]) + 1, angle.device)
        down = across[:, None]
        first, second = down * angle.cos() + across * angle.sin(), across * angle.cos() - down * angle.sin()
        radius = ((first / widths[:, 0]).square() + (second / widths[:, 1]).square()) / 2
        flatness = 1 + 5 * rng.split("edge").uniform(1, 1) ** 3  # mostly near 1, which is a Gaussian
        return torch.exp(-(radius.clamp(1e-12, 100) ** flatness))


@DEGRADATIONS.register(config.KernelsOptions)
class OwnKernels(Blur):
    """One of the user's kernels, each as likely as the others."""

    def __init__(self, options: config.KernelsOptions) -> None:
        super().__init__(options)
        kernels = [torch.tensor(rows) for rows in options.values]
        half = max(max(kernel.shape) for kernel in kernels) // 2
        margins = (
            [m for side in reversed(k.shape) for m in (half - side // 2, half - (side - 1) // 2)] for k in kernels
        )
        self.bank = torch.stack(
            [functional.pad(kernel, margin) for kernel, margin in zip(kernels, margins, strict=True)]
        )

    def kernels(self, rng: Rng) -> Tensor:
        self.bank = self.bank.to(rng.keys.device)
        return self.bank[rng.below(len(self.bank))]


@DEGRADATIONS.register(config.DownsampleOptions)
class Downsample(Blur):
    """Keys' cubic, stretched by the factor so that it also removes aliasing."""

    def kernels(self, rng: Rng) -> Tensor:
        factor = self.options.factor
        centre = (factor - 1) / 2 if self.options.resize == "matlab" else 0.5
        t = (_offsets(6 * factor + 1, rng.keys.device)[None] + centre).abs() / factor
        near, far = (1.5 * t - 2.5) * t * t + 1, ((2.5 - 0.5 * t) * t - 4) * t + 2
        return _outer(torch.where(t <= 1, near, far * (t < 2)))
