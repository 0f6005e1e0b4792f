"""A restoration network together with the degradation that it undoes."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from fire_train.config.degradations import check_pair
from fire_train.config.manifest import Provenance
from fire_train.config.overrides import DegradationSchedule, Override
from fire_train.config.problems import STANDARD_NOISE, ProblemOptions, with_lenders
from fire_train.config.schedules import per_iteration
from fire_train.config.settings import Stored, resolve
from fire_train.degradations import Degradation, Measured, Undegraded, build_degradation
from fire_train.errors import FireTrainError
from fire_train.images.tensors import as_rgb
from fire_train.networks.planes import from_planes, to_planes
from fire_train.networks.restorer import Memory, Restorer
from fire_train.problem import InverseProblem, noise_in_rgb
from fire_train.rng import Rng


class Prior(nn.Module):
    """`prior(x, rng)` is R(Hx + w): what is trained, saved and solved with.

    `stored` holds the solvers' settings. Priors derived from it share its network.
    """

    def __init__(
        self,
        restorer: Restorer,
        degradation: Degradation,
        stored: Sequence[Stored] = (),
        provenance: Provenance | None = None,
    ) -> None:
        super().__init__()
        self.restorer, self.degradation, self.stored = restorer, degradation, list(stored)
        self.provenance = provenance or Provenance.model_construct()
        self.schedule = DegradationSchedule.model_construct()
        self.memory: Memory | None = None
        self.measured_noise: Tensor | float = 0

    def forward(self, x: Tensor, rng: Rng | torch.Generator | None = None) -> Tensor:
        return self.draw(x, rng)[1]

    def draw(self, x: Tensor, rng: Rng | torch.Generator | None = None) -> tuple[InverseProblem, Tensor]:
        """A degraded copy of `x`, and what the network makes of it.

        Gray is degraded as RGB, as in training, unless by a problem's operator, which may know only its own channels.
        """
        if x.ndim == 4 and x.shape[1] not in (1, 3) and not self.is_conditioned:
            degraded, restored = self.draw(to_planes(x), Rng.for_batch(rng, x).repeated(x.shape[1]))
            return degraded, from_planes(restored, x.shape[1])
        degraded = self.degradation(x if x.ndim != 4 or self.is_conditioned else as_rgb(x), rng)
        restored = self.restorer(degraded, self.memory, self.measured_noise)[..., : x.shape[-2], : x.shape[-1]]
        return degraded, restored.mean(1, keepdim=True) if x.shape[1] == 1 else restored

    def place(self, device: torch.device | str, precision: str = "auto") -> Self:
        """Move to `device` and choose the network's precision: `auto`, `bf16`, `int8` or `fp32`."""
        self.restorer.choose_precision(precision, torch.device(device))
        return self.to(device)

    def narrowed(self, **keys: Any) -> "Prior":
        """With some keys of the degradation changed: `prior.narrowed(sigma=(0.01, 1), noise=0.05)`."""
        override = Override.check(keys, under="degradation")
        options = override.applied(self.degradation.options)
        check_pair(self.restorer.options, options)
        same = options is self.degradation.options
        return self._with(self.degradation if same else build_degradation(options), override.schedule)

    def scheduled(self, schedule: DegradationSchedule) -> "Prior":
        return self._with(self.degradation, schedule)

    def last_of_schedule(self) -> "Prior":
        """As a solver uses it at the last iteration."""
        return self._with(self.degradation.at(**{key: per_iteration(value, 1)[0] for key, value in self.schedule}))

    def settings(self, problem: str, noise: float = STANDARD_NOISE, gray: bool = False) -> Any:
        """The FiRe settings for `problem` at this noise. Each is a number, or a list with one for each iteration."""
        return resolve(self.stored, "fire", self.lenders(problem), noise_in_rgb(noise, gray)).solver

    def lenders(self, problem: str) -> list[str]:
        """`problem` and those that it borrows settings from. It must be a known one, or have settings here."""
        if not any(entry.problem == problem for entry in self.stored):
            ProblemOptions.check({"name": problem}, under="problem")
        return with_lenders(problem)

    def undegraded(self) -> "Prior":
        """R alone, as plug-and-play methods use it."""
        return self._with(Undegraded(self.degradation.options), self.schedule)

    def conditioned(self, problem: InverseProblem) -> "Prior":
        """With the problem's own operator as H."""
        options = self.narrowed(condition=True).degradation.options
        return self._with(Measured(options, problem.physics, gray=problem.y.shape[1] != 3), self.schedule)

    @property
    def is_conditioned(self) -> bool:
        return isinstance(self.degradation, Measured)

    def through(self, problem: InverseProblem, iterations: int, remember: bool = True, **fixed: Any) -> list["Prior"]:
        """This prior at each iteration of one solve, under its schedule. `fixed` replaces parts of that.

        A network that has a memory keeps it from one of these to the next.
        """
        waiting = isinstance(self.degradation, Measured) and self.degradation.physics is None
        degradation = self.conditioned(problem).degradation if waiting else self.degradation
        schedule = {key: per_iteration(value, iterations) for key, value in {**dict(self.schedule), **fixed}.items()}
        memory: Memory | None = {} if remember else None
        terms = [self._with(degradation.at(**{key: schedule[key][k] for key in schedule})) for k in range(iterations)]
        for term in terms:
            term.memory, term.measured_noise = memory, problem.sigma
        return terms

    def as_denoiser(self) -> Any:
        """The network as a `deepinv.models.Denoiser`, for deepinv's own optimisers and samplers."""
        from fire_train.interop import RestorerDenoiser

        if self.restorer.options.side_input == "mask" or self.restorer.options.upscale > 1:
            raise FireTrainError("An inpainting or enlarging network is no denoiser. Use it in fire_train.fire_hqs.")
        return RestorerDenoiser(self.restorer)

    def _with(self, degradation: Degradation, schedule: DegradationSchedule | None = None) -> "Prior":
        derived = Prior(self.restorer, degradation, self.stored, self.provenance)
        derived.schedule = schedule or derived.schedule
        return derived
