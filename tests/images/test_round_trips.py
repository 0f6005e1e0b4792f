import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from fire_train.errors import FireTrainError
from fire_train.images.files import open_image, planes_of, read_pixels, write_like
from fire_train.images.finding import read_plane, survey
from fire_train.images.planes import Plane

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
GRAY, MICRONS = {"photometric": "minisblack"}, {"resolution": (9.25, 4.5)}


def values(shape, dtype="u2"):
    return (np.random.default_rng(0).random(shape) * (60000 if dtype == "u2" else 120)).astype("f4").astype(dtype)


def copy(source, target, factor=1):
    """The planes that were read."""

    def enlarged(array):
        return None if array is None else array.repeat(factor, 0).repeat(factor, 1)

    with open_image(source) as image:
        planes = list(planes_of(image))
        write_like(image, target, (Plane(*map(enlarged, plane)) for plane in planes), factor)
    return planes


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize(
    ("shape", "dtype", "count", "options"),
    [
        ((9, 7, 2), "u2", 2, {**GRAY, "planarconfig": "contig"}),
        ((9, 7, 5), "f4", 5, {**GRAY, "planarconfig": "contig", "compression": "zlib"}),
        ((2, 9, 7), "u1", 2, {**GRAY, "planarconfig": "separate"}),
        ((3, 9, 7), "u2", 1, {"photometric": "rgb", "planarconfig": "separate", "iccprofile": PROFILE}),
        ((2, 9, 7, 4), "u1", 2, {"photometric": "rgb", "compression": "lzw"}),
        ((2, 5, 9, 7), "i2", 10, {**GRAY, "byteorder": ">", "metadata": {"axes": "TZYX"}}),
        ((5, 9, 7), "f8", 5, {"truncate": True}),
        ((5, 9, 7), "f2", 5, {"volumetric": True}),
        ((9, 7), "u4", 1, {"bigtiff": True, "description": "a note", "metadata": None}),
        ((9, 7), "u2", 1, {"photometric": "miniswhite"}),
        ((2, 3, 2, 9, 7), "u2", 12, {"imagej": True, **MICRONS, "metadata": {"axes": "TZCYX", "unit": "um"}}),
        ((5, 9, 7), "f4", 5, {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX", "Labels": list("abcde")}}),
        ((5, 9, 7), "u1", 5, {"imagej": True, "colormap": values((3, 256)), "metadata": {"axes": "TYX"}}),
        ((2, 5, 9, 7), "u2", 10, {"ome": True, "metadata": {"axes": "CZYX", "PhysicalSizeX": 0.5}}),
    ],
)
def test_a_tiff_comes_back_as_it_went_in(shape, dtype, count, options, factor, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", stored := values(shape, dtype), **options)
    planes = copy(tmp_path / "a.tif", tmp_path / "b.tif", factor)
    assert [plane.pixels.shape[:2] for plane in planes] == [(9, 7)] * count
    with tifffile.TiffFile(tmp_path / "a.tif") as before, tifffile.TiffFile(tmp_path / "b.tif") as after:
        (old,), (new,) = before.series, after.series
        assert (new.kind, new.axes, new.dtype) == (old.kind, old.axes, old.dtype)
        assert np.array_equal(new.asarray(), stored.repeat(factor, shape.index(9)).repeat(factor, shape.index(7)))
        assert after.imagej_metadata == before.imagej_metadata
        assert after.pages[0].resolution == tuple(factor * dots for dots in before.pages[0].resolution)
        for key in ("photometric", "extrasamples", "iccprofile", "resolutionunit", "colormap"):
            assert np.array_equal(getattr(after.pages[0], key), getattr(before.pages[0], key)), key
        assert not before.is_imagej or new.dataoffset
        assert not before.is_ome or f'PhysicalSizeX="{0.5 / factor}"' in after.ome_metadata


def test_pages_that_differ_keep_their_order_and_thumbnails_are_no_planes(tmp_path):
    pages = [values((9, 7)), values((5, 6, 3), "u1"), values((9, 7))[::-1]]
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for number, page in enumerate(pages):
            writer.write(page, description=f"page {number}", metadata=None)
        writer.write(values((3, 2)), subfiletype=1, metadata=None)
    copy(tmp_path / "a.tif", tmp_path / "b.tif")
    with tifffile.TiffFile(tmp_path / "b.tif") as after:
        assert [page.description for page in after.pages] == ["page 0", "page 1", "page 2"]
        assert all(np.array_equal(new.asarray(), old) for new, old in zip(after.pages, pages, strict=True))


def test_black_is_lowest_and_white_is_highest(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", values((9, 7)), photometric="miniswhite")
    assert np.array_equal(read_pixels(tmp_path / "a.tif")[..., 0], 65535 - values((9, 7)))
    Image.fromarray(np.eye(4, dtype=bool)).save(tmp_path / "b.tif", compression="group4")
    assert np.array_equal(read_pixels(tmp_path / "b.tif")[..., 0], 255 * np.eye(4))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_pixels_and_alpha_are_turned_upright_once(orientation, suffix, tmp_path):
    image = Image.fromarray(values((9, 7, 4), "u1"))
    image.getexif()[274] = orientation
    image.save(tmp_path / f"a.{suffix}", exif=image.getexif())
    copy(tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}")
    with Image.open(tmp_path / f"b.{suffix}") as after:
        assert np.array_equal(ImageOps.exif_transpose(after), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("imagej", [False, True])
def test_a_stack_that_is_cut_short_is_refused(imagej, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", values((6, 20, 20)), imagej=imagej)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(FireTrainError, match="cut short"):
        read_pixels(path)


@pytest.mark.parametrize(("source", "target"), [("a.png", "b.png"), ("a.jpg", "b.png"), ("a.jpg", "b.jpg")])
def test_a_photo_keeps_its_profile_exif_and_pixel_size(source, target, tmp_path):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x8298], exif[0x8769] = "Mine", {0x8827: 400}
    text.add_text("Author", "Zoë")
    options = {"icc_profile": PROFILE, "exif": exif, "dpi": (300, 300), "pnginfo": text}
    Image.fromarray(values((9, 7, 3), "u1")).save(tmp_path / source, **options)
    copy(tmp_path / source, tmp_path / target, 2)
    with Image.open(tmp_path / target) as after:
        assert (after.info["icc_profile"], after.getexif()[0x8298]) == (PROFILE, "Mine")
        assert after.getexif().get_ifd(0x8769)[0x8827] == 400
        assert after.info["dpi"] == pytest.approx((600, 600), abs=0.1)
        assert source != "a.png" or after.text == {"Author": "Zoë"}


@pytest.mark.parametrize("samples", [1, 2, 3, 4])
def test_a_16_bit_png_keeps_its_alpha_and_profile(samples, tmp_path):
    stored = values((9, 7, samples))
    options = {"extrasamples": ["unassalpha"] * (1 - samples % 2), "photometric": "rgb" if samples > 2 else None}
    tifffile.imwrite(tmp_path / "a.tif", stored.squeeze(), iccprofile=PROFILE, **options)
    copy(tmp_path / "a.tif", tmp_path / "b.png")
    copy(tmp_path / "b.png", tmp_path / "c.png")
    assert np.array_equal(imagecodecs.imread(tmp_path / "c.png"), stored.squeeze())
    with Image.open(tmp_path / "c.png") as after:
        assert after.info["icc_profile"] == PROFILE


def test_every_sample_format_survives_a_copy(testdata, tmp_path):
    for path in (testdata / "formats").rglob("*.*"):
        target = tmp_path / ("a.tif" if "tif" in path.suffix else "a.png")
        for old, new in zip(copy(path, target), copy(target, tmp_path / "b.tif"), strict=True):
            assert all(map(np.array_equal, old, new)), path


def test_a_survey_gives_every_plane(tmp_path):
    tifffile.imwrite(tmp_path / "a 1.tif", stored := values((10, 9, 7)))
    tifffile.imwrite(tmp_path / "b 2.tif", stored[3])
    found = list(survey([tmp_path], None))
    assert [name for name, _, _ in found[-3:]] == ["a 1.tif plane 09", "a 1.tif plane 10", "b 2.tif"]
    for (name, path, pixels), expected in zip(found, [*stored, stored[3]], strict=True):
        assert np.array_equal(pixels[..., 0], expected)
        assert np.array_equal(read_plane(path, name), pixels)
