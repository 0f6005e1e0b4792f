import itertools
import json
import shutil
from statistics import fmean
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage.restoration import wiener
from support import (
    batch,
    column,
    degradation,
    finish,
    photo_folder,
    picture,
    plan_for,
    refusal,
    rows,
    run,
    same_weights,
    start,
    tiny_bundle,
)

import fire_train
from fire_train.config.learned import learned_values
from fire_train.config.manifest import read_manifest
from fire_train.images.files import write_image
from fire_train.solvers.fire import FireOptions
from fire_train.tuning.descent import Descent
from fire_train.tuning.task import Task

SMALL = ["crops=2", "crop_size=32", "solver.iterations=3", "precision=fp32", "accelerator=cpu"]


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


def record(folder):
    """What the one task in `folder` has kept, apart from the times."""
    (path,) = folder.glob("*.trials/*.json")
    return json.loads(path.read_text(), object_hook=lambda keys: {k: v for k, v in keys.items() if k != "seconds"})


def trials(folder):
    return record(folder)["trials"]


def stored(bundle):
    return {(each.problem, each.solver.name): each for each in read_manifest(bundle).settings}


def test_gradients_improve_on_the_search_and_the_schedule_suits_other_images_blurs_and_noise(
    words, learnt, unseen, tmp_path
):
    searched, tuned = tmp_path / "b/searched.safetensors", tmp_path / "a.safetensors"
    run(*words, "problem=gaussian_blur", "trials=4", "steps=0", f"out={searched}")
    run(*words, "problem=gaussian_blur", "trials=4", "steps=20")
    assert same_weights(learnt, tuned)
    for changed in ([], ["problem.sigma=1.5"], ["problem.noise=0.02"]):
        keys = [f"images={unseen}", "problem=gaussian_blur", *changed]
        before = mean_psnr(tmp_path / "e", f"prior={learnt}", *keys, "solver.iterations=3")
        after = mean_psnr(tmp_path / "e", f"prior={tuned}", *keys)
        assert after > before + 0.3, changed
        assert changed or after > mean_psnr(tmp_path / "e", f"prior={searched}", *keys) + 0.1
    settings = fire_train.load_bundle(tuned).settings("gaussian_blur")
    assert (settings, len(set(settings.lam))) == (stored(tuned)["gaussian_blur", "fire"].solver, 3)


def test_by_default_every_trial_has_8_iterations(learnt, photos, tmp_path):
    keys = {"images": photos, "problem": "denoise", "crops": 1, "crop_size": 16, "trials": 3, "steps": 0}
    fire_train.tune(prior=learnt, out=tmp_path / "a.safetensors", **keys)
    assert [trial["settings"][0]["iterations"] for trial in trials(tmp_path)] == [8] * 3


def test_constant_settings_become_a_start_whose_strength_and_noise_are_learned(learnt):
    blur = {"name": "gaussian_blur", "sigma": [1, 2], "noise": [0.02, 0.04]}
    constant = FireOptions.check({"lam": 10, "gamma": 0.2, "iterations": 20, "degradation": blur})
    start = constant.learnable(fire_train.load_bundle(learnt))
    assert {key: set(values) for key, values in learned_values(start).items()} == {
        "lam": {25},
        "gamma": {0.5},
        "schedule.strength": {0.75},
        "schedule.noise": {0.03},
    }
    assert (start.iterations, start.average, start.degradation["sigma"]) == (8, False, 2)


def test_each_noise_level_keeps_its_entry_and_a_table_says_what_the_settings_were_tuned_on(words, photos, tmp_path):
    for name, side in (("a", 3), ("b", 5)):
        np.save(tmp_path / f"{name}.npy", np.ones((side, side)))
    bundle, problem = tmp_path / "a.safetensors", ["problem=blur", f"problem.kernel={tmp_path / 'a.npy'}"]
    run(*words, *problem, "trials=2", "steps=0")
    first = read_manifest(bundle).settings
    run(*words, *problem, "problem.noise=[0.05,0.1]", "trials=3", "steps=0")
    assert read_manifest(bundle).settings[:1] == first
    assert [entry.noise for entry in read_manifest(bundle).settings] == [0.01, 0.05, 0.1]
    scoring = ["eval", f"prior={bundle}", f"images={photos / '0.png'}", *problem, f"out={tmp_path / 'e'}"]
    run(*scoring, "problem.noise=[0.01,0.02,0.05]")
    said = (
        "Tuned in 2 trials: a on blur at noise 0.01. Tuned at another noise level: a on blur at noise 0.02. Tuned in 3"
    )
    assert said in (tmp_path / "e/table.md").read_text()
    run(*scoring, f"problem.kernel={tmp_path / 'b.npy'}")
    assert "Tuned on another operator: a." in (tmp_path / "e/table.md").read_text()


@pytest.mark.parametrize(("owner", "name"), [(Task, "scores"), (Descent, "step")], ids=["search", "descent"])
def test_a_task_that_dies_goes_on_to_the_same_settings(owner, name, words, tmp_path, monkeypatch, capsys):
    """`test_interruptions.py` sends real kills, at random moments."""
    words, work, calls = [*words, "problem=sr2", "trials=4", "steps=5"], getattr(owner, name), []

    def dying(*arguments):
        calls.append(name)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return work(*arguments)

    run(*words, f"out={tmp_path / 'whole/a.safetensors'}")
    monkeypatch.setattr("fire_train.tuning.tuner.SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(owner, name, dying)
    assert "Interrupted" in refusal(capsys, *words)
    run(*words)
    # Beside the one that died: 5 steps, or 4 trials, the bundle's own settings, the descent's result and 2 checks.
    assert len(calls) == 1 + {"step": 5, "scores": 8}[name]
    assert record(tmp_path) == record(tmp_path / "whole")
    assert stored(tmp_path / "a.safetensors") == stored(tmp_path / "whole/a.safetensors")


def test_two_devices_share_the_tasks_and_find_what_one_does(words, tmp_path):
    words = [*words, "problem=[motion_blur,mri,ct]", "problem.angles=8", "crop_size=16", "trials=2", "steps=2"]
    run(*words, f"out={tmp_path / 'one/a.safetensors'}")
    finish(start(*words, "devices=2"))
    one, two = (stored(tmp_path / name) for name in ("one/a.safetensors", "a.safetensors"))
    assert list(one) == list(two) == [("motion_blur", "fire"), ("mri", "fire"), ("ct", "fire")]
    for key in one:
        assert two[key].solver.lam == pytest.approx(one[key].solver.lam, rel=0.01)


def test_minutes_end_a_task_and_count_across_starts(words, tmp_path, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("fire_train.tuning.tuner.time", Mock(perf_counter=lambda: next(ticks), monotonic=lambda: 0))
    for _ in range(2):
        run(*words, "problem=inpainting", "minutes=0.125")  # 7.5 seconds, where a trial or a step takes one
        entry = stored(tmp_path / "a.safetensors")["inpainting", "fire"]
        assert (entry.trials, entry.steps) == (2, 6)


def test_baselines_get_the_same_budget_and_the_table_says_which_were_tuned(words, unseen, tmp_path):
    solvers = ["fire", "pnp", "sharp", "drp", "dpir", "wiener", "tv", "diffpir", "richardson_lucy"]
    run(*words, "problem=gaussian_blur", f"solver=[{','.join(solvers)}]", "trials=2", "steps=2", "crop_size=16")
    run(*words, "problem=sr4", "trials=1", "steps=1")
    tuned = stored(tmp_path / "a.safetensors")
    assert {key: (each.trials, each.steps) for key, each in tuned.items()} == {
        **{("gaussian_blur", name): (2, 2 if name in solvers[:-2] else 0) for name in solvers},
        ("sr4", "fire"): (1, 1),
    }
    both = ["solver=[fire,wiener]", "problem=[gaussian_blur,motion_blur]", "solver.iterations=2"]
    run("eval", f"prior={tmp_path / 'a.safetensors'}", f"images={unseen}", *both, f"out={tmp_path / 'e'}")
    assert f"balance {tuned['gaussian_blur', 'wiener'].solver.balance:.4g}" in (tmp_path / "e/report.html").read_text()
    table = (tmp_path / "e/table.md").read_text().replace("\\", "")
    assert "2 gradient steps: FiRe a on gaussian_blur, wiener on gaussian_blur. Not tuned: FiRe a on motion" in table


def test_wieners_tuned_balance_is_the_best_of_a_fine_sweep_with_scikit_image(learnt, unseen, tmp_path):
    np.save(tmp_path / "k.npy", kernel := np.ones((5, 5)) / 25)
    problem = {"name": "blur", "kernel": tmp_path / "k.npy", "noise": 0.03}
    fire_train.tune(prior=learnt, images=unseen, problem=problem, solver="wiener", out=tmp_path / "a.safetensors")
    planes = np.concatenate([picture(100 + seed) for seed in range(3)], 2).transpose(2, 0, 1)
    noisy = ndimage.convolve(planes, kernel[None], mode="wrap") + np.random.default_rng(0).normal(0, 0.03, planes.shape)

    def error(balance):
        return np.mean((np.stack([wiener(y, kernel, balance, clip=False) for y in noisy]) - planes) ** 2)

    found = stored(tmp_path / "a.safetensors")["blur", "wiener"].solver.balance
    assert error(found) < 1.01 * min(map(error, np.geomspace(0.01, 10, 40)))


def test_an_ensemble_is_tuned_together_and_each_member_keeps_its_own_settings(learnt, photos, tmp_path):
    a, b = shutil.copy(learnt, tmp_path / "a.safetensors"), tiny_bundle(tmp_path / "b.safetensors", noise=0.02)
    keys = {"images": photos / "0.png", "problem": "gaussian_blur", "precision": "fp32"}
    tuned = fire_train.tune(prior=[a, b], trials=3, steps=3, crops=2, crop_size=32, solver={"iterations": 3}, **keys)
    assert [path.name for path in tuned] == ["a-tuned.safetensors", "b-tuned.safetensors"]
    found = [stored(path)["gaussian_blur", "fire"].solver for path in tuned]
    assert found[0].lam == found[1].lam and found[0].gamma != found[1].gamma
    for order in (1, -1):
        plan = plan_for([fire_train.load_bundle(path) for path in tuned[::order]], "gaussian_blur")
        assert (plan.settings, plan.tuning) == (found[::order], "Tuned in 3 trials and 3 gradient steps")
    alone = (fire_train.load_bundle(path).settings("gaussian_blur") for path in (a, tuned[0]))
    assert next(alone) == next(alone)


def test_typed_keys_stay_and_settings_that_nothing_beats_are_kept(words, tmp_path):
    first, again = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    words = [*words, "problem=gaussian_blur", "solver.output=x", "solver.gamma=[0,0.7,0.6]"]
    run(*words, "prior.degradation.noise=0.02", "trials=6", "steps=4")
    prior = fire_train.load_bundle(first)
    settings = prior.settings("gaussian_blur")
    assert (settings.output, settings.gamma) == ("x", [0, 0.7, 0.6])
    problem = degradation("gaussian_blur")(batch(1))
    for term in prior.narrowed(**settings.degradation).through(problem, 3):
        assert term.draw(problem.y)[0].sigma.item() == pytest.approx(0.02)
    run(*words, "trials=1", "steps=0", f"prior={first}", f"out={again}")
    assert fire_train.load_bundle(again).settings("gaussian_blur") == settings


def test_images_that_a_bundle_has_seen_are_marked_even_as_jpegs(words, photos, unseen, tmp_path):
    run(*words, f"images={unseen / '0.png'}", "problem=sr2", "trials=1", "steps=0")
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
        (["problem=[blur,motion_blur]"], "one place for the settings of blur"),
        (["solver=[fire,fire]"], "one place for the settings of fire"),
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
        run(
            *words,
            "problem=sr2",
            "trials=3",
            "steps=2",
            f"accelerator={device}",
            f"out={tmp_path / device / 'a.safetensors'}",
        )
    cpu, cuda = (torch.tensor([each["psnr"] for each in trials(tmp_path / device)]) for device in ("cpu", "cuda"))
    torch.testing.assert_close(cuda, cpu, atol=0.02, rtol=0)


def test_a_gain_that_the_larger_crops_do_not_share_is_not_stored(words, learnt, tmp_path, monkeypatch):
    keys, scores = ["problem=gaussian_blur", "trials=4", "steps=0"], Task.scores
    own = plan_for([fire_train.load_bundle(learnt)], "gaussian_blur", solver={"iterations": 3}).settings[0]
    run(*words, *keys, f"out={tmp_path / 'kept.safetensors'}")
    assert stored(tmp_path / "kept.safetensors")["gaussian_blur", "fire"].solver != own

    def contrary(task, settings, crops=()):
        restored, degraded = scores(task, settings, crops)
        return -restored if crops else restored, degraded

    monkeypatch.setattr(Task, "scores", contrary)
    run(*words, *keys)
    assert stored(tmp_path / "a.safetensors")["gaussian_blur", "fire"].solver == own
