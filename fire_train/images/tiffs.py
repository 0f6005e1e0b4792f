"""TIFF files, page by page. A result has its source's pages and descriptions, so ImageJ and OME find the same axes."""

import json
import logging
import re
import struct
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

import cv2
import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC, RESUNIT, TiffPage

from fire_train.images.planes import ORIENTATION, BadImage, ImageFile, Plane, as_type, check_area, upright

# Names, authors, dates and positions; XMP, IPTC and ImageJ's own. Other tags may point into the file, and are dropped.
KEPT_TAGS = (269, 271, 272, 285, 286, 287, 297, 306, 315, 316, 700, 33432, 33723, 42112, 42113, 50838, 50839)
MAP_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)  # GeoTIFF's, which hold for one size of pixel
ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)

logging.getLogger("tifffile").setLevel(logging.CRITICAL)


class _Place(NamedTuple):
    """Where a plane is stored."""

    page: TiffPage
    frame: int  # a file may store many frames behind one page's header
    depth: int
    samples: slice
    alpha: int | None


class Tiff(ImageFile):
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.tiff = file, tifffile.TiffFile(file, name="image.tif")
        pages = [page.aspage() for page in self.tiff.pages]
        self._check_end()
        frames = 1
        if len(pages) == 1 or self.tiff.is_imagej:
            series = self.tiff.series[0]
            frames = series.size // pages[0].size if series.is_truncated else 1
            self.axes = series.axes.replace("YX", "")
        elif self.tiff.is_shaped or (self.tiff.is_ome and "FileName" not in pages[0].description):
            self.axes = self.tiff.series[0].axes.replace("YX", "")
        pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
        for page in pages:
            check_area(page.imagelength * page.imagewidth)
            if page.dtype is None or page.dtype.kind == "c":
                raise BadImage("its values are complex or of an unknown type")
        self.nbytes = frames * sum(page.nbytes for page in pages)
        self.places = [
            _Place(page, frame, depth, *samples)
            for page in pages
            for frame in range(frames)
            for depth in range(page.imagedepth)
            for samples in self._samples(page)
        ]
        self.count = len(self.places)
        self._last: tuple[Any, np.ndarray] = (None, np.empty(0))

    def pixels(self, number: int) -> np.ndarray:
        place = self.places[number]
        return self._negative(place.page, self._read(place, place.samples))

    def alpha(self, number: int) -> np.ndarray | None:
        place = self.places[number]
        return None if place.alpha is None else self._read(place, place.alpha)

    def metadata(self) -> dict[str, Any]:
        page = self.places[0].page
        dpi = page.get_resolution(RESUNIT.INCH) if page.resolutionunit != RESUNIT.NONE else None
        kept = {"icc_profile": self._profile(page), "dpi": dpi if dpi != (1, 1) else None}
        return {key: value for key, value in kept.items() if value}

    def write(self, path: Path, planes: Iterable[Plane], factor: int) -> None:
        """This file with other planes, which are `factor` times as wide and high. It is not compressed."""
        big = self.tiff.is_bigtiff or self.nbytes * factor**2 > 2**31
        with tifffile.TiffWriter(path, bigtiff=big, byteorder=self.tiff.byteorder, ome=False, shaped=False) as writer:
            placed = zip(self.places, planes, strict=True)
            for (_, frame), pairs in groupby(placed, lambda pair: (pair[0].page.index, pair[0].frame)):
                page, first = (group := list(pairs))[0][0].page, group[0][1].pixels
                # Otherwise the page becomes plain RGB, as a palette or a Bayer mosaic does.
                alike = self._is_direct(page) and (first.shape[2] == 1 or page.samplesperpixel > 1)
                # ImageJ and tifffile read a stack of their own in one piece, whatever its later pages say.
                joined = self.tiff.is_imagej or (self.tiff.is_shaped and bool(frame or not page.description))
                writer.write(self._assemble(group, alike), contiguous=joined, **self._options(page, factor, alike))

    def _check_end(self) -> None:
        """tifffile takes a page that lies past the end of the file for the last."""
        handle, form = self.tiff.filehandle, self.tiff.tiff
        handle.seek(self.tiff.pages.next_page_offset or 0)
        if struct.unpack(form.offsetformat, handle.read(form.offsetsize))[0] >= handle.size:
            raise BadImage("it is cut short or damaged")

    def _is_direct(self, page: TiffPage) -> bool:
        """Whether the values are amounts of light. ImageJ's palettes only say how to display those."""
        kinds = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
        return page.photometric in kinds or (page.photometric == PHOTOMETRIC.PALETTE and self.tiff.is_imagej)

    def _samples(self, page: TiffPage) -> list[tuple[slice, int | None]]:
        """For each of a page's planes, its samples and its alpha. Those beside the colours are channels."""
        if not self._is_direct(page):
            return [(slice(0, 3), None)]
        colours, count = 3 if page.photometric == PHOTOMETRIC.RGB else 1, page.samplesperpixel
        extras = enumerate(page.extrasamples, count - len(page.extrasamples))
        alpha = next((n for n, kind in extras if kind in ALPHAS), None)
        return [(slice(0, colours), alpha), *((slice(n, n + 1), None) for n in range(colours, count) if n != alpha)]

    def _read(self, place: _Place, samples: slice | int) -> np.ndarray:
        page = place.page
        if self._last[0] != (key := (page.index, place.frame)):
            self._last = key, self._decode(page, place.frame)
        values = self._last[1][place.depth, ..., samples]
        if not self._is_direct(page):
            return np.ascontiguousarray(values)
        values = upright(values, page.tags.valueof(ORIENTATION, 1))
        if page.bitspersample < 8:
            values = values * np.uint8(255 // (2**page.bitspersample - 1))
        elif values.dtype == np.uint16:
            values = values << (16 - page.bitspersample)
        elif values.dtype != np.uint8:
            values = values.astype(np.float32)
        return np.ascontiguousarray(values)

    def _decode(self, page: TiffPage, frame: int) -> np.ndarray:
        """(depth, H, W, samples). OpenCV turns palettes, CMYK and other colour spaces into upright RGB."""
        if not self._is_direct(page):
            self.file.seek(0)
            data = np.frombuffer(self.file.read(), np.uint8)
            (bgr,) = cv2.imdecodemulti(data, cv2.IMREAD_COLOR, None, (page.index, page.index + 1))[1]
            return bgr[None, ..., ::-1]
        if frame:
            self.tiff.filehandle.seek(page.dataoffsets[0] + frame * page.nbytes)
            stored = self.tiff.filehandle.read_array(f"{self.tiff.byteorder}{np.dtype(page.dtype).char}", page.size)
        else:
            stored = page.asarray(maxworkers=1)
        return np.moveaxis(stored.reshape(page.shaped), 0, -1).reshape(*page.shaped[1:4], -1)

    def _negative(self, page: TiffPage, pixels: np.ndarray) -> np.ndarray:
        return ~pixels if page.photometric == PHOTOMETRIC.MINISWHITE and pixels.dtype.kind == "u" else pixels

    def _assemble(self, pairs: list[tuple[_Place, Plane]], alike: bool) -> np.ndarray:
        page, first = pairs[0][0].page, pairs[0][1].pixels
        dtype = np.dtype(page.dtype) if first.dtype.kind == "f" else first.dtype
        stored = np.empty((page.imagedepth, *first.shape[:2], page.samplesperpixel if alike else 3), dtype)
        for place, (pixels, alpha) in pairs:
            if not alike:
                stored[place.depth] = as_type(pixels, dtype)
                continue
            if stored[..., place.samples].shape[3] != pixels.shape[2]:
                raise BadImage("its channels share one page, so none can become a colour image")
            stored[place.depth, ..., place.samples] = as_type(self._negative(page, pixels), dtype)
            if place.alpha is not None and alpha is not None:
                stored[place.depth, ..., place.alpha] = as_type(alpha, dtype)
        stored = stored if page.imagedepth > 1 else stored[0]
        if stored.shape[-1] == 1:
            return stored[..., 0]
        return np.moveaxis(stored, -1, 0) if alike and page.shaped[0] > 1 else stored

    def _profile(self, page: TiffPage) -> bytes | None:
        return page.iccprofile if page.photometric not in (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.CIELAB) else None

    def _options(self, page: TiffPage, factor: int, alike: bool) -> dict[str, Any]:
        turned = page.tags.valueof(ORIENTATION, 1) > 4
        codes = KEPT_TAGS + MAP_TAGS * (factor == 1)
        options: dict[str, Any] = {
            "photometric": page.photometric if alike else "rgb",
            "volumetric": page.imagedepth > 1,
            "description": _description(page, factor, same_layout=alike and not turned) or None,
            "software": page.software or False,
            "iccprofile": self._profile(page),
            "extratags": [(*tag.astuple()[:4], self.tiff.is_imagej) for tag in page.tags if tag.code in codes],
            "metadata": None,
        }
        if alike:
            options["colormap"] = page.colormap
        if alike and page.samplesperpixel > 1:
            options |= {"planarconfig": page.planarconfig, "extrasamples": page.extrasamples or None}
        if (across := page.tags.valueof("XResolution")) and (down := page.tags.valueof("YResolution")):
            resolution = [factor * count / max(length, 1) for count, length in (across, down)]
            options |= {"resolution": resolution[:: -1 if turned else 1], "resolutionunit": page.resolutionunit}
        return options


def _description(page: TiffPage, factor: int, same_layout: bool) -> bytes:
    """With the new size, where OME or tifffile has noted the old one."""
    text = page.description
    if not same_layout and (page.is_ome or page.is_shaped or page.is_imagej):
        return b""
    if page.is_ome and factor > 1:
        text = re.sub(r'(?<=\sSize[XY]=")\d+', lambda size: str(int(size[0]) * factor), text)
        text = re.sub(r'(?<=\sPhysicalSize[XY]=")[^"]+', lambda size: str(float(size[0]) / factor), text)
    elif page.is_shaped and text.startswith("{"):
        notes = json.loads(text)
        notes.pop("truncated", None)
        shape = notes["shape"]
        sides = [page.imagelength, page.imagewidth]
        at = max((n for n in range(len(shape)) if shape[n : n + 2] == sides), default=None)
        if at is None:
            return b""
        shape[at : at + 2] = [factor * side for side in sides]
        text = json.dumps(notes)
    return text.encode()
