"""Decoding images to upright 8-bit RGB.

Each container has one decoder: tifffile for TIFF, libpng for PNG (Pillow truncates 16-bit color
samples), and Pillow for the others.
"""

import functools
import logging
import os
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeAlias

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from wsod_fss.errors import InputError
from wsod_fss.images.intensity import scale_alpha_to_uint8, scale_to_uint8
from wsod_fss.images.tiff import decode_tiff_page, get_tiff_orientation, open_tiff_page

ImageLike: TypeAlias = str | os.PathLike | Image.Image | np.ndarray

MIN_SIDE = 16
MAX_PIXELS = 150_000_000
LARGE_PIXELS = 40_000_000
"""Larger images are decoded one at a time, so that memory does not grow with the threads."""
HEIC_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
IMAGE_SUFFIXES = HEIC_SUFFIXES | {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif",
}  # fmt: skip
JPEG_FORMATS = ("JPEG", "MPO")

_TRANSPOSE_METHODS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_STRIP_PIXELS = 4_000_000
_LARGE_IMAGE_LOCK = threading.RLock()
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ANIMATION_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_SIZE_LIMIT_MESSAGE = (
    f"the limit is {MAX_PIXELS // 10**6} megapixels. Downscale it or split it into tiles."
)

# Pillow warns from 89 megapixels, below MAX_PIXELS; a filter around each call is not thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# libpng warns about color profiles, which are not used.
logging.getLogger("imagecodecs").setLevel(logging.ERROR)


def read_image(source: ImageLike) -> np.ndarray:
    """Return the upright image as a new (H, W, 3) uint8 RGB array. Transparency becomes white."""
    if isinstance(source, np.ndarray):
        _check_array(source)
        if source.dtype == np.uint8 and source.shape[2:] == (3,):
            return np.array(source, order="C")
        return _convert_to_rgb(_convert_array(source))
    with open_image(source) as image:
        return _decode_to_rgb(image, source, read_exif_orientation(image))


def read_reduced_image(source: ImageLike, long_side: int) -> tuple[np.ndarray, tuple[int, int]]:
    """Like `read_image`, but a JPEG is decoded at the smallest scale that covers `long_side` px.

    Returns the RGB array and the upright (H, W) at full resolution.
    """
    if isinstance(source, np.ndarray | Image.Image):  # draft() would modify the caller's image.
        rgb = read_image(source)
        return rgb, (rgb.shape[0], rgb.shape[1])
    with open_image(source) as image:
        orientation = read_exif_orientation(image)
        size = _get_upright_size(image.height, image.width, orientation)
        if image.format in JPEG_FORMATS:
            width, height = (max(1, side * long_side // max(size)) for side in image.size)
            image.draft(None, (width, height))
        return _decode_to_rgb(image, source, orientation), size


def read_image_size(path: str | os.PathLike) -> tuple[int, int]:
    """Return the upright (H, W) from the file header, without decoding pixels."""
    with _translate_errors(str(path)), _open_header(path) as header:
        if isinstance(header, Image.Image):
            return _get_upright_size(header.height, header.width, read_exif_orientation(header))
        return _get_upright_size(
            header.imagelength, header.imagewidth, get_tiff_orientation(header)
        )


def describe_source(source: object, kind: str = "image") -> str:
    """Return the name of a path, PIL image or array for use in a message."""
    if isinstance(source, str | os.PathLike):
        return str(source)
    return str(getattr(source, "filename", "") or f"the {kind} given as {type(source).__name__}")


@contextmanager
def open_image(source: str | os.PathLike | Image.Image) -> Iterator[Image.Image]:
    """Open a single-frame image within the size limits, in its stored orientation.

    A decoding failure inside the `with` block is raised as an `InputError`.
    """
    name = describe_source(source)
    if not isinstance(source, str | os.PathLike | Image.Image):
        raise InputError(f"{name}: not an image. Give a path, a PIL image or a NumPy array.")
    with _translate_errors(name):
        if isinstance(source, Image.Image):
            _check_size(source.height, source.width, name)
            yield source
        else:
            with _open_header(source) as header:
                is_pillow = isinstance(header, Image.Image)
                pixels = np.prod(header.size if is_pillow else header.shaped[2:4])
                with _LARGE_IMAGE_LOCK if pixels > LARGE_PIXELS else nullcontext():
                    yield header if is_pillow else decode_tiff_page(header, Path(source))


def read_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation still to apply: 1 is upright, 5 to 8 swap height and width."""
    # image.getexif() would fall back to XMP, which OpenCV ignores, and would decode a PNG.
    exif_info = {k: v for k, v in image.info.items() if k in ("exif", "Raw profile type exif")}
    if not exif_info:
        return 1
    header = image  # Pillow has already parsed a JPEG's EXIF data.
    if image.format not in JPEG_FORMATS or "xmp" in image.info:
        header = Image.Image()
        header.info.update(exif_info.items())
    with suppress(SyntaxError, ValueError, struct.error):  # Corrupt EXIF leaves valid pixels.
        orientation = header.getexif().get(ExifTags.Base.Orientation)
        if orientation in _TRANSPOSE_METHODS:
            return orientation
    return 1


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Decode an image and return it upright."""
    orientation = read_exif_orientation(image)
    image.load()
    return transpose_image(image, orientation)


def transpose_image(image: Image.Image, exif_orientation: int) -> Image.Image:
    """Rotate or flip an image as `exif_orientation` (1 to 8) specifies."""
    if exif_orientation == 1:
        return image
    return image.transpose(_TRANSPOSE_METHODS[exif_orientation])


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except FileNotFoundError:
        raise InputError(f"{name}: no such file. Check the path.") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name}: too large; {_SIZE_LIMIT_MESSAGE}") from None
    except UnidentifiedImageError:
        if Path(name).suffix.lower() in HEIC_SUFFIXES and not _register_heic():
            raise InputError(
                f'{name}: reading HEIC needs an extra. Run: pip install "wsod_fss[heic]"'
            ) from None
        raise InputError(
            f"{name}: not an image, or a damaged one. Save it again as JPEG or PNG."
        ) from None
    except Exception as error:  # Each codec has its own exception types for invalid data.
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"{name}: cannot read ({error.strerror}). Check the path.") from None
        cause = " ".join(str(error).split())
        raise InputError(
            f"{name}: the image is truncated or damaged ({cause}). Copy or save it again."
        ) from error


@functools.cache
def _register_heic() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True


@contextmanager
def _open_header(path: str | os.PathLike) -> Iterator[Any]:
    """Yield a validated `TiffPage` for a TIFF, and otherwise an unloaded PIL image."""
    _register_heic()
    with open(path, "rb") as file:  # noqa: PTH123
        if file.peek(4).startswith(_TIFF_SIGNATURES):
            with open_tiff_page(Path(path)) as page:
                _check_size(page.imagelength, page.imagewidth, str(path))
                yield page
            return
        with Image.open(file) as image:
            _check_size(image.height, image.width, str(path))
            if image.format in _ANIMATION_FORMATS and getattr(image, "is_animated", False):
                raise InputError(
                    f"{path}: the animation has {getattr(image, 'n_frames', 2)} frames. "
                    "Save each frame as its own file."
                )
            yield image


def _check_size(height: int, width: int, name: str) -> None:
    if min(height, width) < MIN_SIDE:
        raise InputError(
            f"{name}: {width} x {height} px is too small. The minimum is {MIN_SIDE} px per side."
        )
    if height * width > MAX_PIXELS:
        raise InputError(f"{name}: {width} x {height} px is too large; {_SIZE_LIMIT_MESSAGE}")


def _check_array(array: np.ndarray) -> None:
    name = describe_source(array)
    if array.ndim != 2 and not (array.ndim == 3 and 1 <= array.shape[2] <= 4):
        raise InputError(
            f"{name}: shape {array.shape} is not an image shape. "
            "Give H x W (grayscale), H x W x 3 (RGB) or H x W x 4 (RGBA)."
        )
    _check_size(array.shape[0], array.shape[1], name)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name}: dtype {array.dtype} is not supported. Give integers or floats.")
    if array.dtype.kind == "f" and not np.isfinite(array).any():
        raise InputError(f"{name}: every value is NaN or infinite. Give finite values.")


def _get_upright_size(height: int, width: int, exif_orientation: int) -> tuple[int, int]:
    return (width, height) if exif_orientation >= 5 else (height, width)


def _decode_to_rgb(image: Image.Image, source: ImageLike, orientation: int) -> np.ndarray:
    if image.format == "PNG" and isinstance(source, str | os.PathLike):
        pixels = imagecodecs.png_decode(Path(source).read_bytes())
        if pixels.dtype == np.uint8 and pixels.shape[2:] == (3,) and orientation == 1:
            return pixels
        image = _convert_array(pixels)
        del pixels
    else:
        image.load()
    image = transpose_image(image, orientation)
    strip_height = max(1, _STRIP_PIXELS // image.width)
    if image.height <= strip_height or image.mode.startswith(("I", "F")):  # Scaled as a whole.
        return _convert_to_rgb(image)
    # Converting a PIL image to an array makes two temporary copies.
    rgb = np.empty((image.height, image.width, 3), np.uint8)
    for top in range(0, image.height, strip_height):
        bottom = min(top + strip_height, image.height)
        rgb[top:bottom] = _convert_to_rgb(image.crop((0, top, image.width, bottom)))
    return rgb


def _convert_array(array: np.ndarray) -> Image.Image:
    """Convert an (H, W) or (H, W, 1 to 4) array to an 8-bit L, LA, RGB or RGBA image."""
    array = np.atleast_3d(array)
    if array.dtype != np.uint8 and array.shape[2] in (2, 4):
        array = np.dstack([scale_to_uint8(array[..., :-1]), scale_alpha_to_uint8(array[..., -1])])
    array = scale_to_uint8(array)
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)


def _convert_to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # convert() would clip these modes at 255.
        image = Image.fromarray(scale_to_uint8(np.asarray(image), image.info.get("nodata")))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
