import cv2
import numpy as np
import pytest
from scipy.io import savemat
from scipy.special import j1

from fire_train.degradations.kernel_files import read_kernels
from fire_train.errors import FireTrainError

KERNEL = np.array([[0.5, 1, 0], [2, 1.5, 0]])


@pytest.mark.parametrize(
    "text",
    [
        "0.5 1 0\n2 1.5 0",
        "\ufeff0.5,1,0\r\n2,1.5,0\r\n\r\n",
        "0,5;1;0;\n2;1,5;0;\n;;;\n",
        "0,5\t1\t0\n2\t1,5\t0\n",
        "# from MATLAB, x;y\n   5.0e-01   1.0e+00   0\n   2.0e+00   1.5e+00   0\n",
        '"0.5", 1, 0\n"2", 1.5, 0\n',
        ",0,1,2\n0,0.5,1,0\n1,2,1.5,0\n",  # pandas
        " \tX0\tX1\tX2\nY0\t0.5\t1\t0\nY1\t2\t1.5\t0\n",  # ImageJ
        '"","V1","V2","V3"\n"1",0.5,1,0\n"2",2,1.5,0\n',  # R
        "Bead at 520 nm;;;\n;;;\n;0,5;1;0\n;2;1,5;0\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_as_people_save_it(text, encoding, tmp_path):
    (tmp_path / "k.CSV").write_bytes((text if encoding == "utf-8" else text.lstrip("\ufeff")).encode(encoding))
    np.testing.assert_allclose(*read_kernels(tmp_path / "k.CSV"), KERNEL / 5)


@pytest.mark.parametrize("shape", [(3, 3), (5, 5), (4, 7)])
def test_numbered_columns_or_rows_are_not_part_of_the_kernel(shape, tmp_path):
    kernel = np.random.default_rng(0).random(shape)
    for table in (np.vstack([np.arange(shape[1]), kernel]), np.c_[np.arange(shape[0]) + 1, kernel]):
        np.savetxt(tmp_path / "k.csv", table, "%.12g", ",")
        np.testing.assert_allclose(*read_kernels(tmp_path / "k.csv"), kernel / kernel.sum())


@pytest.mark.parametrize(
    "kernel", [[[1, 2, 1], [2, 4, 2], [1, 2, 1]], [[0, 1, 2], [1, 4, 1], [2, 1, 0]], [[1, 2, 3, 4]]]
)
def test_small_whole_numbers_are(kernel, tmp_path):
    np.savetxt(tmp_path / "k.txt", kernel, "%d")
    np.testing.assert_allclose(*read_kernels(tmp_path / "k.txt"), kernel / np.sum(kernel))


@pytest.mark.parametrize(("offset", "noise"), [(0.03, 0), (0.03, 0.003), (2, 0.003)])
def test_a_cameras_offset_is_no_blur(offset, noise, tmp_path, capsys):
    y, x = np.mgrid[-12:13, -12:13]
    point = np.exp(-(x**2 + x * y + y**2) / 8)
    frame = point + offset + np.random.default_rng(0).normal(0, noise, point.shape)
    cv2.imwrite(str(tmp_path / f"{offset}-{noise}.png"), np.rint(frame * 1000).astype(np.uint16))
    (kernel,) = read_kernels(tmp_path / f"{offset}-{noise}.png")
    assert np.abs(np.fft.fft2(kernel - point / point.sum())).max() < 0.02
    assert "background" in capsys.readouterr().err


@pytest.mark.parametrize("side", [9, 10, 15, 21, 31])
def test_a_blurs_own_tail_stays(side, tmp_path):
    y, x = np.mgrid[:side, :side] - side // 2
    for width in np.geomspace(0.3, 40, 40):
        r = np.hypot(x, y) / width + 1e-9
        stack = np.array([np.exp(-(r**2)), 1 / (1 + r**2), (j1(r) / r) ** 2, r < 1, np.exp(-((x / width) ** 2))])
        np.save(tmp_path / "k.npy", stack)
        np.testing.assert_allclose(list(read_kernels(tmp_path / "k.npy")), stack / stack.sum((1, 2), keepdims=True))


def test_a_spreadsheets_error_cell_is_no_comment(tmp_path):
    (tmp_path / "k.csv").write_text("#DIV/0!,#DIV/0!\n2,3\n")
    with pytest.raises(FireTrainError, match="#DIV/0!"):
        list(read_kernels(tmp_path / "k.csv"))


def test_arrays_and_images(tmp_path):
    np.save(tmp_path / "k.npy", KERNEL[None, None])
    savemat(tmp_path / "k.mat", {"psf": KERNEL, "size": 3})
    cv2.imwrite(str(tmp_path / "k.png"), (KERNEL * 1000).astype(np.uint16))
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(*read_kernels(path), KERNEL / 5)


def test_stacks_and_cell_arrays(tmp_path):
    stack = np.random.default_rng(0).random((2, 5, 5))
    cells = np.empty((1, 2), object)
    cells[0, 0], cells[0, 1] = stack
    np.save(tmp_path / "first.npy", stack)
    savemat(tmp_path / "last.mat", {"k": stack.transpose(1, 2, 0)})
    savemat(tmp_path / "cells.mat", {"k": cells})
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(list(read_kernels(path)), stack / stack.sum((1, 2), keepdims=True))


@pytest.mark.parametrize(
    ("array", "said"),
    [
        (np.zeros((3, 3)), "positive sum"),
        (np.full((3, 3), np.nan), "finite"),
        (np.ones((300, 300)), "at most 255"),
        (np.ones((3, 3, 3)), "which axis"),
        (np.ones((3, 3), complex), "Cannot read"),
        (np.array([{}], object), "Cannot read"),
    ],
)
def test_what_is_no_kernel_is_refused(array, said, tmp_path):
    np.save(tmp_path / "k.npy", array)
    with pytest.raises(FireTrainError, match=said):
        list(read_kernels(tmp_path / "k.npy"))
