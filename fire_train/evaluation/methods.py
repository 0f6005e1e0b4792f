"""A method is priors and a solver. For one problem it becomes a plan, with every setting decided."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fire_train.config.degradations import check_pair
from fire_train.config.evaluation import MethodOptions
from fire_train.config.problems import STANDARD_NOISE, ProblemOptions
from fire_train.config.solvers import SOLVER_KEYS, FireSettings
from fire_train.degradations import Degradation, build_degradation
from fire_train.errors import FireTrainError
from fire_train.prior import Prior
from fire_train.problem import InverseProblem
from fire_train.seeds import Rng
from fire_train.solvers.denoising import diffpir, dpir
from fire_train.solvers.fire import Step, fire_hqs
from fire_train.solvers.scaled import drp, sharp

IDENTITY = FireSettings(iterations=60)
DEFAULTS: dict[str, dict[str, Any]] = {
    "diffpir": {"lam": 7.0, "zeta": 0.3, "iterations": 20},
    "sharp": {"step": 1.0, "tau": 0.1, "iterations": 200},
    "drp": {"mu": 0.04, "cg_iterations": 3, "iterations": 30},
}
DEFAULT_GAMMA = {"sharp": 1.0, "drp": 0.1}


@dataclass(frozen=True)
class Plan:
    label: str
    problem: ProblemOptions
    degradation: Degradation
    solver: str
    settings: dict[str, Any]
    priors: list[Prior]
    conditioned: list[bool]

    def steps(self, problem: InverseProblem, rng: Rng) -> Iterator[Step]:
        priors = [p.conditioned(problem) if on else p for p, on in zip(self.priors, self.conditioned, strict=True)]
        settings = {key: value for key, value in self.settings.items() if key != "output"}
        if self.solver in ("none", "direct"):
            x = priors[0].restorer(problem) if priors else problem.start()
            return iter([Step(x, x)])
        if self.solver == "dpir":
            return dpir(problem, priors[0])
        if self.solver == "diffpir":
            return diffpir(problem, priors[0], rng=rng, **settings)
        if self.solver == "pnp":
            priors = [prior.undegraded() for prior in priors]
        solvers: dict[str, Any] = {"fire": fire_hqs, "pnp": fire_hqs, "sharp": sharp, "drp": drp}
        return solvers[self.solver](problem, priors, rng=rng, **settings)

    @property
    def iterations(self) -> int:
        return self.settings.get("iterations") or sum(self.settings.get("stages", [1]))

    def describe(self) -> str:
        def text(value: Any) -> str:
            return (
                " ".join(map(text, value))
                if isinstance(value, list)
                else f"{value:.4g}"
                if isinstance(value, float)
                else str(value).lower()
            )

        parts = [
            ", ".join([self.solver, *(f"{key} {text(value)}" for key, value in self.settings.items() if value != [])])
        ]
        if self.solver in ("fire", "sharp", "drp"):
            degradations = zip(self.priors, self.conditioned, strict=True)
            parts += [
                "the problem's operator" if on else prior.degradation.options.describe() for prior, on in degradations
            ]
        return "; ".join(parts)


@dataclass(frozen=True)
class Method:
    """`priors` follows `options.prior`, with None for the identity. `missing` says why a method cannot run."""

    label: str
    options: MethodOptions
    priors: Sequence[Prior | None]
    missing: str | None = None

    def plan(self, problem: ProblemOptions) -> Plan:
        try:
            return self._plan(problem)
        except FireTrainError as error:
            raise FireTrainError(f"{self.label} on {problem.name}: {error}") from error

    def _plan(self, problem: ProblemOptions) -> Plan:
        solver, special = self.options.solver.name, self.options.per_problem.get(problem.name)
        asked = {**self.options.solver.plain(), **(special.plain() if special else {})}
        asked = {key: asked[key] for key in SOLVER_KEYS[solver] if key in asked}
        if len(gammas := asked.pop("gamma", [])) not in (0, len(self.priors)):
            raise FireTrainError(
                f"solver.gamma has {len(gammas)} values for {len(self.priors)} priors. Give one for each."
            )
        real = [(n, prior) for n, prior in enumerate(self.priors) if prior is not None and solver != "none"]
        own = [_at_noise(prior.settings(problem.name), problem.noise) for _, prior in real]
        priors = [
            prior.narrowed(**settings.degradation).narrowed(**self.options.prior[n].degradation)
            for (n, prior), settings in zip(real, own, strict=True)
        ]
        conditioned = [self.options.prior[n].condition for n, _ in real]
        degradation = build_degradation(problem.degradation())
        _check(solver, priors, conditioned, degradation)

        settings = {**(_hqs_defaults(own) if solver in ("fire", "pnp") else DEFAULTS.get(solver, {})), **asked}
        if "gamma" in SOLVER_KEYS[solver]:
            share = 1 if solver == "drp" else len(own)
            usual = [DEFAULT_GAMMA.get(solver, each.gamma) / share for each in own]
            settings["gammas"] = [gammas[n] for n, _ in real] if gammas else usual
        if solver == "drp":
            priors = [prior.narrowed(noise=0) for prior in priors]
            iterations = [settings.pop("iterations")] * len(priors)
            settings["stages"] = iterations if "iterations" in asked else settings.get("stages", iterations)
            if len(settings["stages"]) != len(priors):
                raise FireTrainError(f"solver.stages needs one number for each of the {len(priors)} priors.")
        return Plan(self.label, problem, degradation, solver, settings, priors, conditioned)


def _at_noise(settings: FireSettings, noise: float) -> FireSettings:
    """A prior's settings are for the standard noise. The data term's weight goes as the inverse of its variance."""
    return settings.model_copy(update={"lam": settings.lam * (STANDARD_NOISE / max(noise, STANDARD_NOISE / 4)) ** 2})


def _hqs_defaults(own: Sequence[FireSettings]) -> dict[str, Any]:
    own = own or [IDENTITY]
    return {
        "lam": own[0].lam if len(own) == 1 else statistics.geometric_mean(each.lam for each in own),
        "iterations": max(each.iterations for each in own),
        **own[0].model_dump(include={"average", "shift", "output"}),
    }


def _check(solver: str, priors: Sequence[Prior], conditioned: Sequence[bool], measured: Degradation) -> None:
    if solver in ("direct", "dpir", "diffpir") and len(priors) != 1:
        raise FireTrainError(f"solver={solver} takes exactly one network.")
    if solver in ("sharp", "drp") and not priors:
        raise FireTrainError(f"solver={solver} needs a network, which the identity does not have.")
    for prior, on in zip(priors, conditioned, strict=True):
        network, degradation = prior.restorer.options, prior.degradation.options
        if on or solver == "direct":
            check_pair(network, measured.options)
        if on and solver not in ("fire", "sharp", "drp"):
            raise FireTrainError(f"solver={solver} applies no degradation, so there is none to condition.")
        if solver in ("dpir", "diffpir") and network.side_input != "noise_level":
            raise FireTrainError(
                f"solver={solver} needs a denoiser that is told the noise level, such as prior=drunet."
            )
        if solver == "pnp" and (network.side_input == "mask" or network.upscale > 1):
            raise FireTrainError(
                "solver=pnp applies the network with no degradation, which an inpainting or enlarging one cannot do."
            )
        nonlinear = [part.name for part in degradation.leaves() if not part.linear]
        if solver in ("sharp", "drp") and nonlinear and not on:
            raise FireTrainError(f"solver={solver} needs H^T H, so it cannot use {nonlinear[0]}, which is not linear.")
