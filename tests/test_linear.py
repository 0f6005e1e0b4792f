import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import toeplitz
from support import batch
from torch.testing import assert_close

from fire_train.linear import solve_linear, toeplitz_inverse
from fire_train.physics import Convolution, OnSpectra, iterative_prox


@given(st.integers(1, 40), st.integers(0, 99))
def test_the_toeplitz_inverse_is_the_dense_one_even_if_badly_conditioned(length, seed):
    random = np.random.default_rng(seed)
    first = np.fft.ifft(10 ** random.uniform(0, 7, (3, 2 * length)))[:, :length]
    right = random.standard_normal((2, 3, length, 2)) @ [1, 1j]
    expected = np.linalg.solve([toeplitz(column) for column in first], right[..., None])[..., 0]
    found = toeplitz_inverse(torch.from_numpy(first))(torch.from_numpy(right)).numpy()
    assert np.abs(found - expected).max() < 1e-6 * np.abs(expected).max()


def test_a_good_guess_saves_iterations_and_a_bad_one_changes_nothing(monkeypatch):
    monkeypatch.setattr("fire_train.physics.WEIGHTED_TOLERANCE", 1e-4)
    (z, y, weights), blur = batch(3, 15, 18).split(1), Convolution(torch.ones(1, 3, 3) / 9, (15, 18))
    calls, apply = [], OnSpectra.A
    monkeypatch.setattr(OnSpectra, "A", lambda *inputs: calls.append(1) or apply(*inputs))
    cold = iterative_prox(blur, z, y, 30, weights)
    assert len(calls) > 5
    assert_close(iterative_prox(blur, z, y, 30, weights, guess=y), cold, atol=2e-3, rtol=0)
    calls.clear()
    assert_close(iterative_prox(blur, z, y, 30, weights, guess=cold - z), cold, atol=1e-4, rtol=0)
    assert len(calls) <= 2


def test_a_guess_does_not_overflow_where_the_solution_is_zero():
    assert solve_linear(lambda x: 2 * x, torch.zeros(1, 3, 40, 48), guess=batch(1)).abs().max() < 1e-6
