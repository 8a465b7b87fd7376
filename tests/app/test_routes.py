import io
import json
import shlex
from threading import Event

import numpy as np
import pytest
from PIL import Image

from wsod_fss.apis import fit
from wsod_fss.app.tag_file import convert_tag_table
from wsod_fss.cli.arguments import build_parser

RED_BOX = {"boxes": [{"name": "red", "xyxy": [20, 30, 70, 80]}], "runs": [], "classes": []}
NO_OBJECTS = RED_BOX | {"boxes": []}


def wait_for_job(client, wait_until):
    wait_until(lambda: client.session.runner.job.status != "running")
    return client.get("/api/state").json


def upload_tags(client, text, **options):
    data = {"file": (io.BytesIO(text.encode()), "mine.csv"), "options": json.dumps(options)}
    return client.post("/api/tags", data=data).json


def parse_command(client, kind, **options):
    command = client.post(f"/api/jobs/{kind}", json=options | {"dry_run": True}).json["command"]
    return build_parser().parse_args(shlex.split(command)[1:])


def test_the_gallery_is_paged_and_decodes_no_image(open_client, image_directory):
    for number in range(45):
        (image_directory / f"z{number:02d}.jpg").touch()
    client = open_client()
    state = client.get("/api/state?page=9").json
    assert (state["page"], [item["name"] for item in state["items"]]) == (2, ["z43.jpg", "z44.jpg"])
    client.put("/api/images/1/tags", json={"tags": []})
    assert client.get("/api/state?task=detect&filter=labeled").json["order"] == [1]
    assert client.get("/api/state?task=detect&filter=unlabeled&search=.PNG").json["order"] == [
        0, 2, 3, 4,
    ]  # fmt: skip


def test_a_directory_opens_from_the_page_and_is_remembered(open_client, image_directory):
    client = open_client(None)
    assert "directory" not in client.get("/api/state").json
    assert "no such file" in client.post("/api/directory", json={"path": "typo"}).json["error"]
    client.post("/api/directory", json={"path": f' "{image_directory}" '})
    assert open_client(None).get("/api/state").json["image_count"] == 5


def test_a_large_rotated_images_mask_is_saved_upright_at_full_size(
    open_client, image_directory, monkeypatch
):
    monkeypatch.setattr("wsod_fss.app.images.EDITOR_SIDE", 40)
    exif = Image.Exif()
    exif[0x112] = 6
    Image.new("RGB", (160, 120)).save(image_directory / "0.jpg", exif=exif)
    client = open_client()
    assert Image.open(io.BytesIO(client.get("/api/images/0/pixels").data)).size == (30, 40)
    mask = {"boxes": [], "runs": [[1, 300], [0, 900]], "classes": ["sky"]}
    client.put("/api/images/0/annotation", json=mask)
    annotation = open_client().session.project.read_annotations("segment")["0.jpg"]
    assert annotation.size == (160, 120)
    rows = annotation.decode_label_map(["sky"], annotation.size).mean(axis=1)
    assert np.array_equal(rows, np.arange(160) < 40)
    assert open_client().get("/api/images/0").json["annotation"] == mask


@pytest.mark.parametrize(
    "change",
    [
        {"runs": [[1, 5]], "classes": ["a"]},
        {"runs": [[2, 19200]], "classes": ["a"]},
        {"boxes": [{"name": "a", "xyxy": [200, 0, 300, 10]}]},
        {"boxes": [{"name": "a", "xyxy": [0, 0, 10]}]},
        {"boxes": [{"name": "none", "xyxy": [0, 0, 10, 10]}]},
    ],
)
def test_an_invalid_annotation_keeps_the_saved_one(open_client, change):
    client = open_client()
    client.put("/api/images/0/annotation", json=RED_BOX)
    saved = client.get("/api/images/0").json
    assert client.put("/api/images/0/annotation", json=RED_BOX | change).status_code == 400
    assert client.get("/api/images/0").json == saved


def test_loaded_tags_are_previewed_and_keep_their_unknown_states(open_client):
    client, text = open_client(), "image,cat,dog\na,1,\nb,0,0\ngone,1,1\n"
    client.put("/api/images/1/tags", json={"tags": [["Cat", 1]]})
    assert upload_tags(client, text)["error"].startswith('mine.csv, row 4: image "gone" not found')
    preview = upload_tags(client, text, skip_missing=True)
    assert preview["rows"] == [["cat", 1, 1, 0], ["dog", 0, 1, 1]]
    assert preview["replaced_count"] == 1
    assert "mine.csv: skipped entries without an image: gone." in preview["notes"]
    assert client.session.project.read_tags() == {"b.png": {"Cat": 1}}
    upload_tags(client, text, skip_missing=True, apply=True)
    assert client.session.project.read_tags() == {"a.png": {"Cat": 1, "dog": -1}, "b.png": {}}


def test_a_canceled_run_keeps_its_results_and_continues(
    open_client, color_segmentor, monkeypatch, wait_until
):
    client, segment_image, calls = open_client(), color_segmentor.segment_image, []

    def cancel_during_second_image(self, rgb):
        calls.append(rgb)
        if len(calls) == 2:
            client.session.runner.cancel_job()
        return segment_image(self, rgb)

    monkeypatch.setattr(color_segmentor, "segment_image", cancel_during_second_image)
    client.put("/api/images/0/annotation", json=RED_BOX)
    client.post("/api/jobs/predict", json={"first_indices": [4, 1]})
    state = wait_for_job(client, wait_until)
    assert (state["job"]["status"], state["order"]) == ("canceled", [4, 1, 0, 2, 3])
    client.post("/api/jobs/predict", json={})
    assert wait_for_job(client, wait_until)["predicted_count"] == len(calls) == 5


def test_a_new_run_replaces_the_running_one(open_client, color_segmentor, monkeypatch, wait_until):
    client, started, resumed = open_client(), Event(), Event()
    segment_image = color_segmentor.segment_image

    def wait_and_segment(self, rgb):
        started.set()
        resumed.wait(60)
        return segment_image(self, rgb)

    monkeypatch.setattr(color_segmentor, "segment_image", wait_and_segment)
    client.put("/api/images/0/annotation", json=RED_BOX)
    client.post("/api/jobs/predict", json={})
    assert started.wait(60)
    client.post("/api/classes", json={"name": "unused"})
    client.put("/api/images/0/annotation", json=json.loads(json.dumps(RED_BOX).replace("red", "b")))
    client.post("/api/jobs/predict", json={})
    resumed.set()
    state = wait_for_job(client, wait_until)
    counts = {item["name"]: item["object_count"] for item in state["classes"]}
    assert (counts, state["is_outdated"]) == ({"red": None, "unused": None, "b": 4}, False)


def test_the_commands_name_the_projects_files(open_client, image_directory):
    (image_directory / "a.png").rename(image_directory / "$(a) 'b'.png")
    client = open_client()
    project = client.session.project
    for kind in ("fit", "export"):
        assert " yet. " in client.post(f"/api/jobs/{kind}", json={}).json["error"]
    client.put("/api/images/0/annotation", json=RED_BOX)
    first_output = parse_command(client, "export").out
    assert parse_command(client, "export", formats=["voc", "yolo"]).out == first_output
    client.put("/api/images/3/annotation", json=NO_OBJECTS)
    arguments = parse_command(client, "export")
    assert arguments.support == [
        [f"{image_directory}/$(a) 'b'.png", f"{project.root}/supports/$(a) 'b'.png.json"]
    ]
    assert list(map(str, arguments.negative)) == [f"{image_directory}/d.png"]
    assert arguments.out != first_output

    project.update_tags({"gone.png": {"red": 1}})
    (project.root / "models/001").mkdir(parents=True)
    (project.root / "models/001/model.json").touch()
    arguments = parse_command(client, "fit", fine_tune=True, epochs=3)
    assert (arguments.init.name, arguments.out.name) == ("001", "002")
    assert (arguments.epochs, arguments.skip_missing, arguments.device) == (3, True, "cpu")


def test_the_page_shows_the_tags_that_fit_reads(open_client, image_directory):
    client = open_client()
    project = client.session.project
    project.add_classes(["red", "blue", "green"])
    project.update_tags({"a.png": {"blue": 1, "green": 1}, "b.png": {"red": 1}, "d.png": {}})
    blue_box = RED_BOX | {"boxes": [{"name": "blue", "xyxy": [40, 20, 120, 90]}]}
    for index, annotation in enumerate([RED_BOX, NO_OBJECTS, blue_box]):
        client.put(f"/api/images/{index}/annotation?task=detect", json=annotation)
    assert "boxes determine" in client.put("/api/images/0/tags", json={"tags": []}).json["error"]
    items = client.get("/api/state?task=detect&filter=labeled").json["items"]
    table = fit(image_directory, project.tags_path, boxes=project.boxes_path, dry_run=True).table
    assert {item["name"]: dict(item["tags"]) for item in items} == convert_tag_table(table)


def test_fast_applies_to_predictions_and_exports_but_not_to_fit(
    open_client, color_segmentor, wait_until
):
    client = open_client(fast=True)
    client.put("/api/images/0/annotation", json=RED_BOX)
    client.session.project.update_tags({"a.png": {"red": 1}})
    client.post("/api/jobs/predict", json={})
    wait_for_job(client, wait_until)
    assert client.session._segmentor.options["fast"]
    assert parse_command(client, "export").fast
    assert "fast" not in parse_command(client, "fit")
    assert not parse_command(open_client(), "export").fast


def test_only_an_unused_class_can_be_removed(open_client):
    client = open_client()
    client.put("/api/images/0/annotation", json=RED_BOX)
    client.post("/api/classes", json={"name": "unused"})
    assert "is in use" in client.delete("/api/classes", json={"name": "red"}).json["error"]
    client.delete("/api/classes", json={"name": "unused"})
    assert [item["name"] for item in open_client().get("/api/state").json["classes"]] == ["red"]
