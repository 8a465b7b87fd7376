import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from wsod_fss.annotations.masks.supports import read_supports
from wsod_fss.annotations.voc import get_voc_palette
from wsod_fss.errors import InputError

IMAGE = np.random.default_rng(0).integers(0, 256, (80, 120, 3), np.uint8)
ROWS, COLUMNS = np.mgrid[:80, :120]
DISC = np.hypot(ROWS - 35, COLUMNS - 35) < 24
BAR = (abs(ROWS - 45) < 25) & (abs(COLUMNS - 90) < 18)
LABEL_MAP = (DISC + 2 * BAR).astype(np.uint8)
BINARY_MASK = Image.fromarray(DISC.astype(np.uint8) * 255)
RANDOM_PALETTE = np.random.default_rng(1).integers(1, 256, (256, 3), np.uint8)
RANDOM_PALETTE[0] = 0
COLORS = np.array([[0, 0, 0], [0, 90, 255], [255, 0, 0]], np.uint8)


def encode_image(image, image_format="PNG", **options):
    content = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        content, image_format, **options
    )
    return Image.open(content)


def create_palette_image(labels, palette=None):
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette((get_voc_palette() if palette is None else palette).tobytes())
    return encode_image(image)


def blur_image(image, radius):
    return image.filter(ImageFilter.GaussianBlur(radius))


def read_masks(*masks):
    support_set = read_supports([(IMAGE, *(m if isinstance(m, tuple) else (m,))) for m in masks])
    return support_set.names, [shot.labels for shot in support_set.shots]


BINARY_MASKS = {
    "bool": DISC,
    "0/1": DISC.astype(np.int64),
    "float": DISC.astype(np.float32),
    "channel first": DISC[None],
    "0/255": encode_image(BINARY_MASK),
    "1 bit": encode_image(DISC),
    "16 bit": encode_image(DISC.astype(np.uint16) * 65535),
    "16 bit 0/1": encode_image(DISC.astype(np.uint16)),
    "palette": create_palette_image(DISC * 12),
    "grayscale palette": encode_image(BINARY_MASK.convert("P")),
    "renumbered palette": create_palette_image(~DISC, np.array([[255] * 3, [0] * 3], np.uint8)),
    "color": COLORS[DISC * 2],
    "color on white": np.where(DISC[..., None], COLORS[2], 255).astype(np.uint8),
    "rgb 0/1": np.dstack([DISC] * 3).astype(np.uint8),
    "opaque rgba": encode_image(BINARY_MASK.convert("RGBA")),
    "alpha mask": encode_image(np.dstack([IMAGE, BINARY_MASK])),
    "edited alpha mask": encode_image(np.dstack([IMAGE[::-1], BINARY_MASK])),
    "black on transparent": encode_image(np.dstack([IMAGE * 0, BINARY_MASK])),
    "low alpha": encode_image(np.dstack([COLORS[DISC * 2], np.array(BINARY_MASK) // 3])),
}
SOFT_MASKS = {
    "jpeg": encode_image(BINARY_MASK, "JPEG", quality=40),
    "jpeg, then png": np.array(encode_image(BINARY_MASK, "JPEG", quality=100)),
    "webp": encode_image(BINARY_MASK, "WEBP"),
    "color jpeg": encode_image(COLORS[DISC * 2], "JPEG"),
    "blur": blur_image(BINARY_MASK, 3),
    "soft 16 bit": np.array(blur_image(BINARY_MASK, 2)).astype(np.uint16) * 257,
    "probabilities": np.array(blur_image(BINARY_MASK, 2)) / 320 + 0.1,
    "anti-aliased": BINARY_MASK.resize((240, 160), Image.Resampling.BICUBIC).reduce(2),
    "three levels": np.round(np.array(blur_image(BINARY_MASK, 0.7)) / 127.5).astype(np.uint8) * 127,
    "quantized": encode_image(blur_image(BINARY_MASK, 2).convert("RGB").quantize(12)),
    "soft alpha mask": np.dstack([IMAGE, blur_image(BINARY_MASK, 2)]),
}


@pytest.mark.parametrize("variant", BINARY_MASKS)
def test_binary_masks(variant):
    names, [labels] = read_masks(BINARY_MASKS[variant])
    assert names == ["object"] and labels.dtype == np.uint8 and np.array_equal(labels, DISC)


@pytest.mark.parametrize("variant", SOFT_MASKS)
def test_soft_and_noisy_masks_are_one_class(variant):
    names, [labels] = read_masks(SOFT_MASKS[variant])
    assert names == ["object"] and (labels != DISC).mean() < 0.012


@given(
    st.integers(20, 100), st.floats(0, 4), st.sampled_from([(255,) * 3, (128,) * 3, (0, 200, 0)])
)
def test_no_blur_or_compression_adds_classes(quality, radius, color):
    color_mask = Image.fromarray((DISC[..., None] * color).astype(np.uint8))
    names, [labels] = read_masks(
        encode_image(blur_image(color_mask, radius), "JPEG", quality=quality)
    )
    assert names == ["object"] and (labels != DISC).mean() < 0.03


def test_all_binary_masks_are_one_class_unless_named():
    assert read_masks(*BINARY_MASKS.values())[0] == ["object"]
    names, labels = read_masks((DISC, "Dog"), (BAR, "cat"), (BAR, "dog "), DISC)
    assert names == ["Dog", "cat", "object"] and [shot.max() for shot in labels] == [1, 2, 1, 3]


@pytest.mark.parametrize(
    ("mask", "names"),
    [
        (LABEL_MAP, ["class 1", "class 2"]),
        (LABEL_MAP * 100, ["class 100", "class 200"]),
        (encode_image(LABEL_MAP.astype(np.uint16) * 1000), ["class 1000", "class 2000"]),
        (create_palette_image(LABEL_MAP * 7), ["class 7", "class 14"]),
        (create_palette_image(LABEL_MAP, COLORS), ["class 1", "class 2"]),
        (COLORS[LABEL_MAP], ["#005aff", "#ff0000"]),
        (np.dstack([COLORS[LABEL_MAP], (LABEL_MAP > 0) * np.uint8(255)]), ["#005aff", "#ff0000"]),
    ],
)
def test_several_classes(mask, names):
    actual_names, [labels] = read_masks(mask)
    assert actual_names == names and np.array_equal(labels, LABEL_MAP)


def test_noisy_colors_match_the_classes_of_a_lossless_mask():
    names, labels = read_masks(COLORS[LABEL_MAP], encode_image(COLORS[LABEL_MAP], "JPEG"))
    assert len(names) == 2 and (labels[1] != LABEL_MAP).mean() < 0.01


def test_a_thin_label_is_kept_and_a_resized_edge_is_not():
    thin = DISC.astype(np.uint8)
    thin[75, 5:100] = 2
    assert np.array_equal(read_masks(thin)[1][0], thin)
    assert read_masks(blur_image(Image.fromarray(DISC * np.uint8(12)), 0.8))[0] == ["object"]


@pytest.mark.parametrize(
    "encode", [np.uint8, create_palette_image, lambda labels: get_voc_palette()[labels]]
)
def test_255_with_other_labels_is_the_ignore_index(encode):
    names, [labels] = read_masks(encode(DISC * 12 + BAR * 255))
    assert names == ["object"] and np.array_equal(labels, DISC + BAR * 255)


def test_a_value_is_the_same_class_in_every_shot():
    names, labels = read_masks(
        create_palette_image(DISC * 9 + BAR * 15), DISC * 3 + BAR * 9, BAR * 15
    )
    assert names == ["class 3", "class 9", "class 15"]
    assert [(shot[35, 35], shot[45, 90]) for shot in labels] == [(2, 3), (1, 2), (0, 3)]
    assert read_masks(DISC * 9 + BAR * 255, DISC * 3 + BAR * 255)[0] == ["class 3", "class 9"]
    assert read_masks(DISC + BAR * 255, BINARY_MASK)[0] == ["object"]


def test_a_name_selects_one_of_several_classes():
    assert np.array_equal(read_masks((LABEL_MAP, "2"))[1][0], BAR)
    with pytest.raises(
        InputError, match=r'"dog" is not.*class 1, class 2.*instance ids.*"dog=all"'
    ):
        read_masks((LABEL_MAP, "dog"))
    names, [labels] = read_masks((LABEL_MAP, "dog=2"))
    assert names == ["dog"] and np.array_equal(labels, BAR)
    assert read_masks((DISC, "pH=7"))[0] == ["pH=7"]


@pytest.mark.parametrize("box", [[10, 20, 50, 60], np.array([10.2, 20, 50, 60]), "10, 20,50,60"])
def test_boxes(box):
    [shot] = read_supports([(IMAGE, box)]).shots
    assert shot.box_labels == {1} and shot.labels.sum() == 1600 and shot.labels[20:60, 10:50].all()


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (DISC * 0, "empty"),
        (create_palette_image(DISC * 255), "empty"),
        (np.dstack([IMAGE, DISC * np.uint8(0)]), "empty"),
        (DISC[:, :-3], "117 x 80 px"),
        (DISC.T, "80 x 120 px, but the image is 120 x 80"),
        (IMAGE, "natural image"),
        (IMAGE * DISC[..., None], "natural image"),
        (encode_image(LABEL_MAP, "JPEG"), "Save the mask as PNG"),
        (DISC * 2.0 - 1, "neither labels nor probabilities"),
        (np.where(DISC, 255, 15), "either could be the foreground"),
        ("50,20,30,40", "x1 < x2"),
        ("0.1,0.1,0.6,0.9", "normalized"),
        ("10,10,300,60", "outside"),
        ("10,10,30", "four numbers"),
        ("missing.png", "no such file"),
    ],
)
def test_invalid_masks(mask, message):
    with pytest.raises(InputError, match=message):
        read_masks(mask)


def test_masks_are_aligned_with_an_exif_rotated_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(IMAGE)).save(tmp_path / "a.jpg", exif=exif)
    stored = np.rot90(np.array(BINARY_MASK))
    for mask in (DISC, stored, encode_image(stored, exif=exif), COLORS[stored // 255]):
        [shot] = read_supports([(tmp_path / "a.jpg", mask)]).shots
        assert shot.image.shape == IMAGE.shape and np.array_equal(shot.labels, DISC)


def create_instance_ids(count, dtype=np.uint16, gap=2):
    """Return ids 1 to `count` as 4 x 4 px squares on a grid."""
    ids, step = np.zeros(DISC.shape, dtype), 4 + gap
    for index in range(count):
        row, column = divmod(index, 116 // step)
        ids[2 + row * step :, 2 + column * step :][:4, :4] = index + 1
    return ids


@pytest.mark.parametrize("gap", [0, 1])
@pytest.mark.parametrize(
    "encode",
    [
        lambda ids: encode_image(ids.astype(np.uint8)),
        lambda ids: encode_image(ids * 100),
        lambda ids: ids.astype(np.float32),
        lambda ids: create_palette_image(ids, RANDOM_PALETTE),
        lambda ids: RANDOM_PALETTE[ids],
    ],
    ids=["8-bit", "16-bit", "float", "palette", "rgb"],
)
def test_over_64_instance_ids_are_one_class(encode, gap):
    ids = create_instance_ids(100, gap=gap)
    names, [labels] = read_masks(encode(ids))
    assert names == ["object"] and np.array_equal(labels, ids > 0)


def test_over_255_instance_ids_in_a_tiff(tmp_path):
    ids = create_instance_ids(300, gap=1)
    Image.fromarray(ids).save(tmp_path / "mask.tif")
    assert np.array_equal(read_masks(tmp_path / "mask.tif")[1][0], ids > 0)


@pytest.mark.parametrize(("count", "gap"), [(1, 2), (6, 1), (30, 1), (60, 0), (100, 1)])
def test_name_with_all_merges_instance_ids(count, gap):
    ids = create_instance_ids(count, gap=gap)
    names, [labels] = read_masks((ids, "egg=all"))
    assert names == ["egg"] and np.array_equal(labels, ids > 0)


@pytest.mark.parametrize("scale", [3, 6])
def test_a_soft_mask_with_many_levels_is_not_an_instance_map(scale):
    soft_mask = blur_image(Image.fromarray(BAR * np.uint8(255)), 2).resize(
        (120 * scale, 80 * scale), Image.Resampling.BILINEAR
    )
    [shot] = read_supports([(np.zeros((80 * scale, 120 * scale, 3), np.uint8), soft_mask)]).shots
    assert shot.labels.mean() == pytest.approx(BAR.mean(), rel=0.05)


@pytest.mark.parametrize("mask", [DISC[:, :-1], DISC[1:-1], np.pad(DISC, (0, 1))])
def test_a_mask_within_2_px_of_the_image_size_is_resized(mask):
    [labels] = read_masks(mask)[1]
    assert labels.shape == DISC.shape and (labels != DISC).mean() < 0.01


@pytest.mark.parametrize("colors", [COLORS.astype(np.uint16) * 257, COLORS / 255, COLORS / 1])
def test_color_masks_of_other_dtypes(colors):
    names, (labels,) = read_masks(colors[LABEL_MAP])
    expected_names, (expected_labels,) = read_masks(COLORS[LABEL_MAP])
    assert names == expected_names and len(names) == 2 and np.array_equal(labels, expected_labels)
