"""Manifests of earlier formats, as today's."""

from typing import Any

from fire_train.config.problems import STANDARD_NOISE
from fire_train.config.settings import Stored, lookup


def from_format_2(values: dict[str, Any]) -> dict[str, Any]:
    """It has the recipe's FiRe settings under `solvers`, and a list `tuned`. Format 1 is the same without `tuned`."""
    values = dict(values)
    recipe = [Stored.check({"problem": name, "solver": keys}) for name, keys in values.pop("solvers", {}).items()]
    tuned = [_tuned(entry) for entry in values.pop("tuned", [])]
    # There, tuned settings served every noise level. Here the recipe's would serve their own, unless these hide them.
    hiding = [
        found.source.model_copy(update={"solver": found.solver, "noise": STANDARD_NOISE})
        for entry in recipe
        if (found := lookup(tuned, "fire", [entry.problem], STANDARD_NOISE))
        and found.source
        and found.source.level != STANDARD_NOISE
    ]
    # There, a Gaussian blur with no settings got the defaults. Here it would borrow those of a motion blur.
    served = {entry.problem for entry in (*recipe, *tuned) if entry.solver.name == "fire" and not entry.ensemble}
    if "motion_blur" in served and "gaussian_blur" not in served:
        recipe.append(Stored.check({"problem": "gaussian_blur", "solver": "fire"}))
    provenance = dict(values.get("provenance", {}))
    if "." in provenance.get("starting_weights", ""):  # the name of the user's file
        provenance["starting_weights"] = "a weights file"
    return {**values, "settings": [*recipe, *hiding, *tuned], "provenance": provenance}


def _tuned(entry: dict[str, Any]) -> Stored:
    entry = dict(entry)
    solver, degradation = entry.pop("solver"), entry.pop("degradation", {})
    solver = {"name": solver} if isinstance(solver, str) else dict(solver)
    if solver.get("name", "fire") in ("fire", "pnp", "sharp", "drp"):
        solver["degradation"] = degradation
    return Stored.check({"trials": 1, **entry, "solver": solver, "origin": "tuning"})
