"""`objective=solver`, stages, losses, and the tuning that ends a run."""

import shutil

import numpy as np
import pytest
import torch
from support import (
    ROOT,
    TINY,
    batch,
    column,
    finish,
    photo_folder,
    refusal,
    rows,
    run,
    same_weights,
    start,
    tiny_bundle,
)

import fire_train
from fire_train.config.layers import split_arguments
from fire_train.config.manifest import read_manifest
from fire_train.config.networks import MemoryUNetOptions
from fire_train.config.recipes import train_config
from fire_train.config.training import Phase
from fire_train.config.unrolling import UnrollOptions
from fire_train.data.loading import Cropping
from fire_train.degradations import build_degradation
from fire_train.networks.restorer import scratch_restorer
from fire_train.registry import LOSSES
from fire_train.rng import Rng
from fire_train.training.module import PriorTraining
from fire_train.training.problems import ProblemSampler
from fire_train.training.soap import Soap
from fire_train.training.tones import with_other_tones
from fire_train.training.unrolled import Unrolled
from fire_train.weights.bundle import read_tensors

GENERAL = [
    *("recipe=unet_general", "network.width=8", "network.blocks=[1]", "patch_size=24", "unroll.calls=3"),
    *("stages.1.calls=2", "stages.0.share=0.2", "stages.1.share=0.3", "unroll.model_errors=0.5", "unroll.gray=0.3"),
    *("accelerator=cpu", "precision=fp32", "validate=false"),
]


def settings_in(bundle):
    return [entry.plain() for entry in read_manifest(bundle).settings]


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", ["unet_general", "restormer_gauss", "lama_random"])
def test_a_gpu_follows_the_cpu(recipe, photos, tmp_path):
    own = GENERAL if recipe == "unet_general" else [f"recipe={recipe}", "preset=demo", "patch_size=32", "stages=[]"]
    words = [*own, "objective=solver", "optimizer=adam", "lr=1e-4", f"data={photos}", "steps=14", "validate=false"]
    run(*words, "accelerator=cpu", "precision=fp32", f"out={tmp_path / 'cpu'}")
    for precision, tolerance in (("fp32", 5e-3), ("auto", 5e-2)):
        run(*words, "accelerator=cuda", f"precision={precision}", f"out={tmp_path / precision}")
        assert column(tmp_path / precision / "metrics.csv", "loss") == pytest.approx(
            column(tmp_path / "cpu/metrics.csv", "loss"), rel=tolerance
        )


def test_a_run_in_stages_resumes_exactly_from_each(photos, tmp_path, monkeypatch, capsys):
    words = [*GENERAL, f"data={photos}", "steps=12"]
    run(*words, f"out={tmp_path / 'whole'}")
    step, stops, sides = PriorTraining.training_step, [1, 4, 9], {}

    def stopping(module, crops, index):
        sides[module.step] = module.config.phase(module.step)[1:4]
        module.asked_to_stop = module.step + 1 in stops
        return step(module, crops, index)

    monkeypatch.setattr(PriorTraining, "training_step", stopping)
    for _ in stops:
        assert "Stopped at step" in refusal(capsys, *words, f"out={tmp_path / 'broken'}")
    run(*words, f"out={tmp_path / 'broken'}")
    whole, broken = (tmp_path / name / "prior.safetensors" for name in ("whole", "broken"))
    assert same_weights(whole, broken)
    assert settings_in(whole) == settings_in(broken)
    assert [sides[n] for n in (1, 2, 11)] == [("restoration", 24, 3), ("solver", 24, 2), ("solver", 24, 3)]


def test_micro_batches_and_devices_change_only_rounding(photos, tmp_path):
    words = [*GENERAL, f"data={photos}", "steps=6", "optimizer=adam", "lr=1e-4"]
    run(*words, f"out={tmp_path / 'one'}")
    finish(start(*words, "devices=2", "micro_batch=1", f"out={tmp_path / 'two'}"))
    one, two = (column(tmp_path / name / "metrics.csv", "loss") for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-3)


@pytest.mark.parametrize("noise", [0.004, 0.01, 0.03])
def test_the_bundle_solves_as_training_did(noise):
    """Training has a tensor for each sample, and a bundle interpolates its stored numbers."""
    restorer, generator = scratch_restorer(MemoryUNetOptions(width=4, blocks=[1]), 0), torch.Generator().manual_seed(0)
    blur = {"sr2": {"degradation": {"name": "downsample"}}}
    prior = fire_train.Prior(restorer, build_degradation(fire_train.DEGRADATIONS.find("noise")()))
    unrolled = Unrolled(prior, UnrollOptions.check({"problems": blur, "calls": 3}))
    with torch.no_grad():
        for parameter in (*restorer.parameters(), unrolled.logs):
            parameter += (0.2 if parameter is unrolled.logs else 0.02) * torch.randn(
                parameter.shape, generator=generator
            )
        unrolled.sampler.noise = [(noise, noise)]
        x, rng = batch(2, 16, 16), Rng.of(0, range(2))
        ((trained, _),) = unrolled(x, rng, 0, Phase(range(1), "solver", 16, 3, 1, 3))
        (drawn,) = unrolled.sampler.draw(x, rng, 0)
        prior.stored = unrolled.entries(3)
        assert (trained - drawn.problem.start()).abs().max() > 0.01
        torch.testing.assert_close(fire_train.solve(drawn.problem, prior, "sr2"), trained, atol=3e-4, rtol=0)


def test_most_steps_trace_only_the_last_calls_and_solve_the_same():
    config = train_config(
        split_arguments(["recipe=unet_general", "stages=[]", "unroll.calls=3", "unroll.gradient_calls=1"])
    )
    prior, outcomes = fire_train.load_bundle("unet_general").requires_grad_(True), []
    unrolled = Unrolled(prior, config.unroll)
    for step in (6, 7):
        ((result, truth),) = unrolled(batch(1, 24, 24), Rng.of(0, [0]), 0, config.phase(step))
        logs, *weights = torch.autograd.grad((result - truth).square().sum(), [unrolled.logs, *prior.parameters()])
        assert all(gradient.any() for gradient in weights)
        outcomes.append((result, logs[:, :, 1].abs().sum((0, 1)).bool().tolist()))
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0])
    assert [gammas for _, gammas in outcomes] == [[False, True, True, True], [False, False, False, True]]


def test_other_tones_move_a_dark_ground_and_keep_the_order_of_the_values():
    x = (0.03 + 0.2 * batch(1, 8, 8) ** 8).expand(200, -1, -1, -1)
    toned = with_other_tones(x, Rng.of(0, range(200)), 0.5).flatten(1)
    assert 80 < (toned == x.flatten(1)).all(1).sum() < 120
    assert (toned[:, x[0].flatten().argsort()].diff() >= -1e-6).all() and toned.max() <= 1
    assert toned.amin(1).min() < 0.01 and toned.amin(1).max() > 0.25


@pytest.mark.parametrize(
    ("recipe", "sizes"),
    [("restormer_gauss", TINY[6:10]), ("lama_random", ["network.width=8", "network.blocks=1"])],
)
def test_restormer_and_lama_learn_through_the_solver(recipe, sizes, photos, tmp_path):
    words = [f"recipe={recipe}", *sizes, f"data={photos}", "patch_size=16", "batch_size=2", "validate=false"]
    run(*words, "init=scratch", "steps=2", f"out={tmp_path / 'a'}")
    problems = ["unroll.calls=2", "unroll.problems.mri.degradation=mri", "unroll.problems.ct.degradation=ct"]
    run(*words, f"init={tmp_path / 'a'}", "objective=solver", *problems, "steps=6", f"out={tmp_path / 'b'}")
    before, after = (read_tensors(tmp_path / name / "prior.safetensors") for name in "ab")
    changed = sum(not torch.equal(before[key], after[key]) for key in before)
    assert changed == (8 if recipe == "lama_random" else len(before))
    prior = fire_train.load_bundle(tmp_path / "b")
    for problem in ("mri", "ct"):
        assert prior.settings(problem).gamma[0] == 0
        assert len({0.8, *prior.settings(problem).gamma[1:]}) == 3  # each has left its start, in its own way


def test_model_errors_are_told_as_at_least_their_size():
    options = {"problems": {"blur": {"degradation": "camera_shake"}}, "model_errors": 1, "noise": [0.01, 0.05]}
    drawn = list(ProblemSampler(UnrollOptions.check(options)).draw(batch(16, 32, 32), Rng.of(0, range(16)), 0))
    assert len(drawn) == 4
    for _, truth, problem, _ in drawn:
        error = (problem.y - problem.physics.A(truth)).square().mean((1, 2, 3)).sqrt()
        assert ((error > 0) & (error < 1.25 * problem.sigma)).all()


def test_the_losses():
    x, truth = batch(2), batch(2).flip(3)
    error = (x - truth).flatten(1).numpy()
    expected = {
        "l1": abs(error).mean(1),
        "l2": np.sqrt((error**2).mean(1)),
        "charbonnier": np.hypot(error, 0.1).mean(1),
    }
    for name, values in expected.items():
        keys = {"epsilon": 0.1} if name == "charbonnier" else {}
        assert LOSSES.options[name] and LOSSES.builders[name](x, truth, **keys).numpy() == pytest.approx(
            values, rel=1e-5
        )


def test_a_plug_in_loss_is_what_is_minimised(photos, tmp_path):
    (tmp_path / "my.py").write_text(
        "from fire_train import LOSSES, LossOptions\n"
        "class Options(LossOptions):\n    name: str = 'times_l1'\n    factor: float = 1\n"
        "@LOSSES.register(Options)\n"
        "def loss(result, truth, factor):\n    return factor * (result - truth).abs().mean((1, 2, 3))\n"
    )
    words = [*TINY, f"data={photos}", "steps=1", "validate=false"]
    run(*words, f"out={tmp_path / 'a'}")
    run("--plugin", tmp_path / "my.py", *words, "loss=times_l1", "loss.factor=3", f"out={tmp_path / 'b'}")
    plain, mine = (column(tmp_path / name / "metrics.csv", "loss")[0] for name in "ab")
    assert mine == pytest.approx(3 * plain)


def test_unroll_keys_are_refused_without_the_objective(capsys):
    assert "objective=solver" in refusal(capsys, "recipe=restormer_gauss", "unroll.calls=5", "--dry-run")


def test_soap_solves_a_badly_conditioned_problem_that_adam_does_not():
    generator = torch.Generator().manual_seed(0)
    mixing = torch.linalg.qr(torch.randn(12, 12, generator=generator))[0] * torch.logspace(0, -1.5, 12)
    target, errors = torch.randn(24, 12, generator=generator), []
    for kind in (Soap, torch.optim.Adam):
        weight = torch.nn.Parameter(torch.zeros(24, 12))
        optimizer = kind([weight], 0.1)
        optimizer.found_inf = torch.zeros(()) if kind is Soap else None
        for step in range(600):
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 600)
            ((weight - target) @ mixing).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        errors.append((weight - target).norm().item())
    assert errors[0] < errors[1] / 10


def test_a_patch_is_the_most_detailed_of_its_candidates():
    pixels = np.zeros((16, 32, 3), np.uint8)
    pixels[:, 16:] = np.random.default_rng(0).integers(0, 255, (16, 16, 3))
    flat, busy = (0, 0), (0, 0.99)
    assert not Cropping(16)(pixels, [*flat, 0, 0, 0, 0]).any()
    assert (Cropping(16, candidates=2)(pixels, [*flat, 0, 0, 0, 0, *busy]) == pixels[:, 16:]).all()
    assert (Cropping(16, colours=1)(pixels, [*busy, 0, 0, 0, 0.99]) == pixels[:, 16:, ::-1]).all()
    halved = pixels[:, 16:].reshape(8, 2, 8, 2, 3).mean((1, 3))
    assert abs(Cropping(8, shrink=2)(pixels, [*busy, 0, 0.999, 0, 0]) - halved).max() <= 0.5


def test_a_run_tunes_on_some_held_out_images_and_reports_on_the_others(tmp_path):
    photos, out = photo_folder(tmp_path / "photos", 10), tmp_path / "run"
    words = [*TINY, f"data={photos}", "validation.images=2", "validation.problem=gaussian_blur", "steps=2"]
    run(*words, f"init={tiny_bundle(tmp_path / 'start.safetensors')}", f"out={out}")
    assert "Tuned in 3 trials: before fine-tuning, this prior." in (out / "report.html").read_text()
    (reported,) = {row["image"] for row in rows(out / "results.csv")}
    run("eval", f"prior={out}", f"images={photos}", "problem=sr2", "solver.iterations=1", f"out={tmp_path / 'e'}")
    seen = {row["image"]: row["seen"] for row in rows(tmp_path / "e/results.csv")}
    assert (seen[reported], list(seen.values()).count("tuned")) == ("", 1)
    card = (out / "model_card.md").read_text()
    assert "for 2 steps of 4 patches" in card
    assert not any(private in card for private in (str(tmp_path), reported, "start"))


def test_a_denoiser_that_fine_tuning_does_not_change_comes_back_as_good(testdata, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for path in sorted((ROOT / "data/photos").iterdir())[:10]:
        shutil.copy(path, photos)
    keys = [
        "degradation=noise",
        "degradation.sigma=0.05",
        "solvers.motion_blur.lam=30",
        "solvers.motion_blur.iterations=6",
    ]
    run("import", testdata / "weights/dncnn_color_blind.pth", *keys, f"out={tmp_path / 'dncnn.safetensors'}")
    words = [
        "recipe=restormer_gauss",
        f"init={tmp_path / 'dncnn.safetensors'}",
        f"data={photos}",
        "lr=1e-30",
        "steps=1",
    ]
    small = [
        "patch_size=16",
        "validation.size=32",
        "validation.problem=motion_blur",
        "solvers.motion_blur.iterations=6",
    ]
    run(*words, *small, f"out={tmp_path / 'run'}")
    scores = {row["method"]: float(row["psnr"]) for row in rows(tmp_path / "run/results.csv")}
    assert scores["this prior"] > scores["before fine-tuning"] - 0.3 > scores["identity"]
