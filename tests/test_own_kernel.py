"""From a run on the user's own kernel to a table."""

import numpy as np
import pytest
from support import TINY_UNET, column, photo_folder, refusal, rows, run

import fire_train


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Its kernel leaves an image as it is, so a measurement's PSNR is that of the noise alone."""
    lab = tmp_path_factory.mktemp("lab")
    np.save(lab / "point.npy", np.pad([[1.0]], 1))
    own = ["degradation=kernels", f"degradation.kernel={lab / 'point.npy'}", "degradation.noise=[0.002,0.05]"]
    checks = ["validation.images=1", "validation.problem=blur", "solvers.motion_blur.iterations=2"]
    run(*TINY_UNET, *own, *checks, f"data={photo_folder(lab / 'photos')}", "steps=2", f"out={lab / 'run'}")
    return lab


def test_the_run_is_proved_on_that_kernel(lab):
    assert column(lab / "run/results.csv", "input_psnr") == pytest.approx([40, 40], abs=0.4)
    assert "is a convolution with point.npy" in (lab / "run/report.html").read_text()


def test_a_runs_folder_stands_for_its_bundle(lab, capsys):
    run("inspect", lab / "run")
    assert "values: 1 kernel," in capsys.readouterr().out.replace("\n", ",")
    assert fire_train.load_bundle(lab / "run").provenance.steps == 2


def test_a_network_that_never_denoised_is_refused_as_a_denoiser(lab, capsys):
    words = [f"prior={lab / 'run'}", f"images={lab / 'photos'}", "solver=dpir", f"out={lab / 'dpir'}"]
    assert "never trained on noise alone" in refusal(capsys, "eval", *words)


def test_a_network_that_also_denoised_serves_as_a_denoiser_on_every_problem(lab):
    run(*TINY_UNET, f"data={lab / 'photos'}", "steps=2", "validate=false", f"out={lab / 'mixed'}")
    words = [f"prior={lab / 'mixed'}", f"images={lab / 'photos'}", "solver=[dpir,diffpir]", "solver.iterations=2"]
    run("eval", *words, f"out={lab / 'denoisers'}")
    assert len({(row["problem"], row["method"]) for row in rows(lab / "denoisers/results.csv")}) == 8


def test_the_latex_table_explains_its_rows(lab):
    words = [f"prior={lab / 'run'}", f"images={lab / 'photos'}", "problem=motion_blur", "solver=[fire,none]"]
    run("eval", *words, "baseline=run", f"out={lab / 'my table'}")
    table, results = (lab / "my table/table.tex").read_text(), rows(lab / "my table/results.csv")
    for text in ("FiRe run", "none: the solvers' starting", "the generated default kernel", "{tab:my-table}"):
        assert text in table
    scores = {name: np.mean([float(r["psnr"]) for r in results if r["method"] == name]) for name in ("run", "none")}
    assert f"none & $-${scores['run'] - scores['none']:.2f}" in table


def test_tune_says_when_nothing_beats_the_input(lab, capsys):
    words = [f"prior={lab / 'run'}", f"images={lab / 'photos'}", "problem=gaussian_blur", "solver.lam=1e9"]
    run("tune", *words, "trials=1", "steps=0", "crops=1", "crop_size=32", "solver.iterations=2")
    assert "No settings let fire beat its input on gaussian_blur" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("typed", "said"), [("kernel=k.png", "mean problem.kernel?"), ("problem.noise=41", "divide by")]
)
def test_a_near_miss_names_the_way(typed, said, capsys):
    assert said in refusal(capsys, "restore", "a.png", "prior=a", "problem=sr2", typed)
