import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from support import ROOT, TINY, batch, refusal, rows, run, tiny_bundle, tiny_prior

import fire_train
from fire_train.config.manifest import read_manifest
from fire_train.errors import FireTrainError
from fire_train.rng import Rng
from fire_train.weights.bundle import load_bundle, read_tensors, save_bundle

FIXTURES = ROOT / "tests/fixtures"


def test_a_round_trip_is_identical_and_needs_no_lightning(tmp_path):
    prior = tiny_prior("mixture", of=["diffraction_blur", "motion_blur"], noise=0.05).requires_grad_(False)
    save_bundle(prior, tmp_path / "a.safetensors")
    torch.save({"x": batch(4), "out": prior(batch(4), Rng.of(5, range(4)))}, tmp_path / "pair.pt")
    script = f"""
import sys, torch, fire_train
torch.set_num_threads({torch.get_num_threads()})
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
    assert (shown["provenance"]["starting_weights"], shown["provenance"]["steps"]) == ("start.safetensors", 1)
    assert shown["network"]["values"] == sum(tensor.numel() for tensor in read_tensors(bundle).values())


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"format": 3, "novel": 1}, "newer than this release"),
        ({"format": None}, "damaged"),
        ({"network": {"name": "os.system"}}, "no network named"),
        ({"network": {"name": "restormer", "width": 10**6}}, "less than or equal to 256"),
        ({"network": {"name": "restormer", "width": 256, "blocks": [32] * 4}}, "needs"),
        ({"network": {"name": "restormer", "width": 8}}, "do not fit"),
        ({"degradation": {"name": "kernels", "kernel": ["/etc/hostname"]}}, "not their paths"),
        ({"solvers": {"sr4": {"degradation": {"name": "kernels", "kernel": "/etc/hostname"}}}}, "not their paths"),
        (
            {"tuned": [{"problem": "sr4", "solver": "fire", "degradation": {"name": "kernels", "kernel": "/a"}}]},
            "not their paths",
        ),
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
    assert all(prior.narrowed(**settings.degradation) for settings in prior.solvers.values())


def test_format_2_keeps_its_tuned_settings_and_knows_its_images(tmp_path):
    bundle = FIXTURES / "format-2/unet.safetensors"
    settings = load_bundle(bundle).settings("sr4")
    assert (settings.lam, settings.gamma, settings.degradation) == (56, 0.7, {"condition": True, "noise": 0.0045})
    photos = FIXTURES / "format-1/photos"
    run("eval", f"prior={bundle}", f"images={photos}", "problem=sr4", "solver=dpir", f"out={tmp_path}")
    assert sorted(row["seen"] for row in rows(tmp_path / "results.csv")) == [*["trained and tuned"] * 2, "tuned"]
    assert "data_weight 7.08" in (tmp_path / "report.html").read_text()
