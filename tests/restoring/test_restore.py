import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage
from scipy.io import savemat
from skimage.metrics import peak_signal_noise_ratio
from support import ROOT, finish, picture, refusal, run, start

import fire_train
from fire_train.images.files import read_image, read_pixels, write_image
from fire_train.restoring.targets import holding

KERNEL = np.array(
    [[4, 0, 0, 0, 0, 0, 0, 0], [0, 3, 2, 0, 0, 0, 0, 0], [0, 0, 0, 1, 1, 0, 0, 0], [0, 0, 0, 0, 0, 2, 2, 3]]
)
PLUGIN = """
import torch
from fire_train.config.degradations import DegradationOptions
from fire_train.degradations import Degradation
from fire_train.physics import Physics
from fire_train.registry import DEGRADATIONS

class Options(DegradationOptions):
    name: str = "shading"
    least: float = 0.9

class Dimming(Physics):
    def __init__(self, gain):
        self.gain = gain
    def A(self, x):
        return self.gain * x
    A_adjoint = A

@DEGRADATIONS.register(Options)
class Shading(Degradation):
    def operator(self, x, rng):
        return Dimming(torch.linspace(self.options.least, 1, x.shape[-1]))
"""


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
    [
        (np.uint8, 255, []),
        (np.uint16, 4095, ["white_level=4095"]),
        (np.uint16, 800, []),
        (np.int16, 3000, []),
        (np.float32, 1, []),
        (np.float32, 1e-3, []),
    ],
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
    tifffile.imwrite(tmp_path / "dark.tif", (4095 * picture(0)[..., 0]).astype(np.uint16))
    write_image(tmp_path / "mask.png", np.eye(5))
    for arguments, said in [
        ([source, *words, f"out={source}"], "never overwritten"),
        ([source, *words, f"out={tmp_path / 'link.png'}"], "never overwritten"),
        ([source, *words, f"out={source.parent}"], "would overwrite"),
        ([source.parent, *words, f"out={source.parent}"], "out is inside"),
        ([source, *words, f"out={tmp_path / 'b.jpg'}"], "at 16 bits"),
        ([source, *words, f"problem.kernel={tmp_path / 'stack.npy'}"], "holds 2 kernels"),
        ([tmp_path / "stack.tif", *words, f"out={tmp_path / 'b.png'}"], "with 2 planes"),
        ([source, words[0], "problem=mri"], "fire_train.solve"),
        ([source, words[0], "problem=pixel_mask"], "drawn at random"),
        ([source, words[0], "problem=demosaic"], "no mosaic"),
        ([source, words[0], "problem=denoise", "problem.holes=white"], "belongs to problem.mask"),
        ([tmp_path / "dark.tif", *words, "problem.noise=0.01"], "white_level=4095"),
        ([tmp_path / "absent.png", *words], "no file or folder"),
        ([source, words[0], "problem=motion_blur"], "add problem.kernel="),
        ([source, words[0], "problem=gaussian_blur"], "add problem.sigma="),
        ([source, words[0], "problem=sr2", "problem.sigma=1"], "belongs to problem=gaussian_blur"),
        ([source, words[0], "problem=inpainting", f"problem.mask={tmp_path / 'mask.png'}"], "must match"),
        ([source, *words, "solver.gamma=60"], "diverged"),
    ]:
        assert said in refusal(capsys, "restore", *arguments)
    assert [path.name for path in source.parent.iterdir()] == ["a.png"]


def test_a_stack_comes_back_with_its_axes_and_pixel_size(words, tmp_path):
    truth, blurred = (np.moveaxis(image, 2, 0) * [[[60000]], [[900]], [[0]]] for image in photographed())
    options = {"imagej": True, "resolution": (9.25, 9.25), "metadata": {"axes": "CYX", "unit": "um"}}
    tifffile.imwrite(tmp_path / "a.tif", blurred.round().astype(np.uint16), **options)
    run("restore", tmp_path / "a.tif", *words)
    with tifffile.TiffFile(tmp_path / "a-restored.tif") as file:
        assert (file.series[0].axes, file.pages[0].resolution[0], file.imagej_metadata["unit"]) == ("CYX", 9.25, "um")
        before, after = (np.std(image - truth, (1, 2)) for image in (blurred, file.asarray()))
    assert (after <= 0.6 * before).all()


def test_bars_and_erased_parts_stay_and_do_not_ring(words, tmp_path):
    truth, blurred = photographed()
    layers = np.dstack([blurred, np.ones(blurred.shape[:2])])
    layers[20:30, 20:40] = 0
    stored = np.pad(np.rint(255 * layers).astype(np.uint8), ((6, 6), (0, 0), (0, 0)), constant_values=255)
    Image.fromarray(stored).save(tmp_path / "a.png")
    run("restore", tmp_path / "a.png", *words)
    restored, shown = np.asarray(Image.open(tmp_path / "a-restored.png")), layers[..., 3] > 0
    assert np.array_equal(restored[..., 3], stored[..., 3])
    assert (restored[:6].min(), restored[26:36, 20:40].max()) == (255, 0)
    assert psnr(restored[6:-6, :, :3] / 255, truth, shown) > psnr(blurred, truth, shown) + 5


def test_an_off_centre_kernel_does_not_move_the_picture_unless_it_is_trusted(words, tmp_path):
    truth, blurred = photographed()
    write_image(tmp_path / "a.png", blurred)
    np.save(tmp_path / "off.npy", np.pad(np.pad(KERNEL, ((0, 1), (0, 1))), ((1, 11), (9, 1))))
    words = [*words, f"problem.kernel={tmp_path / 'off.npy'}"]
    run("restore", tmp_path / "a.png", *words)
    run("restore", tmp_path / "a.png", *words, "problem.trust=true", f"out={tmp_path / 'moved.png'}")
    assert psnr(tmp_path / "a-restored.png", truth) > psnr(tmp_path / "moved.png", truth) + 5


def test_a_sharp_picture_is_not_sharpened(words, tmp_path, capsys):
    sharp = read_image(ROOT / "data/photos/astronaut.png")[50:178, 50:178]
    write_image(tmp_path / "a.png", sharp)
    run("restore", tmp_path / "a.png", words[0], "problem=gaussian_blur", "problem.sigma=2")
    assert "contradicts the blur" in capsys.readouterr().err
    assert np.array_equal(read_pixels(tmp_path / "a-restored.png"), read_pixels(tmp_path / "a.png"))


def test_a_kernel_that_fits_roughly_is_undone_gently_whatever_noise_is_typed(tmp_path, capsys):
    truth = read_image(ROOT / "data/photos/astronaut.png")[50:178, 50:178]
    write_image(tmp_path / "a.png", ndimage.convolve(truth, np.eye(9)[..., None] / 9))
    np.save(tmp_path / "k.npy", np.eye(9) + np.eye(9, k=2))
    words = [
        "restore",
        tmp_path / "a.png",
        "problem=blur",
        f"problem.kernel={tmp_path / 'k.npy'}",
        "problem.noise=0.001",
    ]
    run(*words)
    assert "only roughly" in capsys.readouterr().err
    run(*words, "problem.trust=true", f"out={tmp_path / 'trusted.png'}")
    assert psnr(tmp_path / "a-restored.png", truth) > psnr(tmp_path / "trusted.png", truth) + 2


def test_peaks_above_white_survive_and_photon_noise_is_weighted(bundle, tmp_path, capsys):
    truth = np.full((96, 96), 5.0)
    truth[8::23, 8::19] = 30000
    truth = ndimage.gaussian_filter(truth, 1) + 300 * picture(0, 96, 96)[..., 0] ** 4
    counts = np.random.default_rng(0).poisson(ndimage.gaussian_filter(truth, 1.5)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", counts)
    keys = ["problem=gaussian_blur", "problem.sigma=1.5", f"white_level={counts.max()}"]
    run("restore", tmp_path / "a.tif", f"prior={bundle}", *keys)
    restored = tifffile.imread(tmp_path / "a-restored.tif")
    assert "photon noise" in capsys.readouterr().err
    assert restored.max() > 1.5 * counts.max()
    assert restored.sum() == pytest.approx(counts.sum(), rel=0.03)
    assert np.std(restored - truth) < 0.7 * np.std(counts - truth)


def test_a_masks_polarity_follows_from_the_picture(bundle, tmp_path, capsys):
    truth, chance = picture(50), np.random.default_rng(0).random((40, 48, 1))
    words = [tmp_path / "a.png", f"prior={bundle}", "problem=inpainting", f"problem.mask={tmp_path / 'mask.png'}"]
    for number, (lost, white, filler) in enumerate([(0.1, True, chance), (0.6, True, 0), (0.6, False, 0)]):
        write_image(tmp_path / "a.png", np.where(chance < lost, filler, truth))
        write_image(tmp_path / "mask.png", (chance < lost) == white)
        run("restore", *words, f"out={tmp_path / f'{number}.png'}")
        assert psnr(tmp_path / f"{number}.png", truth) > 26
    write_image(tmp_path / "a.png", np.where(chance < 0.6, chance, truth))
    assert "problem.holes=" in refusal(capsys, "restore", *words)
    run("restore", *words, "problem.holes=black")
    assert psnr(tmp_path / "a-restored.png", truth) > 26


@pytest.mark.parametrize(
    ("pattern", "form", "keys"), [("bggr", "gray", []), ("grbg", "gray", ["problem.pattern=grbg"]), ("rggb", "rgb", [])]
)
def test_a_mosaic_becomes_a_colour_image(pattern, form, keys, bundle, tmp_path):
    truth, mosaic = picture(50), np.zeros((40, 48, 3))
    for colour, (row, column) in zip(pattern, np.ndindex(2, 2), strict=True):
        site = np.s_[row::2, column::2, "rgb".index(colour)]
        mosaic[site] = truth[site]
    write_image(tmp_path / "a.tif", mosaic if form == "rgb" else mosaic.sum(2), bits=16)
    run("restore", tmp_path / "a.tif", f"prior={bundle}", "problem=demosaic", *keys)
    assert psnr(tmp_path / "a-restored.tif", truth) > 26


def test_correlated_noise_is_not_taken_for_detail(words, tmp_path):
    truth = read_image(ROOT / "data/photos/astronaut.png")[40:190, 40:190]
    noise = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(truth.shape), (0.8, 0.8, 0))
    blurred = ndimage.convolve(truth, KERNEL[..., None] / KERNEL.sum()) + 0.01 * noise / noise.std()
    write_image(tmp_path / "a.png", blurred[10:-10, 10:-10])
    run("restore", tmp_path / "a.png", *words)
    assert psnr(tmp_path / "a-restored.png", truth[10:-10, 10:-10]) > psnr(blurred, truth) + 4


def test_clipped_lamps_do_not_spoil_the_picture(words, tmp_path):
    scene = picture(50, 96, 96)
    scene[30, 30] = scene[60, 70] = 30
    blurred = ndimage.convolve(scene, KERNEL[..., None] / KERNEL.sum()).clip(0, 1)
    write_image(tmp_path / "a.png", blurred + np.random.default_rng(0).normal(0, 0.005, scene.shape))
    run("restore", tmp_path / "a.png", *words)
    assert psnr(tmp_path / "a-restored.png", scene.clip(0, 1)) > psnr(blurred, scene.clip(0, 1)) + 2


def test_a_blur_that_removes_no_frequency_leaves_detail_alone(bundle, tmp_path, capsys):
    write_image(tmp_path / "a.png", read_image(ROOT / "data/photos/astronaut.png")[50:146, 50:146])
    run("restore", tmp_path / "a.png", f"prior={bundle}", "problem=gaussian_blur", "problem.sigma=0.3")
    assert float(capsys.readouterr().err.partition("the noise is about ")[2].split()[0]) < 0.01


def test_denoising(bundle, tmp_path):
    truth = picture(50, 64, 64)
    write_image(tmp_path / "a.png", truth + np.random.default_rng(0).normal(0, 0.04, truth.shape))
    run("restore", tmp_path / "a.png", f"prior={bundle}", "problem=denoise")
    assert psnr(tmp_path / "a-restored.png", truth) > psnr(tmp_path / "a.png", truth) + 2


def test_a_plug_ins_problem(bundle, tmp_path):
    (tmp_path / "my.py").write_text(PLUGIN)
    truth = picture(50)
    write_image(tmp_path / "a.png", truth * np.linspace(0.4, 1, 48)[:, None], bits=16)
    words = [tmp_path / "a.png", f"prior={bundle}", "problem=shading", "problem.least=0.4"]
    finish(start("--plugin", tmp_path / "my.py", "restore", *words))
    assert psnr(tmp_path / "a-restored.png", truth) > 30


def test_a_bad_file_is_named_and_stops_no_other(words, tmp_path, capsys):
    for name in ("a.png", "c.png"):
        write_image(tmp_path / "in" / name, photographed(32, 32)[1])
    (tmp_path / "in/b.png").write_bytes((tmp_path / "in/a.png").read_bytes()[:200])
    message = refusal(capsys, "restore", tmp_path / "in", *words)
    assert "b.png: it is cut short" in message
    assert "2 of 3 images are restored" in message
    assert sorted(path.name for path in (tmp_path / "in-restored").iterdir()) == [".restored", "a.png", "c.png"]


def test_two_jobs_never_share_a_result(words, tmp_path, capsys):
    write_image(source := tmp_path / "in/a.png", photographed(32, 32)[1])
    out = tmp_path / "out"
    with holding(out, out / ".restored/lock"):
        assert "Another job" in refusal(capsys, "restore", source.parent, *words, f"out={out}")
    with holding(out / "a.png"):
        for each in (source, source.parent):
            assert "Another job" in refusal(capsys, "restore", each, *words, f"out={out}")
    assert [path.name for path in out.iterdir()] == [".restored"]


def test_the_networks_are_accelerated_for_all_their_calls(words, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("fire_train.restoring.planes.accelerate", lambda *_, calls, training: asked.append(calls))
    tifffile.imwrite(tmp_path / "a.tif", np.float32([photographed(32, 32)[1]] * 2), photometric="rgb")
    run("restore", tmp_path / "a.tif", *words, "solver.iterations=3")
    assert asked == [3, 6]


@pytest.mark.cuda
def test_a_gpu_restores_as_a_cpu_does(words, tmp_path):
    write_image(tmp_path / "a.png", photographed()[1])
    for device in ("cpu", "cuda"):
        run("restore", tmp_path / "a.png", *words, f"accelerator={device}", f"out={tmp_path / device}.png")
    assert psnr(tmp_path / "cuda.png", read_image(tmp_path / "cpu.png")) > 50
