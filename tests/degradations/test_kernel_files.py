import cv2
import numpy as np
import pytest
from scipy.io import savemat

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
    ],
)
def test_text_as_people_save_it(text, tmp_path):
    (tmp_path / "k.CSV").write_bytes(text.encode())
    np.testing.assert_allclose(*read_kernels(tmp_path / "k.CSV"), KERNEL / 5)


def test_a_spreadsheets_error_cell_is_no_comment(tmp_path):
    (tmp_path / "k.csv").write_text("#DIV/0!,1\n2,3\n")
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
