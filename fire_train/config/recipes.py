"""From a command's arguments to its checked configuration: defaults, then recipe, then preset, then arguments."""

from pathlib import Path
from typing import Any

from fire_train.config.evaluation import DIAGNOSE_DEFAULTS, EVAL_DEFAULTS, DiagnoseConfig, EvalConfig
from fire_train.config.fields import as_list
from fire_train.config.files import ImportConfig
from fire_train.config.layers import overlay, read_yaml, written_by
from fire_train.config.manifest import bundle_in, is_bundle, read_manifest
from fire_train.config.restoring import RestoreConfig
from fire_train.config.training import TrainConfig
from fire_train.config.tuning import TUNE_DEFAULTS, TuneConfig
from fire_train.errors import FireTrainError, nearest
from fire_train.runtime.files import shipped
from fire_train.weights.published import PUBLISHED

MAX_CHAIN = 10


def shipped_recipes(kind: str = "") -> dict[str, Path]:
    """The shipped files by name. `kind` is empty for training recipes, or `presets`, `eval` or `priors`."""
    return {path.stem: path for path in sorted((shipped("recipes") / kind).glob("*.yaml"))}


def _find(name: Any, kind: str, key: str, folder: Path = Path()) -> Path:
    known = shipped_recipes(kind)
    if str(name) in known:
        return known[name]
    path = folder / Path(str(name)).expanduser()
    if path.is_file():
        return path
    if key == "recipe" and str(name) in shipped_recipes("" if kind else "eval"):
        raise FireTrainError(f"{name} is for another command: fire-train {'' if kind else 'eval '}recipe={name}")
    raise FireTrainError(
        f"There is no {key} {name}, by name or as a file. Did you mean {nearest(str(name), known)}?\n"
        f"Shipped: {', '.join(known)}."
    )


def _apply_recipe(values: dict[str, Any], path: Path, kind: str, depth: int = 0) -> dict[str, Any]:
    """A file may build on another `recipe` and a `preset`; its own keys come last.

    A run's own file is whole. It builds on neither, since they may have changed since the run began.
    """
    if depth > MAX_CHAIN:
        raise FireTrainError(f"{path} builds on itself, or on more than {MAX_CHAIN} other recipes.")
    own = read_yaml(path)
    if not kind and written_by("train", path):
        return overlay(values, own)
    base = own.pop("recipe", None)
    if base == path.stem and path in shipped_recipes(kind).values():  # it names itself, so that a copy builds on it
        values = {**values, "recipe": base}
    elif base:
        values = _apply_recipe(values, _find(base, kind, "recipe", path.parent), kind, depth + 1)
    if own.get("preset"):
        values = _apply_preset(values, own["preset"], own.get("init"))
    return overlay(values, own)


def _apply_preset(values: dict[str, Any], name: Any, init: Any) -> dict[str, Any]:
    """A preset has a section for all recipes, and may have one for `scratch`, each network and each recipe."""
    sections = read_yaml(_find(name, "presets", "preset"))
    network = overlay(values.get("network"), {}).get("name", "")
    start = "scratch" if (init or values.get("init")) == "scratch" else ""
    for section in ("all", start, network, values.get("recipe", "")):
        values = overlay(values, sections.get(section, {}))
    return values


def train_config(arguments: dict[str, Any]) -> TrainConfig:
    arguments = dict(arguments)
    if "recipe" not in arguments:
        typo = "".join(
            f" Did you mean recipe, not {key}?"
            for key in arguments
            if key.partition(".")[0] not in TrainConfig.key_names()
            and nearest(key, TrainConfig.key_names()) == "recipe"
        )
        raise FireTrainError(
            f"Name a recipe: {', '.join(shipped_recipes())}, or a YAML file.{typo}\n"
            "To try it: fire-train recipe=restormer_gauss preset=demo"
        )
    path = _find(arguments.pop("recipe"), "", "recipe")
    values = _apply_recipe({}, path, "")
    name = path.stem
    if preset := arguments.get("preset"):
        values, name = _apply_preset(values, preset, arguments.get("init")), f"{name}-{Path(preset).stem}"
    init = arguments.get("init", values.get("init"))
    if isinstance(init, str | Path) and init and is_bundle(start := bundle_in(init)):
        values["network"] = read_manifest(start).network.plain()
    config = TrainConfig.check(overlay({"out": f"runs/{name}", **values}, arguments))
    for source in config.data:
        if source.startswith("pipe:") and source not in as_list(arguments.get("data")):
            raise FireTrainError(f"A recipe cannot run a command. If you trust it, type it yourself: data='{source}'")
    return config


def eval_config(arguments: dict[str, Any]) -> EvalConfig:
    arguments = dict(arguments)
    values = {**EVAL_DEFAULTS, "out": "runs/eval"}
    if "recipe" in arguments:
        path = _find(arguments.pop("recipe"), "eval", "recipe")
        values = _apply_recipe({**values, "out": f"runs/{path.stem}"}, path, "eval")
    return EvalConfig.check(overlay(values, arguments))


def diagnose_config(arguments: dict[str, Any]) -> DiagnoseConfig:
    return DiagnoseConfig.check(overlay(DIAGNOSE_DEFAULTS, arguments))


def tune_config(arguments: dict[str, Any]) -> TuneConfig:
    return TuneConfig.check(overlay(TUNE_DEFAULTS, arguments))


def restore_config(source: Path, arguments: dict[str, Any]) -> RestoreConfig:
    return RestoreConfig.check({**overlay({}, arguments), "source": source})


def published_pairing(name: str) -> tuple[str, dict[str, Any]]:
    """A published prior's weights, by name, and the keys that make a prior of them."""
    keys = read_yaml(_find(name, "priors", "published prior"))
    weights = keys.pop("weights")
    return weights, {**keys, "licence": PUBLISHED[weights].licence}


def import_config(arguments: dict[str, Any]) -> ImportConfig:
    values = published_pairing(arguments["recipe"])[1] if "recipe" in arguments else {}
    return ImportConfig.check(overlay(values, arguments))
