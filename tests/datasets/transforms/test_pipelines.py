"""Loading, geometry and packing, through whole pipelines."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import Compose
from PIL import Image
from torch.testing import assert_close

from wsod_fss.datasets import VocTags
from wsod_fss.datasets.pipelines import (
    build_pipeline,
    check_proposals_follow,
    derive_support_pipeline,
    get_cacheable_loader,
)
from wsod_fss.datasets.samplers import seed_sample
from wsod_fss.errors import InputError
from wsod_fss.models import ImagePreprocessor
from wsod_fss.registry import TRANSFORMS

LOAD, PACK = {"type": "LoadImageFromFile"}, {"type": "PackTagInputs"}
RESIZE = {"type": "ResizeToMultiple", "size": 64, "keep_ratio": True}
OBJECT_BOX = (40, 30, 70, 50)
crop_boxes = st.tuples(*[st.sampled_from([0, 0.125, 0.25])] * 2, *[st.sampled_from([0.75, 1])] * 2)
directions = st.sampled_from(["horizontal", "vertical", "diagonal"])


@pytest.fixture(scope="module")
def create_results(tmp_path_factory):
    """A pipeline's input: a red object on dark noise, with its box as proposal and its mask."""
    path, mask = tmp_path_factory.mktemp("images") / "a.png", np.zeros((80, 120), np.uint8)
    x1, y1, x2, y2 = OBJECT_BOX
    mask[y1:y2, x1:x2] = 1
    rgb = np.random.default_rng(0).integers(0, 10, (80, 120, 3), np.uint8)
    rgb[mask == 1] = 255, 0, 0
    Image.fromarray(rgb).save(path)
    fields = {"img_path": str(path), "ori_shape": (80, 120), "ori_proposals": [OBJECT_BOX]}
    return lambda: fields | {"gt_seg_map": mask.copy(), "seg_fields": ["gt_seg_map"]}


def assert_geometry_matches_pixels(steps, results, box_tolerance=1):
    pipeline = build_pipeline([LOAD, *steps])
    check_proposals_follow(pipeline.transforms)
    results = pipeline(results)
    packed = TRANSFORMS.build(PACK)(results)
    is_object = (packed["inputs"][2].int() - packed["inputs"][0] > 127).numpy()
    x, y, width, height = cv2.boundingRect(is_object.view(np.uint8))
    box = packed["data_samples"].proposals.bboxes[0].tolist()
    assert box == pytest.approx([x, y, x + width, y + height], abs=box_tolerance)
    mismatch = (is_object != (results["gt_seg_map"] == 1)).view(np.uint8)
    assert not cv2.erode(mismatch, np.ones((2, 2))).any()  # Only along the boundary.


@given(crop_boxes, st.integers(40, 200), st.booleans(), directions, st.integers(0, 99))
def test_the_fused_loader_equals_its_steps(
    create_results, crop_box, size, keep_ratio, direction, seed
):
    steps = [
        LOAD,
        {"type": "RandomChoiceCrop", "crop_boxes": [crop_box, (0, 0, 1, 1)]},
        RESIZE | {"size": [size, 50], "keep_ratio": keep_ratio, "source_size": 30},
        {"type": "RandomFlip", "prob": 0.5, "direction": direction},
    ]
    fused, plain = build_pipeline(steps), Compose(list(map(TRANSFORMS.build, steps)))
    assert len(fused.transforms) == 1
    with seed_sample(seed):
        actual = fused(create_results())
    with seed_sample(seed):
        expected = plain(create_results())
    np.testing.assert_array_equal(actual.pop("transformed_image").load(), expected["img"])
    np.testing.assert_equal(actual, expected)


@given(crop_boxes, st.integers(40, 200), st.booleans(), st.sampled_from([1, 14]), directions)
def test_proposals_and_masks_follow_crop_resize_and_flip(
    create_results, crop_box, size, keep_ratio, size_divisor, direction
):
    steps = [
        {"type": "RandomChoiceCrop", "crop_boxes": [crop_box]},
        RESIZE | {"size": size, "keep_ratio": keep_ratio, "size_divisor": size_divisor},
        {"type": "RandomFlip", "prob": 1.0, "direction": direction},
    ]
    assert_geometry_matches_pixels(steps, create_results())


@pytest.mark.parametrize(
    "step",
    [
        {"type": "mmdet.Resize", "scale": (150, 60)},
        {"type": "RandomChoiceResize", "scales": [(90, 90)], "resize_type": "mmdet.Resize"},
        {"type": "mmdet.RandomFlip", "prob": 1.0},
        {"type": "mmdet.RandomCrop", "crop_size": (80, 60), "allow_negative_crop": True},
        {"type": "mmdet.Rotate", "level": 5},
        {"type": "mmdet.ShearX", "level": 5},
        {"type": "mmdet.TranslateY", "level": 10},
        {"type": "mmdet.Pad", "size": (160, 160)},
        {"type": "mmdet.PhotoMetricDistortion", "hue_delta": 5},
        {"type": "ResizeToMultiple", "size": 90},
    ],
    ids=lambda step: step["type"],
)
def test_proposals_and_masks_follow_further_steps(step, create_results):
    crop = {"type": "RandomChoiceCrop", "crop_boxes": [(0.2, 0.1, 1, 1)]}
    with seed_sample(0):
        assert_geometry_matches_pixels([crop, RESIZE | {"size": 128}, step], create_results(), 2)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        ({"type": "Resize", "scale": 32}, "mmcv.Resize"),
        ({"type": "RandomResize", "scale": [(9, 9), (20, 20)]}, "mmcv.Resize"),
        ({"type": "mmseg.RandomCrop", "crop_size": 32}, "mmseg.RandomCrop"),
        ({"type": "RandomApply", "transforms": [{"type": "mmdet.Expand"}]}, "mmdet.Expand"),
        ({"type": "RandomChoice", "transforms": [[{"type": "mmdet.Expand"}]]}, "mmdet.Expand"),
        ({"type": "TestTimeAug", "transforms": [[{"type": "mmdet.Expand"}]]}, "mmdet.Expand"),
        *(
            ({"type": f"mmdet.{name}"}, f"mmdet.{name}")
            for name in ("RandomAffine", "RandomShift", "MinIoURandomCrop", "CachedMosaic")
        ),
        ({"type": "mmdet.PackDetInputs"}, "mmdet.PackDetInputs"),
    ],
)
def test_steps_that_proposals_cannot_follow_are_refused(step, name):
    with pytest.raises(InputError, match=f"cannot follow {name}"):
        VocTags("train", pipeline=[LOAD, step], proposals={"type": "EdgeBoxes"}, lazy_init=True)


def test_successive_resizes_multiply_their_scale_factors(create_results):
    results = build_pipeline([LOAD, RESIZE | {"size": 60}, RESIZE | {"size": 30}])(create_results())
    assert results["scale_factor"] == (0.25, 0.25)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([RESIZE, {"type": "Normalize", "mean": [9] * 3, "std": [9] * 3}], "Remove Normalize"),
        ([{"type": "CropAroundMask"}], "must be followed by ResizeToMultiple"),
        ([{"type": "RandomChoiceCrop", "crop_boxes": [(0, 0, 64, 64)]}, RESIZE], "from 0 to 1"),
    ],
)
def test_invalid_pipelines_are_refused(steps, message, create_results):
    with pytest.raises(InputError, match=message):
        build_pipeline([LOAD, *steps, PACK])(create_results())


@pytest.mark.parametrize("steps", [[], [RESIZE | {"size": 120}]], ids=["plain", "fused"])
def test_pipelines_carry_bgr_and_the_backbone_gets_rgb(steps, create_results):
    image = build_pipeline([LOAD, *steps, PACK])(create_results())["inputs"]
    assert image[:, 40, 50].tolist() == [0, 0, 255]
    preprocessor = ImagePreprocessor(mean=[55.0, 10.0, 20.0], std=[100.0, 10.0, 10.0])
    inputs = preprocessor({"inputs": [image]})["inputs"]
    assert_close(inputs[0, :, 40, 50], torch.tensor([2.0, -1, -2]))
    assert np.array_equal(preprocessor.denormalize(inputs[0]), image.permute(1, 2, 0))


def test_generate_proposals_searches_the_loaded_image(create_results):
    step = {"type": "GenerateProposals", "generator": {"type": "SelectiveSearch", "mode": "single"}}
    pipeline = Compose(list(map(TRANSFORMS.build, [LOAD, step, RESIZE | {"size": 60}, PACK])))
    packed = pipeline({"img_path": create_results()["img_path"]})
    distances = packed["data_samples"].proposals.bboxes - torch.tensor(OBJECT_BOX) / 2
    assert distances.abs().amax(dim=1).min() <= 1


def test_the_episode_seed_sets_the_hue_rotation():
    rotate, red = TRANSFORMS.build({"type": "RotateEpisodeHue"}), np.uint8([[[0, 0, 255]]])
    for seed, expected in [(256, [0, 0, 255]), (85, [0, 255, 0])]:
        pixel = rotate({"img": red, "episode_seed": seed})["img"][0, 0]
        assert pixel.tolist() == pytest.approx(expected, abs=3)


def test_a_support_is_cropped_around_its_mask(create_results):
    crop = {"type": "CropAroundMask", "context": 2, "min_side": 8}
    pipeline = build_pipeline([LOAD, crop, RESIZE | {"size": 60}])
    assert cv2.boundingRect(pipeline(create_results())["gt_seg_map"]) == (15, 20, 30, 20)
    empty = create_results() | {"gt_seg_map": np.zeros((80, 120), np.uint8)}
    assert pipeline(empty)["img_shape"] == (40, 60)


@pytest.mark.parametrize(
    ("options", "expected_widths"),
    [
        ({"source_size": 300}, [400]),
        ({"size": 256, "source_size": 600, "source_pyramid": True}, [200, 400, 800]),
        ({"source_size": 5000}, [1600]),
    ],
)
def test_a_large_jpeg_is_decoded_no_larger_than_needed(options, expected_widths, tmp_path):
    image = Image.new("RGB", (1600, 800))
    image.paste("white", (0, 0, 400, 800))
    image.save(tmp_path / "a.jpg")
    pipeline = build_pipeline([LOAD, RESIZE | options, {"type": "RandomFlip", "prob": 1.0}])
    results = pipeline({"img_path": str(tmp_path / "a.jpg"), "ori_shape": (800, 1600)})
    assert [source.shape[1] for source in results["source_imgs"]] == expected_widths
    for pixels in (results["img"], *results["source_imgs"]):
        width = pixels.shape[1]
        assert np.array_equal(pixels[0, :, 0] > 127, np.arange(width) >= 0.75 * width)


def test_a_cacheable_loader_gives_the_geometry_without_decoding(create_results, monkeypatch):
    pipeline = build_pipeline([LOAD, RESIZE, PACK])
    expected = pipeline(create_results())["data_samples"]
    get_cacheable_loader(pipeline).decodes = False
    monkeypatch.setattr("wsod_fss.datasets.transforms.loading.read_reduced_image", pytest.fail)
    packed = pipeline(create_results())
    assert (packed["inputs"], packed["data_samples"].metainfo) == ({}, expected.metainfo)
    with_color_step = build_pipeline([LOAD, RESIZE, {"type": "ReverseChannels"}, PACK])
    assert get_cacheable_loader(with_color_step) is None


def test_reverse_channels_swaps_red_and_blue():
    results = build_pipeline([{"type": "ReverseChannels"}])({"img": np.array([[[1, 2, 3]]])})
    assert results["img"].tolist() == [[[3, 2, 1]]]


def test_the_support_pipeline_is_the_first_tta_variant_without_packing():
    variants = [[RESIZE, RESIZE | {"size": 9}], [{"type": "wsod_fss.PackEpisodeInputs"}]]
    steps = [LOAD, {"type": "TestTimeAug", "transforms": variants}]
    assert derive_support_pipeline(steps) == [LOAD, RESIZE]
