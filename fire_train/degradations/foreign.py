"""A physics of deepinv as a problem."""

import hashlib
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fire_train.degradations.base import Degradation
from fire_train.errors import FireTrainError
from fire_train.physics import is_a, mask_of
from fire_train.rng import Rng

SAMPLE_SHAPE = (3, 96, 96)
LIKE = {"Demosaicing": "demosaic", "MRIMixin": "mri", "Tomography": "ct", "Denoising": "denoise"}


class PhysicsSource:
    """One physics for all images, or a function that makes one for each shape (C, H, W).

    What a function's physics are like is read from the one that it makes for `SAMPLE_SHAPE`.
    """

    def __init__(self, given: Any) -> None:
        self.given, self.is_fixed = given, hasattr(given, "A")
        self.made: dict[tuple[int, ...], Any] = {}
        self.sample = sample = self.for_shape(SAMPLE_SHAPE)
        self.masks = mask_of(sample) is not None
        self.downscale = int(getattr(sample, "factor", 1))
        size = getattr(sample, "img_size", None)
        channels = size[0] if size is not None and len(size) == 3 else None
        follows_the_image = channels == SAMPLE_SHAPE[0] and not self.is_fixed
        self.channels = 2 if is_a(sample, "MRIMixin") else None if follows_the_image else channels

    def for_shape(self, shape: tuple[int, ...]) -> Any:
        if shape not in self.made:
            with torch.random.fork_rng(devices=[]):  # a function that draws a mask then draws the same one each time
                torch.default_generator.manual_seed(0)
                physics = self.given(shape) if callable(self.given) and not self.is_fixed else self.given
            if not hasattr(physics, "A_adjoint"):
                raise FireTrainError(
                    f"A problem must be a linear physics, but {type(physics).__name__} has no A_adjoint."
                )
            self.made[shape] = physics
        return self.made[shape]

    @cached_property
    def digest(self) -> str:
        """Of the kernels, masks and angles that the physics holds."""
        digest = hashlib.sha256(f"{type(self.sample).__name__} {self.downscale}".encode())
        for name, value in getattr(self.sample, "state_dict", dict)().items():
            if isinstance(value, Tensor) and not value.is_sparse and "noise" not in name and "random" not in name:
                digest.update((1e5 * value.abs().cpu().float()).round().numpy().tobytes())
        return digest.hexdigest()

    def problem_keys(self) -> dict[str, Any]:
        """Those that follow from the physics: a name, its noise, and the problem whose settings suit it."""
        name = getattr(self.given, "__name__", "<lambda>")
        keys = {"name": type(self.sample).__name__ if name == "<lambda>" else name}
        keys |= next(({"like": like} for kind, like in LIKE.items() if is_a(self.sample, kind)), {})
        return {**keys, **_noise_keys(getattr(self.sample, "noise_model", None))}


def _noise_keys(model: Any) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if is_a(model, "GaussianNoise", "PoissonGaussianNoise"):
        keys = {"noise": round(float(torch.as_tensor(model.sigma).max()), 7)}
    if is_a(model, "PoissonNoise", "PoissonGaussianNoise"):
        keys = {"noise": 0, **keys, "photons": float(f"{1 / float(model.gain):.6g}")}
    if not keys and is_a(model, "NoiseModel") and type(model).__name__ not in ("ZeroNoise", "NoiseModel"):
        raise FireTrainError(f"A physics may have Gaussian or Poisson noise here, but not {type(model).__name__}.")
    return keys


class GivenPhysics(Degradation):
    def operator(self, x: Tensor, rng: Rng) -> Any:
        physics = self.options.physics.for_shape(shape := tuple(x.shape[1:]))
        physics = physics.to(x.device) if hasattr(physics, "to") else physics
        advice = "For images of other sizes, give a function from a shape (C, H, W) to a physics."
        try:
            with torch.no_grad():
                returned = tuple(physics.A_adjoint(y := physics.A(x[:1])).shape[1:])
        except (RuntimeError, ValueError, AssertionError, IndexError) as error:
            raise FireTrainError(f"The physics cannot take an image of shape {shape}: {error}\n{advice}") from error
        if returned != shape:
            raise FireTrainError(f"The physics is for images of shape {returned}, but one has {shape}.\n{advice}")
        if not isinstance(y, Tensor) or y.is_complex():
            raise FireTrainError("A physics must measure one real tensor. Give a complex one as two channels.")
        return physics
