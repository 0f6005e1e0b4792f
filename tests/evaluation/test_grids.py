"""Several kernels and noise levels: every image meets every cell."""

from itertools import product
from statistics import fmean

import numpy as np
import pytest
from scipy import io, ndimage
from skimage.metrics import peak_signal_noise_ratio
from support import photo_folder, rows, run, tiny_bundle, write_matlab_cells

from fire_train.images.files import read_image


def kernels(count):
    drawn = [np.random.default_rng(n).random((3 + 2 * (n % 3), 5)) ** 4 for n in range(count)]
    return [kernel / kernel.sum() for kernel in drawn]


def table_lines(out):
    lines = (out / "table.md").read_text().partition(" calls |")[0].replace("*", "").replace("\\", "").splitlines()
    cells = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|"))
    return {first: rest for first, *rest in cells}


@pytest.fixture
def words(tmp_path):
    images, bundle = photo_folder(tmp_path / "in", 2, height=36, width=36), tiny_bundle(tmp_path / "a.safetensors")
    return ["eval", f"prior={bundle}", f"images={images}", "solver.iterations=2", f"out={tmp_path / 'e'}"]


def test_a_folder_of_kernels_is_a_grid_with_a_row_and_a_picture_for_each_image_and_cell(words, tmp_path):
    (tmp_path / "kernels").mkdir()
    named = dict(zip(("k2", "k10"), kernels(2), strict=True))
    for name, kernel in named.items():
        np.save(tmp_path / f"kernels/{name}.npy", kernel)
    grid = ["problem=blur", f"problem.kernel={tmp_path / 'kernels'}", "problem.noise=[0,0.05]", "clamp=false"]
    run(*words, *grid, "solver=[fire,wiener]", "solver.gamma=[0,0.5]")
    results = rows(tmp_path / "e/results.csv")
    cells = [(row["method"], row["calls"], row["noise"], row["kernel"], row["image"]) for row in results]
    grid = list(product(("0", "0.05"), named, ("0.png", "1.png")))
    assert cells == [(*method, *cell) for method in (("a", "1"), ("wiener", "0")) for cell in grid]
    for row in results:
        truth = read_image(tmp_path / "in" / row["image"])
        error = np.mean((ndimage.convolve(truth, named[row["kernel"]][..., None], mode="wrap") - truth) ** 2)
        expected = -10 * np.log10(error + float(row["noise"]) ** 2)
        assert float(row["input_psnr"]) == pytest.approx(expected, abs=0.3 if float(row["noise"]) else 1e-3)
        assert (tmp_path / f"e/images/{row['method']}/blur/{row['kernel']}_noise_{row['noise']}/0.png").exists()


def test_one_command_gives_the_24_cells_of_levins_table_from_a_matlab_73_file(words, tmp_path):
    file = write_matlab_cells(tmp_path / "Levin09.mat", kernels(8))
    run(*words, "recipe=levin", f"problem.kernel={file}", f"images={tmp_path / 'in/0.png'}")
    results, lines = rows(tmp_path / "e/results.csv"), table_lines(tmp_path / "e")
    assert len(results) == 3 * 24
    for method in ("a", "wiener", "tv"):
        scores = np.array([float(row["psnr"]) for row in results if row["method"] == method]).reshape(3, 8)
        blocks = {"noise 0.01": scores[0], "noise 0.03": scores[1], "noise 0.05": scores[2]}
        for heading, values in {**blocks, "all levels": scores.mean(0)}.items():
            shown = list(map(float, lines[f"{heading}: {'FiRe a' if method == 'a' else method}"]))
            assert shown == pytest.approx([*values, values.mean()], abs=0.006)
    truth = read_image(tmp_path / "in/0.png")
    error = np.mean((ndimage.convolve(truth, kernels(8)[4][..., None], mode="wrap") - truth) ** 2)
    assert float(lines["noise 0.01: degraded input"][4]) == pytest.approx(-10 * np.log10(error + 1e-4), abs=0.2)
    assert r"\label{tab:e-blur}" in (tmp_path / "e/table.tex").read_text()


def test_usrnets_table_scores_8_bit_images_without_a_border_of_the_scale_squared(words, tmp_path):
    cells = np.empty((1, 2), object)
    cells[0, 0], cells[0, 1] = kernels(2)
    io.savemat(tmp_path / "kernels_12.mat", {"kernels": cells})
    run(*words, "recipe=usrnet", f"problem.kernel={tmp_path / 'kernels_12.mat'}")
    results = rows(tmp_path / "e/results.csv")
    blocks = [("sr2", "0"), ("sr3", "0"), ("sr3", "0.01"), ("sr3", "0.03"), ("sr4", "0")]
    assert [(row["problem"], row["noise"]) for row in results] == [block for block in blocks for _ in range(4)]
    for row in results:
        inner = (slice(border := int(row["problem"][2]) ** 2, -border),) * 2
        cell = f"{row['kernel']} noise {row['noise']}".replace(" ", "_")
        truth = read_image(tmp_path / "in" / row["image"])
        restored = read_image(tmp_path / "e/images/a" / row["problem"] / cell / row["image"])
        expected = peak_signal_noise_ratio(truth[inner], restored[inner], data_range=1)
        assert float(row["psnr"]) == pytest.approx(expected, abs=1e-3)


def test_noise_levels_alone_go_across_the_table(words, tmp_path):
    run(*words[:3], words[-1], "problem=denoise", "problem.noise=[0.1,0.01]", "solver=none", "clamp=false")
    scores = list(map(float, table_lines(tmp_path / "e")["none"]))
    assert scores == pytest.approx([20, 40, fmean([20, 40])], abs=0.2)
