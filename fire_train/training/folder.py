"""What a run leaves in its folder, and whether a command may carry on from it."""

from collections.abc import Iterator
from typing import Any

from fire_train.config.degradations import DegradationOptions
from fire_train.config.manifest import BUNDLE, Manifest, read_manifest
from fire_train.config.training import TrainConfig
from fire_train.data import TrainingData
from fire_train.errors import FireTrainError

CHECKPOINT, BEST, HISTORY = "checkpoint.safetensors", "best.safetensors", "metrics.csv"
RESULTS, REPORT, CARD = "results.csv", "report.html", "model_card.md"
FINISHED = (
    REPORT,
    CARD,
    RESULTS,
    BUNDLE,
    "prior.images.json",
)  # written last to first, so the report marks a finished run
OUTPUTS = (*FINISHED, CHECKPOINT, BEST, HISTORY)

MAY_CHANGE = (
    *("steps", "recipe", "preset", "out", "logger", "checkpoint_every", "validation.every"),
    *("accelerator", "devices", "workers", "micro_batch", "cache_limit_gb", "fast_paths", "validation.tuning"),
    *("data", "degradation.kernel"),  # these are compared by content, so that they can move
)
ADVICE = "Choose another out= for a new run, or repeat the earlier settings to go on with this one."


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def check_same_settings(config: TrainConfig, stored: dict[str, Any]) -> None:
    was, now = dict(_flat(TrainConfig.check(stored).plain())), dict(_flat(config.plain()))
    changed = [key for key in {**was, **now} if key not in MAY_CHANGE and was.get(key) != now.get(key)]
    if changed:
        lines = [f"  {key} was {was.get(key, 'unset')}, and is now {now.get(key, 'unset')}" for key in changed[:5]]
        more = [f"  and {len(changed) - 5} more"] if len(changed) > 5 else []
        raise FireTrainError("\n".join([f"{config.out} holds a run with other settings:", *lines, *more, ADVICE]))


def saved_progress(config: TrainConfig) -> Manifest | None:
    """The manifest of the checkpoint, or of the bundle if only that is left."""
    for name in (CHECKPOINT, BUNDLE):
        if (config.out / name).exists():
            manifest = read_manifest(config.out / name)
            done = manifest.provenance.steps
            if done > config.steps:
                raise FireTrainError(f"{config.out} is at step {done:,}, past steps={config.steps}. {ADVICE}")
            if name == BUNDLE and done < config.steps:
                raise FireTrainError(
                    f"{config.out} has no {CHECKPOINT} to go on from. Start a new run with init={config.out / BUNDLE}"
                )
            return manifest
    return None


def check_same_content(
    config: TrainConfig, saved: Manifest, data: TrainingData, degradation: DegradationOptions
) -> None:
    if saved.provenance.data_fingerprint not in (data.fingerprint, None):
        if (saved.provenance.data_images is None) != (data.count is None):
            was, now = ("streamed", "cached") if data.exact else ("cached", "streamed")
            raise FireTrainError(
                f"{config.out} holds a run on {was} data, but data= and cache_limit_gb now make it {now}.\n{ADVICE}"
            )
        raise FireTrainError(
            f"{config.out} holds a run on other data: the images in data= are not those it began with.\n{ADVICE}"
        )
    if saved.degradation.plain() != degradation.plain():
        raise FireTrainError(f"{config.out} holds a run with other kernels: degradation.kernel has changed.\n{ADVICE}")
