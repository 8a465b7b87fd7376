"""`score_predictions` and `wsod-fss eval`, on two 100 x 60 px images with a cat and a dog."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from wsod_fss.annotations.readers.geometry import rasterize_box
from wsod_fss.apis import label_photos, score_predictions
from wsod_fss.cli.main import main
from wsod_fss.errors import InputError
from wsod_fss.exporters.rle import encode_patch
from wsod_fss.results import Detections

SIZE = (60, 100)
CAT, DOG = (10, 10, 30, 30), (50, 20, 90, 50)
GROUND_TRUTH = {"a.jpg": [("cat", CAT), ("dog", DOG)], "b.jpg": [("cat", CAT)]}
# The dog's IoU is 0.72, which passes five of COCO's ten thresholds. One cat is missed.
PREDICTIONS = {
    "a.jpg": [("cat", CAT, 0.8), ("dog", (50, 20, 86, 44), 0.7)],
    "b.jpg": [("cat", (60, 10, 70, 20), 0.9)],
}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gt").mkdir()


def write_json(path, content):
    Path(path).write_text(json.dumps(content))
    return path


def create_coco(objects_by_image, classes=("cat", "dog"), has_masks=False):
    images, annotations = [], []
    for image_id, (file_name, objects) in enumerate(objects_by_image.items()):
        images.append({"id": image_id, "file_name": file_name, "height": 60, "width": 100})
        for name, (x1, y1, x2, y2), *score in objects:
            entry = {"image_id": image_id, "category_id": classes.index(name)}
            entry |= {"bbox": [x1, y1, x2 - x1, y2 - y1]} | dict(
                zip(["score"], score, strict=False)
            )
            if has_masks:
                counts = encode_patch(rasterize_box((x1, y1, x2, y2), SIZE), SIZE)
                entry["segmentation"] = {"size": SIZE, "counts": counts}
            annotations.append(entry)
    categories = [{"id": index, "name": name} for index, name in enumerate(classes)]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_predictions(objects=PREDICTIONS, kind="box", classes=("cat", "dog")):
    content = create_coco(objects, classes, kind != "box") | {"info": {"annotation_kind": kind}}
    return write_json("predictions.json", content)


def write_coco(objects=GROUND_TRUTH, **options):
    return write_json("gt/coco.json", create_coco(objects, **options))


def write_voc(objects_by_image=GROUND_TRUTH, difficult_name=None):
    for file_name, objects in objects_by_image.items():
        elements = "".join(
            f"<object><name>{name.title()} </name><difficult>{int(name == difficult_name)}"
            f"</difficult><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax>"
            f"<ymax>{y2}</ymax></bndbox></object>"
            for name, (x1, y1, x2, y2) in objects
        )
        text = f"<annotation><filename>a.jpg</filename>{elements}</annotation>"  # A stale name.
        Path("gt", file_name).with_suffix(".xml").write_text(text)
    return "gt"


def write_yolo():
    Path("gt/classes.txt").write_text("dog\ncat\n")
    for file_name, objects in GROUND_TRUTH.items():
        rows = [
            f"{int(name == 'cat')} {(x1 + x2) / 200} {(y1 + y2) / 120} {(x2 - x1) / 100} "
            f"{(y2 - y1) / 60}\n"
            for name, (x1, y1, x2, y2) in objects
        ]
        Path("gt", file_name).with_suffix(".txt").write_text("".join(rows))
    return "gt"


def write_labelme(objects_by_image=GROUND_TRUTH):
    for file_name, objects in objects_by_image.items():
        shapes = [
            {"label": name, "shape_type": "rectangle", "points": [box[:2], box[2:]]}
            | dict(zip(["group_id"], group_id, strict=False))
            for name, box, *group_id in objects
        ]
        content = {"shapes": shapes, "imagePath": f"..\\images\\{file_name}"}
        write_json(Path("gt", file_name).with_suffix(".json"), content)
    return "gt"


def write_cvat():
    images = "".join(
        f'<image name="{file_name.upper()}" width="100" height="60">'
        + "".join(
            f'<box label="{name}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}" group_id="0"/>'
            for name, (x1, y1, x2, y2) in objects
        )
        + "</image>"
        for file_name, objects in GROUND_TRUTH.items()
    )
    Path("gt/cvat.xml").write_text(f"<annotations>{images}</annotations>")
    return "gt/cvat.xml"


def write_masks(values, suffix=".png", size=SIZE):
    for file_name, objects in GROUND_TRUTH.items():
        labels = np.zeros(size, np.uint8)
        for name, box in objects:
            labels[rasterize_box(box, size).slices] = values.get(name, 0)
        Image.fromarray(labels).save(f"gt/{Path(file_name).stem}{suffix}")
    return "gt"


def get_column(metrics, key):
    return {name: row[key] for name, row in metrics["per_class"].items()}


@pytest.mark.parametrize("write", [write_coco, write_voc, write_yolo, write_labelme, write_cvat])
def test_every_format_gives_the_same_scores(write):
    metrics = score_predictions(write_predictions(), write()).metrics
    cat_ap = 50 * 51 / 101  # Precision 0.5 at 51 of the 101 recall levels.
    cat = {"objects": 2, "predictions": 2, "precision": 50, "recall": 50}
    dog = {"objects": 1, "predictions": 1, "precision": 100, "recall": 100}
    assert metrics["per_class"] == {
        "cat": pytest.approx(cat | {"AP50": cat_ap, "AP": cat_ap}),
        "dog": pytest.approx(dog | {"AP50": 100, "AP": 50}),
    }
    totals = [metrics[key] for key in ("mAP_50", "mAP", "precision", "recall")]
    assert totals == pytest.approx([cat_ap / 2 + 50, cat_ap / 2 + 25, 200 / 3, 200 / 3])
    assert [note[:24] for note in metrics["notes"]] == ["The lowest score is 0.70"]


def test_images_and_classes_of_one_side_are_named_and_not_scored():
    predictions = {"a.jpg": [("cat", CAT, 0.01), ("cow", DOG, 0.9)], "c.jpg": [("cat", DOG, 0.9)]}
    path = write_predictions(predictions, classes=("cat", "cow"))
    scores = score_predictions(path, write_voc())
    assert (scores.metrics["image_count"], get_column(scores.metrics, "AP")) == (1, {"cat": 100})
    unscored = {
        "images_without_ground_truth": ["c.jpg"],
        "images_without_predictions": ["b"],
        "classes_only_in_ground_truth": ["Dog"],
        "classes_only_in_predictions": ["cow"],
    }
    assert unscored.items() <= scores.metrics.items()
    assert scores.text.count("Note: Not scored") == 4


def test_false_positives_count_in_empty_images_and_in_unused_classes():
    metrics = score_predictions(
        write_predictions(), write_coco({"a.jpg": [("cat", CAT)], "b.jpg": []})
    ).metrics
    assert get_column(metrics, "precision") == {"cat": 50, "dog": 0}
    assert get_column(metrics, "AP50") == {"cat": 50, "dog": None} and metrics["mAP_50"] == 50


def test_no_predictions_score_zero():
    scores = score_predictions(write_predictions({"a.jpg": []}), write_coco())
    assert [scores.metrics[key] for key in ("mAP", "recall", "precision")] == [0, 0, None]
    assert "have no predictions" in scores.text


def test_difficult_objects_and_tags_without_a_shape_are_ignored():
    metrics = score_predictions(write_predictions(), write_voc(difficult_name="dog")).metrics
    assert (metrics["objects"], metrics["predictions"]) == (2, 2)
    assert "Ignored in the ground truth: difficult objects (1)." in metrics["notes"]
    content = create_coco(GROUND_TRUTH)
    del content["annotations"][2]["bbox"]
    metrics = score_predictions("predictions.json", write_json("gt.json", content)).metrics
    assert (metrics["precision"], metrics["recall"]) == (100, 100)


def test_grouped_shapes_are_one_object():
    objects = [("cat", (10, 10, 14, 30), 0), ("cat", (26, 10, 30, 30), 0), ("dog", DOG, 0)]
    metrics = score_predictions(write_predictions(), write_labelme({"a.jpg": objects})).metrics
    assert (metrics["objects"], metrics["recall"]) == (2, 100)


def test_background_shapes_cut_holes_into_masks():
    shapes = [
        {"label": "cat", "points": [(10, 10), (29, 10), (29, 29), (10, 29)]},
        {"label": "_background_", "shape_type": "rectangle", "points": [(0, 0), (15, 60)]},
    ]
    path = write_json("gt/a.json", {"shapes": shapes})
    assert score_predictions(write_predictions(kind="class mask"), path).metrics["mask_mIoU"] == 75


def test_instances_are_scored_by_box_and_by_mask():
    content = create_coco(GROUND_TRUTH, has_masks=True)
    content["annotations"][1]["segmentation"] = [[50, 20, 60, 20, 60, 44, 50, 44]]
    path = write_predictions(kind="instance mask")
    metrics = score_predictions(path, write_json("gt.json", content)).metrics
    assert get_column(metrics, "mask_IoU") == pytest.approx({"cat": 400 / 9, "dog": 1000 / 36})
    assert [metrics["per_class"]["dog"][key] for key in ("AP50", "mask_AP50")] == [100, 0]
    assert "mask_mIoU" not in score_predictions(path, write_coco()).metrics


def test_class_masks_of_an_earlier_release_are_not_taken_for_instances():
    info = {"description": "Predicted by wsod_fss"}
    write_json("old.json", create_coco(PREDICTIONS, has_masks=True) | {"info": info})
    metrics = score_predictions("old.json", write_coco(has_masks=True)).metrics
    assert "mAP" not in metrics and metrics["per_class"]["dog"] == pytest.approx(
        {"pixel_precision": 100, "pixel_recall": 72, "mask_IoU": 72}
    )
    with pytest.raises(InputError, match="Run `segment --instances`"):
        score_predictions("old.json", write_coco())


@pytest.mark.parametrize(
    ("values", "class_list", "rules"),
    [
        ({"cat": 1, "dog": 2}, None, []),
        ({"cat": 2, "dog": 1}, "background\ndog\ncat\n", []),
        ({"cat": 8, "dog": 12}, None, ["cat=8", "Dog=class 12"]),
    ],
)
def test_label_maps_are_matched_by_id_class_list_or_rule(values, class_list, rules):
    if class_list:
        Path("gt/classes.txt").write_text(class_list)
    path = write_predictions(kind="class mask")
    metrics = score_predictions(path, write_masks(values), match_class=rules).metrics
    assert get_column(metrics, "mask_IoU") == pytest.approx({"cat": 400 / 9, "dog": 72})


@pytest.mark.parametrize(("value", "suffix"), [(255, ".png"), (1, "_mask.png"), (12, "-GT.bmp")])
def test_binary_masks_beside_their_images_are_the_single_class(value, suffix):
    Image.new("RGB", SIZE[::-1], "red").save("gt/a.jpg")
    Image.new("RGB", SIZE[::-1], "red").save("gt/b.bmp")
    predictions = {"a.jpg": PREDICTIONS["a.jpg"][1:], "b.jpg": []}
    path = write_predictions(predictions, "class mask", ["dog"])
    metrics = score_predictions(path, write_masks({"dog": value}, suffix)).metrics
    assert (metrics["image_count"], metrics["mask_mIoU"]) == (2, 72)


def test_255_alone_is_ignored_only_among_label_maps():
    path = write_predictions(
        {f"{stem}.jpg": [("cat", CAT, 1)] for stem in "abc"}, "class mask", ["cat"]
    )
    write_masks({"cat": 1, "dog": 255})
    Path("gt/b.png").write_bytes(Path("gt/a.png").read_bytes())
    labels = np.zeros(SIZE, np.uint8)
    labels[:40] = 255
    Image.fromarray(labels).save("gt/c.png")
    assert score_predictions(path, "gt").metrics["mask_mIoU"] == 100
    write_masks({"cat": 1})
    assert score_predictions(path, "gt").metrics["mask_mIoU"] == 25


def test_ambiguous_classes_need_a_rule():
    path = write_predictions({"a.jpg": [("object", CAT, 1)]}, "instance mask", ["object"])
    for gt in (write_masks({"cat": 1, "dog": 2}), write_json("gt.json", create_coco(GROUND_TRUTH))):
        with pytest.raises(InputError, match="Pair them with --match-class"):
            score_predictions(path, gt)
    assert score_predictions(path, "gt", match_class="object=all").metrics["mask_mIoU"] == 25
    assert score_predictions(path, "gt.json", match_class="object=all").metrics["recall"] == 50
    scores = score_predictions(path, write_coco({"a.jpg": [("cat", CAT)]}, classes=["cat"]))
    assert scores.metrics["mAP"] == 100 and '"cat" as "object"' in scores.text
    for rule, cause in [("cat=object", "NAME is a predicted class"), ("object=cow", "not a class")]:
        with pytest.raises(InputError, match=cause):
            score_predictions(path, "gt.json", match_class=rule)


@pytest.mark.parametrize(
    ("side", "section", "changes", "cause"),
    [
        ("gt", "images", {"height": 100, "width": 60}, "the image size is 60 x 100 px"),
        ("gt", "images", {"file_name": "b.jpg"}, 'both match the image "b.jpg"'),
        ("gt", "annotations", {"bbox": [100, 0, 5, 5]}, "lies outside the 100 x 60 px"),
        ("gt", "annotations", {"segmentation": {"size": SIZE, "counts": "55"}}, "do not cover"),
        ("predictions", "images", {"file_name": "b.jpg"}, '"b.jpg" 2 times'),
        ("predictions", "images", {"width": None}, 'no "width"'),
        ("predictions", "annotations", {"score": float("nan")}, '"score" is nan'),
        ("predictions", "annotations", {"score": None}, "Give the predictions first"),
        ("predictions", "annotations", {"bbox": None}, 'no "bbox"'),
    ],
)
def test_inconsistent_files_are_refused(side, section, changes, cause):
    contents = {"predictions": create_coco(PREDICTIONS), "gt": create_coco(GROUND_TRUTH)}
    contents[side][section][0] |= changes
    with pytest.raises(InputError, match=cause):
        score_predictions(*(write_json(f"{key}.json", value) for key, value in contents.items()))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda: "missing", "no such file"),
        (lambda: "gt", "no annotations found"),
        (lambda: write_coco({"c.jpg": [("cat", CAT)]}), "has none of the predicted images"),
        (lambda: write_coco({"a.jpg": []}), "has no box or mask to score against"),
        (lambda: write_coco({"a.jpg": [("cat", (0.1, 0.1, 0.3, 0.5))]}), "between 0 and 1"),
        (lambda: write_masks({"cat": 1}), "has only boxes"),
        (lambda: write_masks({"cat": 1}, size=(50, 50)), "the mask size is 50 x 50 px"),
    ],
)
def test_unusable_ground_truth_is_refused(write, cause):
    with pytest.raises(InputError, match=cause):
        score_predictions(write_predictions(), write())


def test_name_that_fits_several_images_is_refused():
    with pytest.raises(InputError, match="matches the predicted images"):
        score_predictions(write_predictions({"x/a.jpg": [], "y/a.jpg": []}), write_coco())


def test_output_directory_of_a_detector_has_masks_and_is_model_labeled():
    class Detector:
        names, identity = ["cat"], {}

        def stream(self, images):
            maps = np.zeros((1, *SIZE), np.float32)
            maps[0, 10:30, 10:20] = 1
            arrays = np.float32([CAT]), np.ones(1), np.zeros(1, int), np.ones(1)
            return (Detections(self.names, SIZE, *arrays, {"segmentation": maps}) for _ in images)

    Image.new("RGB", SIZE[::-1]).save("a.jpg")
    label_photos(Detector(), "a.jpg", "out", ["voc"])
    metrics = score_predictions("out", write_coco(has_masks=True)).metrics
    assert (metrics["mAP"], metrics["mask_mIoU"]) == (100, 50)
    for path in ("out/voc", "out/masks"):
        assert "model-labelled" in score_predictions("out", path).text


@pytest.mark.parametrize(
    ("kind", "stem"), [("box", "precision_recall"), ("class mask", "mask_iou")]
)
def test_command_prints_scores_and_replaces_no_file(kind, stem, capsys):
    command = ["eval", write_predictions(kind=kind), "--ground-truth", write_coco(has_masks=True)]
    Path(f"{stem}.png").write_text("the user's file")
    assert main(command) == 0
    dog_row = next(row for row in capsys.readouterr().out.splitlines() if row.startswith("dog"))
    assert dog_row.split()[-1] == ("50.0" if kind == "box" else "72.0")
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["plot"] == f"{stem}_2.png"
    assert Path(f"{stem}.png").read_text() == "the user's file"
    assert Image.open(f"{stem}_2.png").format == "PNG" and len(list(Path().glob("*.png"))) == 2
