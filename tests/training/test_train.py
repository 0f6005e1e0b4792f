import re
import shutil

import deepinv
import pytest
import torch
from published_forms import publish, serving, write_params
from support import (
    ROOT,
    TINY,
    TINY_NETWORK,
    batch,
    column,
    photo_folder,
    refusal,
    rows,
    run,
    same_weights,
    tiny_bundle,
    tiny_prior,
)
from torch.testing import assert_close

from fire_train.config.manifest import read_manifest
from fire_train.config.networks import LamaOptions, RestormerOptions
from fire_train.data import open_data
from fire_train.networks import memory
from fire_train.networks.restorer import scratch_restorer
from fire_train.prior import Prior
from fire_train.rng import Rng
from fire_train.training.optimizers import Muon
from fire_train.weights.bundle import load_bundle, read_tensors


@pytest.fixture
def words(photos, tmp_path):
    return [*TINY, f"data={photos}", f"out={tmp_path / 'run'}"]


def test_a_run_leaves_its_files(words, tmp_path, capsys):
    run(*words, "steps=5", "validation.every=2")
    out = tmp_path / "run"
    assert column(out / "metrics.csv", "step") == [1, 2, 3, 4, 5]
    assert [row["step"] for row in rows(out / "metrics.csv") if row["val_psnr"]] == ["2", "4", "5"]
    assert len(rows(out / "results.csv")) == 2 * 4
    scores = read_manifest(out / "prior.safetensors").scores
    assert scores["validation"]["psnr"] == pytest.approx(column(out / "metrics.csv", "val_psnr")[-1], abs=1e-3)
    (row,) = (
        row for row in rows(out / "results.csv") if (row["problem"], row["method"]) == ("inpainting", "this prior")
    )
    assert scores["inpainting"]["psnr"] == pytest.approx(float(row["psnr"]), abs=1e-3)
    assert set(re.findall(r'(?:src|href)="(.{5})', (out / "report.html").read_text())) == {"data:"}
    assert "images/s" in capsys.readouterr().err
    run(f"recipe={out / 'config.yaml'}", f"out={tmp_path / 'again'}")
    assert same_weights(out / "prior.safetensors", tmp_path / "again/prior.safetensors")


@pytest.mark.parametrize("micro_batch", [4, 3, 1])
def test_steps_are_those_of_deepinvs_network_under_plain_adam(micro_batch, words, photos, tmp_path):
    prior = tiny_prior("motion_blur", noise=[0.001, 0.1])
    stock = deepinv.models.Restormer(
        dim=8, num_blocks=[1] * 4, num_refinement_blocks=0, heads=[1] * 4, LayerNorm_type="WithBias", pretrained=None
    )
    stock.load_state_dict(prior.restorer.tensors())
    init = write_params(stock.state_dict(), tmp_path / "init.pth")
    run(*words, f"init={init}", "steps=5", "seed=3", "precision=fp32", "validate=false", f"micro_batch={micro_batch}")

    data = open_data([str(photos)], patch_size=16, validation_images=0, white_level=None)
    adam, losses = torch.optim.Adam(stock.parameters(), 1e-3), []
    for step, crops in enumerate(data.loader(3, range(5), 4, range(4), 0, False)):
        x = data.to_float(crops)
        loss = (stock(prior.degradation(x, Rng.of(3, range(4 * step, 4 * step + 4))).y) - x).abs().mean()
        adam.zero_grad()
        loss.backward()
        adam.step()
        losses.append(loss.item())
    assert column(tmp_path / "run/metrics.csv", "loss") == pytest.approx(losses, rel=1e-4)


def test_muon_is_torchs():
    generator = torch.Generator().manual_seed(0)
    ours = [torch.nn.Parameter(torch.zeros(shape)) for shape in ((24, 8, 1, 1), (24, 8, 1, 1), (8, 6, 3, 3))]
    theirs = [torch.nn.Parameter(torch.zeros_like(p).flatten(1)) for p in ours]
    muon, reference = (
        Muon(ours, 0.01, bf16=True),
        torch.optim.Muon(theirs, 0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
    )
    for skipped in (0, 1, 0, 0):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn(a.shape, generator=generator) + (torch.nan if skipped else 0)
            b.grad = a.grad.flatten(1).clone()
        muon.found_inf = torch.tensor(float(skipped))
        muon.step()
        if not skipped:
            reference.step()
    assert all((a.flatten(1) - b).norm() < 0.05 * b.norm() for a, b in zip(ours, theirs, strict=True))


def test_raising_steps_goes_on_and_keeps_what_was_finished(words, tmp_path, capsys):
    out = tmp_path / "run"
    run(*words, "steps=3", "optimizer=muon")
    finished = {name: (out / name).read_bytes() for name in ("prior.safetensors", "report.html", "results.csv")}
    run(*words, "steps=3", "optimizer=muon")
    assert "past steps=2" in refusal(capsys, *words, "steps=2", "optimizer=muon")
    run(*words, "steps=6", "optimizer=muon", "workers=1")
    assert finished == {name: (out / "earlier/step-3" / name).read_bytes() for name in finished}
    run(*words, "steps=6", "optimizer=muon", f"out={tmp_path / 'whole'}")
    assert same_weights(out / "prior.safetensors", tmp_path / "whole/prior.safetensors")
    assert column(out / "metrics.csv", "loss") == column(tmp_path / "whole/metrics.csv", "loss")


def test_other_settings_or_data_are_refused_but_moved_data_is_not(words, photos, tmp_path, capsys):
    words = [*words, "validate=false"]
    run(*words, "steps=2")
    message = refusal(capsys, *words, "steps=4", "lr=0.5", "degradation.l=0.3")
    assert "lr was 0.001, and is now 0.5" in message
    assert "degradation.l was 0.6, and is now 0.3" in message
    assert "other data" in refusal(capsys, *words, "steps=4", f"data={photo_folder(tmp_path / 'other', 5)}")
    assert "now make it streamed" in refusal(capsys, *words, "steps=4", "cache_limit_gb=0")
    assert "did not write" in refusal(capsys, "eval", "prior=identity", f"images={photos}", f"out={tmp_path / 'run'}")
    run(*words, "steps=4", f"data={shutil.copytree(photos, tmp_path / 'moved')}")
    assert column(tmp_path / "run/metrics.csv", "step") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("version", "columns"), [(1, ["loss"]), (2, ["loss", "val_psnr", "val_fire_psnr"]), (3, ["loss", "val_fire_psnr"])]
)
def test_a_checkpoint_of_every_format_resumes(version, columns, tmp_path):
    """Each fixture was written once, by the first release with its format. Never write one again."""
    fixture, photos = ROOT / f"tests/fixtures/format-{version}", ROOT / "tests/fixtures/format-1/photos"
    out = shutil.copytree(fixture / "run", tmp_path / "run")
    run(f"recipe={out / 'config.yaml'}", f"data={photos}", f"out={out}", "steps=5")
    for name in columns:
        assert column(out / "metrics.csv", name) == pytest.approx(column(fixture / "five-steps.csv", name), rel=1e-4)


def poison(monkeypatch, calls):
    forward, count = Prior.forward, [0]

    def poisoned(prior, x, rng=None):
        if not torch.is_grad_enabled():
            return forward(prior, x, rng)
        count[0] += 1
        return forward(prior, x, rng) * (torch.nan if count[0] in calls else 1)

    monkeypatch.setattr(Prior, "forward", poisoned)


@pytest.mark.parametrize("optimizer", ["adam", "muon", "soap"])
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_step_that_is_not_finite_changes_nothing(optimizer, accelerator, words, tmp_path, monkeypatch):
    words = [*words, "validate=false", "micro_batch=4", f"optimizer={optimizer}", f"accelerator={accelerator}"]
    poison(monkeypatch, {3})
    run(*words, "steps=2")
    checkpoint = tmp_path / "run/checkpoint.safetensors"
    before = [read_tensors(checkpoint, optimizer=part) for part in (False, True)]
    before = [{name: tensor.clone() for name, tensor in part.items()} for part in before]
    run(*words, "steps=3")
    assert_close([read_tensors(checkpoint, optimizer=part) for part in (False, True)], before, atol=0, rtol=0)
    run(*words, "steps=5")
    assert column(tmp_path / "run/metrics.csv", "skipped") == [0, 0, 1, 1, 1]


def test_repeated_ones_stop_the_run_and_keep_the_last_good_checkpoint(words, tmp_path, monkeypatch, capsys):
    poison(monkeypatch, range(5, 100))
    message = refusal(capsys, *words, "steps=50", "micro_batch=4", "checkpoint_every=2", "validate=false")
    assert "diverged" in message
    assert "step 4 is kept" in message
    monkeypatch.undo()
    assert load_bundle(tmp_path / "run/checkpoint.safetensors")(batch()).isfinite().all()
    assert not (tmp_path / "run/prior.safetensors").exists()


def test_weights_that_blow_up_are_never_saved(words, tmp_path, capsys):
    assert "diverged" in refusal(capsys, *words, "steps=4", "lr=1e30", "checkpoint_every=1", "validate=false")
    assert not (tmp_path / "run/prior.safetensors").exists()


def test_the_micro_batch_follows_the_memory(monkeypatch):
    prior, cpu = Prior(scratch_restorer(RestormerOptions(), 0), tiny_prior().degradation), torch.device("cpu")

    def fit(patch):
        return memory.fit_micro_batch(
            [prior.restorer.network], lambda n, side: prior(torch.rand(n, 3, side, side)), patch, cpu, probe=16
        )

    for free, patch, expected in (
        (64e9, 64, (True, False)),
        (64e9, 256, (False, False)),
        (9e9, 256, (False, True)),
        (12e9, 256, (False, True)),
    ):
        prior.restorer.network.recompute = False
        monkeypatch.setattr(memory, "free_memory", lambda *_, free=free: int(free))
        assert (fit(patch) > 1, prior.restorer.network.recompute) == expected
    with pytest.raises(memory.FireTrainError, match="Lower patch_size"):
        fit(4096)


def test_the_full_size_recipes_take_steps_from_the_published_forms(photos, tmp_path):
    starts = {"restormer": RestormerOptions(), "big_lama": LamaOptions()}
    starts = {name: scratch_restorer(options, 0).tensors() for name, options in starts.items()}
    starts["restormer"]["output.weight"].fill_(0.001)
    for name, tensors in starts.items():
        publish(tmp_path / "hub", name, tensors)
    small = [f"data={photos}", "steps=2", "patch_size=32", "batch_size=2", "validate=false"]
    with serving(tmp_path / "hub") as server:
        for recipe in ("restormer_gauss", "restormer_motion", "lama_random"):
            run(f"recipe={recipe}", *small, f"out={tmp_path / recipe}")
        assert len(server.requests) == 2

    def changed(recipe, name):
        return {
            key
            for key, tensor in read_tensors(tmp_path / recipe / "prior.safetensors").items()
            if not torch.equal(tensor, starts[name][key])
        }

    assert changed("lama_random", "big_lama") == {
        f"model.{n}.{kind}" for n in (24, 27, 30, 34) for kind in ("weight", "bias")
    }
    assert len(changed("restormer_gauss", "restormer")) == len(changed("restormer_motion", "restormer")) == 494
    assert read_manifest(tmp_path / "lama_random/prior.safetensors").provenance.licence.startswith("Apache")


def test_missing_or_unfitting_weights_are_fatal(words, tmp_path, capsys):
    (tmp_path / "hub").mkdir()
    with serving(tmp_path / "hub"):
        message = refusal(capsys, *words, "init=restormer")
    assert all(part in message for part in ("single_image_defocus_deblurring.pth", "init=FILE", "preset=demo"))
    wide = scratch_restorer(RestormerOptions(**{**TINY_NETWORK, "width": 16}), 0).tensors()
    assert "of the wrong shape" in refusal(capsys, *words, f"init={write_params(wide, tmp_path / 'wide.pth')}")
    assert "Did you mean big_lama?" in refusal(capsys, *words, "init=big-lama")
    run(
        "recipe=restormer_gauss",
        words[-2],
        words[-1],
        f"init={tiny_bundle(tmp_path / 'a.safetensors')}",
        "steps=1",
        "patch_size=16",
        "validate=false",
    )
    assert read_manifest(tmp_path / "run/prior.safetensors").network.width == 8


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", ["restormer_gauss", "restormer_motion", "lama_random"])
def test_a_gpu_step_never_waits_and_follows_the_cpu(recipe, photos, tmp_path, monkeypatch):
    from fire_train.training.module import PriorTraining

    words = [
        f"recipe={recipe}",
        "preset=demo",
        f"data={photos}",
        "patch_size=32",
        "steps=12",
        "objective=restoration",
        "optimizer=adam",
        "lr=1e-4",
        "validate=false",
    ]
    run(*words, "accelerator=cpu", "precision=fp32", f"out={tmp_path / 'cpu'}")
    step = PriorTraining.training_step

    def watched(module, crops, index):
        torch.cuda.set_sync_debug_mode("error" if index > 3 else "default")
        try:
            return step(module, crops, index)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(PriorTraining, "training_step", watched)
    for precision, tolerance in (("fp32", 2e-3), ("auto", 3e-2)):
        run(*words, f"precision={precision}", "micro_batch=4", f"out={tmp_path / precision}")
        assert column(tmp_path / precision / "metrics.csv", "loss") == pytest.approx(
            column(tmp_path / "cpu/metrics.csv", "loss"), rel=tolerance
        )
