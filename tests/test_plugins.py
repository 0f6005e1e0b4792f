"""Problems and solvers that a user registers. The manual's own examples run in `test_docs.py`."""

import pytest
import torch
from support import tiny_bundle

import fire_train
from fire_train import DEGRADATIONS, SOLVERS, Degradation, DegradationOptions, FireTrainError, SolverOptions
from fire_train.config.manifest import read_manifest
from fire_train.physics import Mask, Physics

pytestmark = pytest.mark.usefixtures("plugins")


@pytest.fixture
def keys(photos, tmp_path):
    return {"prior": "identity", "images": photos / "0.png", "out": tmp_path / "e"}


def define_problem(operator, called="mine"):
    class MineOptions(DegradationOptions):
        name: str = called

    @DEGRADATIONS.register(MineOptions)
    class Mine(Degradation):
        def operator(self, x, rng):
            return operator(x)


def define_solver():
    class DimOptions(SolverOptions):
        searched = {"factor": (0.5, 1.0, 2.0)}
        name: str = "dim"
        factor: float = 0.5

    SOLVERS.register(DimOptions)(lambda problem, priors, factor, rng: factor * problem.start())


def test_a_problem_that_is_defined_again_gets_new_rows(keys):
    scores = []
    for rows in (5, 10):
        define_problem(lambda x, rows=rows: Mask((torch.arange(x.shape[2]) >= rows)[:, None].expand_as(x[:, :1])))
        scores += [fire_train.evaluate(problem="mine", solver="none", **keys)[0].input_psnr]
    assert scores[0] > scores[1] + 2


def test_a_name_that_is_taken_and_an_operator_without_its_adjoint_are_refused(keys):
    class Shifted(Physics):
        def A(self, x):
            return x.roll(3, -1)

    with pytest.raises(FireTrainError, match="already a degradation named ct"):
        define_problem(None, "ct")
    define_problem(lambda x: Shifted())
    with pytest.raises(FireTrainError, match="A_adjoint is not the adjoint of A"):
        fire_train.evaluate(problem="mine", **keys)


def test_a_solver_may_return_its_result_and_its_settings_outlast_its_plug_in(keys, tmp_path):
    define_solver()
    bundle = tiny_bundle(tmp_path / "a.safetensors")
    budget = {"images": keys["images"], "problem": "denoise", "trials": 4, "steps": 0, "crops": 1, "crop_size": 16}
    (tuned,) = fire_train.tune(prior=bundle, solver="dim", **budget)
    (row,) = fire_train.evaluate(problem="denoise", solver="dim", **{**keys, "prior": tuned})
    assert row.psnr == pytest.approx(40, abs=0.3)
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(SOLVERS.options, "dim")
        fire_train.tune(prior=tuned, solver="wiener", **budget)
    dim, wiener = (entry.solver for entry in read_manifest(tuned).settings)
    assert (dim.factor, wiener.name) == (1, "wiener")
