"""The manual's examples run, and its reference matches the schema."""

import re
import shlex
import subprocess
import sys
from statistics import fmean

import pytest
from support import ROOT, column, finish, refusal, rows, run, start, tiny_bundle

from fire_train.cli.help import keys_of
from fire_train.config.evaluation import EvalConfig
from fire_train.config.manifest import read_manifest
from fire_train.config.training import TrainConfig
from fire_train.registry import DEGRADATIONS, NETWORKS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands():
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    words = (shlex.split(line, comments=True) for line in lines if re.match(r"(\.venv/bin/)?fire-train ", line))
    return [each[1:] for each in words if not {"--plugin", "inspect", "export", "recipes"} & set(each)]


@pytest.mark.parametrize("words", commands(), ids=lambda words: " ".join(words)[:50])
def test_every_documented_command_is_accepted(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(*words, "--dry-run")


def test_every_key_is_documented():
    recipes, evaluation = ((ROOT / "docs" / name).read_text() for name in ("recipes.md", "evaluation.md"))
    assert [key for key, _ in keys_of(TrainConfig) if f"`{key}`" not in recipes] == []
    assert [key for key, _ in keys_of(EvalConfig) if f"`{key}`" not in evaluation] == []
    for options in (*DEGRADATIONS.options.values(), *NETWORKS.options.values()):
        line = next(
            line for line in recipes.splitlines() if line.startswith(f"| `{options.model_fields['name'].default}`")
        )
        assert all(f"`{key}`" in line for key in set(options.key_names()) - {"name", "noise", "boundary", "input"}), (
            line
        )


def test_links_lead_somewhere():
    for page in PAGES:
        assert all((page.parent / target).exists() for target in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())), (
            page
        )


def test_the_api_example(tmp_path):
    tiny_bundle(tmp_path / "prior.safetensors")
    script = (
        blocks(ROOT / "docs/extending.md", "python")[0]
        + "assert restored.shape == x.shape and restored.isfinite().all()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_plugin_example(tmp_path, capsys):
    page = ROOT / "docs/extending.md"
    (tmp_path / "my.py").write_text(blocks(page, "python")[1])
    finish(start(*shlex.split(blocks(page, "sh")[0])[1:], "steps=30", "validation.size=32", cwd=tmp_path))
    losses = column(tmp_path / "runs/rows/metrics.csv", "loss")
    assert fmean(losses[-5:]) < fmean(losses[:5]) / 2
    assert "--plugin" in refusal(capsys, "inspect", tmp_path / "runs/rows/prior.safetensors")

    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[fire_train.plugins]\nmine = my\n")
    assert "lost_rows" in finish(start("inspect", "runs/rows/prior.safetensors", cwd=tmp_path))


@pytest.mark.parametrize(
    ("recipe", "steps"), [("restormer_gauss", 200), ("restormer_motion", 200), ("lama_random", 300)]
)
def test_a_shortened_demo_already_beats_its_input_and_the_identity(recipe, steps, tmp_path):
    run(f"recipe={recipe}", "preset=demo", f"steps={steps}", "validation.size=64", f"out={tmp_path}")
    scores = read_manifest(tmp_path / "prior.safetensors").scores
    assert scores["validation"]["psnr"] > scores["validation"]["input_psnr"] + 1
    blurred = [row for row in rows(tmp_path / "results.csv") if row["problem"] == "motion_blur"]
    identity = fmean(float(row["psnr"]) for row in blurred if row["method"] == "identity")
    assert scores["motion_blur"]["psnr"] > max(identity, scores["motion_blur"]["input_psnr"]) + 1
