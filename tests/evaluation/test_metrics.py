import json
import multiprocessing.pool

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config
from mmengine.evaluator import Evaluator
from mmengine.structures import BaseDataElement
from torchvision.ops import box_iou

from wsod_fss.errors import InputError
from wsod_fss.evaluation import (
    CocoBoxMetric,
    CorLocMetric,
    FewShotMetric,
    TagMetric,
    VocBoxMetric,
    WeakMaskMetric,
)
from wsod_fss.evaluation.detection import collect_boxes
from wsod_fss.evaluation.localization import classify_top_box

GT_OBJECTS = [[0, 0, 10, 10, 0, False], [12, 0, 22, 10, 0, False], [50, 50, 60, 60, 1, False]]


def create_sample(detections, objects=GT_OBJECTS, img_id=5):
    """A detection is (*box, label, score), and an object is (*box, label, is_difficult)."""
    detections, objects = (
        torch.tensor(rows).float().reshape(-1, 6) for rows in (detections, objects)
    )
    groups = {"pred": detections, "gt": objects[objects[:, 5] == 0]}
    groups["ignored"] = objects[objects[:, 5] == 1]
    sample = {
        f"{name}_instances": {"bboxes": rows[:, :4], "labels": rows[:, 4].long()}
        for name, rows in groups.items()
    }
    sample["pred_instances"]["scores"] = detections[:, 5]
    return sample | {"img_id": img_id}


def evaluate_samples(metric, samples, classes="abc", **dataset_meta):
    metric.dataset_meta = {"classes": classes, **dataset_meta}
    metric.process(None, samples)
    return metric.compute_metrics(metric.results)


def draw_rows(random):
    def draw_boxes(count):
        corner = random.integers(0, 40, (count, 2))
        return np.hstack([corner, corner + random.integers(8, 40, (count, 2))])

    count = random.integers(0, 5)
    objects = np.c_[draw_boxes(count), random.integers(0, 3, count), random.random(count) < 0.2]
    jittered = objects[random.integers(count, size=6) if count else [], :5].astype(float)
    jittered[:, :4] += random.uniform(-3, 3, (len(jittered), 4))
    detections = np.vstack([jittered, np.c_[draw_boxes(3), random.integers(0, 3, 3)]])
    return np.c_[detections, random.random(len(detections))], objects


def compute_reference_ap(images, label, year):
    """The VOC development kit's procedure, one detection at a time."""
    gt = [objects[objects[:, 4] == label] for _, objects in images]
    if not (gt_count := sum((objects[:, 5] == 0).sum() for objects in gt)):
        return None
    rows = [(i, row) for i, (detections, _) in enumerate(images) for row in detections]
    matched, points = set(), []
    for index, row in sorted(rows, key=lambda item: -item[1][5]):
        if row[4] != label:
            continue
        ious = box_iou(torch.tensor(row[None, :4]), torch.tensor(gt[index][:, :4]).double())[0]
        if len(ious) and ious.max() >= 0.5:
            if gt[index][best := int(ious.argmax()), 5]:
                continue
            matched.add((index, best))
        points.append((len(matched) / gt_count, len(matched) / (len(points) + 1)))
    levels = np.arange(0, 1.001, 0.1) if year < 2010 else np.arange(1, gt_count + 1) / gt_count
    return 100 * np.mean([max((p for r, p in points if r >= t), default=0) for t in levels])


@given(st.integers(0, 10_000), st.integers(1, 8), st.sampled_from([2007, 2012]))
def test_voc_ap_equals_the_literal_procedure(seed, image_count, year):
    random = np.random.default_rng(seed)
    images = [draw_rows(random) for _ in range(image_count)]
    aps = {name: compute_reference_ap(images, label, year) for label, name in enumerate("abc")}
    expected = {name: ap for name, ap in aps.items() if ap is not None}
    metrics = evaluate_samples(VocBoxMetric(), [create_sample(*rows) for rows in images], year=year)
    assert metrics.get("per_class", {}) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("rule", "mode"), [(2007, "11points"), (2012, "area")])
def test_voc_map_equals_mmdets_without_a_process_pool(rule, mode, monkeypatch):
    from mmdet.evaluation import eval_map

    random = np.random.default_rng(rule)
    samples = [create_sample(*draw_rows(random)) for _ in range(30)]
    results = [collect_boxes(sample, 3) for sample in samples]
    monkeypatch.setattr("mmdet.evaluation.functional.mean_ap.Pool", multiprocessing.pool.ThreadPool)
    detections = [result["detections"] for result in results]
    expected, _ = eval_map(detections, results, eval_mode=mode, nproc=1, logger="silent")
    monkeypatch.setattr("mmdet.evaluation.functional.mean_ap.Pool", pytest.fail)
    actual = evaluate_samples(VocBoxMetric(rule), samples)["mAP"]
    assert 10 < actual == pytest.approx(100 * expected, abs=1e-3)


@pytest.mark.parametrize(("metric_type", "key"), [(VocBoxMetric, "mAP"), (CorLocMetric, "CorLoc")])
@pytest.mark.parametrize("year", [2007, 2012])
def test_no_detections_score_zero_and_no_ground_truth_gives_no_score(metric_type, key, year):
    assert evaluate_samples(metric_type(), [create_sample([])] * 2, year=year)[key] == 0
    sample = create_sample([[0, 0, 9, 9, 0, 1]], [])
    unannotated = {name: sample[name] for name in ("img_id", "pred_instances")}
    assert evaluate_samples(metric_type(), [sample, unannotated], year=year) == {}


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ([0, 0, 10, 20], "correct"),
        ([0, 0, 4, 4], "part"),
        ([0, 0, 22, 10], "merged"),
        ([0, 0, 10, 21], "context"),
        ([50, 50, 60, 60], "wrong class"),
        ([30, 30, 40, 40], "background"),
    ],
)
def test_error_types_of_the_top_box(box, expected):
    result = collect_boxes(create_sample([[*box, 0, 1]]), 2)
    assert (classify_top_box(result, 0), classify_top_box(result, 1)) == (expected, "missed")


def test_corloc_counts_only_the_top_box_of_each_class():
    correct, part = [0, 0, 10, 10, 0, 0.1], [0, 0, 4, 4, 0, 0.9]
    samples = [create_sample([correct]), create_sample([correct, part])]
    expected = {"CorLoc": 25, "per_class_CorLoc": {"a": 50, "b": 0}}
    assert evaluate_samples(CorLocMetric(), samples) == expected


def test_corloc_counts_images_with_only_difficult_objects():
    correct, wrong = [[0, 0, 10, 10, 0, 1]], [[30, 30, 40, 40, 0, 1]]
    easy, difficult = ([[0, 0, 10, 10, 0, is_difficult]] for is_difficult in (False, True))
    pairs = [(correct, easy), (correct, easy), (correct, difficult), (wrong, difficult)]
    assert evaluate_samples(CorLocMetric(), [create_sample(*x) for x in pairs])["CorLoc"] == 75


def test_voc_result_files_are_one_based(tmp_path):
    samples = [create_sample([[0, 0, 10, 7.2, 1, 0.5]], [], "x"), create_sample([], [], "y")]
    evaluate_samples(VocBoxMetric(result_folder=str(tmp_path)), samples, "ab", split="val")
    assert (tmp_path / "comp4_det_val_b.txt").read_text() == "x 0.5 1.00 1.00 10.00 7.20\n"
    assert (tmp_path / "comp4_det_val_a.txt").read_text() == ""


def test_coco_ap_covers_only_the_evaluated_images(tmp_path):
    annotation = {"category_id": 9, "bbox": [0, 0, 10, 10], "area": 100, "iscrowd": 0}
    content = {
        "images": [
            {"id": i, "file_name": f"{i}.jpg", "width": 99, "height": 99} for i in (5, 6, 7)
        ],
        "categories": [{"id": 9, "name": "b"}, {"id": 3, "name": "a"}],
        "annotations": [annotation | {"id": i, "image_id": i} for i in (5, 6)],
    }
    (path := tmp_path / "gt.json").write_text(json.dumps(content))

    def evaluate(detections, img_id=5):
        samples = [create_sample(detections, img_id=img_id)]
        return evaluate_samples(CocoBoxMetric(), samples, "ab", ann_file=path)

    detections = [[0, 0, 10, 7.2, 1, 1]]  # A true positive at five of COCO's ten thresholds.
    metrics = evaluate(detections)
    assert (metrics["mAP"], metrics["mAP_50"]) == pytest.approx((50, 100))
    assert list(metrics["per_class"]) == ["b"]
    assert (evaluate([])["mAP"], evaluate(detections, img_id=7)) == (0, {})
    with pytest.raises(InputError, match="needs the dataset CocoTags"):
        evaluate_samples(CocoBoxMetric(), [create_sample(detections)])


def test_tag_map_skips_unknown_tags_and_classes_without_a_positive():
    tags = torch.tensor([[1, 0, 0], [-1, 1, 0], [0, 0, 0], [1, -1, 0]], dtype=torch.int8)
    scores = torch.tensor([0.9, 0.8, 0.7, 0.6])[:, None].expand(4, 3)
    samples = [{"gt_tags": t, "pred_tag_scores": s} for t, s in zip(tags, scores, strict=True)]
    expected = 100 * np.mean([(1 + 2 / 3) / 2, 1 / 2])
    assert evaluate_samples(TagMetric(), samples) == {"classification_mAP": pytest.approx(expected)}


@pytest.mark.usefixtures("wsod_fss_scope")
def test_voc_configs_report_the_tag_map_beside_the_box_map(project_root):
    config = Config.fromfile(project_root / "configs/_base_/voc07_tags.py")
    evaluator = Evaluator(config.test_evaluator)
    evaluator.dataset_meta = {"classes": "ab"}
    sample = create_sample([[0, 0, 10, 10, 0, 1]], GT_OBJECTS[:1])
    for tags, scores in [([1, 0], [0.4, 0.1]), ([0, 0], [0.6, 0.1])]:
        tensors = {"gt_tags": torch.tensor(tags), "pred_tag_scores": torch.tensor(scores)}
        evaluator.process([BaseDataElement(**sample, **tensors)])
    metrics = evaluator.evaluate(2)
    assert (metrics["mAP"], metrics["classification_mAP"]) == (100, 50)


@given(st.integers(0, 10_000))
def test_few_shot_iou_sums_over_a_classs_episodes(seed):
    random = np.random.default_rng(seed)
    predicted = random.integers(0, 2, (6, 1, 5, 5), np.uint8)
    gt = random.choice(np.uint8([0, 1, 255]), (6, 1, 5, 5))
    predicted[5], samples = 0, []
    for index in range(6):
        masks = {"pred_sem_seg": predicted[index], "gt_sem_seg": gt[index]}
        sample = {name: {"data": torch.from_numpy(mask)} for name, mask in masks.items()}
        samples.append(sample | {"class_index": index // 3, "is_class_absent": index >= 4})

    def compute_iou(rows, value):
        p, t = predicted[rows] == value, gt[rows] == value
        return 100 * (p & t).sum() / ((p | t) & (gt[rows] != 255)).sum()

    metrics, present = evaluate_samples(FewShotMetric(num_resamples=2), samples), [0, 1, 2, 3]
    assert metrics["mIoU"] == pytest.approx((compute_iou([0, 1, 2], 1) + compute_iou([3], 1)) / 2)
    assert metrics["FB-IoU"] == pytest.approx(
        (compute_iou(present, 0) + compute_iou(present, 1)) / 2
    )
    assert metrics["empty_when_absent"] == 50


def test_weak_mask_iou_counts_background_and_skips_ignored_pixels():
    maps = {"segmentation": torch.tensor([[[1.0, 1, 0, 1]], [[0, 0, 0, 0]]])}
    gt = torch.tensor([[1, 0, 0, 255]])
    samples = [{"pred_class_maps": maps, "gt_label_map": gt}, {"pred_class_maps": maps}]
    assert evaluate_samples(WeakMaskMetric(), samples, "ab") == {"mask_mIoU": 50}
    assert evaluate_samples(WeakMaskMetric(), samples[1:], "ab") == {}


def test_resampled_map_is_the_map_of_the_drawn_images():
    random = np.random.default_rng(1)
    samples = [
        create_sample([[x, 0, x + 10, 10, 0, random.random()] for x in random.integers(0, 16, 3)])
        for _ in range(6)
    ]
    results = [collect_boxes(sample, 2) for sample in samples]
    metric = VocBoxMetric(num_resamples=5, keep_resamples=True)
    metric.dataset_meta = {"classes": ["fox", "hen"]}
    draws = np.random.default_rng(0).multinomial(6, np.full(6, 1 / 6), 5)
    expected = [
        metric.compute_metrics([results[i] for i in np.repeat(range(6), counts)])["mAP"]
        for counts in draws
    ]
    assert np.std(expected) > 1
    assert metric.compute_metrics(results)["mAP_resamples"] == pytest.approx(expected, abs=1e-3)
