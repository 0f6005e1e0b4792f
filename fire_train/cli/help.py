"""A verb's `--help`: its keys, from the schema, and an example."""

from collections.abc import Iterator
from typing import Any, get_args

from fire_train.config.evaluation import DiagnoseConfig, EvalConfig
from fire_train.config.files import ExportConfig, ImportConfig, PackConfig
from fire_train.config.restoring import RestoreConfig
from fire_train.config.solvers import keys_of_solver
from fire_train.config.training import TrainConfig
from fire_train.config.tuning import TuneConfig
from fire_train.registry import DEGRADATIONS, NETWORKS, SOLVERS

SCHEMAS: dict[str, Any] = {
    "train": TrainConfig,
    "eval": EvalConfig,
    "tune": TuneConfig,
    "restore": RestoreConfig,
    "diagnose": DiagnoseConfig,
    "import": ImportConfig,
    "export": ExportConfig,
    "pack": PackConfig,
}
GROUPS = ("validation", "unroll", "augment", "problem", "prior", "solver")
EXAMPLES = {
    "train": 'recipe=restormer_gauss data="My Photos" degradation.noise=[0.001,0.05] out=runs/mine',
    "eval": "eval prior=runs/mine/prior.safetensors images=set3c problem=motion_blur problem.kernel=psf.png",
    "tune": "tune prior=runs/mine/prior.safetensors images=val problem=sr4 out=mine-tuned.safetensors",
    "restore": "restore blurry.png prior=mine-tuned.safetensors problem=motion_blur problem.kernel=psf.png "
    "out=sharp.png",
    "diagnose": "diagnose prior=runs/mine/prior.safetensors images=val problem=sr4",
    "import": "import dncnn.pth degradation=noise degradation.sigma=0.05 out=dncnn.safetensors",
    "export": "export runs/mine/prior.safetensors out=mine.pth",
    "pack": "pack photos more out=shards",
    "inspect": "inspect runs/mine/prior.safetensors",
    "recipes": "recipes restormer_gauss > my_recipe.yaml",
}


def keys_of(schema: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Every dotted key with its description."""
    for name, field in schema.model_fields.items():
        key = field.alias or name
        if prefix and key == "name":
            continue
        default = field.default if isinstance(field.default, bool | int | float | str) else None
        shown = "" if default is None else f" ({str(default).lower()})"
        group: Any = (*get_args(field.annotation), field.annotation)[0] if key in GROUPS and not prefix else None
        own = group.model_fields.get("name") if group else None
        described = own.description if own and key != "prior" else field.description
        if described:
            yield prefix + key, described + shown
        if group:
            yield from keys_of(group, f"{key}.")


def verb_help(verb: str, usage: str, summary: str) -> str:
    lines = [
        f"Usage: fire-train {usage}",
        f"{summary[0].upper()}{summary[1:]}.",
        "",
        f"Example: fire-train {EXAMPLES[verb]}",
    ]
    if verb in SCHEMAS:
        lines += [
            "",
            "Keys, with their defaults. A list or range is [a,b].",
            *(f"  {key:<24}{text}" for key, text in keys_of(SCHEMAS[verb])),
        ]
    for registry in {"train": (NETWORKS, DEGRADATIONS), "import": (DEGRADATIONS,)}.get(verb, ()):
        lines += ["", f"{registry.kind}=NAME, with {registry.kind}.KEY=VALUE:"]
        lines += [f"  {name:<24}{' '.join(options.key_names()[1:])}" for name, options in registry.options.items()]
    if verb in ("eval", "tune", "restore"):
        lines += ["", "solver=NAME, with solver.KEY=VALUE. A list for lam or gamma is a schedule:"]
        lines += [f"  {name:<24}{' '.join(keys_of_solver(kind))}" for name, kind in SOLVERS.options.items()]
    return "\n".join(lines)
