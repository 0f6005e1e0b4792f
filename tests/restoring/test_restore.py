import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage
from scipy.io import savemat
from skimage.metrics import peak_signal_noise_ratio
from support import finish, picture, refusal, run, start

import fire_train
from fire_train.images.files import read_image, read_pixels, write_image

KERNEL = np.array(
    [[4, 0, 0, 0, 0, 0, 0, 0], [0, 3, 2, 0, 0, 0, 0, 0], [0, 0, 0, 1, 1, 0, 0, 0], [0, 0, 0, 0, 0, 2, 2, 3]]
)


@pytest.fixture(scope="module")
def bundle(learnt, photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned") / "a.safetensors"
    fire_train.tune(prior=learnt, images=photos, trials=10, crops=4, crop_size=32, solver={"iterations": 8}, out=out)
    return out


@pytest.fixture
def words(bundle, tmp_path):
    np.save(tmp_path / "psf.npy", KERNEL)
    return [f"prior={bundle}", "problem=motion_blur", f"problem.kernel={tmp_path / 'psf.npy'}", "precision=fp32"]


def photographed(height=64, width=72, noise=0.005, mode="reflect"):
    """A scene and its blurred photo. The frame is cut from a larger scene, unless the blur is to wrap around."""
    scene = picture(50, height + 24, width + 24)
    frame = np.s_[:] if mode == "wrap" else np.s_[12:-12, 12:-12]
    blurred = ndimage.convolve(scene, KERNEL[..., None] / KERNEL.sum(), mode=mode)[frame]
    return scene[frame], blurred + noise * np.random.default_rng(0).standard_normal(blurred.shape)


def psnr(image, truth, where=np.s_[:]):
    image = image if isinstance(image, np.ndarray) else read_image(image)
    return peak_signal_noise_ratio(truth[where].astype(float), image[where].astype(float), data_range=1)


def test_a_blur_that_does_not_wrap_is_undone_up_to_the_edges(words, tmp_path):
    truth, blurred = photographed()
    write_image(source := tmp_path / "photo.png", blurred)
    before = source.read_bytes()
    run("restore", source, *words)
    run("restore", source, *words, "problem.boundary=circular", f"out={tmp_path / 'wrapped.png'}")
    edges = np.ones(truth.shape[:2], bool)
    edges[4:-4, 4:-4] = False
    assert (
        psnr(tmp_path / "photo-restored.png", truth)
        > max(psnr(source, truth), psnr(tmp_path / "wrapped.png", truth)) + 5
    )
    assert psnr(tmp_path / "photo-restored.png", truth, edges) > psnr(source, truth, edges) + 3
    assert source.read_bytes() == before


def test_a_simulated_blur_may_wrap(words, tmp_path):
    truth, blurred = photographed(mode="wrap")
    write_image(tmp_path / "a.png", blurred)
    run("restore", tmp_path / "a.png", *words, "problem.boundary=circular")
    assert psnr(tmp_path / "a-restored.png", truth) > psnr(blurred, truth) + 5


def test_every_form_of_a_kernel_gives_the_same_image(words, tmp_path):
    write_image(tmp_path / "a.png", photographed()[1])
    savemat(tmp_path / "k.mat", {"psf": KERNEL * 0.37})
    np.savetxt(tmp_path / "k.txt", KERNEL, "%d")
    Image.fromarray((KERNEL * 60).astype(np.uint8)).save(tmp_path / "k.png")
    run("restore", tmp_path / "a.png", *words)
    for form in ("mat", "txt", "png"):
        out = tmp_path / f"{form}.png"
        run("restore", tmp_path / "a.png", *words, f"problem.kernel={tmp_path / f'k.{form}'}", f"out={out}")
        assert np.abs(read_image(out) - read_image(tmp_path / "a-restored.png")).max() <= 1.01 / 255


@pytest.mark.parametrize(
    ("kind", "white", "keys"),
    [(np.uint8, 255, []), (np.uint16, 65535, []), (np.uint16, 4095, ["white_level=4095"]), (np.float32, 1, [])],
)
@pytest.mark.parametrize("gray", [True, False])
def test_depth_scale_and_gray_are_kept(kind, white, keys, gray, words, tmp_path):
    truth, blurred = (image[..., 0] if gray else image for image in photographed())
    tifffile.imwrite(
        tmp_path / "a.tif", (blurred * white + 0.5 * (white > 1)).astype(kind), photometric=None if gray else "rgb"
    )
    run("restore", tmp_path / "a.tif", *words, *keys)
    restored = tifffile.imread(tmp_path / "a-restored.tif")
    assert (restored.dtype, restored.shape) == (kind, truth.shape)
    assert psnr(restored / white, truth) > psnr(blurred, truth) + 4


def test_a_jpeg_is_not_taken_to_be_free_of_noise(words, tmp_path):
    truth, blurred = photographed()
    Image.fromarray(np.rint(blurred * 255).astype(np.uint8)).save(tmp_path / "a.jpg", quality=80, subsampling=0)
    run("restore", tmp_path / "a.jpg", *words)
    run("restore", tmp_path / "a.jpg", *words, "problem.noise=0.003", f"out={tmp_path / 'trusting.png'}")
    assert psnr(tmp_path / "a-restored.png", truth) > psnr(tmp_path / "trusting.png", truth) + 0.5


@pytest.mark.parametrize("factor", [3, 4])
def test_enlarging_undoes_pillows_reduction_without_a_shift(factor, bundle, tmp_path):
    truth = picture(50, 60, 72)
    small = Image.fromarray(np.rint(truth * 255).astype(np.uint8)).resize((72 // factor, 60 // factor))
    small.save(tmp_path / "a.png")
    run("restore", tmp_path / "a.png", f"prior={bundle}", f"problem=sr{factor}", "problem.noise=0.003")
    assert psnr(tmp_path / "a-restored.png", truth) > psnr(np.asarray(small.resize((72, 60))) / 255, truth) + 1


def test_a_width_and_a_mask(bundle, tmp_path):
    truth = picture(50, 64, 64)
    write_image(tmp_path / "soft.png", ndimage.gaussian_filter(truth, (1.5, 1.5, 0)))
    run("restore", tmp_path / "soft.png", f"prior={bundle}", "problem=gaussian_blur", "problem.sigma=1.5")
    assert psnr(tmp_path / "soft-restored.png", truth) > psnr(tmp_path / "soft.png", truth) + 3
    good = np.random.default_rng(0).random((64, 64, 1)) > 0.3
    write_image(tmp_path / "mask.png", good)
    for name, hole in (("black", 0), ("white", 1)):
        write_image(tmp_path / f"{name}.png", np.where(good, truth, hole))
        run(
            "restore",
            tmp_path / f"{name}.png",
            f"prior={bundle}",
            "problem=inpainting",
            f"problem.mask={tmp_path / 'mask.png'}",
        )
    assert psnr(tmp_path / "black-restored.png", truth) > 30
    assert np.array_equal(read_pixels(tmp_path / "black-restored.png"), read_pixels(tmp_path / "white-restored.png"))


@pytest.mark.parametrize("problem", ["motion_blur", "sr2"])
def test_tiles_give_what_the_whole_does(problem, words, tmp_path):
    truth, measured = photographed(200, 300)
    if problem == "sr2":
        words, measured = [words[0], "problem=sr2"], cv2.resize(truth, (150, 100), interpolation=cv2.INTER_AREA)
    write_image(tmp_path / "a.png", measured)
    run("restore", tmp_path / "a.png", *words)
    run("restore", tmp_path / "a.png", *words, "tile=128", f"out={tmp_path / 'tiled.png'}")
    assert psnr(tmp_path / "tiled.png", truth) == pytest.approx(psnr(tmp_path / "a-restored.png", truth), abs=0.1)


def test_a_folder_goes_on_where_it_stopped_and_never_mixes_settings(words, tmp_path, capsys):
    for name in ("a.png", "a.jpg", "sub/b.bmp"):
        write_image(tmp_path / "in" / name, photographed(32, 32)[1])
    finish(start("restore", tmp_path / "in", *words, "devices=2"))
    out = tmp_path / "in-restored"
    made = {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*.png")}
    assert made.keys() == {"a.png", "a.jpg.png", "sub/b.png"}
    (out / "sub/b.png").unlink()
    run("restore", tmp_path / "in", *words)
    assert "2 of 3 images are restored already" in capsys.readouterr().err
    assert np.abs(read_image(out / "sub/b.png") - read_image(out / "a.png")).max() <= 1.01 / 255
    assert "would overwrite" in refusal(capsys, "restore", tmp_path / "in", *words, "solver.lam=3")
    assert (out / "a.png").read_bytes() == made["a.png"]


def test_mistakes_are_refused_before_any_work(words, tmp_path, capsys):
    write_image(source := tmp_path / "in/a.png", photographed()[1], bits=16)
    (tmp_path / "link.png").symlink_to(source)
    np.save(tmp_path / "stack.npy", np.ones((2, 3, 3)))
    tifffile.imwrite(tmp_path / "stack.tif", np.ones((2, 16, 16), np.uint8))
    write_image(tmp_path / "mask.png", np.eye(5))
    for arguments, said in [
        ([source, *words, f"out={source}"], "never overwritten"),
        ([source, *words, f"out={tmp_path / 'link.png'}"], "never overwritten"),
        ([source, *words, f"out={source.parent}"], "would overwrite"),
        ([source.parent, *words, f"out={source.parent}"], "out is inside"),
        ([source, *words, f"out={tmp_path / 'b.jpg'}"], "at 16 bits"),
        ([source, *words, f"problem.kernel={tmp_path / 'stack.npy'}"], "holds 2 kernels"),
        ([tmp_path / "stack.tif", *words], "a stack of 2"),
        ([tmp_path / "absent.png", *words], "no file or folder"),
        ([source, words[0], "problem=motion_blur"], "add problem.kernel="),
        ([source, words[0], "problem=gaussian_blur"], "add problem.sigma="),
        ([source, words[0], "problem=sr2", "problem.sigma=1"], "belongs to problem=gaussian_blur"),
        ([source, words[0], "problem=inpainting", f"problem.mask={tmp_path / 'mask.png'}"], "must match"),
        ([source, *words, "solver.gamma=60"], "diverged"),
    ]:
        assert said in refusal(capsys, "restore", *arguments)
    assert [path.name for path in source.parent.iterdir()] == ["a.png"]


@pytest.mark.cuda
def test_a_gpu_restores_as_a_cpu_does(words, tmp_path):
    write_image(tmp_path / "a.png", photographed()[1])
    for device in ("cpu", "cuda"):
        run("restore", tmp_path / "a.png", *words, f"accelerator={device}", f"out={tmp_path / device}.png")
    assert psnr(tmp_path / "cuda.png", read_image(tmp_path / "cpu.png")) > 50
