"""Each verb checks its arguments first, and only then imports what does the work."""

import os
from pathlib import Path
from typing import Any

from fire_train.config import recipes
from fire_train.config.fields import Options
from fire_train.config.files import ExportConfig, PackConfig
from fire_train.config.layers import overlay, split_arguments, write_yaml
from fire_train.config.manifest import bundle_in, read_manifest, stored_values
from fire_train.errors import FireTrainError, nearest
from fire_train.runtime.process import importing
from fire_train.runtime.terminal import say


def _printed(config: Options, dry_run: bool) -> bool:
    if dry_run:
        print(write_yaml(config.plain()), end="")
    return dry_run


def _paths_and_keys(words: list[str], verb: str, what: str, several: bool = False) -> tuple[list[str], dict[str, Any]]:
    """A word with `=` is a key, unless a file has that very name."""
    paths = [word for word in words if "=" not in word or os.path.lexists(word)]
    if not paths or (len(paths) > 1 and not several):
        raise FireTrainError(f"`fire-train {verb}` takes {what}, but found {len(paths)}. See fire-train {verb} --help")
    return paths, split_arguments([word for word in words if word not in paths])


def _refuse_to_overwrite(out: Path) -> None:
    if out.exists():
        raise FireTrainError(f"{out} exists already. Name a new file with out=, or delete that one.")


def run_train(words: list[str], dry_run: bool) -> None:
    config = recipes.train_config(split_arguments(words))
    if not _printed(config, dry_run):
        with importing():
            from fire_train.training.run import train

        train(config)


def run_eval(words: list[str], dry_run: bool) -> None:
    config = recipes.eval_config(split_arguments(words))
    if not _printed(config, dry_run):
        with importing():
            from fire_train.evaluation.run import evaluate

        evaluate(config)


def run_tune(words: list[str], dry_run: bool) -> None:
    config = recipes.tune_config(split_arguments(words))
    if not _printed(config, dry_run):
        with importing():
            from fire_train.tuning.run import tune

        tune(config)


def run_restore(words: list[str], dry_run: bool) -> None:
    (source,), keys = _paths_and_keys(words, "restore", "one image or one folder")
    config = recipes.restore_config(Path(source).expanduser(), keys)
    if not _printed(config, dry_run):
        with importing():
            from fire_train.restoring.run import restore

        restore(config)


def run_diagnose(words: list[str], dry_run: bool) -> None:
    config = recipes.diagnose_config(split_arguments(words))
    if not _printed(config, dry_run):
        with importing():
            from fire_train.evaluation.diagnostics import diagnose

        diagnose(config)


def run_import(words: list[str], dry_run: bool) -> None:
    (weights,), keys = _paths_and_keys(words, "import", "one weights file")
    config = recipes.import_config(keys)
    _refuse_to_overwrite(config.out)
    if not _printed(config, dry_run):
        from fire_train.weights.bundle import save_bundle
        from fire_train.weights.importing import import_prior

        prior = import_prior(bundle_in(weights), config)
        save_bundle(prior, config.out)
        say(f"Wrote {config.out}: {prior.restorer.options.title} with {prior.degradation.options.describe()}")


def run_export(words: list[str], dry_run: bool) -> None:
    (name,), keys = _paths_and_keys(words, "export", "one bundle")
    config = ExportConfig.check(overlay({}, keys))
    read_manifest(bundle := bundle_in(name))
    _refuse_to_overwrite(config.out)
    if not _printed(config, dry_run):
        from fire_train.weights.exporting import export

        export(bundle, config)
        say(f"Wrote {config.out}")


def run_pack(words: list[str], dry_run: bool) -> None:
    sources, keys = _paths_and_keys(words, "pack", "folders or files of images", several=True)
    config = PackConfig.check(overlay({}, keys))
    if not _printed(config, dry_run):
        from fire_train.data import pack

        pack(
            [source if "://" in source else str(Path(source).expanduser()) for source in sources],
            config.out,
            workers=config.workers,
            shard_size_mb=config.shard_size_mb,
        )


def run_inspect(words: list[str], dry_run: bool) -> None:
    (name,), keys = _paths_and_keys(words, "inspect", "one bundle")
    if keys:
        raise FireTrainError(f"`fire-train inspect` takes no keys, but found {', '.join(keys)}.")
    manifest = read_manifest(bundle := bundle_in(name))
    network = {**manifest.network.plain(), "values": stored_values(bundle)}
    shown = {"network": network, "degradation": manifest.degradation.shown(), "provenance": manifest.provenance.shown()}
    print(write_yaml({**manifest.plain(), **shown}), end="")


def run_recipes(words: list[str], dry_run: bool) -> None:
    kinds = {
        "": "Training: recipe=NAME",
        "presets": "Presets: preset=NAME",
        "eval": "Evaluation: eval recipe=NAME",
        "priors": "Published priors: eval prior=NAME",
    }
    files = {name: path for kind in kinds for name, path in recipes.shipped_recipes(kind).items()}
    for name in words:
        if name not in files:
            raise FireTrainError(f"There is no recipe {name}. Did you mean {nearest(name, files)}?")
        print(files[name].read_text("utf-8"), end="")
    for kind, heading in kinds.items() if not words else ():
        print(heading)
        for name, path in recipes.shipped_recipes(kind).items():
            print(f"  {name:<18}{path.read_text('utf-8').splitlines()[1].removeprefix('# ')}")
