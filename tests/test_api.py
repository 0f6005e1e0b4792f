import deepinv
import pytest
import torch
from support import batch, column, picture, run, with_settings

import fire_train
from fire_train.evaluation.metrics import psnr
from fire_train.images.files import write_image


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("like", ["gaussian_blur", "sr2", "inpainting"])
@pytest.mark.parametrize("keys", [{"name": "noise", "noise": 0.03}, {"condition": True, "noise": 0.005}])
def test_solve_takes_deepinvs_physics_in_gray_and_colour(channels, like, keys, learnt):
    torch.manual_seed(0)
    x, prior = batch(2, 32, 32)[:, :channels].contiguous(), fire_train.load_bundle(learnt)
    prior = with_settings(prior, {"problem": like, "solver": {"degradation": keys, "output": "u"}})
    physics = {
        "gaussian_blur": lambda: deepinv.physics.BlurFFT(
            x.shape[1:], deepinv.physics.functional.gaussian_blur(sigma=(1.5, 1.5))
        ),
        "sr2": lambda: deepinv.physics.Downsampling(x.shape[1:], filter="bicubic", factor=2),
        "inpainting": lambda: deepinv.physics.Inpainting(x.shape[1:], mask=0.8),
    }[like]()
    y = physics.A(x)
    restored = fire_train.solve(fire_train.InverseProblem(y + 0.01 * torch.randn_like(y), physics, 0.01), prior, like)
    assert restored.shape == x.shape
    assert psnr(restored, x).min() > 28


def test_images_keep_their_channels_and_depth(tmp_path):
    x = batch(1)[:, :1]
    fire_train.write_image(tmp_path / "a.png", x, bits=16, white_level=4095)
    torch.testing.assert_close(fire_train.read_image(tmp_path / "a.png", white_level=4095), x, atol=0.51 / 4095, rtol=0)
    with pytest.raises(fire_train.FireTrainError, match="white_level=4095"):
        fire_train.read_image(tmp_path / "a.png")


def test_the_stored_settings_by_hand_are_what_solve_uses_in_gray(learnt):
    x, prior = batch(1, 32, 32)[:, :1], fire_train.load_bundle(learnt)
    problem = fire_train.InverseProblem(x, deepinv.physics.Inpainting(x.shape[1:], mask=torch.ones(1, 32, 32)), 0.02)
    own = prior.settings("gaussian_blur", noise=0.02, gray=True)
    keys = own.model_dump(include={"lam", "iterations", "average", "shift"})
    rng = fire_train.Rng.of(0, range(1), x.device)
    *_, step = fire_train.fire_hqs(problem, [prior.narrowed(**own.degradation)], gammas=[own.gamma], rng=rng, **keys)
    torch.testing.assert_close(getattr(step, own.output), fire_train.solve(problem, prior, "gaussian_blur"))


def test_a_gray_image_is_measured_once_and_not_three_times(tmp_path):
    write_image(tmp_path / "in/gray.png", picture(0, 64, 64)[..., :1])
    write_image(tmp_path / "in/colour.png", picture(1, 64, 64))
    problem = ["problem=gaussian_blur", "problem.sigma=0", "problem.noise=0.02"]
    run(
        "eval",
        "prior=identity",
        "solver=none",
        f"images={tmp_path / 'in'}",
        *problem,
        "y_channel=true",
        f"out={tmp_path / 'e'}",
    )
    colour, gray = column(tmp_path / "e/results.csv", "psnr")
    assert gray == pytest.approx(35.3, abs=0.2)  # 0.02, on luma's range of 219 / 255
    assert colour == pytest.approx(35.3 + 3.5, abs=0.2)  # luma averages independent noise
