import subprocess
import sys

import pytest
from support import imports, tiny_bundle

LAYERS = [
    "errors registry config runtime",
    "rng images physics problem",
    "degradations networks data prior weights",
    "solvers",
    "reports evaluation training tuning restoring",
    "cli api __main__ __init__",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def test_imports_point_only_downwards():
    for owner, (package, *rest) in imports():
        if package == "fire_train" and rest[0] not in (owner, "__version__"):
            assert LEVEL[rest[0]] < LEVEL[owner] + (LEVEL[owner] != 2), (owner, rest)
        if package in ("pytorch_lightning", "lightning_fabric", "wandb", "optuna"):
            assert LEVEL[owner] == 5, (owner, package)
        assert package != "torch" or LEVEL[owner] > 0, owner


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
