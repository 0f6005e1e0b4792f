"""The commands as functions, and a bundle's settings at work on a caller's own problem.

Keys are those of the command line. A dotted key is a dictionary: `degradation={"sigma": [0.5, 2]}`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from fire_train.cells import cells_of
from fire_train.config import recipes
from fire_train.config.problems import STANDARD_NOISE, ProblemOptions
from fire_train.degradations.foreign import PhysicsSource
from fire_train.evaluation.scoring import Row
from fire_train.images import files as images
from fire_train.images.levels import Span, check_spans, to_unit
from fire_train.images.tensors import to_batch, to_picture
from fire_train.methods import Method
from fire_train.prior import Prior
from fire_train.problem import InverseProblem
from fire_train.rng import Rng


def _as_typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_typed(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _with_physics(keys: dict[str, Any]) -> dict[str, Any]:
    """A physics of deepinv, or a function that makes one, stands for a problem. So does the key `physics` of one."""

    def problem(given: Any) -> Any:
        own = given if isinstance(given, dict) else {"physics": given} if callable(given) or hasattr(given, "A") else {}
        if own.get("physics") is None:
            return given
        source = PhysicsSource(own["physics"])
        return {**source.problem_keys(), **own, "physics": source}

    if "problem" not in keys:
        return keys
    given = keys["problem"]
    return {**keys, "problem": list(map(problem, given)) if isinstance(given, list | tuple) else problem(given)}


def train(recipe: str | Path, **keys: Any) -> Path:
    """`fire-train train`. Returns the bundle's path."""
    from fire_train.training import run

    return run.train(recipes.train_config(_as_typed({"recipe": recipe, **keys})))


def tune(**keys: Any) -> list[Path]:
    """`fire-train tune`. Returns a tuned bundle's path for each prior."""
    from fire_train.tuning import run

    return run.tune(recipes.tune_config(_as_typed(_with_physics(keys))))


def evaluate(**keys: Any) -> list[Row]:
    """`fire-train eval`. Returns the rows of `results.csv`."""
    from fire_train.evaluation import run

    return run.evaluate(recipes.eval_config(_as_typed(_with_physics(keys))))


def restore(source: str | Path, **keys: Any) -> list[Path]:
    """`fire-train restore`. Returns the restored files' paths."""
    from fire_train.restoring import run

    return run.restore(recipes.restore_config(Path(source), _as_typed(keys)))


def solve(problem: InverseProblem, priors: Prior | Sequence[Prior], like: str = "blur", seed: int = 0) -> Tensor:
    """FiRe-HQS with the settings that the priors hold for the problem `like`, at `problem.sigma`."""
    priors = [priors] if isinstance(priors, Prior) else priors
    name, *lenders = priors[0].lenders(like) if priors else [like]
    keys = {"name": name, "like": next(iter(lenders), None), "noise": problem.highest_noise() or STANDARD_NOISE}
    source = PhysicsSource(problem.physics)
    source.channels = None  # the measurement tells, and a mask with one channel may serve three
    (cell,) = cells_of(ProblemOptions.check({**keys, "physics": source}, under="like"))
    plan = Method.fire("FiRe", priors).plan(cell, gray=problem.y.shape[1] != 3)
    return plan.solve(problem, Rng.of(seed, range(len(problem.y)), problem.y.device))


def read_image(path: str | Path, white_level: float | None = None) -> Tensor:
    """(1, 3, H, W), or (1, 1, H, W) for gray, in [0, 1]."""
    stored = images.read_pixels(path)
    check_spans([Span.of(str(path), stored)] if stored.itemsize > 1 else [], white_level)
    pixels = to_unit(stored, white_level)
    return to_batch([pixels[..., :1] if images.is_gray(pixels) else pixels])


def write_image(path: str | Path, image: Tensor, bits: int = 8, white_level: float | None = None) -> None:
    """Save one (1, C, H, W) or (C, H, W) image at 8, 16 or 32 (float) bits."""
    images.write_image(path, to_picture(image.squeeze(0) if image.ndim == 4 else image), bits, white_level)
