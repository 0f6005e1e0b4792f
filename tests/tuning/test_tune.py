import json
import os
import shutil
import signal
import time
from statistics import fmean

import pytest
import torch
from support import column, finish, photo_folder, picture, refusal, rows, run, same_weights, start, tiny_bundle

import fire_train
from fire_train.config.manifest import read_manifest
from fire_train.images.files import write_image

SMALL = ["crops=4", "crop_size=32", "solver.iterations=6", "precision=fp32", "accelerator=cpu"]


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unseen")
    for seed in range(3):
        write_image(folder / f"{seed}.png", picture(100 + seed))
    return folder


@pytest.fixture
def words(learnt, photos, tmp_path):
    return ["tune", f"prior={learnt}", f"images={photos}", *SMALL, f"out={tmp_path / 'a.safetensors'}"]


def mean_psnr(out, *words):
    run("eval", *words, f"out={out}")
    return fmean(column(out / "results.csv", "psnr"))


def trials(folder):
    (path,) = folder.glob("*.trials/*.json")
    return [{key: record[key] for key in record if key != "seconds"} for record in json.loads(path.read_text())]


def test_tuned_settings_are_used_and_suit_other_images_blurs_and_noise(words, learnt, unseen, tmp_path):
    run(*words, "problem=gaussian_blur", "trials=16")
    tuned = tmp_path / "a.safetensors"
    assert same_weights(learnt, tuned)
    assert any(record["pruned"] for record in trials(tmp_path))
    for changed in ([], ["problem.sigma=1.2"], ["problem.noise=0.03"]):
        keys = [f"images={unseen}", "problem=gaussian_blur", *changed]
        before = mean_psnr(tmp_path / "e", f"prior={learnt}", *keys, "solver.iterations=6")
        assert mean_psnr(tmp_path / "e", f"prior={tuned}", *keys) > before + 0.3, changed
    best = max(trials(tmp_path), key=lambda record: (not record["pruned"], record["psnr"]))["settings"][0]["solver"]
    settings = fire_train.load_bundle(tuned).settings("gaussian_blur")
    assert (settings.lam, [settings.gamma], settings.iterations) == (best["lam"], best["gamma"], 6)
    assert fire_train.load_bundle(tuned).settings("gaussian_blur", noise=0.02).lam == pytest.approx(best["lam"] / 4)


def test_a_killed_search_goes_on_to_the_same_trials(words, tmp_path):
    words = [*words, "problem=sr2", "trials=14"]
    process = start(*words)
    while not list(tmp_path.glob("*.trials/*.json")):
        assert process.poll() is None
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    assert len(trials(tmp_path)) < 14
    finish(start(*words))
    finish(start(*words, f"out={tmp_path / 'whole/a.safetensors'}"))
    assert trials(tmp_path) == trials(tmp_path / "whole")
    assert read_manifest(tmp_path / "a.safetensors").tuned == read_manifest(tmp_path / "whole/a.safetensors").tuned


def test_two_devices_share_the_trials(words, tmp_path):
    run(*words, "problem=motion_blur", "trials=3", f"out={tmp_path / 'one/a.safetensors'}")
    finish(start(*words, "problem=motion_blur", "trials=5", "devices=2"))
    assert len(trials(tmp_path)) == 5
    assert [each["psnr"] for each in trials(tmp_path)[:3]] == pytest.approx(
        [each["psnr"] for each in trials(tmp_path / "one")], abs=1e-3
    )


def test_minutes_end_a_search_and_count_across_starts(words, tmp_path):
    run(*words, "problem=inpainting", "minutes=1e-9")
    run(*words, "problem=inpainting", "minutes=1e-9")
    assert len(trials(tmp_path)) == 1


def test_baselines_get_the_same_budget_and_the_table_says_which_were_tuned(words, unseen, tmp_path):
    solvers = ["fire", "pnp", "sharp", "drp", "dpir", "diffpir"]
    run(*words, "problem=gaussian_blur", f"solver=[{','.join(solvers)}]", "trials=3")
    run(*words, "problem=sr4", "trials=2")
    tuned = {(each.problem, each.solver.name): each for each in read_manifest(tmp_path / "a.safetensors").tuned}
    assert {key: each.trials for key, each in tuned.items()} == {
        **{("gaussian_blur", name): 3 for name in solvers},
        ("sr4", "fire"): 2,
    }
    both = ["solver=[fire,sharp]", "problem=[gaussian_blur,motion_blur]", "solver.iterations=2"]
    run("eval", f"prior={tmp_path / 'a.safetensors'}", f"images={unseen}", *both, f"out={tmp_path / 'e'}")
    assert f"tau {tuned['gaussian_blur', 'sharp'].solver.tau:.4g}" in (tmp_path / "e/report.html").read_text()
    table = (tmp_path / "e/table.md").read_text().replace("\\", "")
    assert "Tuned in 3 trials: a on gaussian_blur, sharp a on gaussian_blur. Not tuned: a on motion_blur" in table


def test_an_ensemble_is_tuned_together_and_each_member_keeps_its_own_settings(learnt, photos, tmp_path):
    a, b = shutil.copy(learnt, tmp_path / "a.safetensors"), tiny_bundle(tmp_path / "b.safetensors", noise=0.02)
    keys = {"images": photos, "problem": "gaussian_blur", "precision": "fp32"}
    tuned = fire_train.tune(prior=[a, b], trials=6, crops=2, crop_size=32, solver={"iterations": 3}, **keys)
    assert [path.name for path in tuned] == ["a-tuned.safetensors", "b-tuned.safetensors"]
    gammas = [read_manifest(path).tuned[0].solver.gamma[0] for path in tuned]
    for order in (1, -1):
        fire_train.evaluate(prior=tuned[::order], out=tmp_path / "e", **keys)
        assert "gamma {:.4g} {:.4g}".format(*gammas[::order]) in (tmp_path / "e/report.html").read_text()
    assert fire_train.load_bundle(tuned[0]).settings("gaussian_blur") == fire_train.load_bundle(a).settings(
        "gaussian_blur"
    )


def test_typed_keys_stay_and_settings_that_no_trial_beats_are_kept(words, tmp_path):
    first = tmp_path / "a.safetensors"
    run(*words, "problem=gaussian_blur", "trials=16", "solver.output=x", "prior.degradation.noise=0.02")
    settings = fire_train.load_bundle(first).settings("gaussian_blur")
    assert settings.output == "x"
    assert fire_train.load_bundle(first).narrowed(**settings.degradation).degradation.options.noise == (0.02, 0.02)
    again = tmp_path / "b.safetensors"
    run(
        *words,
        "problem=gaussian_blur",
        "trials=1",
        "solver.output=x",
        "prior.degradation.noise=0.02",
        f"prior={first}",
        f"out={again}",
    )
    kept = fire_train.load_bundle(again).settings("gaussian_blur")
    assert (kept.lam, kept.gamma, kept.average) == (settings.lam, settings.gamma, settings.average)


def test_images_that_a_bundle_has_seen_are_marked_even_as_jpegs(words, photos, unseen, tmp_path):
    run(*words, f"images={unseen / '0.png'}", "problem=sr2", "trials=1")
    test = photo_folder(tmp_path / "test", ["trained.png"])
    write_image(test / "new.png", picture(7))
    write_image(test / "tuned.jpg", picture(100))
    bundle = tmp_path / "a.safetensors"
    run("eval", f"prior={bundle}", "solver=[none,fire]", f"images={test}", "problem=sr2", f"out={tmp_path / 'e'}")
    seen = {row["image"]: row["seen"] for row in rows(tmp_path / "e/results.csv") if row["seen"]}
    assert seen == {"trained.png": "trained", "tuned.jpg": "tuned"}
    latex = (tmp_path / "e/table.tex").read_text()
    assert "a {*} &" in latex
    assert "none &" in latex
    assert "a was trained on 1 of these images (trained.png)" in latex

    tuned_from = [f"init={bundle}", f"data={unseen}", "patch_size=16", "steps=1", "validate=false"]
    run("recipe=unet_cpu", *tuned_from, f"out={tmp_path / 'later'}")
    assert read_manifest(tmp_path / "later/prior.safetensors").provenance.shown()["trained_on"] == "9 known images"


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["prior=identity"], "give prior=BUNDLE"),
        (["solver=direct"], "no settings to tune"),
        (["out=runs"], "ends in .safetensors"),
        (["prior=[a.safetensors,b.safetensors]"], "a different file for each"),
        (["problem=inpainting", "problem.mask=m.png"], "works on crops"),
        (["solver.tau=1"], "means nothing to fire"),
        (["trails=3"], "Did you mean trials"),
    ],
)
def test_mistakes(words, more, said, capsys):
    assert said in refusal(capsys, *words, *more)


def test_another_prior_is_never_overwritten(words, tmp_path, capsys):
    other = tiny_bundle(tmp_path / "a.safetensors").read_bytes()
    assert "is not this prior" in refusal(capsys, *words, "trials=1")
    assert (tmp_path / "a.safetensors").read_bytes() == other


@pytest.mark.cuda
def test_a_gpu_scores_trials_as_a_cpu_does(words, tmp_path):
    for device in ("cpu", "cuda"):
        run(*words, "problem=sr2", "trials=3", f"accelerator={device}", f"out={tmp_path / device / 'a.safetensors'}")
    cpu, cuda = (torch.tensor([each["psnr"] for each in trials(tmp_path / device)]) for device in ("cpu", "cuda"))
    torch.testing.assert_close(cuda, cpu, atol=0.02, rtol=0)
