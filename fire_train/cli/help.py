"""A verb's `--help`: its keys, from the schema, and an example."""

from collections.abc import Iterator
from typing import Any

from fire_train.config.evaluation import DiagnoseConfig, EvalConfig, PriorOptions
from fire_train.config.files import ExportConfig, ImportConfig, PackConfig
from fire_train.config.problems import ProblemOptions
from fire_train.config.solvers import SolverOptions
from fire_train.config.training import TrainConfig, ValidationOptions
from fire_train.registry import DEGRADATIONS, NETWORKS

SCHEMAS: dict[str, Any] = {
    "train": TrainConfig,
    "eval": EvalConfig,
    "diagnose": DiagnoseConfig,
    "import": ImportConfig,
    "export": ExportConfig,
    "pack": PackConfig,
}
GROUPS: dict[str, Any] = {
    "validation": ValidationOptions,
    "problem": ProblemOptions,
    "prior": PriorOptions,
    "solver": SolverOptions,
}
EXAMPLES = {
    "train": 'recipe=restormer_gauss data="My Photos" degradation.noise=[0.001,0.05] out=runs/mine',
    "eval": "eval prior=runs/mine/prior.safetensors images=set3c problem=motion_blur problem.kernel=psf.png",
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
        own = GROUPS[key].model_fields.get("name") if key in GROUPS else None
        described = own.description if own and key != "prior" else field.description
        if described:
            yield prefix + key, described + shown
        if key in GROUPS and not prefix:
            yield from keys_of(GROUPS[key], f"{key}.")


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
    return "\n".join(lines)
