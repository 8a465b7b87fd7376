import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from wsod_fss.scoring.metrics import count_pixels, score_objects
from wsod_fss.scoring.objects import LabeledImage, LabeledObject

SIZE = (30, 40)


def create_object(box, has_mask=False, name="a", **options):
    item = LabeledObject(name, tuple(box), **options)
    item.counts = item.get_rle(SIZE)["counts"] if has_mask else None
    return item


def create_image(predictions, ground_truth):
    return LabeledImage("a.jpg", SIZE, predictions, predictions, ground_truth)


def create_coco(objects_by_image):
    annotations = []
    for image_id, objects in enumerate(objects_by_image):
        for item in objects:
            x1, y1, x2, y2 = item.box
            annotations.append(
                {
                    "id": len(annotations) + 1, "image_id": image_id, "category_id": 1, "area": 1,
                    "bbox": [x1, y1, x2 - x1, y2 - y1], "segmentation": item.get_rle(SIZE),
                    "iscrowd": item.is_crowd, "score": item.score,
                }
            )  # fmt: skip
    coco = COCO()
    images = [{"id": index, "height": 30, "width": 40} for index in range(len(objects_by_image))]
    coco.dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
    coco.createIndex()
    return coco


@given(st.integers(0, 10_000), st.sampled_from(["bbox", "segm"]))
def test_precisions_equal_those_of_plain_cocoeval(seed, iou_type):
    random = np.random.default_rng(seed)

    def create_objects(max_count):
        corners = random.integers(0, 8, (random.integers(max_count), 2))
        boxes = np.c_[corners, corners + random.integers(6, 12, corners.shape)].tolist()
        scores, is_crowd = random.integers(3, size=len(boxes)), random.random(len(boxes)) < 0.15
        return [
            create_object(box, True, score=float(scores[i]), is_crowd=bool(is_crowd[i]))
            for i, box in enumerate(boxes)
        ]

    images = [create_image(create_objects(8), create_objects(5)) for _ in range(3)]
    images[0].ground_truth.append(create_object((2, 2, 11, 11), True))
    datasets = ([image.ground_truth for image in images], [image.predictions for image in images])
    reference = COCOeval(*map(create_coco, datasets), iou_type)
    reference.params.areaRng, reference.params.maxDets = [[0, 1e10]], [100]
    reference.evaluate()
    reference.accumulate()
    scores = score_objects(images, "a", iou_type)
    assert np.array_equal(scores.precisions, reference.eval["precision"][:, :, 0, 0, 0])
    recall = scores.counts.true_positives / scores.counts.ground_truth
    assert recall == reference.eval["recall"][0, 0, 0, 0]


def test_an_image_may_have_more_than_100_objects():
    objects = [create_object((x, y, x + 1, y + 1)) for x in range(40) for y in range(15)]
    scores = score_objects([create_image(objects, objects)], "a", "bbox")
    assert scores.counts == (600, 600, 600) and scores.precisions.min() == pytest.approx(1)


@pytest.mark.parametrize(("flag", "predicted_count"), [("is_difficult", 2), ("is_crowd", 1)])
def test_ignored_objects_absorb_their_matches(flag, predicted_count):
    ground_truth = [create_object((0, 0, 9, 9)), create_object((20, 0, 40, 20), **{flag: True})]
    # The last box is a part of the ignored one, which only a crowd accepts.
    boxes = [(0, 0, 9, 9), (20, 0, 40, 20), (20, 0, 25, 5)]
    image = create_image(list(map(create_object, boxes)), ground_truth)
    assert score_objects([image], "a", "bbox").counts == (1, predicted_count, 1)


def test_pixel_counts_leave_out_crowds_boxes_and_ignore_regions():
    ground_truth = [
        create_object((0, 0, 10, 10), True),
        create_object((5, 0, 15, 10), True, is_crowd=True),
        create_object((15, 0, 20, 10)),
        create_object((20, 0, 25, 10), True, "__ignore__", is_crowd=True),
        create_object((25, 0, 40, 10), True, "b"),
    ]
    images = [create_image([create_object((2, 0, 30, 10), True)], ground_truth)]
    images.append(create_image([create_object((0, 0, 1, 3), True)], []))
    assert count_pixels(images, "a") == (80, 80 + 50 + 3, 100)
