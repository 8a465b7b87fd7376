"""The page, in a real browser against the real server."""

import csv
import json
import shlex
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Thread
from unittest import mock

import numpy as np
import pytest
from playwright.sync_api import expect
from waitress import wasyncore

from wsod_fss.app.annotation import read_coco
from wsod_fss.app.server import open_server
from wsod_fss.app.tag_file import read_tag_file
from wsod_fss.cli.main import main
from wsod_fss.errors import InputError
from wsod_fss.serialization.model_directory import BUNDLED_MODELS

MARKUP = "<img src=x onerror=alert(1)>"
IMAGE_SIZE = (120, 160)

expect.set_options(timeout=90_000)


@pytest.fixture
def project_directory(tmp_path):
    return tmp_path / "project"


@pytest.fixture
def open_page(browser, project_directory):
    """Return a function that serves a directory and opens the page, which must log no error."""
    page, errors = browser.new_page(viewport={"width": 1100, "height": 600}), []
    page.set_default_timeout(90_000)
    page.on("pageerror", errors.append)
    page.on("console", lambda m: "Content Security Policy" in m.text and errors.append(m.text))

    def serve(server):
        with suppress(KeyboardInterrupt):
            server.serve_forever()

    def start_server(directory):
        server = stack.enter_context(
            open_server(directory, project_directory, 0, device="cpu", precision="auto")
        )
        thread, loop = Thread(target=serve, args=[server]), server._server
        thread.start()
        stack.callback(thread.join)
        stack.callback(loop.trigger.pull_trigger, lambda: wasyncore.close_all(loop._map))
        stack.callback(loop.task_dispatcher.shutdown)
        stack.callback(page.close)
        page.goto(server.launch_url)
        return page

    with ExitStack() as stack:
        yield start_server
    assert errors == []


@pytest.fixture
def executed_commands(monkeypatch):
    """Run the jobs' commands in this process, which has imported torch, and list them.

    A detector fits at 84 px, with score thresholds that a single epoch reaches.
    """
    commands = []
    monkeypatch.setattr("wsod_fss.evaluation.fit_review.FitReview.score_thresholds", [1e-9] * 2)

    def run_command(job, arguments):
        commands.append(arguments)
        assert main(arguments + ["--input-size", "84"] * (arguments[0] == "fit")) == 0

    monkeypatch.setattr("wsod_fss.app.jobs.run_command", run_command)
    return commands


@pytest.fixture
def reduced_segmentor(tmp_path, monkeypatch):
    """The bundled segmentor at an input size of 84 px, without its second pass."""
    directory = shutil.copytree(BUNDLED_MODELS["segmenter"], tmp_path / "segmentor")
    metadata = json.loads((directory / "model.json").read_text())
    metadata["model"]["zoom"] = None
    for pipeline in metadata["preprocessing"].values():
        next(step for step in pipeline if "size" in step)["size"] = 84
    (directory / "model.json").write_text(json.dumps(metadata))
    monkeypatch.setitem(BUNDLED_MODELS, "segmenter", directory)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def select_image(page, name):
    page.locator(".card", has_text=name).click()
    expect(page.locator("#image-name")).to_have_text(name)


def move_pointer(page, x, y):
    """Move to a pixel of the image, which must be fitted to the stage."""
    bounds, (height, width) = page.locator("#stage").bounding_box(), IMAGE_SIZE
    scale = min(bounds["width"] / width, bounds["height"] / height)
    page.mouse.move(
        bounds["x"] + bounds["width"] / 2 + (x - width / 2) * scale,
        bounds["y"] + bounds["height"] / 2 + (y - height / 2) * scale,
    )


def drag_pointer(page, x1, y1, x2, y2):
    move_pointer(page, x1, y1)
    page.mouse.down()
    move_pointer(page, x2, y2)
    page.mouse.up()


def submit_job(page, name, executed_commands, final_title):
    """Submit the open dialog, check that its command runs, and return that command's --out."""
    dialog = page.locator("dialog[open]")
    expect(dialog.get_by_role("button", name=name, exact=True)).to_be_enabled()
    command = shlex.split(dialog.locator("pre").text_content())
    click_button(dialog, name)
    expect(dialog).to_have_count(0)
    expect(page.locator("#job-log")).to_contain_text(shlex.join(command))
    expect(page.locator("#job-title")).not_to_contain_text("canceled")
    expect(page.locator("#cancel-job")).to_be_hidden()
    assert page.text_content("#job-title") == final_title, page.text_content("#job-log")
    assert command == ["wsod-fss", *executed_commands[-1]]
    return Path(command[command.index("--out") + 1])


def wait_for_cancel(job, arguments):
    job.report_progress("Training", 7, 50, "01:02")
    job.cancel_event.wait()
    job.raise_if_canceled()


def count_exported_objects(directory):
    with (directory / "counts.csv").open(encoding="utf-8-sig") as file:
        return sum(int(row["count"]) for row in csv.DictReader(file))


def read_saved_annotation(page, path, name):
    expect(page.locator("#save-status")).to_have_text("Saved")
    return read_coco(path)[name]


def test_editing_supports_updates_the_results(
    open_page, image_directory, project_directory, color_segmentor
):
    (image_directory / f"{MARKUP}.png").write_text("not an image")
    page = open_page(None)
    page.get_by_label("Image directory").fill(str(image_directory))
    click_button(page, "Open")
    expect(page.locator("#image-error")).to_contain_text(f"{MARKUP}.png: not an image")
    expect(page.locator(".card .error")).to_contain_text(f"{MARKUP}.png: not an image")

    select_image(page, "a.png")
    drag_pointer(page, 70, 80, 20, 30)
    page.get_by_label("New name").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator(".class-row .truncated")).to_have_text([MARKUP])
    (box,) = read_saved_annotation(page, project_directory / "supports/a.png.json", "a.png").boxes
    assert (box.name, box.xyxy) == (MARKUP, pytest.approx([20, 30, 70, 80], abs=0.5))

    with mock.patch.object(color_segmentor, "set_support", side_effect=InputError(MARKUP)):
        click_button(page, "Segment all images")
        expect(page.locator("#job-message.error")).to_have_text(MARKUP)
    click_button(page, "Segment all images")
    expect(page.locator("#job-message")).to_have_text("Predicted 5 of 6 images.")
    names = ["e.png", "a.png", "b.png", "c.png", "d.png", f"{MARKUP}.png"]
    expect(page.locator(".card strong")).to_have_text(names)
    expect(page.locator(".card", has_text="b.png")).to_contain_text(f"2 \u00d7 {MARKUP}")
    expect(page.locator(".class-row .count")).to_have_text(["1", "4"])

    # A box replaces the predicted mask of its class.
    select_image(page, "b.png")
    drag_pointer(page, 10, 10, 50, 50)
    annotation = read_saved_annotation(page, project_directory / "supports/b.png.json", "b.png")
    assert (len(annotation.boxes), annotation.masks) == (1, {})
    page.keyboard.press("Control+z")

    # An edit of a prediction is a support, and undoing it restores the prediction.
    select_image(page, "e.png")
    support_path = project_directory / "supports/e.png.json"
    page.keyboard.press("e")
    drag_pointer(page, 60, 70, 80, 70)
    expect(page.locator("#image-status")).to_have_text("Support")
    page.keyboard.press("Control+z")
    expect(page.locator("#image-status")).to_have_text("Prediction")
    assert not support_path.exists()
    page.keyboard.press("Control+Shift+z")
    page.get_by_label("Class name").fill("blue")
    page.keyboard.press("Enter")
    expect(page.locator(".class-row[aria-pressed=true]")).to_contain_text("blue")
    page.keyboard.press("p")
    move_pointer(page, 125, 30)
    page.mouse.wheel(0, -100)
    page.mouse.down()
    page.mouse.up()
    annotation = read_saved_annotation(page, support_path, "e.png")
    labels = annotation.decode_label_map([MARKUP, "blue"], IMAGE_SIZE)
    assert labels[[61, 70, 78], 70].tolist() == [1, 0, 1]
    assert np.argwhere(labels == 2).mean(axis=0) + 0.5 == pytest.approx([30, 125], abs=0.6)

    select_image(page, "d.png")
    click_button(page, "No objects")
    expect(page.locator("#advice")).to_contain_text("supports have changed")
    page.keyboard.press("r")
    expect(page.locator(".class-row .count")).to_have_text(["2", "4", "1", "2"])
    page.reload()
    expect(page.locator("#image-status")).to_have_text("Negative")
    expect(page.locator("#summary")).to_have_text("2 supports, 1 negative")
    assert "token" not in page.url and page.locator("img[src=x]").count() == 0


def test_the_segment_loop_with_the_bundled_model(
    open_page, image_directory, reduced_segmentor, executed_commands
):
    originals = {path: path.read_bytes() for path in image_directory.iterdir()}
    page = open_page(image_directory)
    select_image(page, "a.png")
    drag_pointer(page, 20, 30, 70, 80)
    click_button(page, "Save")
    click_button(page, "Segment all images")
    expect(page.locator("#job-message")).to_have_text("Predicted 5 of 5 images.")
    select_image(page, "b.png")
    click_button(page, "Add as support")
    select_image(page, "c.png")
    click_button(page, "No objects")
    expect(page.locator("#summary")).to_have_text("2 supports, 1 negative")
    click_button(page, "Segment all images")
    expect(page.locator("#advice")).to_contain_text("Correct a wrong result")

    expect(page.locator("#job-title")).to_have_text("Segmentation finished")
    click_button(page, "Export…")
    page.get_by_label("yolo").check()
    expect(page.locator("#export-dialog pre")).to_contain_text("--format yolo")
    out = submit_job(page, "Export", executed_commands, "Export finished")
    assert int(page.text_content(".count:last-child")) == count_exported_objects(out) > 0
    assert (out / "yolo/labels/b.txt").read_text() and not (out / "yolo/labels/c.txt").read_text()
    assert {path: path.read_bytes() for path in image_directory.iterdir()} == originals


def test_the_detect_loop_with_real_fits(
    open_page, image_directory, project_directory, executed_commands, tmp_path
):
    page = open_page(image_directory)
    click_button(page, "Detect")
    click_button(page, "Load tags…")
    (tmp_path / "mine.csv").write_text("file;label\ne;red\ne;blue\n")
    page.get_by_label("Tag file").set_input_files(tmp_path / "mine.csv")
    expect(page.locator("#import-preview tr")).to_contain_text(["Class", "blue100", "red100"])
    click_button(page, "Use these tags")
    expect(page.locator(".class-row")).to_have_count(2)
    for key in "2 > 1 2 1 > 1 > 0".replace(">", "ArrowRight").split():
        page.keyboard.press(key)
    expect(page.locator("#summary")).to_have_text("5 images labeled, 0 with boxes")
    tags = [sorted(states) for states in read_tag_file(project_directory / "tags.csv").values()]
    assert tags == [["red"], ["red"], ["blue"], [], ["blue", "red"]]

    with mock.patch("wsod_fss.app.jobs.run_command", wait_for_cancel):
        click_button(page, "Fit a detector…")
        page.get_by_label("Epochs").fill("1")
        click_button(page, "Fit")
        expect(page.locator("#job-message")).to_have_text("Training · 7 of 50 · 01:02 left")
        page.click("#cancel-job")
        expect(page.locator("#job-title")).to_have_text("Fit canceled")
    click_button(page, "Fit a detector…")
    first_model = submit_job(page, "Fit", executed_commands, "Detection finished")

    # Replace the predictions with two boxes. Move, resize and relabel one, and delete the other.
    select_image(page, "a.png")
    for key in "b0":
        page.keyboard.press(key)
    expect(page.locator("#image-status")).to_have_text("Negative")
    page.keyboard.press("1")
    for coordinates in [(10, 20, 40, 50), (100, 10, 130, 40), (110, 20, 110, 20)]:
        drag_pointer(page, *coordinates)
    page.keyboard.press("Delete")
    for coordinates in [(25, 35, 25, 35), (25, 35, 35, 45), (50, 60, 70, 80)]:
        drag_pointer(page, *coordinates)
    page.keyboard.press("2")
    (box,) = read_saved_annotation(page, project_directory / "boxes.json", "a.png").boxes
    assert (box.name, box.xyxy) == ("red", pytest.approx([20, 30, 70, 80], abs=0.5))

    click_button(page, "Fit a detector…")
    page.get_by_label("Start from the latest detector").check()
    expect(page.locator("#fit-dialog pre")).to_contain_text(f"boxes.json --init {first_model}")
    second_model = submit_job(page, "Fit", executed_commands, "Detection finished")
    click_button(page, "Export…")
    out = submit_job(page, "Export", executed_commands, "Export finished")
    assert second_model != first_model and str(second_model) in executed_commands[-1]
    displayed_counts = page.locator(".count:last-child").all_text_contents()
    assert sum(map(int, displayed_counts)) == count_exported_objects(out) > 0
