import io

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from support import ROOT, batch, picture

from fire_train.images.files import read_image
from fire_train.physics import Convolution
from fire_train.problem import InverseProblem
from fire_train.restoring import borders, photons
from fire_train.restoring.compression import compression_error
from fire_train.restoring.contradiction import borne_out
from fire_train.restoring.frames import scene_of
from fire_train.restoring.noise import estimate_noise, estimate_photons
from fire_train.restoring.scale import Scale
from fire_train.restoring.spectrum import Spectrum

SHAKE = np.zeros((11, 11))
SHAKE[1, 1:7], SHAKE[2:9, 7], SHAKE[9, 8:10] = np.linspace(3, 1, 6), 0.7, 1.5
SHAKE /= SHAKE.sum()


def gaussian(sigma):
    return ndimage.gaussian_filter(np.pad([[1.0]], 12), sigma)


def photo(name="astronaut", kernel=None):
    scene = read_image(ROOT / f"data/photos/{name}.png")[:232, :232]
    return (scene if kernel is None else ndimage.convolve(scene, kernel[..., None]))[20:-20, 20:-20]


def noisy(pixels, sigma, grain=0):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(pixels.shape), (grain, grain, 0))
    return pixels + sigma * noise / noise.std()


def eight_bits(pixels, quality=None):
    image, file = Image.fromarray(np.rint(255 * pixels.clip(0, 1)).astype(np.uint8)), io.BytesIO()
    image.save(file, "JPEG" if quality else "PNG", quality=quality)
    return np.asarray(Image.open(file))


@pytest.mark.parametrize("sigma", [0.003, 0.01, 0.05])
@pytest.mark.parametrize("form", ["plain", "gray", "saturated", "letterboxed", "masked"])
def test_the_noise_is_found(sigma, form):
    pixels = noisy(picture(0, 160, 160)[..., : 1 if form == "gray" else 3], sigma)
    if form == "saturated":
        pixels[:100] += 0.6
    if form == "letterboxed":
        pixels[:100] = 0.1
    if form == "masked":
        pixels[np.random.default_rng(1).random((160, 160)) < 0.4] = np.nan
    assert estimate_noise(pixels.clip(0, 1)).white == pytest.approx(sigma, rel=0.2, abs=0.003 * (form == "masked"))


def test_texture_all_over_is_no_noise():
    assert estimate_noise(noisy(photo("gravel"), 0.005)) == pytest.approx((0.005, 0.005), rel=0.2)


def test_correlated_noise_is_found_though_it_has_no_fine_detail():
    white, correlated = estimate_noise(noisy(photo(), 0.02, grain=0.8))
    assert white < 0.01
    assert 0.025 < correlated < 0.05


def test_too_few_pixels_give_no_estimate():
    assert estimate_noise(picture(0, 3, 1)) is None


@pytest.mark.parametrize(("gain", "offset", "count"), [(1, 0, 20), (2.5, 100, 500)])
def test_photon_noise_gives_the_cameras_gain(gain, offset, count):
    blurred = photo(kernel=gaussian(1.5))
    found = estimate_photons(gain * np.random.default_rng(0).poisson(count * blurred) + offset + 0.0)
    assert found.gain == pytest.approx(gain, rel=0.15)
    assert -found.base / found.gain == pytest.approx(offset, abs=0.03 * gain * count)


@pytest.mark.parametrize("name", ["astronaut", "cat", "stream"])
@pytest.mark.parametrize("sigma", [0, 0.02])
def test_neither_texture_nor_clipped_noise_is_photon_noise(name, sigma):
    assert estimate_photons(eight_bits(noisy(photo(name), sigma))) is None


@pytest.mark.parametrize("quality", [30, 75])
def test_a_jpeg_is_found_after_cropping_and_turning(quality):
    clean = eight_bits(photo(kernel=gaussian(0.8)))
    coded = eight_bits(clean / 255, quality)
    error = np.std((coded - clean.astype(float)) @ [0.299, 0.587, 0.114])
    assert compression_error(np.rot90(coded[3:, 5:])) == pytest.approx(error, rel=0.4)
    assert compression_error(clean) == 0


@pytest.mark.parametrize("kernel", [SHAKE, gaussian(1.5)])
@pytest.mark.parametrize("sigma", [0.002, 0.02])
def test_an_exact_kernel_leaves_only_the_noise(kernel, sigma):
    spectrum = Spectrum(noisy(photo(kernel=kernel), sigma), len(kernel))
    assert (fit := spectrum.fit(kernel)).level == pytest.approx(sigma, rel=0.2)
    assert borne_out(spectrum, kernel, fit, sigma).doubt is None


def test_a_kernels_own_error_counts_as_noise():
    true = SHAKE + np.random.default_rng(0).normal(0, 0.008, SHAKE.shape)
    assert Spectrum(noisy(photo(kernel=true / true.sum()), 0.001), 11).fit(SHAKE).level > 0.003


def test_the_whitening_filter_evens_out_the_noise():
    taps = Spectrum(noisy(noisy(photo(kernel=SHAKE), 0.015, grain=0.8), 0.003), 11).fit(SHAKE).whitening(0.015)
    noise = noisy(noisy(np.zeros((128, 128, 1)), 0.015, grain=0.8), 0.003)[..., 0]
    before, after = ((each[1:] * each[:-1]).mean() / each.var() for each in (noise, ndimage.convolve(noise, taps)))
    assert abs(after) < 0.5 * before


@pytest.mark.parametrize(
    ("true", "given", "said"),
    [
        (SHAKE, SHAKE[::-1, ::-1], "180 degrees"),
        (SHAKE, SHAKE[::-1], "top to bottom"),
        (SHAKE, SHAKE[:, ::-1], "left to right"),
        (SHAKE, SHAKE.T, "transposed"),
        (SHAKE, np.rot90(SHAKE), "quarter to the right"),
        (gaussian(1.5), gaussian(3), "as wide"),
        (None, SHAKE, "does not show"),
        (None, gaussian(2), "does not show"),
    ],
)
def test_a_picture_tells_the_blur_that_it_has(true, given, said):
    spectrum = Spectrum(noisy(photo(kernel=true), 0.004), len(given))
    kernel, _, doubt = borne_out(spectrum, given, spectrum.fit(given), 0.004)
    assert said in doubt
    assert kernel is None if true is None else np.abs(np.fft.fft2(kernel - true)).max() < 0.15


@pytest.mark.parametrize("colour", [0, 1])
@pytest.mark.parametrize("quality", [None, 85])
def test_bars_and_frames_are_found(colour, quality):
    scene = 0.1 + 0.8 * noisy(photo(kernel=SHAKE), 0.005)
    framed = np.pad(scene, ((12, 13), (0, 5), (0, 0)), constant_values=colour)
    assert scene_of(eight_bits(framed, quality) / 255) == np.s_[12:204, 0:192]
    assert scene_of(np.pad(framed, ((2, 2), (2, 2), (0, 0)), constant_values=1 - colour)) == np.s_[14:206, 2:194]


def test_a_plain_sky_is_no_bar():
    scene = photo()
    scene[:60] = 0.9
    assert scene_of(noisy(ndimage.gaussian_filter(scene, (1.5, 1.5, 0)), 0.002)) == np.s_[0:192, 0:192]


@pytest.mark.parametrize(("black", "span"), [(0, 1e-4), (0, 800), (1000, 50), (-1000, 3000)])
def test_any_range_is_brought_to_the_priors_and_back(black, span):
    stored = black + span * photo()
    unit = (scale := Scale.of(stored, 1)).to_prior(stored)
    assert -0.05 < unit.min() < 0.1
    assert 0.85 < unit.max() < 1
    np.testing.assert_allclose(scale.to_stored(unit), stored, atol=1e-5 * span)


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 3))
def test_a_continuation_keeps_the_measurement_and_fits_its_operator(height, width, factor):
    y = batch(1, 20, 20)[..., :height, :width]
    extended, physics = borders.continued(y, torch.ones(1, 5, 4) / 20, factor, 0.01)
    torch.testing.assert_close(extended[..., :height, :width], y)
    assert physics.A(physics.A_adjoint(extended)).shape == extended.shape
    assert -0.5 < extended.min() <= extended.max() < 1.5


def test_the_continuation_is_the_gaussian_conditional_mean(monkeypatch):
    monkeypatch.setattr(borders, "SWEEPS", 30)
    y, taps = batch(1, 6, 5)[:, :1], np.array([[0.5, 0.3, 0.2]])
    extended, _ = borders.continued(y, torch.tensor(taps, dtype=torch.float32)[None], 1, 0.02)

    rows, columns = extended.shape[-2:]
    down, across = (np.roll(np.eye(side), 1, 0) for side in (rows, columns))
    down, across, eye = np.kron(down, np.eye(columns)), np.kron(np.eye(rows), across), np.eye(rows * columns)
    laplacian = 4 * eye - down - down.T - across - across.T
    scene = borders.ROUGHNESS * np.linalg.inv(laplacian + eye / borders.FREE_PIXELS**2)
    blur = 0.5 * across.T + 0.3 * eye + 0.2 * across
    covariance = blur @ scene @ blur.T + 0.02**2 * eye
    seen = np.pad(np.ones((6, 5), bool), ((0, rows - 6), (0, columns - 5))).ravel()
    values = y.flatten().numpy()
    expected = values.mean() + covariance[:, seen] @ np.linalg.solve(covariance[seen][:, seen], values - values.mean())
    assert extended.flatten().numpy()[~seen] == pytest.approx(expected[~seen], abs=2e-3)


def test_text_and_lamps_contradict_no_blur():
    page = np.full((232, 232), 255, np.uint8)
    for line in range(17):
        cv2.putText(page, f"The quick brown fox jumps {line}", (2, 14 * line), 0, 0.45, 0, 1, cv2.LINE_AA)
    lamps = picture(0, 232, 232)[..., 0]
    lamps[40::70, 50::70] = 150
    for scene in (page / 280, lamps):
        blurred = ndimage.gaussian_filter(scene, 1.5)[20:-20, 20:-20]
        spectrum = Spectrum(noisy(blurred.clip(0, 1)[..., None], 0.003), 25, unseen=blurred >= 1)
        assert spectrum.fit(gaussian(1.5)).level == pytest.approx(0.003, rel=0.3)


def test_the_data_step_in_roots_minimises_the_poisson_cost(monkeypatch):
    monkeypatch.setattr(photons, "SCORING_STEPS", 12)
    light, x = photons.RootOfLight(50, 0), batch(1, 16, 16)
    physics = Convolution(torch.tensor(SHAKE, dtype=torch.float32)[None], (16, 16))
    y = torch.poisson(50 * physics.A(x), torch.Generator().manual_seed(0)) / 50
    near = light.root(x.flip(-1)) - light.black
    root = light.posed(InverseProblem(y, physics)).prox(near, 5).requires_grad_()
    expected = physics.A(light.image(root)) + light.black**2
    cost = 5 / 4 * (expected - (y + light.black**2) * expected.log()).sum() + (root - near).square().sum() / 2
    assert torch.autograd.grad(cost, root)[0].abs().max() < 1e-3
