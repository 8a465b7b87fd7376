"""The bundled models, on generated images and on matplotlib's sample portrait."""

import cv2
import numpy as np
import onnxruntime
import pytest
from matplotlib.cbook import get_sample_data
from mmengine.registry import DefaultScope
from PIL import Image

from wsod_fss.apis import FewShotSegInferencer, WeakDetInferencer, export_onnx, load_config
from wsod_fss.errors import InputError
from wsod_fss.images.decoding import read_image
from wsod_fss.serialization.configs import normalize_config
from wsod_fss.serialization.model_directory import BUNDLED_MODELS
from wsod_fss.serialization.saved_model import SavedModel
from wsod_fss.structures import resize_image

EXACT = {"device": "cpu", "precision": "fp32"}
PORTRAIT, FACE = get_sample_data("grace_hopper.jpg", asfileobj=False), (160, 90, 370, 340)


def draw_scene(disc_center=None, checkerboard_corner=None):
    """Return an RGB image, and its label map: 1 on a red disc, 2 on a checkerboard."""
    random = np.random.default_rng(0)
    image = cv2.resize(random.integers(90, 170, (5, 6, 3), np.uint8), (320, 240))
    labels = np.zeros((240, 320), np.uint8)
    if disc_center:
        image[cv2.circle(labels, disc_center, 50, 1, -1) == 1] = (220, 40, 30)
    if checkerboard_corner:
        x, y = checkerboard_corner
        image[y : y + 96, x : x + 96] = 255 * ((np.indices((96, 96)) // 12).sum(0) % 2)[..., None]
        labels[y : y + 96, x : x + 96] = 2
    return image, labels


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def open_onnx_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Idle threads spin, which slows the other test processes.
    return onnxruntime.InferenceSession(path, options)


@pytest.fixture(scope="module")
def shallow_models(tmp_path_factory):
    """The bundled heads on DINOv2's first blocks, for tests that compare two code paths."""
    directories = {}
    for name, path in BUNDLED_MODELS.items():
        saved, directories[name] = SavedModel.open(path), tmp_path_factory.mktemp(name)
        backbone = saved.metadata["model"]["backbone"]
        backbone["out_indices"] = list(range(len(backbone["out_indices"])))
        saved.write(directories[name])
    return directories


@pytest.fixture
def tiny_detector(project_root):
    return project_root / "tests/fixtures/format1_first_release"


def test_classes_from_a_mask_and_a_box_are_found_and_an_absent_one_is_empty():
    segmentor = FewShotSegInferencer(fast=True, **EXACT)
    support, labels = draw_scene((80, 80), (200, 120))
    segmentor.set_support(
        [(support, labels == 1, "disc"), (support, (200, 120, 296, 216), "board")]
    )
    query, expected = draw_scene((230, 150), (30, 20))
    result, absent = segmentor([query, PORTRAIT])
    assert result.names == ["disc", "board"]
    assert result.scores.shape == (2, 240, 320)
    for label in (1, 2):
        assert compute_iou(result.mask == label, expected == label) > 0.85
    assert result.presence.min() > 0.5 > absent.presence[0]
    assert not (absent.mask == 1).any()
    assert np.array_equal(
        (result.plot() != query).any(2)[60:100, 40:100], expected[60:100, 40:100] > 0
    )


def test_paths_pil_images_arrays_and_rotated_files_agree(shallow_models, tmp_path):
    segmentor = FewShotSegInferencer(shallow_models["segmenter"], fast=True, **EXACT)
    support, labels = draw_scene((80, 80))
    segmentor.set_support([(support, labels)])
    (query, _), exif = draw_scene((230, 150)), Image.Exif()
    exif[274] = 6
    Image.fromarray(query).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    expected = segmentor(query).score_maps
    assert np.ptp(expected) > 0.5
    for image in (Image.fromarray(query), tmp_path / "a.png"):
        assert np.array_equal(segmentor(image).score_maps, expected)
    assert segmentor(np.zeros((16, 440, 3), np.uint8)).mask.shape == (16, 440)


def test_refinement_does_not_affect_the_next_image():
    inferencer = FewShotSegInferencer(refine=True, fast=True)
    support, labels = draw_scene((80, 80))
    with pytest.raises(InputError, match="set_support"):
        inferencer(support)
    inferencer.model.refinement.threshold, inferencer.model.refinement.steps = 5, 2
    inferencer.set_support([(support, labels)])
    query, expected = draw_scene((230, 150))
    first, second = inferencer([query] * 2)
    assert compute_iou(first.mask == 1, expected == 1) > 0.85
    assert np.array_equal(first.score_maps, second.score_maps)


def test_detector_finds_a_person():
    with DefaultScope.overwrite_default_scope("mmdet"):
        detector = WeakDetInferencer(score_thr=0.1, **EXACT)
    result = detector(PORTRAIT)
    assert result.names[result.labels[0]] == "person"
    assert (result.boxes[0, :2] < FACE[:2]).all() and (result.boxes[0, 2:] > FACE[2:]).all()
    assert result.mask[FACE[1] + 100, FACE[0] + 100] == result.labels[0] + 1
    assert detector(np.full((4000, 16, 3), 128, np.uint8)).scores.max(initial=0) < 0.4


def test_batches_share_backbone_calls_and_keep_order_and_results(tiny_detector, tmp_path):
    image = read_image(tiny_detector / "scene.png")
    images = [image, image[:, :64], tmp_path / "missing.png", image[::-1], image[:, 64:]]
    single = list(WeakDetInferencer(tiny_detector, score_thr=0, **EXACT).stream(images))
    inferencer, batch_sizes = (
        WeakDetInferencer(tiny_detector, score_thr=0, batch_size=8, **EXACT),
        [],
    )
    inferencer.model.backbone.register_forward_pre_hook(lambda _, x: batch_sizes.append(len(x[0])))
    batched = list(inferencer.stream(images))
    assert batch_sizes == [2, 2]
    assert "missing.png" in str(batched.pop(2)) and isinstance(single.pop(2), InputError)
    for actual, expected in zip(batched, single, strict=True):
        assert actual.labels.tolist() == expected.labels.tolist()
        assert actual.boxes == pytest.approx(expected.boxes, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": BUNDLED_MODELS["segmenter"]}, "Use it with `segment`"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"custom_imports": ["no_such_module"]}, "--custom-imports no_such_module"),
    ],
)
def test_invalid_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        WeakDetInferencer(**options)


@pytest.mark.parametrize(("backbone", "channels"), [("small", 384), ("base", 768), ("large", 1024)])
def test_each_backbone_selects_the_head_of_its_config(monkeypatch, backbone, channels):
    def stop_before_download(saved, *args, **kwargs):
        raise InterruptedError(saved)

    monkeypatch.setattr(SavedModel, "build", stop_before_download)
    with pytest.raises(InterruptedError) as raised:
        FewShotSegInferencer(backbone=backbone)
    (saved,) = raised.value.args
    config = load_config(f"brinet_dinov2_shipped_{backbone}.py".replace("_small", ""))
    assert saved.weights["statistics.mean"].shape == (4, 1, channels)
    for key in ("backbone", "pretrained", "adapter"):
        assert saved.metadata["model"][key] == normalize_config(config.model[key])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"backbone": "giant"}, "Use small"), ({"model": "m", "backbone": "base"}, "Leave out")],
)
def test_an_unusable_backbone_option_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        FewShotSegInferencer(**options)


def test_onnx_detector_agrees(shallow_models, tmp_path):
    (path,) = export_onnx(shallow_models["detector"], tmp_path)
    pixels = resize_image(read_image(PORTRAIT), (336, 448))
    outputs = open_onnx_session(path).run(None, {"photo": pixels[None]})
    boxes, scores, labels, tag_scores, class_maps = outputs
    expected = WeakDetInferencer(shallow_models["detector"], score_thr=0, **EXACT)(pixels)
    assert labels[scores.argmax()] == expected.labels[0]
    assert scores.max() == pytest.approx(expected.scores[0], rel=0.01)
    assert boxes[scores.argmax()] * [448, 336, 448, 336] == pytest.approx(expected.boxes[0], abs=1)
    assert tag_scores == pytest.approx(expected.tag_scores, abs=1e-3)
    assert class_maps == pytest.approx(expected.stage_maps["segmentation"], abs=1e-3)
    with pytest.raises(InputError, match=r"detector\.onnx exists"):
        export_onnx("detector", tmp_path)


def test_onnx_segmentor_agrees(shallow_models, tmp_path):
    paths = export_onnx(shallow_models["segmenter"], tmp_path)
    support_graph, query_graph = map(open_onnx_session, paths)
    support, query = (resize_image(read_image(PORTRAIT), (side, side)) for side in (420, 504))
    mask = np.pad(np.ones((280, 280), np.uint8), 70)  # So large that the support is not cropped.
    encoded = support_graph.run(None, {"photo": support[None], "mask": mask[None]})
    inputs = dict(
        zip([output.name for output in support_graph.get_outputs()], encoded, strict=True)
    )
    scores, presence = query_graph.run(None, {"photo": query[None], **inputs})

    inferencer = FewShotSegInferencer(shallow_models["segmenter"], **EXACT)
    inferencer.model.zoom = inferencer.model.adapter = None  # The graph is the head's first pass.
    inferencer.set_support([(support, mask)])
    expected = inferencer(query)
    assert expected.presence > 0.5 and scores.std() > 0.1
    assert np.abs(scores - expected.score_maps).mean() < 1e-3
    assert presence == pytest.approx(expected.presence, abs=0.01)
