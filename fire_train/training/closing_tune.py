"""A run ends by tuning its bundle, and the prior that it started from, on a part of the held-out images."""

from collections.abc import Sequence

import torch

from fire_train.cells import Cell
from fire_train.config.overrides import Override
from fire_train.config.settings import merged
from fire_train.config.training import TrainConfig
from fire_train.config.tuning import Budget
from fire_train.evaluation.cases import Case
from fire_train.images.files import NamedImage
from fire_train.methods import Method
from fire_train.prior import Prior
from fire_train.solvers.fire import TUNED_ITERATIONS
from fire_train.tuning.descent import CROPS_PER_STEP
from fire_train.tuning.task import Settings, Task
from fire_train.tuning.tuner import Tuner

CROP_SIZE, CROPS = 64, 8
FEWEST_TRIALS, MOST_TRIALS, MOST_STEPS = 3, 16, 64
MARGIN = 0.3  # dB, over the root of the number of images: a smaller gain may not carry over to other images


def split(held_out: Sequence[NamedImage], reported: int) -> tuple[list[NamedImage], list[NamedImage]]:
    """Those to tune on, and at most half to report on. A single image gives one half to each."""
    if len(held_out) == 1:
        name, pixels = held_out[0]
        middle = len(pixels) // 2
        return [NamedImage(name, pixels[:middle])], [NamedImage(f"{name}, lower half", pixels[middle:])]
    count = min(reported, len(held_out) // 2)
    return list(held_out[count:]), list(held_out[:count])


def budget_for(config: TrainConfig, tasks: int) -> Budget:
    """A share of the run's own work, counted in pixels through the network so that it is the same on any machine."""
    side = min(CROP_SIZE, config.validation.size)
    passes = config.validation.tuning * config.pixels_through_network() / (tasks * side**2 * TUNED_ITERATIONS)
    trials = min(max(int(passes / CROPS), FEWEST_TRIALS), MOST_TRIALS)  # a pass with no gradient costs a third
    steps = min(max(int((passes - trials * CROPS / 3) / CROPS_PER_STEP), 0), MOST_STEPS)
    return Budget(trials=trials, steps=steps, crops=CROPS, crop_size=side, seed=config.seed)


def tune_in_place(
    label: str,
    prior: Prior,
    start: Prior | None,
    cells: Sequence[Cell],
    images: Sequence[NamedImage],
    budget: Budget,
    device: torch.device,
) -> None:
    """`start` is the prior before fine-tuning. Its settings, with its own degradation, are tried too."""
    cases = [Case.of(image) for image in images]
    for cell in cells:
        task = Task(Method.fire(label, [prior]), [cell], cases, budget, device)
        given = [_settings_of(start, task)] if start else []
        result = Tuner(task, given=given, margin=MARGIN / len(images) ** 0.5).run()
        prior.stored = merged(prior.stored, result.entries)


def _settings_of(start: Prior, task: Task) -> Settings:
    plan = Method.fire("FiRe", [start]).plan(task.cells[0], task.gray)
    (own,), (used,) = plan.settings, plan.priors
    keys = own.degradation.plain() if used.is_conditioned else {**own.degradation, **used.degradation.options.plain()}
    return [own.changed(degradation=Override.check(keys))]
