"""A problem with several kernels or noise levels is a grid. A cell is one operator at one noise level."""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fire_train.config.degradations import DegradationOptions
from fire_train.config.operators import KernelsOptions
from fire_train.config.problems import MaskFileOptions, ProblemOptions
from fire_train.degradations import Degradation, build_degradation
from fire_train.degradations.kernel_files import named_kernels
from fire_train.degradations.photons import total_noise
from fire_train.problem import noise_in_rgb
from fire_train.runtime.files import digest_of


@dataclass(frozen=True)
class Cell:
    """`kernel` is the name of the user's kernel, and is empty without one."""

    problem: ProblemOptions
    degradation: Degradation
    kernel: str = ""

    @property
    def name(self) -> str:
        return self.problem.name

    @property
    def noise(self) -> float:
        return self.degradation.options.noise[1]

    @property
    def identity(self) -> tuple[str, str, float]:
        return self.name, self.kernel, self.noise

    @property
    def title(self) -> str:
        """It tells the cells of a grid apart."""
        return (
            self.name
            + f", {self.kernel}" * bool(self.kernel)
            + f", noise {self.noise:g}" * bool(self.problem.noise[1:])
        )

    def level(self, gray: bool) -> float:
        """All its noise as one standard deviation, as an RGB network meets it. Stored settings go by this."""
        options = self.degradation.options
        own = max(part.noise[1] for part in options.leaves()) if next(options.leaves()) is not options else 0
        sigma = total_noise(math.hypot(self.noise, own), options.photons)
        return min(noise_in_rgb(sigma, self.in_planes(gray)), 1)

    def in_planes(self, gray: bool) -> bool:
        """Whether a gray or coloured picture is measured as gray planes, and not in RGB."""
        channels = self.degradation.options.channels
        return channels != 3 if channels else gray

    def with_keys(self, **keys: Any) -> "Cell":
        """With some keys of its degradation changed, such as `noise=0.02`."""
        options = self.degradation.options
        return replace(self, degradation=build_degradation(options.check({**dict(options), **keys}, under="problem")))

    @cached_property
    def operator(self) -> str:
        """A digest of its operator's parameters, whatever the noise."""
        options = self.degradation.options
        keys = {key: value for key, value in options.plain().items() if key not in ("noise", "photons")}
        if isinstance(options, MaskFileOptions):
            keys["file"] = hashlib.sha256(options.file.read_bytes()).hexdigest()
        if self.problem.physics is not None:
            keys["physics"] = self.problem.physics.digest
        return digest_of(keys)[:16]


def cells_of(problem: ProblemOptions) -> list[Cell]:
    """Every kernel at every noise level."""
    operators: list[tuple[str, DegradationOptions]] = [("", options := problem.degradation())]
    if isinstance(options, KernelsOptions) and options.kernel:
        operators = [
            (name, options.check({**dict(options), "kernel": [], "values": [kernel.tolist()]}, under="problem"))
            for source in options.kernel
            for name, kernel in named_kernels(source)
        ]
    return [
        Cell(problem, build_degradation(operator.model_copy(update={"noise": (noise, noise)})), kernel)
        for noise in problem.noise
        for kernel, operator in operators
    ]
