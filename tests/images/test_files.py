import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from fire_train.errors import FireTrainError
from fire_train.evaluation.cases import find_cases
from fire_train.images import photos
from fire_train.images.files import encode_png, read_image, read_pixels, write_image
from fire_train.images.finding import find_images

NOISE = np.random.default_rng(0).random((9, 7, 4), dtype=np.float32)
BYTES = (NOISE * 255).astype(np.uint8)


def oracle(path):
    """The pixels by Pillow or tifffile, and by how much a correct reader may differ."""
    image = Image.open(path)
    if image.format == "TIFF" and image.tag_v2[258][0] == 16:
        if image.info["compression"] == "tiff_lzw":  # Pillow un-premultiplies the high byte
            return np.asarray(image.convert("RGBA").convert("RGBa"))[..., :3] / 255, 2 / 255
        return np.atleast_3d(tifffile.imread(path))[..., :3] / 65535, 1e-6
    if image.mode == "I;16":
        return np.atleast_3d(image) / 65535, 1e-6
    deep = ";16" in str(image.tile)  # Pillow keeps the high byte of 16-bit colour
    tolerance = 2.01 / 255 if image.mode == "CMYK" else 1 / 255 if deep else 1e-6
    return np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., :3] / 255, tolerance


def test_every_sample_format_gives_the_right_pixels(testdata):
    paths = [path for path in (testdata / "formats").rglob("*") if path.suffix]
    assert sorted(path for _, path in find_images([str(testdata / "formats")])) == sorted(paths)
    for path in paths:
        pixels, (expected, tolerance) = read_image(path), oracle(path)
        assert (pixels.dtype, pixels.shape) == (np.float32, (*expected.shape[:2], 3)), path
        assert np.abs(pixels - expected).max() <= tolerance, path


def test_16_bit_colour_png_keeps_its_low_bytes(tmp_path):
    stored = (NOISE[..., :3] * 65535).astype(">u2")
    (tmp_path / "a.png").write_bytes(png(7, 9, 16, b"".join(b"\0" + row.tobytes() for row in stored)))
    assert np.array_equal(read_pixels(tmp_path / "a.png"), stored)


def png(width, height, bits, rows):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("bigtiff", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_float_tiff(tmp_path, channels, dtype, bigtiff):
    stored, kind = NOISE[..., :channels], "rgb" if channels > 1 else "minisblack"
    tifffile.imwrite(tmp_path / "a.tif", stored.squeeze().astype(dtype), photometric=kind, bigtiff=bigtiff)
    assert np.array_equal(read_pixels(tmp_path / "a.tif"), stored[..., :3])


@pytest.mark.parametrize("name", ["palette.tif", "palette.bmp", "turned.png", "turned.tif", "turned.webp"])
def test_palettes_and_exif_rotation(tmp_path, name):
    image, exif = Image.fromarray(BYTES[..., :3]), Image.Exif()
    if name.startswith("palette"):
        image.quantize().save(tmp_path / name)
        expected = image.quantize().convert("RGB")
    else:
        exif[274] = 6
        image.save(tmp_path / name, exif=exif, lossless=True)
        expected = np.rot90(image, -1)
    assert np.array_equal(read_pixels(tmp_path / name), expected)


@pytest.mark.filterwarnings("ignore:Truncated File")
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "bmp"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.7])
def test_a_truncated_file_is_refused(tmp_path, suffix, kept):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(FireTrainError, match=f"a.{suffix}.*damaged"):
        read_image(path)


@pytest.mark.parametrize(
    ("pixels", "options", "reason"),
    [
        (np.full((4, 4), np.nan, "f4"), {}, "NaN"),
        (np.full((4, 4), -1, "f4"), {}, "black must be 0"),
        (np.ones((8, 8), "c8"), {}, "complex"),
    ],
)
def test_what_would_give_wrong_pixels_is_refused(tmp_path, pixels, options, reason):
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
    with pytest.raises(FireTrainError, match=reason):
        read_image(tmp_path / "a.tif")


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [12_500, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, monkeypatch, side):
    monkeypatch.setattr(photos.cv2, "imdecode", None)
    (tmp_path / "a.png").write_bytes(png(side, side, 8, b""))
    with pytest.raises(FireTrainError, match="150 megapixels"):
        read_image(tmp_path / "a.png")


def ramps(folder, *peaks):
    """An image for each peak: 16-bit for an integer, else float."""
    paths = [folder / f"{number}.tif" for number in range(len(peaks))]
    for path, peak in zip(paths, peaks, strict=True):
        tifffile.imwrite(path, np.linspace(0, peak, 100).reshape(10, 10).astype("u2" if type(peak) is int else "f4"))
    return paths


@pytest.mark.parametrize(
    ("peaks", "level", "complaint"),
    [
        ((4095, 3000), None, "white_level=4095"),
        ((4095, 3000, 65535), None, "white_level=4095"),
        ((16383,), None, "16383 for 14-bit"),
        ((255.0, 1.0), None, "white_level=255"),
        ((4095, 60000), 4095, "would saturate"),
        ((4095, 1.0), 4095, "one scale"),
        ((65535, 300), None, None),
        ((4095, 3000), 65535, None),
        ((4095, 100, 4000.0), 4095, None),
        ((1.03, 0.8), None, None),
    ],
)
def test_the_white_level_is_judged_over_the_set(tmp_path, peaks, level, complaint):
    if complaint is None:
        find_cases(ramps(tmp_path, *peaks), level)
    else:
        with pytest.raises(FireTrainError, match=complaint):
            find_cases(ramps(tmp_path, *peaks), level)


def test_a_hot_pixel_does_not_hide_12_bit_data(tmp_path):
    pixels = np.full((100, 100), 4000, np.uint16)
    pixels[0, 0] = 65535
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    with pytest.raises(FireTrainError, match="white_level=4095"):
        find_cases([tmp_path / "a.tif"], None)
    assert read_image(tmp_path / "a.tif", 4095).max() == 1


def test_a_white_level_scales_deep_files_and_spares_8_bit_ones(tmp_path):
    Image.fromarray(BYTES).save(tmp_path / "a.png")
    assert np.allclose(read_image(tmp_path / "a.png", 4095), BYTES[..., :3] / 255)
    assert read_image(ramps(tmp_path, 4095)[0], 4095).max() == 1


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("name", "bits"), [("é #1.PNG", 8), ("a.png", 16), ("a.tif", 16), ("a.tif", 32)])
def test_writing_keeps_depth_and_gray(tmp_path, name, bits, channels):
    write_image(tmp_path / name, NOISE[..., :channels], bits)
    stored = read_pixels(tmp_path / name)
    assert (stored.itemsize * 8, stored.shape[2]) == (bits, channels)
    assert np.abs(read_image(tmp_path / name) - NOISE[..., :channels]).max() <= 0.51 / (2**bits - 1)


def test_writing_clips_and_never_drops_bits(tmp_path):
    assert np.asarray(Image.open(io.BytesIO(encode_png(np.array([[[2, 0.5, -1]]]))))).tolist() == [[[255, 128, 0]]]
    with pytest.raises(FireTrainError, match="16 bits"):
        write_image(tmp_path / "a.jpg", NOISE[..., :3], 16)


def test_finding_images(tmp_path):
    wanted = ["A.PNG", "x/été [1].v2.jpg", "x/same.png", "y/same.png"]
    for name in [*wanted, ".DS_Store", "._A.PNG", "Thumbs.db", "__MACOSX/b.png", ".git/c.png", "notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "x/loop").symlink_to(tmp_path)
    assert find_images([str(tmp_path), str(tmp_path / "A.PNG")]) == [(name, tmp_path / name) for name in sorted(wanted)]
    (tmp_path / "x/loop").unlink()
    names = [name for name, _ in find_images([str(tmp_path / "x"), str(tmp_path / "y")])]
    assert names == ["x/same.png", "y/same.png", "été [1].v2.jpg"]


def test_finding_nothing_is_an_error(tmp_path):
    (tmp_path / "a.heic").touch()
    with pytest.raises(FireTrainError, match=r"No images.*a\.heic"):
        find_images([str(tmp_path)])
    with pytest.raises(FireTrainError, match="no file or folder"):
        find_images([str(tmp_path / "gone")])


def test_what_is_passed_over_is_named_and_avif_is_not(tmp_path, capsys):
    Image.fromarray(np.full((8, 8, 3), 100, np.uint8)).save(tmp_path / "a.avif")
    (tmp_path / "b.heic").touch()
    ((_, path),) = find_images([str(tmp_path)])
    assert np.abs(read_image(path) * 255 - 100).max() < 3
    assert "b.heic" in capsys.readouterr().err
