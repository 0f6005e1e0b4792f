import numpy as np
import torch
from scipy import stats

from fire_train.rng import Rng


def splitmix64(state, count):
    for _ in range(count):
        state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def test_it_is_splitmix64():
    assert next(splitmix64(0, 1)) == 0xE220A8397B1DCDAF  # the reference implementation's first output
    rng = Rng.of(3, [7])
    expected = [((z ^ 2**63) >> 41) + 0.5 for z in splitmix64((int(rng.keys) + rng.salt) % 2**64, 100)]
    assert (rng.uniform(100)[0].double() * 2**23).tolist() == expected


def test_draws_have_their_distributions_along_and_across_samples():
    for rng, shape in ((Rng.of(0, range(20_000)), ()), (Rng.of(0, [0]), (20_000,))):
        assert stats.kstest(rng.between((2, 5), *shape).flatten(), "uniform", (2, 3)).pvalue > 0.01
        assert stats.kstest(rng.normal(*shape).flatten(), "norm").pvalue > 0.01
        assert stats.chisquare(torch.bincount(rng.below(7, *shape).flatten())).pvalue > 0.01


def test_purposes_seeds_and_neighbours_are_uncorrelated():
    rng = Rng.of(0, range(20_000))
    draws = [
        rng,
        rng.split("a"),
        rng.split("b"),
        rng.split("a", 0),
        Rng.of(1, range(20_000)),
        Rng.of(0, range(1, 20_001)),
    ]
    assert np.abs(np.corrcoef([each.uniform().numpy() for each in draws]) - np.eye(6)).max() < 0.03
