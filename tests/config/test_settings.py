"""Which stored settings a solver gets, and what the user's keys do to them."""

import pytest
from support import plan_for, tiny_prior, with_settings

from fire_train.config.schedules import per_iteration
from fire_train.errors import FireTrainError

PRIOR = tiny_prior(sigma=[0.1, 3], noise=[0, 0.1])


def tuned(problem="blur", noise=0.01, **solver):
    return {"problem": problem, "noise": noise, "solver": solver, "origin": "tuning", "trials": 1}


def settings(entries, problem="blur", noise=0.01, **method):
    return plan_for([with_settings(PRIOR, *entries)], {"name": problem, "noise": noise}, **method).settings[0]


def test_between_two_levels_settings_are_interpolated_in_logarithms_and_outside_them_scaled():
    entries = [
        tuned(noise=0.01, lam=[100, 400], gamma=[0, 0.2], iterations=2, degradation={"schedule": {"noise": 0.01}}),
        tuned(noise=0.04, lam=[1, 100], gamma=[0, 0.8], iterations=2, degradation={"schedule": {"noise": 0.09}}),
    ]
    between = settings(entries, noise=0.02)
    assert [*between.lam, *between.gamma] == pytest.approx([10, 200, 0, 0.4])
    assert between.degradation.schedule.noise == pytest.approx(0.03)
    for noise, lam in {0.01: [100, 400], 0.04: [1, 100], 0.08: [0.25, 25], 0.005: [400, 1600], 0: [1600, 6400]}.items():
        assert settings(entries, noise=noise).lam == pytest.approx(lam)


def test_settings_of_different_kinds_are_not_mixed():
    entries = [tuned(noise=0.01, lam=90, iterations=5), tuned(noise=0.04, lam=9, iterations=7)]
    for noise, expected in {0.015: (40, 5), 0.03: (16, 7)}.items():
        found = settings(entries, noise=noise)
        assert (found.lam, found.iterations) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("problem", "lam"),
    [
        *[("motion_blur", 1), ("gaussian_blur", 1), ("denoise", 1), ("camera_shake", 1), ("sr2", 4), ("sr3", 3)],
        *[("demosaic", 5), ("brush_mask", 5), ({"name": "demosaic", "like": "sr2"}, 4)],
        *[("mri", 5 / 3), ("ct", 1 / 3), ({"name": "blur", "noise": 0, "photons": 1250}, 1 / 4)],
    ],
)
def test_a_problem_without_settings_borrows_those_of_its_like_at_its_own_noise(problem, lam):
    entries = [tuned(name, lam=lam) for name, lam in {"blur": 1, "sr3": 3, "sr4": 4, "inpainting": 5}.items()]
    assert plan_for([with_settings(PRIOR, *entries)], problem).settings[0].lam == pytest.approx(lam)


@pytest.mark.parametrize("solver", ["pnp", "sharp", "drp", "tv"])
def test_tuning_fire_changes_no_baseline(solver):
    recipe = {"problem": "blur", "solver": {"lam": 23, "degradation": {"sigma": 1}}}
    after = settings([recipe, tuned(lam=777, degradation={"sigma": 2, "noise": 0.07})], solver=solver)
    assert after == settings([recipe], solver=solver)
    assert solver != "pnp" or after.lam == 23


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("typed", ["true", "false", None])
def test_conditioning_is_as_typed_under_either_key_and_else_as_stored(stored, typed):
    prior = with_settings(PRIOR, tuned(degradation={"condition": stored, "noise": 0.004}))
    for keys in ({"condition": typed}, {"degradation": {"condition": typed}}):
        (used,) = plan_for([prior], "blur", prior={"name": "a", **keys}).priors
        assert used.is_conditioned == (stored if typed is None else typed == "true")
        assert used.degradation.options.noise == (0.004, 0.004)


def test_a_typed_key_of_the_degradation_ends_the_stored_schedule_that_would_hide_it():
    entries = [tuned(iterations=2, degradation={"sigma": 3, "schedule": {"strength": [1, 0.5], "noise": [0.1, 0.05]}})]
    for keys, left in ({"sigma": "1"}, {"noise": [0.1, 0.05]}), ({"noise": "0.02"}, {"strength": [1, 0.5]}):
        assert settings(entries, prior={"name": "a", "degradation": keys}).degradation.schedule.plain() == left


def test_a_typed_schedule_sets_the_iterations_and_stored_ones_are_stretched():
    found = settings([tuned(lam=[1, 2, 3], gamma=[0, 1, 0.5], iterations=3)], solver={"lam": "[1,2,3,4,5]"})
    assert (found.iterations, per_iteration(found.gamma, 5)) == (5, [0, 1, 1, 0.5, 0.5])
    plan = plan_for([PRIOR, PRIOR], "blur", solver={"gamma": '[0.5,"[0,0.1,0.2]"]'})
    assert (plan.iterations, [own.gamma for own in plan.settings]) == (3, [0.5, [0, 0.1, 0.2]])


def test_a_typed_schedule_of_the_degradation_counts_too_and_typed_lengths_must_agree():
    prior = {"name": "a", "degradation": {"schedule": {"noise": "[0.1,0.05,0.01]"}}}
    assert settings([], prior=prior).iterations == 3
    for solver in ({"iterations": 2}, {"lam": [1, 2]}, {"gamma": [1, 1, 1, 1]}):
        with pytest.raises(FireTrainError, match="a value for each of the"):
            settings([], prior=prior, solver=solver)
    with pytest.raises(FireTrainError, match="0 values for 1 priors"):
        settings([], solver={"gamma": "[]"})


def test_an_ensemble_that_was_not_tuned_together_shares_its_members_settings():
    priors = [with_settings(PRIOR, tuned(lam=lam, gamma=0.6, iterations=n)) for lam, n in ((4, 3), (100, 9))]
    for own in plan_for(priors, "blur").settings:
        assert (own.lam, own.gamma, own.iterations) == pytest.approx((20, 0.3, 9))
