import numpy as np
import pytest
import tifffile
from PIL import Image

from wsod_fss.errors import InputError
from wsod_fss.images.decoding import open_image, read_image, read_image_size

ROWS, COLUMNS = np.mgrid[:32, :48]
RGB = np.dstack([ROWS * 7, COLUMNS * 5, 200 - ROWS * 3]).astype(np.uint8)
RAMP = np.linspace(0, 1, 32 * 48).reshape(32, 48)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
@pytest.mark.parametrize("band_count", [3, 4, 5])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257), np.float32(1 / 255)])
def test_first_three_bands_are_rgb(path, planarconfig, photometric, band_count, scale):
    bands = np.dstack([RGB, RGB // 9])[..., :band_count] * scale
    tifffile.imwrite(
        path,
        bands if planarconfig == "contig" else bands.transpose(2, 0, 1),
        photometric=photometric,
        planarconfig=planarconfig,
        extrasamples=["unspecified"] * (band_count - (3 if photometric == "rgb" else 1)),
    )
    assert np.array_equal(read_image(path), RGB)
    assert read_image_size(path) == (32, 48)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lzw", "predictor": True},
        {"compression": "zstd", "tile": (16, 16)},
        {"byteorder": ">", "bigtiff": True},
    ],
)
@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("f4", 12.25, 31.75), ("f8", -1e-3, 1e-3), ("i2", -2000, 9000), ("u4", 0, 2**32 - 1)],
)
def test_single_band_is_scaled_to_the_full_range(path, options, dtype, low, high):
    tifffile.imwrite(path, (low + RAMP * (high - low)).astype(dtype), **options)
    assert np.abs(read_image(path) - RAMP[..., None] * 255).max() < 0.6


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        ("1", "group4"),
        ("L", "packbits"),
        ("LA", None),
        ("P", "tiff_lzw"),
        ("RGB", "jpeg"),
        ("YCbCr", "jpeg"),
        ("CMYK", None),
        ("LAB", None),
    ],
)
def test_8_bit_modes_match_pillow(path, mode, compression):
    Image.fromarray(RGB).convert(mode).save(path, compression=compression)
    with Image.open(path) as image:
        assert np.abs(read_image(path).astype(int) - read_image(image)).max() <= 2


def test_min_is_white_is_inverted(path):
    tifffile.imwrite(path, RGB[..., 0], photometric="miniswhite")
    assert np.array_equal(read_image(path)[..., 0], 255 - RGB[..., 0])


def test_premultiplied_alpha_is_composited_on_white(path):
    rgba = np.full((16, 16, 4), (100, 0, 0, 128), np.uint8)
    tifffile.imwrite(path, rgba, photometric="rgb", extrasamples=["assocalpha"])
    assert read_image(path)[0, 0].tolist() == [227, 127, 127]


def test_nodata_is_black_and_does_not_affect_the_range(path):
    elevation = np.vstack([100.5 + RAMP * 50, np.full((32, 48), -9999)]).astype(np.float32)
    tifffile.imwrite(path, elevation, extratags=[(42113, "s", 0, "-9999")])
    gray = read_image(path)[..., 0]
    assert np.abs(gray[:32] - RAMP * 255).max() < 0.6 and not gray[32:].any()


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "i8"])
def test_open_image_keeps_label_values(path, dtype):
    tifffile.imwrite(path, (ROWS // 8).astype(dtype))
    with open_image(path) as image:
        assert np.array_equal(image, ROWS // 8)


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"imagej": True, "truncate": True}])
def test_stack_is_rejected_with_its_page_count(path, options):
    tifffile.imwrite(path, np.zeros((3, 32, 48), np.uint16), photometric="minisblack", **options)
    for read in (read_image, read_image_size):
        with pytest.raises(InputError, match=r"a\.tif: the TIFF has 3 pages"):
            read(path)


def test_overviews_are_not_pages(path):
    with tifffile.TiffWriter(path) as writer:
        writer.write(RGB[::2, ::2], subfiletype=1)
        writer.write(RGB)
        writer.write(RGB[::4, ::4], subfiletype=1)
    assert np.array_equal(read_image(path), RGB)


def test_unsupported_content_is_named(path):
    tifffile.imwrite(path, RGB[..., :2], planarconfig="contig", extrasamples=["unspecified"])
    with pytest.raises(InputError, match="has 2 bands"):
        read_image(path)
    tifffile.imwrite(path, RAMP.astype(np.complex64))
    with pytest.raises(InputError, match="sample type complex64"):
        read_image(path)


def test_decoded_size_limit_uses_only_the_header(path):
    tifffile.imwrite(path, np.zeros((16, 16, 20), np.uint16), planarconfig="contig", metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for tag in ("ImageWidth", "ImageLength"):
            tiff.pages[0].tags[tag].overwrite(10_000)
    with pytest.raises(InputError, match=r"decodes to 4\.0 GB"):
        read_image(path)
