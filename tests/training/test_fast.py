import pytest
import torch
from support import TINY, column, rows, run, same_weights, tiny_bundle

from fire_train.config.manifest import read_manifest
from fire_train.config.recipes import train_config
from fire_train.training import supervisor
from fire_train.weights.bundle import read_tensors


@pytest.fixture
def words(photos, tmp_path):
    return [*TINY, f"data={photos}", "validation.problem=gaussian_blur", f"out={tmp_path / 'run'}"]


@pytest.mark.parametrize("recipe", ["restormer_gauss", "restormer_motion", "lama_random"])
def test_the_preset_changes_only_how_a_recipe_is_optimised(recipe):
    paper, fast = train_config({"recipe": recipe}), train_config({"recipe": recipe, "preset": "fast"})
    changed = {key for key, value in fast if value != getattr(paper, key)}
    assert changed == {"preset", "out", "steps", "lr", "optimizer", "schedule", "weight_average", "keep"}
    assert fast.steps == paper.steps / 4
    assert train_config({"recipe": recipe, "preset": "fast", "init": "scratch"}).lr > fast.lr


def test_the_bundle_is_the_running_average_of_the_checkpoints_and_resumes_exactly(words, tmp_path):
    out, mean = tmp_path / "run", {}
    words = [*words, "optimizer=muon", "weight_average=0.5"]
    for step in range(1, 5):
        run(*words, f"steps={step}")
        share = 1 / (1 + 0.5 * (step - 1))
        mean = {
            k: (1 - share) * mean.get(k, 0) + share * w for k, w in read_tensors(out / "checkpoint.safetensors").items()
        }
    torch.testing.assert_close(read_tensors(out / "prior.safetensors"), mean)
    assert not same_weights(out / "prior.safetensors", out / "checkpoint.safetensors")
    run(*words, "steps=4", f"out={tmp_path / 'whole'}")
    assert same_weights(out / "prior.safetensors", tmp_path / "whole/prior.safetensors")
    (out / "report.html").unlink()  # as after a kill between the last checkpoint and the report
    run(*words, "steps=4")
    assert same_weights(out / "prior.safetensors", tmp_path / "whole/prior.safetensors")


def test_the_best_prior_is_kept_also_across_a_restart(words, tmp_path, monkeypatch):
    run(*words, "steps=2", f"out={tmp_path / 'two'}")
    scores = iter([20.0, 25.0, 22.0, 24.0])
    monkeypatch.setattr(supervisor, "score_as_prior", lambda *_: next(scores))
    for steps in (3, 4):
        run(*words, "keep=best", "validation.every=1", f"steps={steps}")
    bundle = tmp_path / "run/prior.safetensors"
    assert same_weights(bundle, tmp_path / "two/prior.safetensors")
    manifest = read_manifest(bundle)
    assert (manifest.provenance.steps, manifest.provenance.kept_step) == (4, 2)
    assert manifest.scores == read_manifest(tmp_path / "two/prior.safetensors").scores
    assert manifest.provenance.shown()["tuned_on"] == "1 known images"


def test_the_score_as_a_prior_is_that_of_fire(words, tmp_path):
    run(*words, "preset=fast", "steps=3", "precision=fp32", "validation.tuning=0")
    (closing,) = (float(row["psnr"]) for row in rows(tmp_path / "run/results.csv") if row["method"] == "this prior")
    assert column(tmp_path / "run/metrics.csv", "val_fire_psnr") == pytest.approx([closing], abs=1e-3)


def test_the_report_compares_the_prior_before_and_after(words, tmp_path):
    start = tiny_bundle(tmp_path / "start.safetensors")
    run(*words, f"init={start}", "steps=2")
    methods = [row["method"] for row in rows(tmp_path / "run/results.csv")]
    assert methods == ["before fine-tuning", "this prior", "identity"]
    assert "PSNR minus that of before fine-tuning" in (tmp_path / "run/report.html").read_text()
    start.unlink()
    (tmp_path / "run/report.html").unlink()
    run(f"recipe={tmp_path / 'run/config.yaml'}")
    assert "can no longer be read" in (tmp_path / "run/report.html").read_text()


def test_lama_fine_tunes_only_its_last_layers(photos, tmp_path):
    small = [
        "recipe=lama_random",
        "preset=fast",
        "network.width=8",
        "network.blocks=1",
        "patch_size=32",
        "batch_size=2",
    ]
    small += [f"data={photos}", "steps=2", "validate=false"]
    run(*small, "init=scratch", f"out={tmp_path / 'a'}")
    run(*small, f"init={tmp_path / 'a/prior.safetensors'}", f"out={tmp_path / 'b'}")
    before, after = (read_tensors(tmp_path / name / "prior.safetensors") for name in "ab")
    assert sum(not torch.equal(before[key], after[key]) for key in before) == 8
