"""Samplers that draw (H, w) for each image of a batch, on the batch's device."""

from fire_train.config.degradations import DegradationOptions, MeasuredOptions
from fire_train.config.problems import MaskFileOptions, PhysicsOptions
from fire_train.degradations import blurs, ct, jpeg, masks, mixture, mri  # noqa: F401  (they register themselves)
from fire_train.degradations.base import Degradation, Measured, Undegraded
from fire_train.degradations.foreign import GivenPhysics
from fire_train.degradations.kernel_files import with_kernel_values
from fire_train.degradations.mask_files import MaskFile
from fire_train.registry import DEGRADATIONS

__all__ = ["Degradation", "Measured", "Undegraded", "build_degradation", "with_kernel_values"]


def build_degradation(options: DegradationOptions) -> Degradation:
    if isinstance(options, MaskFileOptions):  # unregistered, so that no bundle can name a file
        return MaskFile(options)
    if isinstance(options, PhysicsOptions):
        return GivenPhysics(options)
    if isinstance(options, MeasuredOptions):
        return Measured(options)
    return DEGRADATIONS.build(with_kernel_values(options))
