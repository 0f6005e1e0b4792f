import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from support import ROOT, TINY, batch, plan_for, refusal, rows, run, tiny_bundle, tiny_prior

import fire_train
from fire_train.config.manifest import read_manifest
from fire_train.errors import FireTrainError
from fire_train.evaluation.cases import Case
from fire_train.evaluation.metrics import Protocol
from fire_train.evaluation.scoring import Scorer
from fire_train.images.files import NamedImage, read_image
from fire_train.physics import Identity
from fire_train.rng import Rng
from fire_train.weights.bundle import load_bundle, read_tensors, save_bundle

FIXTURES = ROOT / "tests/fixtures"
KERNEL_FILE = {"name": "kernels", "kernel": "/a"}


def test_a_round_trip_is_identical_and_needs_no_lightning(tmp_path):
    prior = tiny_prior("mixture", of=["diffraction_blur", "motion_blur"], noise=0.05).requires_grad_(False)
    save_bundle(prior, tmp_path / "a.safetensors")
    torch.save({"x": batch(4), "out": prior(batch(4), Rng.of(5, range(4)))}, tmp_path / "pair.pt")
    script = f"""
import sys, torch, fire_train
torch.set_num_threads({torch.get_num_threads()})
fire_train.load_bundle("unet_general")
assert "sympy" not in sys.modules
pair = torch.load("pair.pt")
assert torch.equal(fire_train.load_bundle("a.safetensors")(pair["x"], fire_train.Rng.of(5, range(4))), pair["out"])
assert not {{"pytorch_lightning", "lightning", "lightning_fabric", "wandb"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


def test_every_public_name_exists():
    assert all(getattr(fire_train, name) for name in fire_train.__all__)


def test_a_bundle_holds_kernels_but_no_path(photos, tmp_path, capsys):
    np.save(tmp_path / "psf.npy", np.array([[1.0, 3.0]]))
    start = tiny_bundle(tmp_path / "start.safetensors")
    words = ["degradation=kernels", f"degradation.kernel={tmp_path / 'psf.npy'}", f"init={start}"]
    run(*TINY, *words, f"data={photos}", "steps=1", f"out={tmp_path / 'run'}")
    (tmp_path / "psf.npy").unlink()
    bundle = tmp_path / "run/prior.safetensors"
    assert load_bundle(bundle).degradation.options.values == [[[0.25, 0.75]]]
    assert str(tmp_path.parent).encode() not in bundle.read_bytes() + (tmp_path / "run/report.html").read_bytes()
    capsys.readouterr()
    run("inspect", bundle)
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["provenance"]["starting_weights"], shown["provenance"]["steps"]) == ("another bundle", 1)
    assert shown["network"]["values"] == sum(tensor.numel() for tensor in read_tensors(bundle).values())


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"format": 4, "novel": 1}, "newer than this release"),
        ({"format": None}, "damaged"),
        ({"network": {"name": "os.system"}}, "no network named"),
        ({"network": {"name": "restormer", "width": 10**6}}, "less than or equal to 256"),
        ({"network": {"name": "restormer", "width": 256, "blocks": [32] * 4}}, "needs"),
        ({"network": {"name": "restormer", "width": 8}}, "do not fit"),
        ({"degradation": {"name": "kernels", "kernel": ["/etc/hostname"]}}, "not their paths"),
        ({"settings": [{"problem": "sr4", "solver": {"degradation": KERNEL_FILE}}]}, "not their paths"),
        ({"format": 1, "solvers": {"sr4": {"degradation": KERNEL_FILE}}}, "not their paths"),
        ({"format": 2, "tuned": [{"problem": "sr4", "solver": "fire", "degradation": KERNEL_FILE}]}, "not their paths"),
        ({"format": 2, "tuned": [3]}, "cannot be used"),
        ({"provenance": {"trained_on": "AAAA"}}, "16 bytes each"),
        ({"degradation": {"name": "mask_file", "file": "/etc/hostname"}}, "no degradation named"),
        ({"degradation": {"name": "gaussian_blur", "size": 10**6 + 1}}, "255"),
    ],
)
def test_a_manifest_that_cannot_be_trusted(change, said, tmp_path):
    good = tiny_bundle(tmp_path / "good.safetensors")
    metadata = {"fire_train": json.dumps({**read_manifest(good).plain(), **change})}
    safetensors.torch.save_file(read_tensors(good), tmp_path / "bad.safetensors", metadata)
    with pytest.raises(FireTrainError, match=said):
        load_bundle(tmp_path / "bad.safetensors")


def test_truncated_and_foreign_files(tmp_path, capsys):
    whole, path = tiny_bundle(tmp_path / "good.safetensors").read_bytes(), tmp_path / "bad.safetensors"
    contents = [
        (whole[:-1], "truncated"),
        (whole[:100], "truncated"),
        (b"", "not a prior bundle"),
        (b"<html>not found</html>", "not a prior bundle"),
        (safetensors.torch.save({"a": torch.ones(1)}), "fire-train import"),
        ((10**9).to_bytes(8, "little") + b"{}", "header is over"),
        ((200_000).to_bytes(8, "little") + b'{"a":' + b"[" * 199_995, "damaged"),
    ]
    for content, said in contents:
        path.write_bytes(content)
        assert said in refusal(capsys, "inspect", path)
        with pytest.raises(FireTrainError, match=said):
            load_bundle(path)
    assert "No such file" in refusal(capsys, "inspect", tmp_path / "absent")


@pytest.mark.parametrize(("version", "name"), [(1, "restormer"), (1, "lama"), (1, "imported"), (2, "unet")])
def test_every_format_still_gives_its_output(version, name):
    """Each fixture was written once, by the first release with its format. Never write one again."""
    pair = safetensors.torch.load_file(FIXTURES / f"format-{version}/outputs.safetensors")
    prior = load_bundle(FIXTURES / f"format-{version}/{name}.safetensors")
    torch.testing.assert_close(prior(pair["x"], Rng.of(0, [0])), pair[name], atol=1e-4, rtol=0)
    assert all(prior.narrowed(**prior.settings(entry.problem).degradation) for entry in prior.stored)


def test_format_3_still_solves_with_its_schedules_and_memory():
    prior, problem = (
        load_bundle(FIXTURES / "format-3/memory_unet.safetensors"),
        fire_train.InverseProblem(batch(1, 12, 12), Identity(), 0.03),
    )
    expected = safetensors.torch.load_file(FIXTURES / "format-3/outputs.safetensors")["solved"]
    assert (expected - problem.y).abs().max() > 1e-4
    torch.testing.assert_close(fire_train.solve(problem, prior, "denoise"), expected, atol=2e-6, rtol=0)


def test_format_2_keeps_its_tuned_settings_and_knows_its_images(tmp_path):
    bundle = FIXTURES / "format-2/unet.safetensors"
    settings = load_bundle(bundle).settings("sr4")
    assert (settings.lam, settings.gamma, settings.degradation.plain()) == (
        56,
        0.7,
        {"condition": True, "noise": 0.0045},
    )
    photos = FIXTURES / "format-1/photos"
    run("eval", f"prior={bundle}", f"images={photos}", "problem=sr4", "solver=dpir", f"out={tmp_path}")
    assert sorted(row["seen"] for row in rows(tmp_path / "results.csv")) == [*["trained and tuned"] * 2, "tuned"]
    assert "data_weight 7.08" in (tmp_path / "report.html").read_text()
    assert "Tuned on an operator that the bundle does not record" in (tmp_path / "table.md").read_text()


def edited(path, source, **changes):
    """A copy of a bundle with some entries of its manifest replaced."""
    with safetensors.safe_open(source, "pt") as file:
        manifest = json.loads(file.metadata()["fire_train"])
    changed = {key: change(manifest[key]) for key, change in changes.items()}
    safetensors.torch.save_file(read_tensors(source), path, {"fire_train": json.dumps(manifest | changed)})
    return path


TUNED_AT_MORE_NOISE = {"tuned": lambda entries: [{**entry, "noise": 0.05} for entry in entries]}


@pytest.mark.parametrize(
    ("names", "changes", "noise", "gray", "expected"),
    [
        ("1/restormer", {}, 0.01, False, {"gaussian_blur": 26.724, "sr2": 31.3}),
        ("1/lama", {}, 0.01, False, {"motion_blur": 26.094, "inpainting": 19.806}),
        ("1/imported", {}, 0.01, False, {"motion_blur": 28.593, "sr4": 23.313}),
        ("2/unet", {}, 0.01, False, {"gaussian_blur": 21.134, "motion_blur": 28.243, "sr2": 31.659}),
        ("2/unet", {}, 0.04, False, {"motion_blur": 24.311, "sr4": 21.147, "inpainting": 20.956}),
        ("2/unet", {}, 0.01, True, {"gaussian_blur": 24.306, "sr4": 23.665}),
        ("2/unet", TUNED_AT_MORE_NOISE, 0.01, False, {"motion_blur": 25.079, "sr4": 23.975}),
        ("2/unet", TUNED_AT_MORE_NOISE, 0.03, False, {"motion_blur": 18.986, "sr2": 26.996}),
        ("2/unet", {"solvers": lambda recipe: {}}, 0.01, False, {"gaussian_blur": 26.694, "inpainting": 25.738}),
        ("2/unet 1/imported", {}, 0.02, False, {"gaussian_blur": 20.257, "sr4": 21.93}),
    ],
)
def test_earlier_formats_give_the_fire_results_of_their_release(names, changes, noise, gray, expected, tmp_path):
    """The PSNRs come from the last release that wrote format 2."""
    sources = (FIXTURES / f"format-{name}.safetensors" for name in names.split())
    priors = [load_bundle(edited(tmp_path / source.name, source, **changes)) for source in sources]
    pixels = read_image(FIXTURES / "format-1/photos/0.png")
    case = Case.of(NamedImage("0", pixels[..., [0, 0, 0]] if gray else pixels))
    scorer = Scorer(Protocol(clamp=False), torch.device("cpu"), brief=True)
    for problem, score in expected.items():
        ((row, _),) = scorer.score(plan_for(priors, {"name": problem, "noise": noise}, gray), [case], 0)
        assert row.psnr == pytest.approx(score, abs=0.005), problem


def test_a_bundle_alone_tells_nothing_of_its_images_or_of_the_file_that_it_started_from(tmp_path):
    named = {"provenance": lambda old: {**old, "starting_weights": "patient_7.pth"}}
    old = edited(tmp_path / "old.safetensors", FIXTURES / "format-2/unet.safetensors", **named)
    known, photos, new = read_manifest(old).provenance, FIXTURES / "format-1/photos", tmp_path / "new.safetensors"
    budget = ["trials=1", "steps=0", "crops=1", "solver.iterations=1"]
    run("tune", f"prior={old}", f"images={photos}", "problem=sr2", *budget, f"out={new}")
    for secret in (known.trained_on, known.tuned_on, known.data_fingerprint, "patient_7", str(tmp_path)):
        assert secret.encode() not in new.read_bytes()
    assert read_manifest(new).provenance.trained_on == known.trained_on
    (tmp_path / "new.images.json").unlink()
    alone = read_manifest(new).provenance
    assert (alone.trained_on, alone.tuned_on, alone.data_fingerprint) == ("", "", None)


def test_a_runs_folder_starts_a_run_as_it_serves_as_a_prior(photos, tmp_path):
    start = tiny_bundle(tmp_path / "a/prior.safetensors", seed=3)
    words = ["recipe=restormer_motion", f"init={start.parent}", "patch_size=16", "batch_size=1", "lr=1e-12"]
    run(*words, f"data={photos}", "steps=1", "validate=false", f"out={tmp_path / 'b'}")
    torch.testing.assert_close(read_tensors(tmp_path / "b/prior.safetensors"), read_tensors(start))
