import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import batch, picture

from fire_train.restoring import borders
from fire_train.restoring.noise import estimate_noise


@pytest.mark.parametrize("sigma", [0.003, 0.01, 0.05])
@pytest.mark.parametrize("form", ["plain", "saturated", "letterboxed", "masked"])
def test_the_noise_is_found(sigma, form):
    rng = np.random.default_rng(0)
    pixels, observed = picture(0, 160, 160) + sigma * rng.standard_normal((160, 160, 3)), None
    if form == "saturated":
        pixels[:100] += 0.6
    if form == "letterboxed":
        pixels[:100] = 0.1
    if form == "masked":
        observed = rng.random((160, 160)) > 0.4
        pixels *= observed[..., None]
    assert estimate_noise(pixels.clip(0, 1), observed) == pytest.approx(sigma, rel=0.2, abs=0.003 * (form == "masked"))


def test_too_few_pixels_give_no_estimate():
    assert estimate_noise(picture(0, 3, 2)) is None


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 3))
def test_a_continuation_keeps_the_measurement_and_fits_its_operator(height, width, factor):
    y = batch(1, 20, 20)[..., :height, :width]
    extended, physics = borders.continued(y, torch.ones(1, 5, 4) / 20, factor, 0.01)
    torch.testing.assert_close(extended[..., :height, :width], y)
    assert physics.A(physics.A_adjoint(extended)).shape == extended.shape
    assert -0.5 < extended.min() <= extended.max() < 1.5


def test_the_continuation_is_the_gaussian_conditional_mean(monkeypatch):
    monkeypatch.setattr(borders, "ITERATIONS", 300)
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
