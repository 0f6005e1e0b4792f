"""The keys of a training run."""

from itertools import accumulate
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from fire_train.config.degradations import AnyDegradation, check_pair
from fire_train.config.fields import Fraction, Location, Many, Options, Seed, Whole, absolute
from fire_train.config.losses import AnyLoss
from fire_train.config.machine import Auto, MachineOptions
from fire_train.config.manifest import bundle_in, shipped_bundles
from fire_train.config.networks import AnyNetwork
from fire_train.config.problems import FOUR_PROBLEMS, ProblemName, ProblemOptions
from fire_train.config.settings import fitted
from fire_train.config.solvers import AnySolver, SolverOptions
from fire_train.config.unrolling import WHOLE_GRADIENT_EVERY, Calls, UnrollOptions
from fire_train.runtime.addresses import anonymous
from fire_train.weights.published import PUBLISHED

NAMED_SETS = ("demo", "generated", "div2k")
Objective = Literal["restoration", "solver"]


def _source(text: str) -> str:
    return text if text in NAMED_SETS or "://" in text or text.startswith("pipe:") else absolute(text)


def _weights(text: str) -> str:
    named = (
        text == "scratch"
        or text in PUBLISHED
        or text.startswith("hf://")
        or bundle_in(text) in shipped_bundles().values()
    )
    return text if named else absolute(text)


class ValidationOptions(Options):
    images: Whole = Field(8, ge=1, le=1000, description="images held out of training")
    size: Whole = Field(256, ge=16, le=256, description="side of the central crop that is scored")
    every: Whole = Field(1000, ge=1, description="steps between validations; unset, a short run has five")
    problem: Many[ProblemName] = Field(
        list(FOUR_PROBLEMS), min_length=1, max_length=32, description="the problems of the FiRe runs: all four"
    )
    fire_images: Whole = Field(4, ge=1, le=1000, description="held-out images in the FiRe runs")
    tuning: Fraction = Field(0.08, description="the closing tuning's share of the run's work; 0 for none")


class AugmentOptions(Options):
    """Beyond the flips and quarter turns that every patch gets."""

    candidates: Whole = Field(1, ge=1, le=16, description="a patch is the most detailed of this many")
    shrink: float = Field(1, ge=1, le=8, description="an image is first made smaller, by up to this factor")
    colours: Fraction = Field(0, description="share of the patches whose channels are shuffled")
    tones: Fraction = Field(0, description="share of the patches that get another brightness and contrast")


class Stage(Options):
    """A first part of a run. What it leaves unset is as in the rest of the run."""

    share: float = Field(gt=0, lt=1, description="of the steps")
    objective: Objective | None = None
    patch_size: Whole | None = Field(None, ge=8, le=4096, description="at most the run's own")
    calls: Calls | None = Field(None, description="at most unroll.calls")
    lr_factor: float = Field(1, ge=0, le=1000, description="on the network's learning rate; at 0 only schedules learn")


class Phase(NamedTuple):
    """A stage, or the rest of the run, with everything decided."""

    steps: range
    objective: Objective
    patch_size: int
    calls: int
    lr_factor: float
    gradient_calls: int
    """Gradients pass through this many of the last calls."""


class TrainConfig(MachineOptions):
    recipe: str | None = Field(None, description="a name from `fire-train recipes`, or a YAML file")
    preset: str | None = Field(None, description="demo: minutes on a CPU, with no download; fast: fewer steps")
    data: Many[Annotated[str, AfterValidator(_source)]] = Field(
        ["div2k"], min_length=1, description="folders, lists of files, shards, div2k or demo"
    )
    init: Annotated[str, AfterValidator(_weights)] = Field(
        description="a published name, a weights file, a bundle or scratch"
    )
    out: Location = Field(description="the run's folder: runs/RECIPE, or runs/RECIPE-PRESET")
    steps: Whole = Field(90_000, ge=1, le=10**9, description="optimiser steps")
    batch_size: Whole = Field(8, ge=1, le=65_536, description="patches per step, over all devices")
    patch_size: Whole = Field(256, ge=8, le=4096, description="side of a training patch")
    lr: float = Field(1e-4, gt=0, description="learning rate")
    optimizer: Literal["adam", "muon", "soap"] = Field(
        "adam", description="adam; or muon or soap on the matrices, and Adam on the rest"
    )
    schedule: Literal["constant", "decay"] = Field(
        "constant", description="constant, or decay: a warm-up, then linearly to zero"
    )
    weight_average: float = Field(
        0, ge=0, le=1, description="export the weights' mean over about this last share of the steps"
    )
    keep: Literal["last", "best"] = Field("last", description="export the last weights, or those best inside FiRe")
    objective: Objective = Field(
        "restoration", description="restoration: undo the degradation in one pass; solver: train through FiRe"
    )
    loss: AnyLoss | None = Field(None, description="l1, l2, charbonnier or a plug-in: l1, and l2 through the solver")
    unroll: UnrollOptions = Field(default_factory=UnrollOptions)
    stages: Many[Stage] = Field([], max_length=16, description="first parts of the run, with some keys of their own")
    augment: AugmentOptions = Field(default_factory=AugmentOptions)
    trainable: Literal["all", "last4"] = Field(
        "all", description="all, or last4: LaMa's last 4 convolutions; scratch trains all"
    )
    seed: Seed = Field(0, description="fixes the patches, the degradations and scratch weights")
    micro_batch: Annotated[Whole | None, Auto] = Field(
        None, ge=1, description="patches per forward pass: as many as fit"
    )
    workers: Annotated[Whole | None, Auto] = Field(
        None, ge=0, le=256, description="loading processes per device: 0 on a CPU, 2 on a GPU"
    )
    cache_limit_gb: float | None = Field(None, ge=0, description="data that would need a larger cache is streamed")
    logger: Literal["csv", "wandb"] = Field("csv", description="csv, or wandb as well")
    validates: bool = Field(True, alias="validate", description="false skips validation and the closing FiRe run")
    checkpoint_every: Whole = Field(1000, ge=1, description="steps between checkpoints")
    validation: ValidationOptions = Field(default_factory=ValidationOptions, validate_default=True)
    network: AnyNetwork
    degradation: AnyDegradation
    solvers: dict[ProblemName, AnySolver] = Field({}, description="the bundle's FiRe settings, per problem")

    @classmethod
    def rearrange(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {**values, "trainable": "all"} if values.get("init") == "scratch" else values

    @field_validator("validation")
    @classmethod
    def _often_enough(cls, options: ValidationOptions, info: ValidationInfo) -> ValidationOptions:
        every = min(options.every, max(info.data.get("steps", 0) // 5, 50))
        return options if "every" in options.model_fields_set else options.model_copy(update={"every": every})

    @field_validator("solvers")
    @classmethod
    def _fitted(cls, solvers: dict[str, SolverOptions], info: ValidationInfo) -> dict[str, SolverOptions]:
        return fitted(solvers, info.data["degradation"]) if "degradation" in info.data else solvers

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check_pair(self.network, self.degradation)
        if self.trainable == "last4" and self.network.name != "lama":
            raise ValueError(f"trainable=last4 is for LaMa, but the network is {self.network.name}. Set trainable=all")
        if self.network.name == "imported" and self.init == "scratch":
            raise ValueError("An imported network takes its sizes from its weights. Give its bundle as init=")
        if self.devices and self.devices > self.batch_size:
            raise ValueError(
                f"batch_size={self.batch_size} is shared among all devices, so it cannot feed {self.devices}"
            )
        if self.degradation.channels in (1, 2):
            raise ValueError(f"A prior's degradation must take RGB. Name {self.degradation.name} under unroll.problems")
        if sum(stage.share for stage in self.stages) >= 1:
            raise ValueError("The stages' shares must leave some steps for the rest of the run")
        if not self.unrolls and self.unroll != UnrollOptions.check({}) and not self.stages:
            raise ValueError("The keys under unroll mean nothing without objective=solver")
        if not any(problem.weight for problem in self.unroll.problems.values()):
            raise ValueError("At least one of unroll.problems needs a weight above 0")
        return self

    @property
    def unrolls(self) -> bool:
        return "solver" in (self.objective, *(stage.objective for stage in self.stages))

    @property
    def trains_one_pass(self) -> bool:
        """Whether the network is still taught to undo its whole degradation when the run ends."""
        return self.objective == "restoration" or self.unroll.restoration > 0

    def phases(self) -> list[Phase]:
        """Those with at least one step."""
        ends = [int(self.steps * share) for share in accumulate(stage.share for stage in self.stages)]
        phases = (
            Phase(
                range(start, end),
                stage.objective or self.objective,
                min(stage.patch_size or self.patch_size, self.patch_size),
                min(stage.calls or self.unroll.calls, self.unroll.calls),
                stage.lr_factor,
                self.unroll.calls,
            )
            for stage, start, end in zip([*self.stages, Stage(share=0.5)], [0, *ends], [*ends, self.steps], strict=True)
        )
        return [phase for phase in phases if phase.steps]

    def phase(self, step: int) -> Phase:
        """That of the step with this index, counting from 0. Schedules that learn alone need all the gradients."""
        phase = next(phase for phase in reversed(self.phases()) if phase.steps.start <= max(step, 0))
        whole = step % WHOLE_GRADIENT_EVERY == 0 or not phase.lr_factor
        return phase if whole else phase._replace(gradient_calls=self.unroll.gradient_calls)

    def pixels_through_network(self) -> int:
        """Over the whole run."""
        return self.batch_size * sum(
            len(p.steps) * p.patch_size**2 * (p.calls if p.objective == "solver" else 1) for p in self.phases()
        )

    def problems(self) -> list[ProblemOptions]:
        """Those of the FiRe runs. A run on the user's own kernels is proved on them."""
        kernels = [str(source) for part in self.degradation.leaves() for source in getattr(part, "kernel", [])]
        names = dict.fromkeys("blur" if kernels and name == "motion_blur" else name for name in self.validation.problem)
        return [
            ProblemOptions.check({"name": name, "kernel": kernels[0] if kernels and name == "blur" else None})
            for name in names
        ]

    def shareable(self) -> dict[str, Any]:
        """For pages and dashboards that other people see: a URL or command can hold a secret, and a path a name."""
        return {**anonymous(self.plain()), "degradation": self.degradation.shown()}
