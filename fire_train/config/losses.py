"""The keys under `loss`. A loss maps results and their truths, both (N, C, H, W), to one number for each image."""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field, SerializeAsAny

from fire_train.config.fields import Options
from fire_train.config.networks import by_name
from fire_train.registry import LOSSES

if TYPE_CHECKING:
    from torch import Tensor


class LossOptions(Options):
    """A plug-in's options derive from this. Its function is given the other keys by name."""

    name: str


class L1Options(LossOptions):
    name: str = "l1"


class L2Options(LossOptions):
    name: str = "l2"


class CharbonnierOptions(LossOptions):
    name: str = "charbonnier"
    epsilon: float = Field(1e-3, gt=0, description="errors well below this count as in l2, and larger ones as in l1")


AnyLoss = Annotated[SerializeAsAny[LossOptions], by_name(LOSSES)]


@LOSSES.register(L1Options)
def l1(result: "Tensor", truth: "Tensor") -> "Tensor":
    return (result - truth).abs().mean((1, 2, 3))


@LOSSES.register(L2Options)
def l2(result: "Tensor", truth: "Tensor") -> "Tensor":
    """The root mean square, so that the hardest images of a batch do not drown the others."""
    return ((result - truth).square().mean((1, 2, 3)) + 1e-12).sqrt()


@LOSSES.register(CharbonnierOptions)
def charbonnier(result: "Tensor", truth: "Tensor", epsilon: float) -> "Tensor":
    return ((result - truth).square() + epsilon**2).sqrt().mean((1, 2, 3))
