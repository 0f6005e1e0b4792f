"""A physics of deepinv as a problem."""

from typing import Any

import torch
from torch import Tensor

from fire_train.config.problems import PhysicsOptions
from fire_train.degradations.base import Degradation, with_channels
from fire_train.errors import FireTrainError
from fire_train.physics import is_a
from fire_train.rng import Rng

LIKE = {
    "Demosaicing": "demosaic",
    "Inpainting": "inpainting",
    "MRIMixin": "mri",
    "Tomography": "ct",
    "Denoising": "denoise",
}


def describe_physics(physics: Any) -> dict[str, Any]:
    """The keys of a problem that follow from a physics: its noise, and the problem whose settings suit it."""
    keys: dict[str, Any] = next(({"like": like} for kind, like in LIKE.items() if is_a(physics, kind)), {})
    if is_a(physics, "Downsampling"):
        keys = {"like": f"sr{min(max(int(physics.factor), 2), 4)}"}
    model = getattr(physics, "noise_model", None)
    if is_a(model, "GaussianNoise", "PoissonGaussianNoise"):
        keys["noise"] = round(float(torch.as_tensor(model.sigma).max()), 7)  # type: ignore[union-attr]
    if is_a(model, "PoissonNoise", "PoissonGaussianNoise"):
        keys = {"noise": 0, **keys, "photons": 1 / float(model.gain)}  # type: ignore[union-attr]
    elif is_a(model, "NoiseModel") and "noise" not in keys and type(model).__name__ not in ("ZeroNoise", "NoiseModel"):
        raise FireTrainError(f"A physics may have Gaussian or Poisson noise here, but not {type(model).__name__}.")
    return keys


class GivenPhysics(Degradation):
    """One physics for all images, or a function that makes one for each shape (C, H, W)."""

    def __init__(self, options: PhysicsOptions) -> None:
        super().__init__(options)
        self.made: dict[tuple[int, ...], Any] = {}

    def _physics(self, x: Tensor) -> Any:
        if (shape := tuple(x.shape[1:])) not in self.made:
            given = self.options.physics
            with torch.random.fork_rng(devices=[]):  # a function that draws a mask then draws the same one each time
                torch.default_generator.manual_seed(0)
                physics = given if hasattr(given, "A") else given(shape)
            if not hasattr(physics, "A_adjoint"):
                raise FireTrainError(
                    f"A problem must be a linear physics, but {type(physics).__name__} has no A_adjoint."
                )
            self.made[shape] = physics.to(x.device) if hasattr(physics, "to") else physics
        return self.made[shape]

    def subject(self, image: Tensor, rng: Rng) -> Tensor:
        """With the channels that the physics was made for. MRI takes the luma as a complex image with no phase."""
        physics = self._physics(image)
        size = getattr(physics, "img_size", None) or ()
        return with_channels(image, 2 if is_a(physics, "MRIMixin") else size[0] if len(size) == 3 else None)

    def operator(self, x: Tensor, rng: Rng) -> Any:
        physics, shape = self._physics(x), tuple(x.shape[1:])
        advice = "For images of other sizes, give a function from a shape (C, H, W) to a physics."
        try:
            with torch.no_grad():
                returned = tuple(physics.A_adjoint(physics.A(x[:1])).shape[1:])
        except (RuntimeError, ValueError, AssertionError) as error:
            raise FireTrainError(f"The physics cannot take an image of shape {shape}: {error}\n{advice}") from error
        if returned != shape:
            raise FireTrainError(f"The physics is for images of shape {returned}, but one has {shape}.\n{advice}")
        return physics
