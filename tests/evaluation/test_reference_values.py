"""The figures of the authors' published loop on Set3C, through the command line."""

from statistics import fmean

import pytest
from support import column, run


def mean_psnr(testdata, out, problem, *keys):
    kernel = [f"problem.kernel={testdata / 'kernels/levin09_1.npy'}"] * (problem == "motion_blur")
    run("eval", f"images={testdata / 'set3c'}", f"problem={problem}", *kernel, *keys, f"out={out}")
    return fmean(column(out / "results.csv", "psnr"))


@pytest.mark.parametrize(
    ("problem", "clamped", "unclamped"),
    [("gaussian_blur", 21.89, 21.60), ("motion_blur", 20.11, 19.49), ("sr4", 21.85, 21.80)],
)
def test_identity(problem, clamped, unclamped, testdata, tmp_path):
    assert mean_psnr(testdata, tmp_path, problem, "prior=identity") == pytest.approx(clamped, abs=0.1)
    assert mean_psnr(testdata, tmp_path, problem, "prior=identity", "clamp=false") == pytest.approx(unclamped, abs=0.1)


@pytest.mark.parametrize(
    ("problem", "lam", "gamma", "average", "output", "expected"),
    [
        ("gaussian_blur", 100, 1, True, "x", 26.74),
        ("motion_blur", 30, 1, True, "u", 31.10),
        ("motion_blur", 30, 0.5, False, "x", 28.64),
        ("sr4", 400, 1, True, "u", 22.83),
    ],
)
def test_dncnn(problem, lam, gamma, average, output, expected, testdata, tmp_path):
    bundle = tmp_path / "dncnn.safetensors"
    run(
        "import",
        testdata / "weights/dncnn_color_blind.pth",
        "degradation=noise",
        "degradation.sigma=0.05",
        f"out={bundle}",
    )
    keys = [
        f"solver.lam={lam}",
        f"solver.gamma={gamma}",
        "solver.iterations=20",
        f"solver.average={average}",
        f"solver.output={output}",
    ]
    assert mean_psnr(testdata, tmp_path / "e", problem, f"prior={bundle}", *keys) == pytest.approx(expected, abs=0.1)
