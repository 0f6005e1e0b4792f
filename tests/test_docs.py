"""The manual's examples and the notebooks run, and its reference matches the schema."""

import re
import shlex
import shutil
from pathlib import Path
from statistics import fmean

import nbclient
import nbformat
import numpy as np
import pytest
from published_forms import publish, serving, small_lama, small_weights, write_plain, write_torchscript
from support import (
    ROOT,
    TINY_NETWORK,
    column,
    finish,
    photo_folder,
    picture,
    refusal,
    rows,
    run,
    start,
    tiny_bundle,
    tiny_prior,
    write_matlab_cells,
)

from fire_train.cli import VERBS
from fire_train.cli.help import EXAMPLES, SCHEMAS, keys_of
from fire_train.config.fields import as_list
from fire_train.config.manifest import read_manifest
from fire_train.config.solvers import keys_of_solver
from fire_train.images.files import write_image
from fire_train.registry import DEGRADATIONS, NETWORKS, SOLVERS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXTENDING = ROOT / "docs/extending.md"
ONE_CPU = ["devices=1", "accelerator=cpu"]
SHORTER = {
    "train": [*ONE_CPU, "steps=2", "patch_size=32", "batch_size=2", "logger=csv", "validate=false"],
    "tune": [*ONE_CPU, "trials=2", "steps=1", "crops=1", "crop_size=32"],
    "eval": ONE_CPU,
    "diagnose": [*ONE_CPU, "drift_iterations=2"],
    "restore": ONE_CPU,
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page, plugins=False):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    words = (shlex.split(line, comments=True) for line in lines if re.match(r"(\.venv/bin/)?fire-train ", line))
    return [each[1:] for each in words if ("--plugin" in each) == plugins]


def write_plugins(folder):
    """Those of the manual's Python examples that open with a file's name. Returns the others."""
    examples = blocks(EXTENDING, "python")
    for example in examples:
        if example.startswith("# "):
            (folder / example.split()[1]).write_text(example)
    return [example for example in examples if not example.startswith("# ")]


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A working folder with every file that the examples name, and small networks where the published ones live."""
    monkeypatch.chdir(tmp_path)
    for folder in ("My Photos", "train", "photos", "more"):
        photo_folder(tmp_path / folder, 2)
    for folder in ("val", "test", "set3c"):
        photo_folder(tmp_path / folder, 1)
    for name in ("blurry.png", "scratched.png", "photo.png"):
        write_image(tmp_path / name, picture(0))
    write_image("clean.png", picture(0)[..., :1])
    write_image("mask.png", picture(1)[..., :1] > 0.3)
    write_image("psf.png", np.eye(4))
    shutil.copytree(ROOT / "docs/example", "docs/example")
    Path("kernels").mkdir()
    for name in ("levin_1.npy", "k.npy", "kernels/1.npy", "kernels/2.npy"):
        np.save(name, np.eye(5))
    for name in ("Levin09.mat", "kernels_12.mat"):
        write_matlab_cells(name, [np.eye(5), np.eye(3)])
    for name in ("a.safetensors", "prior.safetensors", "runs/a/prior.safetensors"):
        tiny_bundle(tmp_path / name)
    write_plain(small_weights("drunet"), tmp_path / "dncnn.pth")
    write_torchscript(small_lama(), tmp_path / "big-lama.pt")
    for name in ("drunet", "scunet", "swinir_x2", "swinir_x3"):
        publish(tmp_path / "hub", name)
    publish(tmp_path / "hub", "big_lama", small_lama())
    publish(tmp_path / "hub", "restormer", tiny_prior().restorer.tensors())
    shutil.make_archive("hub/div2k", "zip", "train")
    with serving(tmp_path / "hub") as server:
        monkeypatch.setenv("FIRE_TRAIN_DIV2K_URL", f"{server.url}/div2k.zip")
        yield tmp_path


def shortened(words):
    """The command as documented, with keys after it that make it small."""
    words = words[: words.index(">")] if ">" in words else words
    verb = next((word for word in words if word in VERBS), "train")
    keys = dict(word.split("=", 1) for word in words if "=" in word)
    small = SHORTER.get(verb, [])
    if verb == "train" and not keys.get("recipe", "").startswith("unet"):
        sizes = {"width": 8, "blocks": 1} if keys.get("recipe") == "lama_random" else TINY_NETWORK
        small = [*small, *(f"network.{key}={size}" for key, size in sizes.items())]
    iterates = any("iterations" in SOLVERS.find(name).key_names() for name in as_list(keys.get("solver", "fire")))
    if verb in SHORTER and verb != "train" and iterates and not keys.get("solver.lam", "").startswith("["):
        small = [*small, "solver.iterations=2"]
    return [*words, *small]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_a_pages_commands_run_in_order(page, desk):
    for words in commands(page):
        run(*shortened(words))
    if page.name == "README.md":
        assert (desk / "restored.png").exists()
    if page.name == "guides.md":
        assert "1 gradient step: FiRe ours, tv, wiener" in (desk / "runs/paper/table.tex").read_text()
        (script,), names = blocks(page, "python"), {}
        exec(script, names)
        assert "fire_train" not in script and names["psnr"](names["restored"], names["x"]) > 2 + names["psnr"](
            names["y"], names["x"]
        )


def test_the_examples_in_the_help_run(desk, capsys):
    for verb in VERBS:
        run(verb, "--help")
        assert f"Example: fire-train {EXAMPLES[verb]}" in capsys.readouterr().out
        run(*shortened(shlex.split(EXAMPLES[verb])))


def test_the_yaml_examples_run(desk):
    (table,), (settings,) = (blocks(ROOT / "docs" / name, "yaml") for name in ("evaluation.md", "recipes.md"))
    (desk / "table.yaml").write_text(table)
    (desk / "mine.yaml").write_text(f"recipe: restormer_gauss\nout: runs/mine\n{settings}")
    run(*shortened(["recipe=mine.yaml"]))
    run(*shortened(["eval", "recipe=table.yaml", "images=test"]))
    assert {row["method"] for row in rows(desk / "runs/table/results.csv") if row["psnr"]} == {"DPIR", "Mine", "Both"}


@pytest.mark.parametrize(
    ("verb", "page", "borrowed"),
    [
        ("train", "recipes.md", ()),
        ("eval", "evaluation.md", ()),
        ("diagnose", "evaluation.md", ()),
        ("tune", "tuning.md", ("prior.", "problem.", "solver.")),
        ("restore", "restoring.md", ("prior.", "solver.")),
    ],
)
def test_the_key_reference_is_the_schemas(verb, page, borrowed):
    text, keys = (ROOT / "docs" / page).read_text(), [key for key, _ in keys_of(SCHEMAS[verb])]
    assert [key for key in keys if f"`{key}`" not in text and not key.startswith(borrowed)] == []
    if verb != "diagnose":
        table = re.search(r"\| key \| meaning \|\n.*?\n\n", text, re.DOTALL)[0]
        listed = {key for line in table.strip().splitlines() for key in re.findall(r"`(.*?)`", line.split("|")[1])}
        assert listed <= set(keys)


def test_every_network_and_degradation_is_documented():
    lines = (ROOT / "docs/recipes.md").read_text().splitlines()
    for options in (*DEGRADATIONS.options.values(), *NETWORKS.options.values()):
        line = next(line for line in lines if line.startswith(f"| `{options.model_fields['name'].default}`"))
        assert all(
            f"`{key}`" in line for key in set(options.key_names()) - {"name", "noise", "photons", "boundary", "input"}
        ), line


def test_every_solver_is_documented_with_its_keys():
    lines = (ROOT / "docs/evaluation.md").read_text().splitlines()
    for name, options in SOLVERS.options.items():
        line = next(line for line in lines if line.startswith(f"| `{name}`"))
        assert name == "pnp" or all(f"`{key}`" in line for key in keys_of_solver(options)), line


def test_links_lead_somewhere():
    for page in PAGES:
        for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text())):
            linked = page.parent / (target or page.name)
            assert linked.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (page, anchor)


def test_the_api_examples(desk, monkeypatch):
    monkeypatch.setattr("fire_train.config.tuning.Budget.most_steps", 2)
    names = {}
    exec("".join(write_plugins(desk)), names)
    assert names["restored"].shape == names["x"].shape and names["restored"].isfinite().all()
    assert [(row.problem, row.noise, row.psnr > row.input_psnr) for row in names["rows"]] == [
        ("shaken", 0.02, True)
    ] * 2


def test_the_examples_of_a_new_problem_and_a_new_solver(desk, plugins):
    write_plugins(desk)
    for words in commands(EXTENDING, plugins=True)[:-1]:
        run(*shortened(words))
    for out, methods in {"ghost": ["unet_general", "wiener"], "mine": ["ghost", "forward_backward ghost"]}.items():
        results = rows(desk / "runs" / out / "results.csv")
        assert [row["method"] for row in results] == methods
        assert float(results[1]["psnr"]) > float(results[1]["input_psnr"])
    (entry,) = (e for e in read_manifest(desk / "ghost.safetensors").settings if e.solver.name == "forward_backward")
    assert (entry.problem, len(set(entry.solver.step) - {1}) > 0, results[1]["calls"]) == ("ghost", True, "2")


def test_the_example_of_a_loss(desk, plugins):
    (desk / "my.py").write_text(blocks(ROOT / "docs/recipes.md", "python")[0])
    run(*shortened(["--plugin", "my.py", "recipe=unet_cpu", "data=train", "loss=edges", "out=a"]))
    assert min(column(desk / "a/metrics.csv", "loss")) > 0


@pytest.mark.parametrize(
    ("name", "claim"),
    [
        ("1-fine-tune", "psnr(solved, truth) > psnr(problem.y, truth) + 1"),
        ("2-fixed-points", "psnr(results['FiRe'], truth) > psnr(results['plug-and-play'], truth) + 5"),
        ("3-ensembles", "psnr(results['both'], truth) > 25"),
    ],
)
def test_a_notebook_runs_and_draws(name, claim, tmp_path):
    folder = shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks", ignore=shutil.ignore_patterns("runs"))
    (tmp_path / "data").symlink_to(ROOT / "data")
    notebook = nbformat.read(folder / f"{name}.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell(f"from showing import psnr\nassert {claim}"))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


def test_the_example_of_a_new_degradation_and_network(tmp_path, capsys):
    write_plugins(tmp_path)
    finish(start(*commands(EXTENDING, plugins=True)[-1], "steps=30", "validation.size=32", cwd=tmp_path))
    losses = column(tmp_path / "runs/rows/metrics.csv", "loss")
    assert fmean(losses[-5:]) < fmean(losses[:5]) / 2
    assert "--plugin" in refusal(capsys, "inspect", tmp_path / "runs/rows/prior.safetensors")

    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[fire_train.plugins]\nmine = my\n")
    assert "lost_rows" in finish(start("inspect", "runs/rows/prior.safetensors", cwd=tmp_path))


@pytest.mark.parametrize(
    ("recipe", "steps"), [("restormer_gauss", 80), ("restormer_motion", 200), ("lama_random", 300)]
)
def test_a_shortened_demo_already_beats_its_input_and_the_identity(recipe, steps, tmp_path):
    run(f"recipe={recipe}", "preset=demo", f"steps={steps}", "validation.size=64", f"out={tmp_path}")
    scores = read_manifest(tmp_path / "prior.safetensors").scores
    if recipe != "restormer_gauss":  # which ends by training through the solver
        assert scores["validation"]["psnr"] > scores["validation"]["input_psnr"] + 1
    blurred = [row for row in rows(tmp_path / "results.csv") if row["problem"] == "motion_blur"]
    identity = fmean(float(row["psnr"]) for row in blurred if row["method"] == "identity")
    assert scores["motion_blur"]["psnr"] > max(identity, scores["motion_blur"]["input_psnr"]) + 1
