"""The scripts that inspect a dataset or a detector."""

import re

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from wsod_fss.annotations.coco import open_coco
from wsod_fss.annotations.episode_lists import read_episode_list
from wsod_fss.annotations.voc import read_objects
from wsod_fss.apis import evaluate


@pytest.fixture
def flags(synthetic_root, tmp_path):
    return ["--data-root", synthetic_root, "--work-dir", tmp_path]


def read_table_row(text, title):
    (row,) = [line for line in text.splitlines() if line.startswith(f"| {title}")]
    return [float(cell) for cell in row.split("|")[2:-1]]


def test_analyze_agrees_with_corloc(run_tool, flags, demo_detector, load_tiny_config, tmp_path):
    command = ["analyze", "wccn_demo.py", demo_detector, *flags, "--limit", 12, "--split", "train"]
    rates = read_table_row(run_tool(*command, "--images", "train_0003"), "mean")
    expected = evaluate(load_tiny_config("wccn_demo.py", mode="test", limit=12), demo_detector)
    assert expected["CorLoc"] > 0 and rates[0] == pytest.approx(expected["CorLoc"], abs=0.06)
    assert sum(rates) == pytest.approx(100, abs=0.3)
    assert Image.open(tmp_path / "analysis/precision_recall.png").width > 200
    width, height = Image.open(tmp_path / "analysis/stages.jpg").size
    assert width > 2 * height  # One row of three stages.
    assert "--images absent" in run_tool(*command, "--images", "absent", status=2)


def test_pseudo_boxes_have_only_their_images_tags(
    run_tool, flags, demo_detector, synthetic_root, tmp_path
):
    command = ["export_pseudo_boxes", "wccn_demo.py", demo_detector, *flags, "--limit", 6]
    output = run_tool(*command, "--out", tmp_path / "boxes.json", "--min-share", 1)
    coco = open_coco(tmp_path / "boxes.json")
    assert f"Wrote {len(coco.anns)} model-labelled" in output and len(coco.anns) >= 6
    assert [x["file_name"] for x in coco.imgs.values()] == [f"train_000{i}.jpg" for i in range(6)]
    for img_id, image in coco.imgs.items():
        xml = synthetic_root / "VOC2012/Annotations" / image["file_name"].replace("jpg", "xml")
        names = [coco.cats[box["category_id"]]["name"] for box in coco.imgToAnns[img_id]]
        assert len(names) == len(set(names)) and set(names) <= set(read_objects(xml).names)


def test_proposal_recall_counts_the_covered_objects(run_tool, flags, synthetic_root, tmp_path):
    ids = ["val_0000", "val_0001"]
    objects = [read_objects(synthetic_root / f"VOC2012/Annotations/{x}.xml").boxes for x in ids]
    boxes = np.empty(2, object)
    boxes[:] = [np.array([objects[0][0], [0, 0, 2, 2]]), np.array([[0, 0, 2, 2.0]])]
    savemat(tmp_path / "boxes.mat", {"images": np.array(ids, object), "boxes": boxes})
    source = {"type": "ProposalFile", "path": tmp_path / "boxes.mat", "layout": "xyxy"}
    options = [f"test_dataloader.dataset.proposals.{key}={value}" for key, value in source.items()]
    output = run_tool(
        "proposal_recall", "wccn_demo.py", *flags, "--limit", 2, "--cfg-options", *options
    )
    recall = 100 / sum(map(len, objects))
    assert read_table_row(output, "VOC2012 val")[1:] == pytest.approx([recall] * 2, abs=0.06)
    assert "has no proposals" in run_tool("proposal_recall", "wccn_demo.py", *flags, status=2)


def test_saved_episodes_are_those_of_the_fold(run_tool, flags, tmp_path):
    flags += ["--out", tmp_path / "list.txt"]
    run_tool("save_episodes", "brinet_demo.py", *flags, "--limit", 7, "--fold", 2, "--shots", 2)
    episodes = read_episode_list(tmp_path / "list.txt")
    assert [len(episode.supports) for episode in episodes] == [2] * 7
    assert {episode.label for episode in episodes} <= {7, 8, 9}
    assert "has no episodes" in run_tool("save_episodes", "wccn_demo.py", *flags, status=2)


@pytest.mark.parametrize(
    ("name", "options", "num_panels"),
    [
        ("wccn_demo.py", [], 1),
        ("wccn_demo.py", ["--phase", "val"], 2),
        ("brinet_demo.py", ["--shots", 2], 3),
        ("brinet_demo.py", ["--phase", "test"], 2),
    ],
)
def test_browse_dataset_draws_each_sample(run_tool, flags, tmp_path, name, options, num_panels):
    assert "Wrote 2 figures" in run_tool("browse_dataset", name, *flags, "--count", 2, *options)
    first, second = map(Image.open, sorted(tmp_path.glob("samples/*.jpg")))
    aspect_ratio = 4 / 3 if name == "wccn_demo.py" else 1
    assert round(first.width / first.height / aspect_ratio) == num_panels
    assert first.tobytes() != second.tobytes()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["train", "absent.py"], "absent.py: no such config"),
        (["train", "wccn_demo.py", "--cfg-options", "model"], "takes KEY=VALUE"),
        (["train", "wccn_demo.py", "--amp", "--precision", "fp32"], "--amp contradicts"),
        (["test", "wccn_demo.py", "absent"], "absent has no model.json"),
        (
            [
                "browse_dataset",
                "wccn_demo.py",
                "--cfg-options",
                "val_dataloader=None",
                "--phase",
                "val",
            ],
            "no val_dataloader",
        ),
    ],
)
def test_invalid_input_gives_one_line(run_tool, command, message):
    assert re.fullmatch(rf"error: .*{message}.*\n", run_tool(*command, status=2))


def test_a_flag_without_effect_is_a_usage_error(run_tool):
    assert "--device cpu" in run_tool("proposal_recall", "a.py", "--device", "cpu", status=2)
    assert "--launcher" in run_tool("analyze", "a.py", "model", "--launcher", "slurm", status=2)
