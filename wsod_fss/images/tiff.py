"""TIFF files of any sample type and band count, read with tifffile."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from wsod_fss.errors import InputError
from wsod_fss.images.intensity import scale_alpha_to_uint8, scale_to_uint8

MAX_DECODED_BYTES = 2_400_000_000
_COLOR_MODES = {
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
}
_SINGLE_BAND_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE)
_ALPHA_SAMPLES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)

# tifffile logs irregular metadata; a file that cannot be decoded raises.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


@contextmanager
def open_tiff_page(path: Path) -> Iterator[Any]:
    """Yield the only full-resolution `TiffPage`. Overviews, thumbnails and masks are ignored."""
    with tifffile.TiffFile(path) as tiff:
        all_pages: list[Any] = list(tiff.pages)
        if not all_pages:
            raise ValueError("no TIFF page")
        pages = [p for p in all_pages if not (p.is_reduced or p.is_mask)] or all_pages[:1]
        page = pages[0]
        # ImageJ writes a large stack with one page header, and the page count in its metadata.
        page_count = max(len(pages), page.imagedepth, (tiff.imagej_metadata or {}).get("images", 1))
        if page_count > 1:
            raise InputError(
                f"{path}: the TIFF has {page_count} pages. Save each page as its own file."
            )
        if page.nbytes > MAX_DECODED_BYTES:
            raise InputError(
                f"{path}: decodes to {page.nbytes / 1e9:.1f} GB; the limit is "
                f"{MAX_DECODED_BYTES / 1e9} GB. Select fewer bands or split it into tiles."
            )
        yield page


def get_tiff_orientation(page: Any) -> int:
    """Return the page's orientation tag, from 1 to 8 as in EXIF."""
    orientation = page.tags.valueof(ExifTags.Base.Orientation)
    return int(orientation) if orientation in range(1, 9) else 1


def decode_tiff_page(page: Any, path: Path) -> Image.Image:
    """Decode a page in its stored orientation, which `info["exif"]` gives.

    One band keeps its values, so that label maps stay exact, with the no-data value in
    `info["nodata"]`. Several bands become 8-bit.
    """
    if page.photometric not in (*_COLOR_MODES, *_SINGLE_BAND_PHOTOMETRICS) or (
        page.dtype is None or page.dtype.kind not in "biuf"
    ):
        raise InputError(
            f"{path}: unsupported TIFF (photometric {int(page.photometric)}, sample type "
            f"{page.dtype}). Convert it to grayscale or RGB."
        )
    # The normalized shape is (planar bands, depth, H, W, interleaved bands).
    planes = page.asarray(squeeze=False)[:, 0]
    bands = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    nodata = page.nodata if "GDAL_NODATA" in page.tags else None
    image = _convert_bands(bands, page, nodata, path)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = get_tiff_orientation(page)
    image.info.update(exif=exif.tobytes(), nodata=nodata)
    image.format = "TIFF"
    return image


def _convert_bands(bands: np.ndarray, page: Any, nodata: float | None, path: Path) -> Image.Image:
    band_count, extra_samples = bands.shape[2], page.extrasamples
    if page.photometric == PHOTOMETRIC.RGB and band_count == 4 and not extra_samples:
        extra_samples = (EXTRASAMPLE.UNASSALPHA,)  # Some writers omit the tag from RGBA files.
    alpha_bands = {
        index: kind
        for index, kind in enumerate(extra_samples, band_count - len(extra_samples))
        if kind in _ALPHA_SAMPLES
    }
    color_band_count = band_count - len(alpha_bands)
    if color_band_count == 2:
        raise InputError(
            f"{path}: the TIFF has 2 bands, which are neither grayscale nor RGB. "
            "Save 1 band or 3 bands."
        )
    if color_band_count == 1:
        image = _convert_single_band(bands[..., 0], page)
    else:
        # Undeclared bands are RGB, and the JPEG codec has already converted YCbCr.
        mode = _COLOR_MODES.get(page.photometric, "RGB")
        if mode == "YCbCr" and page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG):
            mode = "RGB"
        pixels = scale_to_uint8(bands[..., : Image.getmodebands(mode)], nodata)
        image = Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
    if not alpha_bands:
        return image
    index, kind = next(iter(alpha_bands.items()))
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(scale_to_uint8(np.asarray(image), nodata))
    alpha = Image.fromarray(scale_alpha_to_uint8(bands[..., index]))
    mode = "RGBa" if kind == EXTRASAMPLE.ASSOCALPHA else "RGBA"
    return Image.merge(mode, [*image.convert("RGB").split(), alpha]).convert("RGBA")


def _convert_single_band(band: np.ndarray, page: Any) -> Image.Image:
    if page.photometric == PHOTOMETRIC.PALETTE and page.bitspersample <= 8:
        image = Image.fromarray(band.astype(np.uint8))
        # The format specifies 16-bit entries, but some writers store 8-bit values.
        palette = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
        image.putpalette(palette.T.astype(np.uint8).tobytes())
        return image
    if 1 < page.bitspersample < 8:
        band = band * np.uint8(255 // (2**page.bitspersample - 1))
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        band = -band if band.dtype.kind == "f" else ~band
    if band.dtype not in (bool, np.uint8, np.uint16):
        fits_int32 = band.dtype.kind != "f" and band.min() >= -(2**31) and band.max() < 2**31
        with np.errstate(over="ignore"):  # A float64 no-data value may become infinite.
            band = band.astype(np.int32 if fits_int32 else np.float32)
    return Image.fromarray(band)
