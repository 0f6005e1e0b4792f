"""A physics of deepinv, or a function that makes one, as the problem of `evaluate` and `tune`."""

import deepinv
import numpy as np
import pytest
import torch
from deepinv import physics as theirs
from support import batch, degradation, photo_folder, picture, with_settings

import fire_train
from fire_train.config.manifest import read_manifest
from fire_train.config.networks import LamaOptions
from fire_train.images.files import write_image
from fire_train.networks.restorer import scratch_restorer

SHAPE = (3, 24, 24)


def blur(shape, width=1.0, **keys):
    return theirs.BlurFFT(shape, deepinv.physics.functional.gaussian_blur((13, 13), (width, width)), **keys)


@pytest.fixture
def keys(learnt, tmp_path):
    images = photo_folder(tmp_path / "in", 2, height=24, width=24)
    return {"prior": learnt, "images": images, "precision": "fp32", "out": tmp_path / "e"}


def test_it_scores_as_the_same_built_in_problem_does(keys, tmp_path):
    np.save(tmp_path / "k.npy", kernel := np.random.default_rng(0).random((5, 5)).astype(np.float32) / 12)
    filter_ = torch.from_numpy(kernel / kernel.sum())[None, None]
    noisy = theirs.GaussianNoise(0.02)
    pairs = [
        (
            {"name": "blur", "kernel": tmp_path / "k.npy", "noise": 0.02},
            theirs.BlurFFT(SHAPE, filter_, noise_model=noisy),
        ),
        (
            {"name": "sr2", "noise": 0.02},
            lambda shape: theirs.Downsampling(shape, "bicubic", 2, noise_model=noisy),
        ),
        (
            {"name": "demosaic", "noise": 0, "photons": 500},
            theirs.Demosaicing(SHAPE, noise_model=theirs.PoissonNoise(1 / 500)),
        ),
    ]
    solver = [{"name": "fire", "iterations": 3}, "wiener"]
    ours, given = (fire_train.evaluate(problem=list(each), solver=solver, **keys) for each in zip(*pairs, strict=True))
    assert [row.problem for row in given[:6:2]] == ["BlurFFT", "Downsampling", "Demosaicing"]
    assert [row.noise for row in given] == [row.noise for row in ours]
    assert [row.psnr for row in given] == pytest.approx([row.psnr for row in ours], abs=0.05)


@pytest.mark.parametrize(
    "physics",
    [
        lambda shape: theirs.MRI((torch.arange(shape[-1]) % 3 != 2).float().expand(1, 2, *shape[1:])),
        lambda shape: theirs.MultiCoilMRI(torch.ones(shape[1:]), torch.full((1, 2, *shape[1:]), 0.5 + 0.5j)),
        lambda shape: theirs.Tomography(20, shape[-1], normalize=True),
        lambda shape: theirs.SinglePixelCamera(500, (1, 32, 32) if shape[1] == 32 else (1, 64, 64)),
    ],
    ids=["mri", "two coils", "ct", "one pixel"],
)
def test_measurements_that_are_no_pictures(physics, keys, tmp_path):
    keys["images"] = photo_folder(tmp_path / "larger", 1, height=32, width=32)
    problem = {"physics": physics, "photons": 1e5}
    start, solved = fire_train.evaluate(problem=problem, solver=["none", {"name": "tv", "iterations": 5}], **keys)
    assert start.psnr == pytest.approx(start.input_psnr)
    assert solved.psnr > start.psnr


def test_a_function_serves_images_of_any_shape_and_one_physics_says_so(keys):
    write_image(keys["images"] / "gray.png", picture(0, 20, 30)[..., :1])
    shapes = []
    rows = fire_train.evaluate(problem=lambda shape: shapes.append(shape) or blur(shape), solver="wiener", **keys)
    assert {SHAPE, (1, 20, 30)} <= set(shapes)
    assert all(row.psnr > row.input_psnr for row in rows)
    with pytest.raises(fire_train.FireTrainError, match="give a function from a shape"):
        fire_train.evaluate(problem=blur(SHAPE), solver="wiener", **keys)


@pytest.mark.parametrize(
    ("physics", "said"),
    [
        (theirs.Haze(), "has no A_adjoint"),
        (theirs.LinearPhysics(lambda x: x.roll(3, -1), lambda y: y), "not the adjoint of A"),
        (blur(SHAPE, noise_model=theirs.UniformNoise(0.1)), "not UniformNoise"),
        ([blur(SHAPE), blur(SHAPE, 2)], "named twice: BlurFFT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_physics_that_would_give_a_wrong_table_is_refused(physics, said, keys):
    with pytest.raises(fire_train.FireTrainError, match=said):
        fire_train.evaluate(problem=physics, solver="none", **keys)


@pytest.mark.parametrize("make", [blur, lambda shape, width: lambda own: blur(own, width)], ids=["one", "function"])
def test_it_is_tuned_under_its_name_and_another_of_that_name_reuses_nothing(make, keys, tmp_path):
    budget = {"trials": 2, "steps": 2, "crops": 2, "crop_size": 16, "solver": {"iterations": 2}}
    (tuned,) = fire_train.tune(problem=make(SHAPE, 1.0), **budget, **{**keys, "out": tmp_path / "a.safetensors"})
    assert [(entry.problem, entry.steps) for entry in read_manifest(tuned).settings] == [("BlurFFT", 2)]
    scores = []
    for width, said in {1.0: "Tuned in 2 trials and 2 gradient steps", 1.02: "Tuned on another operator"}.items():
        scores += [fire_train.evaluate(problem=make(SHAPE, width), **{**keys, "prior": tuned})[0].input_psnr]
        assert said in (tmp_path / "e/table.md").read_text()
    assert scores[0] > scores[1]


def test_an_inpainting_network_is_conditioned_on_deepinvs_mask():
    lama = fire_train.Prior(scratch_restorer(LamaOptions(width=4, blocks=1), 0).eval(), degradation("pixel_mask"))
    keys = {"iterations": 2, "lam": 9, "gamma": 0.5, "average": False}
    lama = with_settings(lama, {"problem": "inpainting", "solver": {**keys, "degradation": {"condition": True}}})
    physics = theirs.Inpainting((1, 24, 24), mask=0.6)
    problem = fire_train.InverseProblem(physics.A(batch(1, 24, 24)), physics, 0.01)
    *_, step = fire_train.fire_hqs(problem, [lama.conditioned(problem)], lam=9, gammas=[0.5], iterations=2)
    torch.testing.assert_close(fire_train.solve(problem, lama, "inpainting"), step.x)
