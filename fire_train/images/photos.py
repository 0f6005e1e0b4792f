"""Files of one picture, such as PNG and JPEG. Pillow knows their metadata, and OpenCV keeps all 16 bits of colour."""

import io
import struct
import warnings
from typing import IO, Any

import cv2
import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from fire_train.images.planes import MAX_PIXELS, ORIENTATION, BadImage, ImageFile, Plane, check_area, upright

PNG_HEADER_BYTES = 33
SAVING: dict[str, dict[str, Any]] = {
    "PNG": {"compress_level": 3},
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True},
}

cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is our limit
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # it parses EXIF, which is often a little damaged


class Photo(ImageFile):
    count = 1

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        try:
            self.image = image = Image.open(file)
        except Image.DecompressionBombError:
            check_area(MAX_PIXELS + 1)
        check_area(image.width * image.height)
        self.gray = image.mode[0] in "1LIF" or "LA;16" in str(image.tile)
        self.deep = (image.format == "PNG" and ";16" in str(image.tile)) or image.mode[0] == "I"
        self.nbytes = image.width * image.height * (1 if self.gray else 3) * (2 if self.deep else 1)
        self.animated = image.format != "MPO" and getattr(image, "is_animated", False)  # a camera's JPEG and preview

    def pixels(self, number: int) -> np.ndarray:
        # OpenCV needs ANYCOLOR to keep gray as it is, but it then turns some palettes gray.
        pixels = self._decode(cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | (cv2.IMREAD_ANYCOLOR if self.gray else 0))
        if self.gray or pixels.shape[2] < 3:
            return np.ascontiguousarray(pixels[..., :1])
        return cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGB)

    def alpha(self, number: int) -> np.ndarray | None:
        if not self.image.has_transparency_data:
            return None
        if not self.deep:
            return np.asarray(ImageOps.exif_transpose(self.image).convert("RGBA").getchannel("A"))
        stored = upright(self._decode(cv2.IMREAD_UNCHANGED), self.image.getexif().get(ORIENTATION, 1))
        return stored[..., 3] if stored.shape[2] == 4 else None

    def metadata(self) -> dict[str, Any]:
        image = ImageOps.exif_transpose(self.image)  # which takes the orientation out of EXIF and XMP
        kept = {key: image.info[key] for key in ("icc_profile", "dpi", "xmp", "exif") if image.info.get(key)}
        if image.mode == "CMYK":  # the pixels have become RGB
            kept.pop("icc_profile", None)
        chunks = PngImagePlugin.PngInfo()
        texts = {key: image.info[key] for key in getattr(self.image, "text", {}) if key in image.info}
        for key, text in ({"XML:com.adobe.xmp": kept["xmp"], **texts} if "xmp" in kept else texts).items():
            chunks.add_itxt(key, text)
        for key, name in (("gamma", b"gAMA"), ("chromaticity", b"cHRM")):
            if key in image.info:
                chunks.add(name, np.rint(np.multiply(image.info[key], 100_000)).astype(">u4").tobytes())
        if "srgb" in image.info:
            chunks.add(b"sRGB", struct.pack("B", image.info["srgb"]))
        return {**kept, "pnginfo": chunks}

    def _decode(self, flags: int) -> np.ndarray:
        self.file.seek(0)
        if (pixels := cv2.imdecode(np.frombuffer(self.file.read(), np.uint8), flags)) is None:
            raise BadImage("it is cut short, damaged or in an unsupported encoding")
        return np.atleast_3d(pixels)


def encode_photo(plane: Plane, suffix: str, metadata: dict[str, Any]) -> bytes:
    """In the format of `suffix`, which must be able to hold the plane's type and alpha."""
    stored = plane.pixels if plane.alpha is None else np.dstack([plane.pixels, plane.alpha])
    samples, file = stored.shape[2], io.BytesIO()
    stored = np.ascontiguousarray(stored[..., 0] if samples == 1 else stored)
    kind = Image.registered_extensions()[suffix]
    if stored.itemsize == 1:
        Image.fromarray(stored).save(file, kind, **SAVING.get(kind, {}), **metadata)
    elif kind == "PNG":  # Pillow has no 16-bit colour, so it writes only the chunks that go before the pixels
        from imagecodecs import png_encode

        Image.new("L", (1, 1)).save(file, kind, **metadata)
        png, blank = bytes(png_encode(stored, level=3)), file.getvalue()
        return png[:PNG_HEADER_BYTES] + blank[PNG_HEADER_BYTES : blank.rindex(b"IDAT") - 4] + png[PNG_HEADER_BYTES:]
    else:
        import tifffile

        tifffile.imwrite(
            file,
            stored,
            photometric="rgb" if samples > 2 else "minisblack",
            planarconfig="contig" if samples > 1 else None,
            extrasamples=None if plane.alpha is None else ["unassalpha"],
            iccprofile=metadata.get("icc_profile"),
            resolution=metadata.get("dpi"),
            metadata=None,
        )
    return file.getvalue()
