import subprocess
import sys

import pytest
from support import ROOT, imports, tiny_bundle

LAYERS = [
    "errors",
    "registry",
    "runtime.addresses runtime.files runtime.terminal",
    "runtime.downloads runtime.hub runtime.web",
    "weights.published",
    "config",
    "runtime",
    "rng linear images weights.pickles",
    "physics weights.files reports",
    "problem",
    "degradations networks data",
    "interop cells",
    "prior",
    "solvers weights.bundle",
    "methods weights",
    "evaluation",
    "tuning restoring",
    "training",
    "cli api",
    "__main__ __init__",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def unit(module):
    """The longest name in `LAYERS` that it lies under."""
    return max((name for name in LEVEL if f"{module}.".startswith(f"{name}.")), key=len)


def test_imports_point_only_downwards():
    wrong = set()
    for owner, (package, *rest) in imports():
        if package == "fire_train" and rest[0] != "__version__":
            source, target = unit(owner), unit(".".join(rest))
            siblings = LEVEL[source] == LEVEL[target] and source.split(".")[0] == target.split(".")[0]
            if LEVEL[target] >= LEVEL[source] and not siblings:
                wrong.add((owner, target))
    assert wrong == set()


def test_only_training_and_the_cluster_use_lightning_and_wandb():
    heavy = ("pytorch_lightning", "lightning_fabric", "wandb")
    users = {owner for owner, (package, *_) in imports() if package in heavy}
    assert {owner for owner in users if not owner.startswith("training.")} == {"runtime.cluster"}


def test_options_and_every_solver_import_without_torch():
    folders = (ROOT / "fire_train" / name for name in ("config", "solvers"))
    modules = [f"fire_train.{folder.name}.{path.stem}" for folder in folders for path in folder.glob("[!_]*.py")]
    script = f"import sys, {', '.join(modules)}; assert not {{'torch', 'numpy'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["eval", "--help"],
        ["tune", "--help"],
        ["restore", "a.png", "prior=a", "problem=gaussian_blur"],
        ["recipes"],
        ["inspect", "BUNDLE"],
        ["recipe=lama_random", "stps=1"],
        ["recipe=lama_random", "--dry-run"],
    ],
)
def test_quick_answers_import_nothing_heavy(arguments, tmp_path):
    arguments = [str(tiny_bundle(tmp_path / "a.safetensors")) if word == "BUNDLE" else word for word in arguments]
    script = f"import sys, fire_train.cli as c; c.main({arguments}); assert not {{'torch', 'numpy'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
