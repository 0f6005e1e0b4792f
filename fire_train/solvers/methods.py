"""A method is priors and a solver. For one problem it becomes a plan, with every setting decided."""

import hashlib
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from fire_train import __version__
from fire_train.config.degradations import MeasuredOptions, check_pair
from fire_train.config.evaluation import MethodOptions, PriorOptions
from fire_train.config.problems import ProblemName, ProblemOptions
from fire_train.config.solvers import SOLVER_KEYS, FireSettings, Tuned, at_noise
from fire_train.degradations import Degradation, build_degradation
from fire_train.errors import FireTrainError
from fire_train.prior import Prior
from fire_train.problem import InverseProblem, noise_in_rgb
from fire_train.registry import plugin_digests
from fire_train.rng import Rng
from fire_train.runtime.files import digest_of
from fire_train.solvers.denoising import diffpir, dpir
from fire_train.solvers.fire import Step, fire_hqs
from fire_train.solvers.scaled import drp, sharp

IDENTITY = FireSettings(iterations=60)
DEFAULTS: dict[str, dict[str, Any]] = {
    "dpir": {"data_weight": 1.0},
    "diffpir": {"lam": 7.0, "zeta": 0.3, "iterations": 20},
    "sharp": {"step": 1.0, "tau": 0.1, "iterations": 200, "gamma": 1.0},
    "drp": {"mu": 0.04, "cg_iterations": 3, "iterations": 30, "gamma": 0.1},
}
DEGRADING = ("fire", "sharp", "drp")


@dataclass(frozen=True)
class Plan:
    """`trials` is the length of the search that its settings come from, if they do."""

    label: str
    problem: ProblemOptions
    gray: bool
    degradation: Degradation
    solver: str
    settings: dict[str, Any]
    priors: list[Prior]
    trials: int | None

    def steps(self, problem: InverseProblem, rng: Rng) -> Iterator[Step]:
        priors, settings = self.priors, {key: value for key, value in self.settings.items() if key != "output"}
        if self.solver in ("none", "direct"):
            x = priors[0].restorer(problem) if priors else problem.start()
            return iter([Step(x, x)])
        if self.solver == "dpir":
            return dpir(problem, priors[0], **settings)
        if self.solver == "diffpir":
            return diffpir(problem, priors[0], rng=rng, **settings)
        if self.solver == "pnp":
            priors = [prior.undegraded() for prior in priors]
        solvers: dict[str, Any] = {"fire": fire_hqs, "pnp": fire_hqs, "sharp": sharp, "drp": drp}
        return solvers[self.solver](problem, priors, rng=rng, **settings)

    def last_step(self, problem: InverseProblem, rng: Rng) -> Step:
        return deque(self.steps(problem, rng), maxlen=1)[0]

    def result(self, step: Step) -> Tensor:
        return getattr(step, self.settings.get("output", "x"))

    @property
    def iterations(self) -> int:
        return self.settings.get("iterations") or sum(self.settings.get("stages", [1]))

    @cached_property
    def digest(self) -> str:
        """Of all that a result depends on, apart from the image and the seed."""
        priors = [
            [p.restorer.digest, p.restorer.options.plain(), p.restorer.bf16, p.degradation.options.plain()]
            for p in self.priors
        ]
        measured = self.degradation.options
        mask = hashlib.sha256(measured.file.read_bytes()).hexdigest() if hasattr(measured, "file") else None
        problem = [self.problem.name, measured.plain(), mask]
        return digest_of([__version__, plugin_digests, self.solver, self.settings, priors, problem])

    def describe(self) -> str:
        keys = (
            f"{key.replace('gammas', 'gamma')} {_text(value)}" for key, value in self.settings.items() if value != []
        )
        degradations = [prior.degradation.options.describe() for prior in self.priors if self.solver in DEGRADING]
        return "; ".join([", ".join([self.solver, *keys]), *degradations])


def _text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_text, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value).lower()


@dataclass(frozen=True)
class Method:
    """`priors` follows `options.prior`, with None for the identity. `missing` says why a method cannot run."""

    label: str
    options: MethodOptions
    priors: Sequence[Prior | None]
    missing: str | None = None

    @classmethod
    def fire(cls, label: str, priors: Sequence[Prior | None]) -> "Method":
        """FiRe with the priors' own settings."""
        return cls(label, MethodOptions.check({"prior": ["identity"] * len(priors)}), priors)

    def plan(self, problem: ProblemOptions, gray: bool = False) -> Plan:
        degradation = build_degradation(problem.degradation())
        try:
            return self._plan(problem, gray, degradation)
        except FireTrainError as error:
            raise FireTrainError(f"{self.label} on {problem.name}: {error}") from error

    def _plan(self, problem: ProblemOptions, gray: bool, degradation: Degradation) -> Plan:
        solver, special = self.options.solver.name, self.options.per_problem.get(problem.name)
        asked = {**self.options.solver.plain(), **(special.plain() if special else {})}
        asked = {key: asked[key] for key in SOLVER_KEYS[solver] if key in asked}
        if len(gammas := asked.pop("gamma", [])) not in (0, len(self.priors)):
            raise FireTrainError(
                f"solver.gamma has {len(gammas)} values for {len(self.priors)} priors. Give one for each."
            )
        real = {n: prior for n, prior in enumerate(self.priors) if prior is not None and solver != "none"}
        members, noise = list(real.values()), noise_in_rgb(problem.noise, gray)
        tuned = _tuned(members, problem.name, solver)
        if tuned:
            own = [at_noise(each.settings(), noise, each.noise) for each in tuned]
        else:
            own = _untuned(members, problem.name, solver, noise)
        priors = [
            _narrowed(prior, keys["degradation"], self.options.prior[n])
            for (n, prior), keys in zip(real.items(), own, strict=True)
        ]
        _check(solver, priors, members, degradation)

        usual = own[0] if own else IDENTITY.plain()
        settings = {key: usual[key] for key in SOLVER_KEYS[solver] if key in usual and key != "gamma"} | asked
        if "gamma" in SOLVER_KEYS[solver]:
            settings["gammas"] = [gammas[n] for n in real] if gammas else [keys["gamma"] for keys in own]
        if solver == "drp":
            priors = [prior.narrowed(noise=0) for prior in priors]
            iterations = [settings.pop("iterations")] * len(priors)
            settings["stages"] = iterations if "iterations" in asked else settings.get("stages", iterations)
            if len(settings["stages"]) != len(priors):
                raise FireTrainError(f"solver.stages needs one number for each of the {len(priors)} priors.")
        return Plan(
            self.label, problem, gray, degradation, solver, settings, priors, tuned[0].trials if tuned else None
        )


def _tuned(priors: Sequence[Prior], problem: ProblemName, solver: str) -> list[Tuned]:
    """Each prior's part of one search, or nothing unless they were all tuned together."""
    together = len(priors) > 1 and all(prior.tuned for prior in priors)
    ensemble = sorted(prior.restorer.digest for prior in priors) if together else []
    found = [prior.tuned_for(problem, solver, ensemble) for prior in priors if together or len(priors) == 1]
    return [each for each in found if each] if all(found) else []


def _untuned(priors: Sequence[Prior], problem: ProblemName, solver: str, noise: float) -> list[dict[str, Any]]:
    """Each prior's settings, from what it has for FiRe by itself and from the solver's defaults."""
    own = [prior.settings(problem, noise).plain() for prior in priors]
    shared = DEFAULTS.get(solver, {})
    if solver != "fire":
        own = [{**keys, "degradation": _unconditioned(keys["degradation"])} for keys in own]
    if solver not in DEFAULTS and len(own) > 1:
        shared = {
            "lam": statistics.geometric_mean(keys["lam"] for keys in own),
            "iterations": max(keys["iterations"] for keys in own),
        }
    share = 1 if solver == "drp" else len(own)
    return [{**keys, **shared, "gamma": shared.get("gamma", keys["gamma"]) / share} for keys in own]


def _unconditioned(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key != "condition"}


def _narrowed(prior: Prior, own: dict[str, Any], asked: PriorOptions) -> Prior:
    """The bundle's narrowing, then the user's. Asking for another operator ends the bundle's conditioning."""
    condition = asked.condition or (own.get("condition") and asked.degradation.keys() <= {"noise"})
    prior = prior.narrowed(**_unconditioned(own)).narrowed(**asked.degradation)
    noise = {key: value for key, value in {**own, **asked.degradation}.items() if key == "noise"}
    return prior.narrowed(condition=True, **noise) if condition else prior


def _check(solver: str, priors: Sequence[Prior], as_trained: Sequence[Prior], measured: Degradation) -> None:
    if solver in ("direct", "dpir", "diffpir") and len(priors) != 1:
        raise FireTrainError(f"solver={solver} takes exactly one network.")
    if solver in ("sharp", "drp") and not priors:
        raise FireTrainError(f"solver={solver} needs a network, which the identity does not have.")
    for prior, whole in zip(priors, as_trained, strict=True):
        network, degradation = prior.restorer.options, prior.degradation.options
        conditioned = isinstance(degradation, MeasuredOptions)
        if conditioned or solver == "direct":
            check_pair(network, measured.options)
        if conditioned and solver not in DEGRADING:
            raise FireTrainError(f"solver={solver} applies no degradation, so there is none to condition.")
        if solver in ("dpir", "diffpir") and network.side_input != "noise_level":
            raise FireTrainError(
                f"solver={solver} needs a denoiser that is told the noise level, such as prior=drunet."
            )
        denoises = network.input != "inverse" or any(p.name == "noise" for p in whole.degradation.options.leaves())
        if solver in ("dpir", "diffpir") and not denoises:
            raise FireTrainError(
                f"solver={solver} needs a denoiser, but this network was never trained on noise alone. "
                "Leave it out, or train on a mixture that has `noise`, as recipe=unet_cpu does."
            )
        if solver == "pnp" and (network.side_input == "mask" or network.upscale > 1):
            raise FireTrainError(
                "solver=pnp applies the network with no degradation, which an inpainting or enlarging one cannot do."
            )
        nonlinear = [part.name for part in degradation.leaves() if not part.linear]
        if solver in ("sharp", "drp") and nonlinear:
            raise FireTrainError(f"solver={solver} needs H^T H, so it cannot use {nonlinear[0]}, which is not linear.")
