"""What is searched for each solver, and where a search starts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from optuna.trial import BaseTrial

from fire_train.config.degradations import DegradationOptions
from fire_train.config.problems import ProblemOptions
from fire_train.config.solvers import SOLVER_KEYS, Tuned, narrow
from fire_train.prior import Prior
from fire_train.solvers.methods import DEFAULTS, DEGRADING, Method

CONDITIONED = "the problem's operator"
ITERATIONS = 20
LEAST_NOISE = 0.002
BOUNDS = {
    "gamma": (0.03, 1.0),
    "lam over gamma": (2.0, 2000.0),  # a fixed point depends on this ratio far more than on either part
    "data_weight": (0.1, 10.0),
    "lam": (0.5, 100.0),
    "zeta": (0.05, 1.0),
    "step": (0.5, 2.0),
    "tau": (0.002, 1.0),
    "mu": (0.002, 1.0),
    "strength": (0.04, 1.0),
}
SEARCHED = {"dpir": ["data_weight"], "diffpir": ["lam", "zeta"], "sharp": ["step", "tau"], "drp": ["mu"]}
STARTS = [
    {"lam over gamma": ratio, "gamma": gamma, "strength": strength, "spread": spread, "noise": noise}
    for ratio, gamma, strength, spread, noise in (
        (80, 0.7, 0.5, 0.5, 0.1),
        (30, 0.7, 0.1, 1.0, 0.5),
        (80, 0.25, 0.5, 1.0, 0.6),
        (100, 0.8, 0.12, 1.0, 0.1),
        (300, 0.5, 0.8, 0.5, 0.8),
    )
]
"""`noise` is a share of the most that a prior may add."""


@dataclass(frozen=True)
class Space:
    """Whatever the user typed in `method` stays as typed."""

    method: Method
    problem: ProblemOptions
    noise: float

    @property
    def priors(self) -> list[Prior]:
        return [prior for prior in self.method.priors if prior]

    @property
    def solver(self) -> str:
        return self.method.options.solver.name

    def suggest(self, trial: BaseTrial) -> list[Tuned]:
        typed, keys = self.method.options.solver.plain(), SOLVER_KEYS[self.solver]
        shared = {**DEFAULTS.get(self.solver, {"iterations": ITERATIONS, "shift": False, "output": "x"}), **typed}
        shared |= {key: _number(trial, key) for key in SEARCHED.get(self.solver, []) if key not in typed}
        gammas = typed.get("gamma") or [1.0] * len(self.priors)
        if "gamma" in keys and "gamma" not in typed and (self.solver != "sharp" or len(gammas) > 1):
            gammas = [_number(trial, "gamma", n) for n in range(len(gammas))]
            total = 1 if self.solver == "drp" else max(1, sum(gammas))  # more would overshoot the priors' results
            gammas = [_rounded(gamma / total) for gamma in gammas]
        if "average" in keys and "average" not in typed:
            shared["average"] = trial.suggest_categorical("average", [True, False])
        if "average" in keys and "lam" not in typed:
            shared["lam"] = _rounded(_number(trial, "lam over gamma") * (sum(gammas) or 1))
        return [self.entry({**shared, "gamma": [gamma]}, self._degradation(trial, n)) for n, gamma in enumerate(gammas)]

    def entry(self, solver: dict[str, Any], degradation: dict[str, Any]) -> Tuned:
        kept = {key: solver[key] for key in SOLVER_KEYS[self.solver] if key in solver}
        ensemble = sorted(prior.restorer.digest for prior in self.priors) if len(self.priors) > 1 else []
        entry = {"problem": self.problem.name, "ensemble": ensemble, "noise": self.noise, "degradation": degradation}
        return Tuned.check({**entry, "solver": {"name": self.solver, **kept}})

    def starts(self) -> Iterator[dict[str, Any]]:
        """Settings of several kinds that have served priors well. The sampler fills in what they leave open."""
        if "average" not in SOLVER_KEYS[self.solver]:
            defaults = DEFAULTS[self.solver]
            yield {key: defaults[key] for key in SEARCHED[self.solver]}
            return
        kinds = [self._kinds(n) for n in range(len(self.priors))]
        for number in range(max(len(STARTS) + 1, 2 * max(map(len, kinds)))):
            start = STARTS[number % len(STARTS)]
            params: dict[str, Any] = {"average": True, "lam over gamma": start["lam over gamma"]}
            for n, own in enumerate(kinds):
                least, most = _noise_bounds(self.priors[n].degradation.options)
                params[f"kind {n}"] = own[number // 2 % len(own)]
                params[f"gamma {n}"] = max(start["gamma"] / len(kinds), BOUNDS["gamma"][0])
                params[f"noise {n}"] = max(
                    least, start["noise"] * most * (0.3 if params[f"kind {n}"] == CONDITIONED else 1)
                )
                params |= {f"{key} {n}": start[key] for key in ("strength", "spread")}
            yield params

    def _kinds(self, n: int) -> list[str]:
        """A network that inverts whichever operator it meets can be conditioned, and then suits any kernel."""
        prior, asked = self.priors[n], self.method.options.prior[n]
        if asked.condition:
            return [CONDITIONED]
        if "name" in asked.degradation:
            return [str(asked.degradation["name"])]
        inverts = prior.restorer.options.input == "inverse" and asked.degradation.keys() <= {"noise"}
        parts = [part for part in prior.degradation.options.leaves() if part.linear or self.solver == "fire"]
        owners = [part for part in parts if asked.degradation.keys() <= {*part.key_names()}] or parts
        return [CONDITIONED] * inverts + list(dict.fromkeys(part.name for part in owners))

    def _degradation(self, trial: BaseTrial, n: int) -> dict[str, Any]:
        prior, typed = self.priors[n], self.method.options.prior[n].degradation
        trained, keys = prior.degradation.options, {}
        told_the_noise = self.solver == "pnp" and prior.restorer.options.side_input == "noise_level"
        least, most = _noise_bounds(trained)
        if (self.solver in ("fire", "sharp") or told_the_noise) and most and "noise" not in typed:
            keys["noise"] = _rounded(trial.suggest_float(f"noise {n}", least, most, log=True))
        if self.solver not in DEGRADING:
            return {**keys, **typed}
        kinds = self._kinds(n)
        kind = trial.suggest_categorical(f"kind {n}", kinds)
        strength = spread = 1.0
        if any(_ranges(part).keys() - typed.keys() for part in trained.leaves() if part.name in kinds):
            # Drawn for every kind, since the sampler models only what all trials share.
            strength, spread = _number(trial, "strength", n), trial.suggest_float(f"spread {n}", 0, 1)
        if kind == CONDITIONED:
            return {"condition": True, **keys, **{key: typed[key] for key in typed if key == "noise"}}
        part = narrow(trained, {"name": kind})
        narrowed = {key: _part_of(bounds, strength, spread) for key, bounds in _ranges(part).items()}
        return {"name": kind, **narrowed, **keys, **typed}


def _number(trial: BaseTrial, key: str, prior: int | None = None) -> float:
    return _rounded(trial.suggest_float(key if prior is None else f"{key} {prior}", *BOUNDS[key], log=True))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _noise_bounds(trained: DegradationOptions) -> tuple[float, float]:
    """Up to the most that was trained. One fixed level, as an imported denoiser has, is searched to twice itself."""
    low, high = max((part.noise for part in (trained, *trained.leaves())), key=lambda bounds: bounds[1])
    return min(LEAST_NOISE, high / 2), min(2 * high, 1) if low == high else high


def _ranges(options: DegradationOptions) -> dict[str, Sequence[float]]:
    return {key: value for key, value in options if isinstance(value, tuple) and key != "noise"}


def _part_of(bounds: Sequence[float], strength: float, spread: float) -> list[float]:
    """A range that ends `strength` of the way up the trained one, and reaches `spread` of the way back down."""
    low, high = bounds
    whole = isinstance(high, int)
    low = min(low, high / 50) if low == high and not whole else low
    top = low + strength * (high - low)
    return [round(value) if whole else min(_rounded(value), high) for value in (top - spread * (top - low), top)]
