"""The keys of a training run."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from fire_train.config.degradations import AnyDegradation, check_pair
from fire_train.config.fields import Location, Many, Options, Seed, Whole, absolute
from fire_train.config.machine import Auto, MachineOptions
from fire_train.config.networks import AnyNetwork
from fire_train.config.problems import FOUR_PROBLEMS, ProblemName, ProblemOptions
from fire_train.config.solvers import FireSettings, fitted
from fire_train.weights.published import PUBLISHED

NAMED_SETS = ("demo", "div2k")


def _source(text: str) -> str:
    return text if text in NAMED_SETS or "://" in text or text.startswith("pipe:") else absolute(text)


def _weights(text: str) -> str:
    return text if text == "scratch" or text in PUBLISHED else absolute(text)


class ValidationOptions(Options):
    images: Whole = Field(8, ge=1, le=1000, description="images held out of training")
    size: Whole = Field(256, ge=16, le=256, description="side of the central crop that is scored")
    every: Whole = Field(1000, ge=1, description="steps between validations")
    problem: Many[ProblemName] = Field(
        list(FOUR_PROBLEMS), min_length=1, max_length=6, description="the problems of the FiRe runs: all four"
    )
    fire_images: Whole = Field(4, ge=1, le=1000, description="held-out images in the FiRe runs")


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
    optimizer: Literal["adam", "muon"] = Field("adam", description="adam, or muon on the matrices and Adam on the rest")
    schedule: Literal["constant", "decay"] = Field(
        "constant", description="constant, or decay: a warm-up, then linearly to zero"
    )
    weight_average: float = Field(
        0, ge=0, le=1, description="export the weights' mean over about this last share of the steps"
    )
    keep: Literal["last", "best"] = Field("last", description="export the last weights, or those best inside FiRe")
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
    validation: ValidationOptions = Field(default_factory=ValidationOptions)
    network: AnyNetwork
    degradation: AnyDegradation
    solvers: dict[ProblemName, FireSettings] = Field({}, description="the bundle's FiRe settings, per problem")

    @classmethod
    def rearrange(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {**values, "trainable": "all"} if values.get("init") == "scratch" else values

    @field_validator("solvers")
    @classmethod
    def _fitted(cls, solvers: dict[ProblemName, FireSettings], info: ValidationInfo) -> dict[ProblemName, FireSettings]:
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
        return self

    def problems(self) -> list[ProblemOptions]:
        """Those of the FiRe runs. A run on the user's own kernels is proved on them."""
        kernels = [str(source) for part in self.degradation.leaves() for source in getattr(part, "kernel", [])]
        own = {"motion_blur": {"kernel": kernels[0]}} if kernels else {}
        names = dict.fromkeys(self.validation.problem)
        return [ProblemOptions.check({"name": name, **own.get(name, {})}) for name in names]

    def shareable(self) -> dict[str, Any]:
        """For pages and dashboards that other people see: a URL or command can hold a secret, and a path a name."""
        data = [
            "a stream" if "://" in source or source.startswith("pipe:") else Path(source).name for source in self.data
        ]
        return {
            **self.plain(),
            "data": data,
            "init": Path(self.init).name,
            "out": self.out.name,
            "degradation": self.degradation.shown(),
        }
