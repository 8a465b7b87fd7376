"""`fit` with a mock in place of training, and short real trainings."""

import json
import os
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from wsod_fss.apis import WeakDetInferencer, fit
from wsod_fss.apis.fit_recipe import MINED_CONFIGS, SCENE_CONFIGS, choose_configs, choose_input_size
from wsod_fss.apis.fit_training import FitRun, repeat_rare_rows
from wsod_fss.errors import InputError
from wsod_fss.evaluation.fit_review import FitReview
from wsod_fss.models import WCCN
from wsod_fss.results import Detections
from wsod_fss.serialization.model_directory import BUNDLED_MODELS

TAGS = {"a": "crab", "b": "gull", "c": "crab;gull", "d": "", "e": "crab"}


def write_tags(tags):
    rows = "".join(f"{stem}.jpg,{names}\n" for stem, names in tags.items())
    Path("tags.csv").write_text(f"image,tags\n{rows}", encoding="utf-8")


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WSOD_FSS_CACHE", str(tmp_path / "cache"))
    Path("images").mkdir()
    for seed, stem in enumerate(TAGS):
        pixels = np.random.default_rng(seed).integers(0, 256, (56, 56, 3), np.uint8)
        Image.fromarray(pixels).save(f"images/{stem}.jpg")
    write_tags(TAGS)


def write_boxes(boxes):
    """`boxes` maps an image's stem to its class names, each of which gets a box."""
    Path("boxes").mkdir(exist_ok=True)
    for stem, names in boxes.items():
        shapes = [
            {"label": name, "shape_type": "rectangle", "points": [[7 * k, 14], [28 + 7 * k, 42]]}
            for k, name in enumerate(names)
        ]
        Path(f"boxes/{stem}.json").write_text(json.dumps({"shapes": shapes}))


@pytest.fixture
def trainer(monkeypatch):
    def train_and_review(table, is_training, held_out, *arguments):
        saved = Mock(write=lambda directory, **_: (directory / "model.json").write_text("{}"))
        empty = np.zeros((0, 4)), np.zeros(0), np.zeros(0, int), np.ones(len(table.classes))
        results = [Detections(table.classes, (56, 56), *empty)] * len(held_out)
        scores = np.ones(table.tags.shape)
        return saved, FitReview(table, held_out, scores, results, dict(enumerate(results)))

    mock = Mock(side_effect=train_and_review)
    monkeypatch.setattr("wsod_fss.apis.fit_training.train_and_review", mock)
    return mock


def test_an_interrupted_fit_resumes_to_the_same_model(
    interrupt_call, have_same_weights, monkeypatch
):
    monkeypatch.setattr("wsod_fss.apis.fit_training.CHECKPOINT_INTERVAL", 2)
    fit("images", "tags.csv", out="uninterrupted", epochs=3, input_size=56)
    steps = interrupt_call(WCCN, "loss", 4)
    with pytest.raises(KeyboardInterrupt):
        fit("images", "tags.csv", out="model", epochs=3, input_size=56)
    summary = fit("images", "tags.csv", out="model", epochs=3, input_size=56)
    assert len(steps) == 4 + 2 and have_same_weights(Path("model"), Path("uninterrupted"))
    detector = WeakDetInferencer("model")
    assert detector.names == ["crab", "gull"] and detector.metadata["image_sizes"] == [56, 56]
    assert detector.score_thresholds.tolist() == summary.review.score_thresholds
    assert not [path for path in Path("cache/fits").iterdir() if path.is_dir()]


def test_boxes_alone_teach_a_class_in_every_image_and_init_keeps_it():
    random = np.random.default_rng(0)
    for stem in "abcde":
        pixels = random.integers(0, 40, (56, 56, 3), np.uint8)
        pixels[14:42, :28] = (250, 30, 30)
        Image.fromarray(pixels).save(f"images/{stem}.jpg")
    write_boxes({stem: ["shell"] for stem in "abcd"})
    summary = fit("images", boxes="boxes", out="first", epochs=40, input_size=112)
    assert summary.table.tags[:, 0].tolist() == [1, 1, 1, 1, -1]
    first = WeakDetInferencer("first")("images/e.jpg")
    assert np.abs(first.boxes[0] - [0, 14, 28, 42]).max() < 5

    write_tags({"a": "crab;shell", "b": "shell", "c": "crab;shell"})
    frozen = {"optim_wrapper.optimizer.lr": 0}
    fit("images", "tags.csv", init="first", out="second", epochs=1, options=frozen)
    second = WeakDetInferencer("second")("images/e.jpg")
    assert second.names == ["shell", "crab"]
    assert np.abs(second.boxes[second.labels == 0][0] - first.boxes[0]).max() < 1


def test_init_of_another_recipe_keeps_only_the_tagged_classes():
    write_tags({"a": "Dog", "b": "crab", "c": ""})
    summary = fit(
        "images", "tags.csv", init=BUNDLED_MODELS["detector"], out="model", epochs=1, input_size=56
    )
    assert summary.review.table.classes == ["Dog", "crab"] and "are not kept: aero" in summary.text


def test_unlabeled_images_are_not_trained_on(trainer):
    write_boxes({"a": ["crab"], "b": []})
    fit("images", boxes="boxes", out="model")
    assert trainer.call_args.args[1].tolist() == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "--epochs is 0"),
        ({"input_size": "9000"}, '--input-size is "9000"'),
        ({"backbone": "huge"}, '--backbone is "huge"'),
        ({"init": "images"}, "images has no model.json"),
        ({"init": BUNDLED_MODELS["segmenter"]}, "not a DINOv2 detector"),
        ({"init": BUNDLED_MODELS["detector"], "backbone": "base"}, "has the small backbone"),
    ],
)
def test_invalid_options_fail_before_training(trainer, options, message):
    with pytest.raises(InputError, match=message):
        fit("images", "tags.csv", out="model", **options)
    assert not trainer.called


@pytest.mark.parametrize(
    ("shape", "object_side", "expected"),
    [
        ((200, 200), 3, 336),
        ((50, 60), 3, 224),
        ((416, 416), 3, 560),
        ((700, 1000), 3, 672),
        ((700, 1000), 12, 448),
    ],
)
def test_only_small_objects_enlarge_the_input(shape, object_side, expected):
    assert choose_input_size(np.array([shape] * 3), lambda size: object_side) == expected


def test_only_large_objects_of_several_classes_select_the_scene_recipe():
    single, multiple = np.eye(4, dtype=int), np.eye(4, dtype=int) + np.eye(4, k=1, dtype=int)
    half_unknown = np.where(np.arange(4) % 2, -1, multiple)
    cases = [(multiple, 12), (half_unknown, 12), (multiple, 3), (single, 12), (2 * single - 1, 12)]
    chosen = [choose_configs(tags, 448, Mock(return_value=side)) for tags, side in cases]
    assert chosen == [SCENE_CONFIGS] * 2 + [MINED_CONFIGS] * 3


def test_annotated_images_and_rare_classes_repeat():
    tags, rows = np.repeat([[1, 0], [0, 1]], [9, 2], axis=0), np.arange(11)
    assert repeat_rare_rows(rows, tags, rows < 0).tolist() == rows.tolist()
    assert np.bincount(repeat_rare_rows(rows, tags, rows == 0)).tolist() == [5, *[1] * 8, 2, 2]


def test_counts_are_printed_before_training(trainer, capsys):
    trainer.side_effect = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        fit("images", "tags.csv", out="model")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[2:4] == [["3", "2", "0", "crab"], ["2", "3", "0", "gull"]]


def test_an_interrupted_run_resumes_in_the_same_work_directory(trainer):
    train_and_review, trainer.side_effect = trainer.side_effect, KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        fit("images", "tags.csv", out="model")
    work_directory = trainer.call_args.args[3]
    assert work_directory.is_dir() and not Path("model").exists()
    trainer.side_effect = train_and_review
    fit("images", "tags.csv", out="model")
    assert trainer.call_args.args[3] == work_directory and not work_directory.exists()
    assert sorted(path.name for path in Path("model").iterdir()) == [
        "doubtful_tags.csv",
        "model.json",
        "review.html",
        "review.md",
    ]


def test_unreadable_images_and_constant_classes_are_dropped(trainer):
    Path("images/e.jpg").write_bytes(b"\xff\xd8\xff")
    write_tags({stem: f"{names};shore" for stem, names in TAGS.items()} | {"e": "rare"})
    summary = fit("images", "tags.csv", out="model")
    table = trainer.call_args.args[0]
    assert table.classes == ["crab", "gull"]
    assert table.tags.tolist() == [[1, 0], [0, 1], [1, 1], [0, 0]]
    assert len(summary.skipped) == 1 and "e.jpg" in summary.skipped[0]
    assert '"shore" cannot be learned from tags, as it is in every image' in summary.text


def test_a_non_utf8_file_name_is_escaped_in_the_review(trainer):
    Path(os.fsdecode(b"images/caf\xe9.jpg")).write_bytes(Path("images/a.jpg").read_bytes())
    fit("images", "tags.csv", out="model")
    assert r"caf\\xe9.jpg" in Path("model/review.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("tags", "out", "message"),
    [
        (TAGS, None, "--out is required"),
        (TAGS, "images", "^images: "),
        (TAGS, "new/" + "n" * 300, "cannot write"),
        (dict.fromkeys(TAGS, "crab"), "model", "Add images without it"),
        ({"a": ";".join(map(str, range(255))), "b": ""}, "model", "255 classes, over 254"),
    ],
    ids=["no out", "non-empty out", "long name", "constant class", "too many classes"],
)
def test_invalid_input_fails_before_training(trainer, tags, out, message):
    write_tags(tags)
    with pytest.raises(InputError, match=message):
        fit("images", "tags.csv", out=out)
    assert not trainer.called and set(Path().iterdir()) == {Path("images"), Path("tags.csv")}


def test_a_read_only_parent_fails_before_training(trainer, monkeypatch):
    # Permission bits do not restrict root, so the failure is injected.
    monkeypatch.setattr(os, "mkdir", Mock(side_effect=OSError(30, "Read-only file system")))
    with pytest.raises(InputError, match=r"model: cannot write \(Read-only file system\)"):
        fit("images", "tags.csv", out="model")
    assert not trainer.called


def test_the_review_maps_flipped_boxes_back_and_boxes_set_the_input_size():
    random, boxes = np.random.default_rng(0), [[x, 14, x + 28, 42] for x in (0, 28) * 7]
    Path("boxes").mkdir()
    for index, (x1, y1, x2, y2) in enumerate(boxes):
        pixels = random.integers(0, 40, (56, 56, 3), np.uint8)
        pixels[y1:y2, x1:x2] = (250, 30, 30)
        Image.fromarray(pixels).save(f"images/{index:02d}.jpg")
        shape = {"label": "shell", "shape_type": "rectangle", "points": [[x1, y1], [x2, y2]]}
        Path(f"boxes/{index:02d}.json").write_text(json.dumps({"shapes": [shape]}))
    review = fit("images", boxes="boxes", out="model", epochs=20, input_size=140).review
    assert sorted(review.perturbed) == np.flatnonzero(review.held_out).tolist()
    for row, result in review.perturbed.items():
        assert np.abs(result.boxes[0] - boxes[row]).max() < 10
    assert review.evidence[0].stable.tolist() == [True] * 4 and review.evidence[0].ap == 100

    rows, options = np.arange(len(review.held_out)), Mock(precision="fp32")
    run = FitRun(review.table, np.full((len(rows), 2), 56), Path(), options, "cpu")
    assert run.measure_object_side(448, rows) == pytest.approx(16)
