"""The keys under `unroll`: what `objective=solver` trains on."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from fire_train.config.degradations import AnyDegradation, DegradationOptions
from fire_train.config.fields import Fraction, Options, Range, Text, Whole
from fire_train.config.operators import MixtureOptions

WHOLE_GRADIENT_EVERY = 6  # steps; only these teach the first iterations and their schedules

Levels = Range[Annotated[float, Field(ge=1e-4, le=0.5)]]
Calls = Annotated[Whole, Field(ge=2, le=100)]


class TrainedProblem(Options):
    degradation: AnyDegradation = Field(description="its operators are drawn from this; its own noise is not used")
    weight: float = Field(1, ge=0, le=1e6, description="its share of the patches")
    noise: Levels | None = Field(None, description="in place of unroll.noise")

    def parts(self) -> Iterator[tuple[DegradationOptions, float]]:
        """Each kind of operator, with its share."""
        mixed = isinstance(self.degradation, MixtureOptions)
        parts = list(self.degradation.leaves())
        weights = (self.degradation.weights if mixed else None) or [1.0] * len(parts)  # type: ignore[attr-defined]
        yield from ((part, weight / sum(weights)) for part, weight in zip(parts, weights, strict=True))


USUAL_PROBLEMS: dict[str, Any] = {
    "gaussian_blur": {"weight": 3, "degradation": {"name": "gaussian_blur", "sigma": [1, 3], "size": 19}},
    "motion_blur": {"weight": 3, "degradation": {"name": "camera_shake"}},
    "sr4": {"weight": 3, "degradation": {"name": "downsample", "factor": 4, "resize": "deepinv"}},
    "inpainting": {"weight": 1, "degradation": {"name": "pixel_mask", "p": [0.2, 0.8]}},
}


class UnrollOptions(Options):
    calls: Calls = Field(4, description="of the network in one solve; a data step comes before each")
    gradient_calls: Whole = Field(
        2, ge=1, le=100, description="gradients pass through this many last calls, and through all at every sixth step"
    )
    noise: Levels = Field((0.0025, 0.04), description="the problems' noise levels, most often the geometric middle")
    problems: dict[Text, TrainedProblem] = Field(
        USUAL_PROBLEMS,
        validate_default=True,
        min_length=1,
        max_length=64,
        description="by the name that their schedules are stored under",
    )
    restoration: Fraction = Field(
        0, description="share of the steps with the usual objective, so that one pass stays good"
    )
    gray: Fraction = Field(0, description="share of the steps whose patches are made gray")
    model_errors: Fraction = Field(
        0, description="share of the patches with correlated or photon noise, JPEG or an inexact kernel"
    )
    lr: float = Field(0.02, ge=0, description="learning rate of the schedules' logarithms")
