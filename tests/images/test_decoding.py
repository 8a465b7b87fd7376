import io
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from wsod_fss.errors import InputError
from wsod_fss.images import decoding
from wsod_fss.images.decoding import read_image, read_image_size, read_reduced_image

ROWS, COLUMNS = np.mgrid[:32, :48]
RGB = np.dstack([ROWS * 7, COLUMNS * 5, 200 - ROWS * 3]).astype(np.uint8)
GRAY = RGB[..., 1]


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def write_png_header(path, width, height):
    def pack_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = pack_chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + pack_chunk(b"IDAT"))
    return path


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    tagged = Image.fromarray(RGB)
    tagged.info["exif"] = create_exif(orientation).tobytes()
    expected = np.array(ImageOps.exif_transpose(tagged))
    path = tmp_path / f"a.{suffix}"
    options = {} if suffix == "tif" else {"quality": 98}
    Image.fromarray(RGB).save(path, exif=create_exif(orientation), **options)
    rgb = read_image(path)
    assert rgb.shape == expected.shape and rgb.flags.c_contiguous and rgb.flags.writeable
    assert np.abs(rgb.astype(int) - expected).mean() < 3
    assert read_image_size(path) == read_reduced_image(path, 8)[1] == expected.shape[:2]
    with Image.open(path) as image:
        for _ in range(2):
            assert np.array_equal(read_image(image), rgb)


@pytest.mark.parametrize("suffix", ["jpg", "webp"])
@pytest.mark.parametrize(
    "metadata", [{"xmp": b'<rdf:Description tiff:Orientation="6"/>'}, {"exif": b"Exif\0\0corrupt"}]
)
def test_xmp_orientation_and_corrupt_exif_are_ignored(tmp_path, suffix, metadata):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(RGB).save(path, **metadata)
    assert read_image_size(path) == (32, 48)
    assert np.abs(read_image(path).astype(int) - cv2.imread(str(path))[..., ::-1]).mean() < 1


def test_heic_is_rotated_once(tmp_path):
    heif = pillow_heif.from_pillow(Image.fromarray(RGB))
    heif.save(tmp_path / "a.HEIC", quality=95, exif=create_exif(6).tobytes())
    assert read_image_size(tmp_path / "a.HEIC") == (48, 32)
    assert np.abs(read_image(tmp_path / "a.HEIC").astype(int) - np.rot90(RGB, -1)).mean() < 4


def test_missing_heic_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_register_heic", lambda: False)
    (tmp_path / "a.heic").write_bytes(b"unknown to Pillow")
    with pytest.raises(InputError, match=r"wsod_fss\[heic\]"):
        read_image(tmp_path / "a.heic")


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("pixels", [RGB, GRAY], ids=["rgb", "gray"])
def test_uint16_is_scaled_by_effective_bit_depth(tmp_path, suffix, bit_depth, pixels):
    samples = np.rint(pixels / 255 * (2**bit_depth - 1)).astype(np.uint16)
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), samples[..., ::-1] if pixels is RGB else samples)
    assert np.array_equal(read_image(tmp_path / f"a.{suffix}"), read_image(pixels))
    assert np.array_equal(read_image(samples), read_image(pixels))


def test_opaque_16_bit_alpha_does_not_affect_the_intensity_range(tmp_path):
    samples = np.rint(RGB[..., ::-1] / 255 * 4095)
    bgra = np.dstack([samples, np.full(GRAY.shape, 65535)]).astype(np.uint16)
    cv2.imwrite(str(tmp_path / "a.png"), bgra)
    assert np.array_equal(read_image(tmp_path / "a.png"), RGB)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("1", {}),
        ("L", {"transparency": 5}),
        ("LA", {}),
        ("P", {}),
        ("P", {"transparency": 0}),
        ("RGB", {"transparency": (0, 0, 200)}),
    ],
)
def test_8_bit_png_modes_match_pillow(tmp_path, mode, options):
    Image.fromarray(RGB).convert(mode).save(tmp_path / "a.png", **options)
    with Image.open(tmp_path / "a.png") as image:
        assert np.array_equal(read_image(tmp_path / "a.png"), read_image(image))


def test_cmyk_and_bmp(tmp_path):
    Image.fromarray(RGB).convert("CMYK").save(tmp_path / "a.jpg", quality=98)
    Image.fromarray(RGB).save(tmp_path / "a.bmp")
    assert np.abs(read_image(tmp_path / "a.jpg").astype(int) - RGB).mean() < 3
    assert np.array_equal(read_image(str(tmp_path / "a.bmp")), RGB)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_transparent_pixels_are_white(tmp_path, suffix):
    rgba = np.dstack([RGB, np.where(ROWS < 16, 0, 255).astype(np.uint8)])
    Image.fromarray(rgba).save(tmp_path / f"a.{suffix}")
    for source in (rgba, rgba / 255, tmp_path / f"a.{suffix}"):
        rgb = read_image(source)
        assert (rgb[:16] == 255).all() and np.array_equal(rgb[16:], RGB[16:])


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_animation_is_rejected_with_its_frame_count(tmp_path, suffix):
    first, *others = (Image.fromarray(RGB // divisor) for divisor in (1, 2, 3))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=others)
    with pytest.raises(InputError, match="has 3 frames"):
        read_image(tmp_path / f"a.{suffix}")


def test_jpeg_with_an_embedded_preview_gives_the_primary_image(tmp_path):
    preview = Image.new("RGB", (16, 16))
    Image.fromarray(RGB).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[preview])
    assert np.abs(read_image(tmp_path / "a.jpg").astype(int) - RGB).mean() < 3


@pytest.mark.parametrize(
    "array", [RGB, RGB / 255, RGB.astype(float), RGB.astype(int), np.asfortranarray(RGB)]
)
def test_arrays_are_copied_to_uint8(array):
    rgb = read_image(array)
    assert np.array_equal(rgb, RGB) and rgb.dtype == np.uint8
    assert rgb.flags.c_contiguous and not np.shares_memory(rgb, array)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (RGB.transpose(2, 0, 1), "shape"),
        (RGB * 1j, "complex128"),
        (RGB * np.nan, "NaN"),
        (RGB[:15], "too small"),
        (None, "not an image"),
        ("missing.jpg", "no such file"),
        ("n" * 300 + ".jpg", r"cannot read \(File name too long\)"),
    ],
)
def test_invalid_sources_are_rejected(source, cause):
    with pytest.raises(InputError, match=cause):
        read_image(source)


@given(st.sampled_from(["JPEG", "PNG", "WEBP", "BMP", "TIFF"]), st.floats(0, 0.7))
def test_truncated_files_are_rejected(tmp_path_factory, image_format, length_ratio):
    content = io.BytesIO()
    Image.fromarray(RGB).save(content, image_format)
    path = tmp_path_factory.getbasetemp() / "truncated.jpg"
    path.write_bytes(content.getvalue()[: int(length_ratio * len(content.getvalue()))])
    with pytest.raises(InputError, match=r"truncated\.jpg: .*damaged"):
        read_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_size_and_pixel_limit_use_only_the_header(tmp_path):
    assert read_image_size(write_png_header(tmp_path / "a.png", 12_000, 9_000)) == (9_000, 12_000)
    for side in (12_500, 60_000):
        with pytest.raises(InputError, match="150 megapixels"):
            read_image(write_png_header(tmp_path / "a.png", side, side))


@pytest.mark.parametrize(
    ("long_side", "shape"), [(50, (50, 20)), (51, (100, 40)), (200, (200, 80)), (999, (400, 160))]
)
def test_reduced_jpeg_covers_long_side(tmp_path, long_side, shape):
    Image.new("RGB", (400, 160)).save(tmp_path / "a.jpg", exif=create_exif(6))
    rgb, size = read_reduced_image(tmp_path / "a.jpg", long_side)
    assert (rgb.shape[:2], size) == (shape, (400, 160))
    with Image.open(tmp_path / "a.jpg") as image:
        read_reduced_image(image, long_side)
        assert image.size == (400, 160)


def test_input_and_output_modules_import_no_heavy_library():
    code = (
        "import sys, wsod_fss.jobs.executor;"
        "sys.exit(bool({'torch', 'mmengine', 'scipy', 'openpyxl'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("RGB", "tif"), ("RGBA", "png"), ("L", "jpg"), ("P", "gif"), ("I;16", "tif")],
)
def test_decoding_in_strips_gives_the_same_pixels(tmp_path, monkeypatch, mode, suffix):
    path = tmp_path / f"a.{suffix}"
    image = Image.frombytes(mode, (20, 50), np.random.default_rng(0).bytes(4000))
    image.save(path, **({"transparency": 3} if mode == "P" else {}))
    expected = read_image(path)
    monkeypatch.setattr("wsod_fss.images.decoding._STRIP_PIXELS", 20 * 7)
    assert np.array_equal(read_image(path), expected)
