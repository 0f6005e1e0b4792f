import cv2
import h5py
import numpy as np
import pytest
import tifffile
from scipy.io import savemat
from scipy.ndimage import gaussian_filter
from scipy.special import j1

from fire_train.degradations.kernel_cleaning import centred, trimmed
from fire_train.degradations.kernel_files import named_kernels, read_kernels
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
    "kernel",
    [
        [[1, 2, 1], [2, 4, 2], [1, 2, 1]],
        [[0, 1, 2], [1, 4, 1], [2, 1, 0]],
        [[1, 2, 3, 4]],
        [[1], [2], [3], [4]],
        [[1, 2, 1], [2, 4, 2]],
        [[1, 2], [5, 3], [1, 1]],
        np.outer(range(1, 5), range(1, 5)),
        np.outer(range(1, 6), range(1, 5)),
        np.add.outer(range(4), range(4)),
    ],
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


def test_a_count_that_may_be_a_label_or_a_value_is_refused(tmp_path):
    (tmp_path / "k.csv").write_text("1,2,3\n1,2,1\n2,4,2\n1,2,1\n")
    with pytest.raises(FireTrainError, match=r"first row.*write 1 as 1\.0"):
        list(read_kernels(tmp_path / "k.csv"))
    (tmp_path / "k.csv").write_text("1.0,2,3\n1,2,1\n2,4,2\n1,2,1\n")
    assert next(read_kernels(tmp_path / "k.csv")).shape == (4, 3)
    (tmp_path / "k.csv").write_text("0,1,2\n1,2,1\n2,4,2\n1,2,1\n")  # pandas, with index=False
    assert next(read_kernels(tmp_path / "k.csv")).shape == (3, 3)


def test_archives_and_matlab_73(tmp_path):
    np.savez(tmp_path / "a.npz", KERNEL, pixel_size=0.1)
    np.savez_compressed(tmp_path / "b.npz", PSF=KERNEL, image=np.ones((4, 4)))
    with h5py.File(tmp_path / "c.mat", "w", userblock_size=512) as file:
        file["k"] = KERNEL.T
    with h5py.File(tmp_path / "d.mat", "w", userblock_size=512) as file:
        cells = [file.create_dataset(f"#refs#/{n}", data=k.T).ref for n, k in enumerate((KERNEL, KERNEL[::-1]))]
        file.create_dataset("kernels", data=np.array(cells)[:, None], dtype=h5py.ref_dtype)
    names, kernels = zip(*named_kernels(tmp_path), strict=True)
    assert names == ("a", "b", "c", "d 1", "d 2")
    np.testing.assert_allclose(kernels, np.array([KERNEL] * 4 + [KERNEL[::-1]]) / 5)


def test_names_are_distinct_and_in_natural_order(tmp_path):
    for name in ("k10.txt", "k2.txt", "k2.csv", "k1.txt"):
        np.savetxt(tmp_path / name, KERNEL)
    assert [name for name, _ in named_kernels(tmp_path)] == ["k1", "k2.csv", "k2.txt", "k10"]


def test_published_kernels_are_read_as_they_are(testdata, capsys):
    for path in [*testdata.glob("kernels/*.npy"), *testdata.glob("captures/*.npy"), testdata / "usrnet_kernels.npy"]:
        published = np.load(path)
        for kernel, expected in zip(read_kernels(path), published.reshape(-1, *published.shape[-2:]), strict=True):
            np.testing.assert_allclose(kernel, expected, rtol=1e-5, atol=1e-30)
            assert centred(kernel, print) is kernel
    assert capsys.readouterr() == ("", "")


def hook(side):
    """A motion path with no symmetry, in the middle of its frame."""
    path = np.zeros((9, 9))
    path[0, :5], path[1:, 5], path[8, 6:] = np.linspace(1, 0.4, 5), 0.3, 0.5
    return np.pad(path, (side // 2 - 4, (side - 1) // 2 - 4))


def spectrum(kernel):
    rows, columns = (np.exp(-1j * np.outer(np.linspace(-3, 3, 31), np.arange(n) - n // 2)) for n in kernel.shape)
    return rows @ kernel @ columns.T / kernel.sum()


def noise(side):
    return np.random.default_rng(0).normal(0, 0.01, (side, side))


@pytest.mark.parametrize(
    ("stored", "error", "said"),
    [
        (1 - hook(15), 1e-9, "inverted"),
        (0.9 - 0.7 * hook(41) + noise(41), 0.08, "inverted"),
        (np.fft.ifftshift(hook(11)), 1e-9, "corner"),
        (np.fft.ifftshift(hook(64)), 1e-9, "corner"),
        (np.fft.ifftshift(hook(300) + noise(300)), 0.05, "corner"),
        (hook(63) + noise(63), 0.04, "noisy background"),
        ((hook(63) + noise(63)).clip(0), 0.06, "noisy background"),
        ((hook(21) + noise(21)).clip(0), 0.06, "noisy background"),
        (hook(512) + noise(512) + 0.2, 0.04, "noisy background"),
        (hook(256), 1e-9, ""),
        (np.roll(hook(600), (-200, 40), (0, 1)), 1e-9, "-200 rows and +40 columns"),
    ],
)
def test_a_picture_of_a_point_gives_its_kernel(stored, error, said, tmp_path, capsys):
    np.save(path := tmp_path / f"{tmp_path.name}.npy", stored)
    assert np.abs(spectrum(*read_kernels(path)) - spectrum(hook(9))).max() < error
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("side", [30, 31])
def test_centring_and_trimming(side):
    kernel = trimmed(centred(np.roll(hook(side), (7, -4), (0, 1)), print))
    assert max(kernel.shape) <= 13
    np.testing.assert_allclose(spectrum(kernel), spectrum(hook(9)), atol=1e-9)


@pytest.mark.parametrize("colour", [0, 1, hook(15)])
def test_a_kernel_in_the_alpha_channel(colour, tmp_path):
    layers = np.dstack([np.ones((15, 15)) * colour] * 3 + [hook(15)])
    cv2.imwrite(str(tmp_path / "k.png"), np.rint(layers * 60000).astype(np.uint16))
    np.testing.assert_allclose(*read_kernels(tmp_path / "k.png"), hook(15) / hook(15).sum())


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_a_z_stack_gives_its_focal_plane_and_another_stack_every_plane(kind, tmp_path):
    planes = np.float32([gaussian_filter(hook(31), abs(z)) for z in range(-1, 4)])
    for axes in ("ZYX", "TYX"):
        tifffile.imwrite(tmp_path / f"{axes}.tif", planes, metadata={"axes": axes}, **{kind: True})
    np.testing.assert_allclose(*read_kernels(tmp_path / "ZYX.tif"), hook(31) / hook(31).sum(), rtol=1e-6)
    assert len(named_kernels(tmp_path / "TYX.tif")) == 5
