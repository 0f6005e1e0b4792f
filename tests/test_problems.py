"""Each problem's operator against deepinv's or scipy's, and its row of a table against the same."""

import deepinv
import numpy as np
import pytest
import torch
from scipy import ndimage, stats
from skimage.metrics import peak_signal_noise_ratio
from support import ROOT, batch, column, photo_folder, rows, run
from torch.testing import assert_close

import fire_train
from fire_train.cells import cells_of
from fire_train.config.problems import ProblemOptions
from fire_train.degradations.photons import poisson
from fire_train.images.files import central_crop, read_image, write_image
from fire_train.rng import Rng

RNG = Rng.of(0, [0])
KERNEL = np.random.default_rng(0).random((5, 7))


def measured(image, **keys):
    (cell,) = cells_of(ProblemOptions.check({"noise": 0, **keys}))
    x = cell.degradation.subject(image, RNG)
    return x, cell.degradation(x, RNG)


@pytest.mark.parametrize(("name", "factor"), [("blur", 1), ("sr2", 2), ("sr3", 3), ("sr4", 4)])
def test_a_kernel_convolves_and_then_every_nth_pixel_is_kept_from_the_first(name, factor, tmp_path):
    np.save(tmp_path / "k.npy", KERNEL)
    x, problem = measured(batch(1, 24, 36), name=name, kernel=tmp_path / "k.npy")
    expected = ndimage.convolve(x.numpy(), (KERNEL / KERNEL.sum())[None, None], mode="wrap")
    np.testing.assert_allclose(problem.y, expected[..., ::factor, ::factor], atol=1e-5)


def test_demosaicing_is_deepinvs():
    x, problem = measured(batch(1, 21, 24), name="demosaic")
    theirs = deepinv.physics.Demosaicing((3, 21, 24))
    assert_close(problem.y, theirs.A(x))
    assert_close(problem.prox(x.flip(1), 7), theirs.prox_l2(x.flip(1), problem.y, 7))


@pytest.mark.parametrize("size", [(32, 40), (21, 35)])
def test_mri_is_deepinvs_on_a_complex_image_whose_magnitude_is_the_luma(size):
    x, problem = measured(picture := batch(1, *size), name="mri")
    theirs = deepinv.physics.MRI(problem.physics.lines.expand(1, 2, *size), img_size=(2, *size))
    assert_close(problem.y, theirs.A(x), atol=1e-5, rtol=0)
    assert_close(problem.start(), theirs.A_dagger(problem.y), atol=1e-5, rtol=0)
    assert_close(problem.prox(x.flip(1), 7), theirs.prox_l2(x.flip(1), problem.y, 7), atol=1e-5, rtol=0)
    assert_close(x.norm(dim=1), torch.einsum("nchw,c->nhw", picture, torch.tensor([0.299, 0.587, 0.114])))
    assert x[:, 1].abs().mean() > 0.03


@pytest.mark.parametrize("acceleration", [4, 8])
def test_mri_measures_each_line_as_often_as_deepinvs_gaussian_masks_do(acceleration):
    (cell,) = cells_of(ProblemOptions.check({"name": "mri", "acceleration": acceleration}))
    ours = cell.degradation.operator(torch.empty(1500, 2, 1, 80), Rng.of(0, range(1500))).lines[:, 0, 0]
    generator = deepinv.physics.generator.GaussianMaskGenerator((2, 1, 80), acceleration=acceleration)
    theirs = generator.step(1500)["mask"][:, 0, 0]
    assert set(ours.sum(1).tolist()) == set(theirs.sum(1).tolist()) == {80 / acceleration}
    assert_close(ours.mean(0), theirs.mean(0), atol=0.07, rtol=0)


@pytest.mark.parametrize("side", [24, 27])
def test_ct_is_deepinvs(side):
    x, problem = measured(batch(1, side, side), name="ct", angles=9)
    theirs = deepinv.physics.Tomography(9, side, normalize=True)
    assert_close(problem.y, theirs.A(x), atol=2e-3, rtol=2e-3)
    assert_close(problem.physics.A_adjoint(problem.y), theirs.A_adjoint(problem.y), atol=2e-3, rtol=2e-3)
    assert_close(problem.start(), theirs.fbp(problem.y), atol=0.02, rtol=0)


def test_ct_from_many_views_gives_back_an_image_that_is_not_square():
    x, problem = measured(batch(1, 20, 31), name="ct", angles=90)
    assert (problem.start() - x)[..., 2:-2, 2:-2].abs().max() < 0.05


@pytest.mark.parametrize("rate", [0.05, 0.7, 4, 60, 3e4])
def test_photon_counts_are_scipys_poisson_quantiles(rate):
    ours = poisson(torch.full((1, 20_000), rate), RNG).numpy()
    errors = np.abs(ours - stats.poisson.ppf(RNG.uniform(20_000).numpy(), rate))
    assert errors.max() <= 1 and errors.mean() < 0.01


def test_photon_noise_follows_the_operator_and_adds_to_gaussian_noise():
    x = torch.tensor([0.1, 0.8]).repeat_interleave(100).expand(1, 3, 200, 200)
    _, problem = measured(x, name="denoise", photons=50)
    assert_close(50 * problem.y, (50 * problem.y).round(), atol=1e-4, rtol=0)
    _, problem = measured(x, name="gaussian_blur", photons=50, noise=0.05)
    for columns, light in ((slice(20, 80), 0.1), (slice(120, 180), 0.8)):
        part = problem.y[..., columns]
        assert [part.mean().item(), part.var().item()] == pytest.approx([light, light / 50 + 0.05**2], rel=0.03)


def test_under_photon_noise_a_short_data_step_follows_the_gradient_of_the_poisson_likelihood():
    u, problem = measured(batch(1, 16, 16), name="gaussian_blur", sigma=1, photons=30)
    x = u.clone().requires_grad_()
    torch.distributions.Poisson(30 * problem.physics.A(x)).log_prob((30 * problem.y).round()).sum().backward()
    assert_close((problem.prox(u, 0.002) - u) / 0.002, problem.sigma**2 * x.grad, atol=2e-3, rtol=0.02)


def test_a_tables_input_is_the_measurement_that_scipy_and_deepinv_make(tmp_path):
    images = photo_folder(tmp_path / "in", 1, height=32, width=32)
    np.save(tmp_path / "k.npy", KERNEL)
    words = ["problem=[blur,demosaic,ct,denoise]", f"problem.kernel={tmp_path / 'k.npy'}", "problem.noise=0"]
    words += ["problem.angles=12", "problem.3.photons=400", "clamp=false"]
    run("eval", "prior=identity", "solver=none", f"images={images}", *words, f"out={tmp_path / 'e'}")
    truth, x = read_image(images / "0.png"), fire_train.read_image(images / "0.png")
    luma = torch.einsum("nchw,c->nhw", x, torch.tensor([0.299, 0.587, 0.114]))[None]
    scanner = deepinv.physics.Tomography(12, 32, normalize=True)
    pairs = [
        (truth, ndimage.convolve(truth, (KERNEL / KERNEL.sum())[..., None], mode="wrap")),
        (x.numpy(), deepinv.physics.Demosaicing((3, 32, 32)).A(x).numpy()),
        (luma.numpy(), scanner.fbp(scanner.A(luma)).numpy()),
        (truth, np.random.default_rng(0).poisson(400 * truth).astype(np.float32) / 400),
    ]
    expected = [peak_signal_noise_ratio(*pair, data_range=1) for pair in pairs]
    scores = column(tmp_path / "e/results.csv", "input_psnr")
    assert scores[:2] == pytest.approx(expected[:2], abs=1e-3)
    assert scores[2:] == pytest.approx(expected[2:], abs=0.3)


def test_fire_with_the_shipped_prior_beats_the_linear_start_on_demosaicing_complex_mri_and_sparse_view_ct(tmp_path):
    write_image(tmp_path / "in/a.png", central_crop(read_image(ROOT / "data/photos/astronaut.png"), 64))
    words = ["problem=[demosaic,mri,ct]", "problem.angles=12", "solver=[none,fire]"]
    run("eval", f"images={tmp_path / 'in'}", *words, f"out={tmp_path / 'e'}")
    starts, solved = np.reshape(column(tmp_path / "e/results.csv", "psnr"), (2, 3))
    assert min(solved - starts) > 0.3


def test_every_solver_runs_on_every_new_problem(learnt, tmp_path):
    images = photo_folder(tmp_path / "in", 1, height=18, width=23)
    words = [f"prior={learnt}", f"images={images}", "solver.iterations=2", f"out={tmp_path / 'e'}"]
    solvers = "fire,pnp,direct,dpir,diffpir,sharp,drp,wiener,tv"
    for problems, more in (("demosaic,ct,denoise", ",richardson_lucy"), ("mri", "")):
        run("eval", *words, f"problem=[{problems}]", "problem.photons=2000", f"solver=[{solvers}{more}]")
        for row in rows(tmp_path / "e/results.csv"):  # two iterations leave DiffPIR far from any image
            assert float(row["psnr"]) > (0 if row["method"].startswith("diffpir") else 15), row
