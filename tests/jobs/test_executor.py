import json
import multiprocessing
import os
import shutil
import signal
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from PIL import ExifTags, Image
from pycocotools.coco import COCO

from wsod_fss.annotations.readers import read_annotations
from wsod_fss.errors import InputError
from wsod_fss.images.decoding import read_image
from wsod_fss.jobs.executor import label_photos
from wsod_fss.results import Detections, Instances, Segmentation

ALL_FORMATS = ("yolo", "voc", "labelme")
RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
FORK = multiprocessing.get_context("fork")


class ColorSegmenter:
    """A fake inferencer that segments red and green pixels."""

    names = ["red", "green"]

    def __init__(self, support="first", before_image=lambda count: None):
        self.identity = {"model": "/home/private/model", "support": support}
        self.before_image = before_image
        self.predicted_names = []

    def stream(self, images):
        for image in images:
            self.before_image(len(self.predicted_names))
            self.predicted_names.append(Path(image).name)
            try:
                yield self.predict(read_image(image))
            except InputError as error:
                yield error

    def predict(self, rgb):
        maps = (rgb[..., :2].transpose(2, 0, 1) / 255).astype(np.float32)
        return Segmentation(self.names, rgb.shape[:2], maps.max(axis=(1, 2)) * 0.75, maps)


class ColorDetector(ColorSegmenter):
    stages = ("location", "segmentation")

    def predict(self, rgb):
        result = super().predict(rgb)
        labels = np.flatnonzero(result.presence > 0.5)
        rects = [cv2.boundingRect((result.mask == k + 1).view(np.uint8)) for k in labels]
        boxes = np.array([(x, y, x + w, y + h) for x, y, w, h in rects], np.float32).reshape(-1, 4)
        maps = dict.fromkeys(self.stages, result.score_maps)
        scores = result.presence[labels]
        return Detections(self.names, result.size, boxes, scores, labels, result.presence, maps)


class InstanceSegmenter(ColorSegmenter):
    """Splits each class's patch into a left and a right half."""

    def predict(self, rgb):
        result, boxes, labels = super().predict(rgb), [], []
        for label in np.flatnonzero(result.presence > 0.5):
            x, y, w, h = cv2.boundingRect((result.mask == label + 1).view(np.uint8))
            boxes += [(x, y, x + w // 2, y + h), (x + w // 2, y, x + w, y + h)]
            labels += [label, label]
        masks = [np.ones((y2 - y1, x2 - x1), bool) for x1, y1, x2, y2 in boxes]
        scores = 0.9 - 0.1 * np.arange(len(boxes))
        boxes = np.float32(boxes).reshape(-1, 4)
        result.instances = Instances(result.size, boxes, scores, np.array(labels, int), masks)
        return result


def write_image(path, color=RED, left=10):
    """Write a 60 x 40 image with a 20 x 10 patch."""
    rgb = np.zeros((40, 60, 3), np.uint8)
    rgb[5:15, left : left + 20] = color
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rgb).save(path)


def read_outputs(directory):
    paths = (path for path in directory.rglob("*") if ".wsod-fss" not in path.parts)
    return {p.relative_to(directory).as_posix(): p.read_bytes() for p in paths if p.is_file()}


def read_image_names(out):
    images = json.loads((out / "predictions.json").read_text())["images"]
    return [image["file_name"] for image in images]


@pytest.fixture
def images(tmp_path):
    directory = tmp_path / "images"
    write_image(directory / "a.png")
    write_image(directory / "b.bmp", GREEN, left=30)
    write_image(directory / "c.png", BLUE)
    write_image(directory / "été 1/d.PNG", left=0)
    return directory


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_reference_job(images, tmp_path):
    """Returns the outputs of one uninterrupted process."""

    def run():
        directory = tmp_path / "reference"
        shutil.rmtree(directory, ignore_errors=True)
        label_photos(ColorSegmenter(), [images], directory, ALL_FORMATS)
        return read_outputs(directory)

    return run


def test_segmentations_load_in_pycocotools_and_match_the_masks(images, out):
    summary = label_photos(ColorSegmenter(), [images], out)
    assert (summary.labeled_count, summary.skipped, summary.report) == (4, [], out / "report.html")
    coco = COCO(out / "predictions.json")
    assert read_image_names(out) == ["a.png", "b.bmp", "c.png", "été 1/d.PNG"]
    assert coco.dataset["categories"] == [{"id": 1, "name": "red"}, {"id": 2, "name": "green"}]
    keys = ("image_id", "category_id", "bbox", "area", "score")
    assert [[annotation[key] for key in keys] for annotation in coco.anns.values()] == [
        [1, 1, [10, 5, 20, 10], 200, 0.75],
        [2, 2, [30, 5, 20, 10], 200, 0.75],
        [4, 1, [0, 5, 20, 10], 200, 0.75],
    ]
    mask = Image.open(out / "masks/b.png")
    assert mask.mode == "P" and mask.getpalette()[:9] == [0, 0, 0, 128, 0, 0, 0, 128, 0]
    assert np.array_equal(mask, coco.annToMask(coco.anns[2]) * 2)
    assert not np.any(Image.open(out / "masks/c.png"))
    assert (out / "masks/été 1/d.png").is_file()


@pytest.mark.parametrize("stages", [(), ("location",), ("location", "segmentation")])
def test_detections_have_masks_only_with_a_segmentation_stage(images, out, stages):
    detector = ColorDetector()
    detector.stages = stages
    label_photos(detector, images, out, ["yolo"])
    assert COCO(out / "predictions.json").anns[2] == {
        "id": 2, "image_id": 2, "category_id": 2, "iscrowd": 0,
        "bbox": [30, 5, 20, 10], "area": 200, "score": 0.75,
    }  # fmt: skip
    assert (out / "yolo/labels/b.txt").read_text() == "1 0.666667 0.250000 0.333333 0.250000\n"
    coco_dataset = COCO(out / "coco/annotations/instances_default.json")
    assert coco_dataset.anns[2] == COCO(out / "predictions.json").anns[2] | {"segmentation": []}
    assert (out / "masks").exists() == ("segmentation" in stages)
    label_photos(detector, images, out)
    assert len(detector.predicted_names) == 4


ANNOTATION_PATHS = (
    "predictions.json", "coco/annotations/instances_default.json", "voc", "labelme", "yolo",
)  # fmt: skip


def test_touching_instances_are_separate_in_every_format(images, out):
    label_photos(InstanceSegmenter(), images, out)
    segmenter = InstanceSegmenter()
    label_photos(segmenter, images, out, ALL_FORMATS)  # Written from the records.
    assert segmenter.predicted_names == []
    for path in ANNOTATION_PATHS:
        entries = read_annotations(out / path).images
        assert [len(entry.objects) for entry in entries] == [2, 2, 0, 2], path
        boxes = [item.get_box((40, 60)) for item in entries[1].objects]
        tolerance = 1 if path in ("labelme", "yolo") else 0  # These pass through pixel centers.
        assert np.abs(np.subtract(boxes, [(30, 5, 40, 15), (40, 5, 50, 15)])).max() <= tolerance
    coco = COCO(out / "predictions.json")
    assert [coco.anns[number]["score"] for number in (3, 4)] == [0.9, 0.8]
    union = coco.annToMask(coco.anns[3]) + coco.annToMask(coco.anns[4])
    assert np.array_equal(2 * union, Image.open(out / "masks/b.png"))


@pytest.mark.parametrize("inferencer", [ColorSegmenter, InstanceSegmenter, ColorDetector])
def test_exports_are_model_labeled_until_edited(images, out, inferencer):
    label_photos(inferencer(), images, out, ALL_FORMATS)
    for path in ANNOTATION_PATHS:
        assert [x.is_model_labeled for x in read_annotations(out / path).images] == [True] * 4
    (out / "yolo/labels/c.txt").write_text("0 0.5 0.5 0.2 0.2")
    label_photos(inferencer(), images, out, prune=True)
    flags = [entry.is_model_labeled for entry in read_annotations(out / "yolo").images]
    assert flags == [True, True, False, True]


@pytest.mark.parametrize(("inferencer", "count"), [(InstanceSegmenter, 2), (ColorDetector, 1)])
def test_counts_follow_retained_pruned_and_edited_results(monday, tuesday, out, inferencer, count):
    rows = ["a.png,red,%d", "a.png,green,0", "b.png,red,0", "b.png,green,%d"]
    rows = [row.replace("%d", str(count)) for row in rows]
    label_photos(inferencer(), monday, out)
    label_photos(inferencer(), tuesday, out)
    assert (out / "counts.csv").read_text().splitlines() == ["image,class,count", *rows]
    label_photos(inferencer(), tuesday, out, prune=True)
    assert (out / "counts.csv").read_text().splitlines()[1:] == rows[2:]
    (out / "counts.csv").write_text("edited")
    assert label_photos(inferencer(), monday, out).preserved_files == ["counts.csv"]
    assert (out / "counts.csv").read_text() == "edited"


def test_records_without_the_newer_fields_are_reused(images, out, run_reference_job):
    label_photos(ColorSegmenter(), images, out, ALL_FORMATS)
    for path in (out / ".wsod-fss/records").iterdir():
        record = json.loads(path.read_text())
        del record["labels"]["instances"], record["yolo_checksum"]
        path.write_text(json.dumps(record))
    segmenter = ColorSegmenter()
    label_photos(segmenter, images, out)
    assert segmenter.predicted_names == [] and not (out / "counts.csv").exists()
    assert read_outputs(out) == run_reference_job()


def test_large_image_is_written_before_the_next_is_predicted(images, out, monkeypatch):
    def check_records(predicted_count):
        assert len(list(out.glob(".wsod-fss/records/[!.]*"))) == predicted_count

    monkeypatch.setattr("wsod_fss.jobs.executor.MAX_CONCURRENT_WRITE_PIXELS", 40 * 60 - 1)
    assert label_photos(ColorSegmenter(before_image=check_records), images, out).labeled_count == 4


def test_results_are_in_upright_coordinates(images, out):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(images / "a.png").save(images / "rotated.png", exif=exif)
    label_photos(ColorSegmenter(), images / "rotated.png", out)
    mask = Image.open(out / "masks/rotated.png")
    assert (mask.size, mask.getbbox()) == ((40, 60), (25, 10, 35, 30))


def test_rerun_labels_only_new_and_modified_images(images, out, run_reference_job):
    label_photos(ColorSegmenter(), [images], out, ALL_FORMATS)
    before = (images / "b.bmp").stat()
    write_image(images / "b.bmp", RED)  # The file size and modification time stay the same.
    os.utime(images / "b.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    (images / "c.png").touch()
    write_image(images / "e.bmp", GREEN)
    segmenter = ColorSegmenter()
    label_photos(segmenter, [images], out)
    assert segmenter.predicted_names == ["b.bmp", "e.bmp"]
    assert read_outputs(out) == run_reference_job()


def test_new_formats_and_deleted_files_need_no_inference(images, out, run_reference_job):
    label_photos(ColorSegmenter(), [images], out)
    shutil.rmtree(out / "masks")
    segmenter = ColorSegmenter()
    label_photos(segmenter, [images], out, ALL_FORMATS)
    assert segmenter.predicted_names == []
    assert read_outputs(out) == run_reference_job()


def test_labelme_files_follow_the_images(images, out, tmp_path):
    label_photos(ColorSegmenter(), [images], out, ["labelme"])
    label_photos(ColorSegmenter(), [images.rename(tmp_path / "moved")], out)
    shapes = json.loads((out / "labelme/été 1/d.json").read_text())
    assert shapes["imagePath"] == "../../../moved/été 1/d.PNG"


def test_damaged_record_is_recomputed(images, out, run_reference_job):
    label_photos(ColorSegmenter(), [images], out, ALL_FORMATS)
    record = min((out / ".wsod-fss/records").iterdir())
    record.write_bytes(record.read_bytes()[:50])
    segmenter = ColorSegmenter()
    label_photos(segmenter, [images], out)
    assert len(segmenter.predicted_names) == 1
    assert read_outputs(out) == run_reference_job()


@pytest.mark.parametrize("kill_index", [0, 1, 2, 6, 9, 20, 36])
def test_job_killed_at_any_write_continues(images, out, run_reference_job, kill_index):
    def run_until_killed():
        replace, calls = Path.replace, iter(range(100))

        def replace_or_kill(path, target):
            if next(calls) == kill_index:
                os.kill(os.getpid(), signal.SIGKILL)
            replace(path, target)

        Path.replace = replace_or_kill
        label_photos(ColorSegmenter(), [images], out, ALL_FORMATS)

    process = FORK.Process(target=run_until_killed)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    record_count = len(list(out.glob(".wsod-fss/records/[!.]*")))
    segmenter = ColorSegmenter()
    assert label_photos(segmenter, [images], out, ALL_FORMATS).preserved_files == []
    assert len(segmenter.predicted_names) == 4 - record_count
    assert read_outputs(out) == run_reference_job()


def test_unreadable_image_is_named_without_local_paths(images, out, tmp_path):
    (images / "a.png").write_text("not an image")
    summary = label_photos(ColorSegmenter(), [images], out)
    assert summary.labeled_count == 3
    assert [message.split(": ")[0] for message in summary.skipped] == [str(images / "a.png")]
    assert "a.png" not in read_image_names(out) and not (out / "masks/a.png").exists()
    assert "<li>a.png: not an image" in summary.report.read_text()
    for path in filter(Path.is_file, out.rglob("*")):
        assert str(tmp_path).encode() not in path.read_bytes()
        assert b"private" not in path.read_bytes()


def test_another_support_is_refused_and_nothing_changes(images, out):
    label_photos(ColorSegmenter(), [images], out)
    before = read_outputs(out)
    with pytest.raises(InputError, match=r"another model, support or setting \(changed: support\)"):
        label_photos(ColorSegmenter("second"), [images / "a.png"], out)
    (out / ".wsod-fss/job.json").unlink()
    with pytest.raises(InputError, match=r"job\.json: missing or damaged"):
        label_photos(ColorSegmenter("second"), [images / "a.png"], out)
    assert read_outputs(out) == before


def test_non_empty_directories_and_invalid_arguments_are_refused(images, out):
    before = read_outputs(images)
    with pytest.raises(InputError, match="contains other files"):
        label_photos(ColorSegmenter(), [images], images)
    with pytest.raises(InputError, match=r"a\.png: is not a directory"):
        label_photos(ColorSegmenter(), [images], images / "a.png/out")
    with pytest.raises(InputError, match='unknown format "csv"'):
        label_photos(ColorSegmenter(), [images], out, ["csv"])
    assert read_outputs(images) == before and not out.exists()
    label_photos(ColorSegmenter(), [images], out)
    with pytest.raises(InputError, match="is inside the output directory"):
        label_photos(ColorSegmenter(), [out / "masks"], out)


def test_user_edits_and_additions_are_preserved(images, out):
    label_photos(ColorSegmenter(), [images], out, ALL_FORMATS)
    user_files = [
        "labelme/a.json",
        "masks/b.png",
        "masks/new.png",
        "predictions.json",
        "voc/notes.txt",
    ]
    for name in user_files:
        (out / name).write_text("edited")
    write_image(images / "a.png", GREEN)
    write_image(images / "new.png")
    (images / "b.bmp").unlink()
    for _ in range(2):
        summary = label_photos(ColorSegmenter(), [images], out, prune=True)
        assert summary.preserved_files == user_files[:4]
    assert {(out / name).read_text() for name in user_files} == {"edited"}
    assert (out / "yolo/labels/a.txt").read_text().startswith("1 ")
    assert not (out / "voc/b.xml").exists()
    (out / "masks/new.png").unlink()
    label_photos(ColorSegmenter(), [images], out)
    assert np.sum(Image.open(out / "masks/new.png")) == 200


def test_output_directories_among_the_images_are_not_input(images):
    for name in ("first", "deep/second", "first"):
        assert label_photos(ColorSegmenter(), [images], images / name).labeled_count == 4


def test_second_job_on_a_locked_directory_is_refused(images, out, run_reference_job, monkeypatch):
    def start_second_job(_):
        with pytest.raises(InputError, match="another job is writing here"):
            label_photos(ColorSegmenter(), [images], out, ALL_FORMATS)
        with monkeypatch.context() as patch, pytest.raises(InputError, match="another job"):
            patch.setenv("RANK", "1")
            patch.setenv("WORLD_SIZE", "2")
            label_photos(ColorSegmenter(), [images / "a.png"], out)

    label_photos(ColorSegmenter(before_image=start_second_job), [images], out, ALL_FORMATS)
    assert read_outputs(out) == run_reference_job()


def test_ranks_split_the_images_and_match_a_single_process(images, out, run_reference_job):
    (images / "z.jpg").write_text("not an image")
    barrier, reports = FORK.Barrier(2), FORK.Queue()

    def run_rank(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        segmenter = ColorSegmenter(before_image=lambda count: count or barrier.wait(60))
        summary = label_photos(segmenter, [images], out, ALL_FORMATS)
        reports.put((summary, [name for name in segmenter.predicted_names if name != "z.jpg"]))

    ranks = [FORK.Process(target=run_rank, args=(rank,)) for rank in range(2)]
    for process in ranks:
        process.start()
    summaries, predicted_names = zip(*(reports.get(timeout=60) for _ in ranks), strict=True)
    for process in ranks:
        process.join()
    assert sorted(predicted_names) == [["a.png", "c.png", "d.PNG"], ["b.bmp"]]
    first, last = sorted(summaries, key=lambda summary: summary.is_final)
    assert (first.is_final, first.skipped) == (False, [])
    assert (last.labeled_count, len(last.skipped), last.preserved_files) == (4, 1, [])
    assert read_outputs(out) == run_reference_job()


def test_single_surviving_rank_completes_all_shards(images, out, run_reference_job, monkeypatch):
    expected = run_reference_job()
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", "3")
    with pytest.raises(InputError, match="RANK=3"):
        label_photos(ColorSegmenter(), [images], out)
    monkeypatch.setenv("RANK", "2")
    label_photos(ColorSegmenter(), [images], out, ALL_FORMATS)
    assert read_outputs(out) == expected


def test_full_disk_ends_the_job_with_a_message(images, out, monkeypatch):
    def raise_no_space(path, target):
        raise OSError(28, "No space left on device")

    def fill_disk(_):
        monkeypatch.setattr(Path, "replace", raise_no_space)

    with pytest.raises(InputError, match="No space left"):
        label_photos(ColorSegmenter(before_image=fill_disk), [images], out)
    monkeypatch.undo()
    assert read_outputs(out) == {}
    assert label_photos(ColorSegmenter(), [images], out).labeled_count == 4


def test_results_do_not_accumulate_in_memory(tmp_path, out):
    megabyte = 2**20

    class LargeResultSegmenter(ColorSegmenter):
        def predict(self, rgb):
            result = super().predict(rgb)
            result.payload = bytes(megabyte)
            return result

    for index in range(40):
        write_image(tmp_path / f"many/{index}.png")
    tracemalloc.start()
    try:
        label_photos(LargeResultSegmenter(), [tmp_path / "many"], out)
        assert tracemalloc.get_traced_memory()[1] < 15 * megabyte
    finally:
        tracemalloc.stop()


def read_all_files(directory):
    """Return the content and modification time of every file, including the job's state."""
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


@pytest.fixture
def monday(tmp_path):
    write_image(tmp_path / "monday/a.png")
    return tmp_path / "monday"


@pytest.fixture
def tuesday(tmp_path):
    write_image(tmp_path / "tuesday/b.png", GREEN)
    return tmp_path / "tuesday"


@pytest.mark.parametrize("world_size", ["1", "2"])
def test_second_input_directory_adds_to_the_results(
    monday, tuesday, out, tmp_path, monkeypatch, world_size
):
    label_photos(ColorSegmenter(), [monday, tuesday], tmp_path / "both", ALL_FORMATS)
    monkeypatch.setenv("WORLD_SIZE", world_size)
    label_photos(ColorSegmenter(), monday, out)
    summary = label_photos(ColorSegmenter(), tuesday, out, ALL_FORMATS)
    assert (summary.labeled_count, summary.retained_count) == (1, 1)
    assert read_image_names(out) == ["a.png", "b.png"]
    assert read_outputs(out) == read_outputs(tmp_path / "both")


@pytest.mark.parametrize("is_mounted", [True, False])
def test_same_name_in_another_directory_is_refused(monday, tuesday, out, tmp_path, is_mounted):
    write_image(tuesday / "a.png", GREEN)
    label_photos(ColorSegmenter(), monday, out)
    if not is_mounted:
        monday.rename(tmp_path / "unmounted")
    before = read_outputs(out)
    with pytest.raises(InputError, match=r"tuesday/a\.png: .*monday/a\.png\. Give another --out"):
        label_photos(ColorSegmenter(), tuesday, out)
    assert read_outputs(out) == before


def test_colliding_directories_can_be_given_together(monday, tuesday, out):
    write_image(tuesday / "a.png", GREEN)
    label_photos(ColorSegmenter(), monday, out)
    segmenter = ColorSegmenter()
    for inputs in ([monday, tuesday], [tuesday], [monday]):
        label_photos(segmenter, inputs, out)
        assert read_image_names(out) == ["a.png", "tuesday/a.png", "tuesday/b.png"]
    assert segmenter.predicted_names == ["a.png", "b.png"]
    assert [np.max(Image.open(out / f"masks/{s}.png")) for s in ("a", "tuesday/a")] == [1, 2]


def test_editing_a_copy_does_not_replace_the_result_of_the_original(monday, out, tmp_path):
    label_photos(ColorSegmenter(), monday, out)
    copy = shutil.copytree(monday, tmp_path / "copy")
    segmenter = ColorSegmenter()
    label_photos(segmenter, copy, out)
    assert segmenter.predicted_names == []
    write_image(copy / "a.png", GREEN)
    with pytest.raises(InputError, match="another image"):
        label_photos(segmenter, copy, out)


def test_subset_of_the_inputs_changes_nothing(images, out):
    label_photos(ColorSegmenter(), images, out, ALL_FORMATS)
    before = read_outputs(out)
    label_photos(ColorSegmenter(), images / "été 1/d.PNG", out)
    assert label_photos(ColorSegmenter(), images, out, exclude="*.png").retained_count == 3
    assert read_outputs(out) == before


def test_existing_stems_do_not_change(monday, tuesday, out):
    label_photos(ColorSegmenter(), monday, out)
    write_image(tuesday / "a.bmp", GREEN)
    for inputs in ([tuesday], [monday, tuesday]):
        label_photos(ColorSegmenter(), inputs, out)
        labels = {path.name: np.max(Image.open(path)) for path in (out / "masks").iterdir()}
        assert labels == {"a.png": 1, "a.bmp.png": 2, "b.png": 2}


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize("fault", ["corrupt", "dangling symlink"])
def test_temporarily_unreadable_image_keeps_its_results(images, out, tmp_path, fault, prune):
    label_photos(ColorSegmenter(), images, out, ALL_FORMATS)
    before, path = read_outputs(out), images / "a.png"
    backup = path.rename(tmp_path / "backup")
    if fault == "corrupt":
        path.write_text("not an image")
    else:
        path.symlink_to("unmounted/a.png")
    summary = label_photos(ColorSegmenter(), images, out, prune=prune)
    assert (len(summary.skipped), summary.retained_count) == (1, 1)
    for name in ("predictions.json", "masks/a.png", "yolo/labels/a.txt", "labelme/a.json"):
        assert (out / name).read_bytes() == before[name]
    assert "a.png" not in (out / "yolo/train.txt").read_text() + (out / "yolo/val.txt").read_text()
    backup.replace(path)
    segmenter = ColorSegmenter()
    label_photos(segmenter, images, out)
    assert segmenter.predicted_names == [] and read_outputs(out) == before


def test_unmounted_inputs_keep_their_results_and_are_not_pruned(monday, tuesday, out, tmp_path):
    (monday / "drive").symlink_to(tuesday)
    label_photos(ColorSegmenter(), monday, out)
    before = read_outputs(out)
    tuesday.rename(tmp_path / "unmounted")
    assert label_photos(ColorSegmenter(), monday, out).retained_count == 1
    with pytest.raises(InputError, match="drive: the symlink's target is missing"):
        label_photos(ColorSegmenter(), monday, out, prune=True)
    tuesday.mkdir()
    with pytest.raises(InputError, match="tuesday: contains no images"):
        label_photos(ColorSegmenter(), [monday, tuesday], out, prune=True)
    assert read_outputs(out) == before


@pytest.mark.parametrize("world_size", ["1", "2"])
def test_prune_leaves_only_the_results_of_the_inputs(
    images, tuesday, out, run_reference_job, monkeypatch, world_size
):
    expected = run_reference_job()
    monkeypatch.setenv("WORLD_SIZE", world_size)
    write_image(tuesday / "a.png", GREEN)
    write_image(tuesday / "nested/x.png")
    label_photos(ColorSegmenter(), [tuesday, images / "été 1"], out, ALL_FORMATS)
    assert label_photos(ColorSegmenter(), images, out, prune=True).pruned_count == 4
    assert read_outputs(out) == expected and not (out / "masks/nested").exists()


def test_directory_of_format_1_is_refused_and_unchanged(images, out):
    (out / ".wsod-fss").mkdir(parents=True)
    job = {"format_version": 1, "made_with": {}, "formats": [], "plan": ""}
    (out / ".wsod-fss/job.json").write_text(json.dumps(job))
    (out / "predictions.json").write_text("{}")
    before = read_all_files(out)
    with pytest.raises(InputError, match="another version of wsod-fss"):
        label_photos(ColorSegmenter(), images, out, prune=True)
    assert read_all_files(out) == before


def test_missing_index_is_refused(monday, tuesday, out):
    label_photos(ColorSegmenter(), monday, out)
    (out / ".wsod-fss/index.json").unlink()
    with pytest.raises(InputError, match=r"index\.json: missing or damaged"):
        label_photos(ColorSegmenter(), tuesday, out)
    assert read_image_names(out) == ["a.png"]


def test_long_and_non_utf8_names_are_labeled(monday, out):
    names = ["a.png", os.fsdecode(b"caf\xe9.png"), "n" * 250 + "1.png", "n" * 250 + "2.png"]
    for name in names:
        write_image(monday / name)
    assert label_photos(ColorSegmenter(), monday, out, ALL_FORMATS).skipped == []
    assert read_image_names(out) == names
    image_paths = [json.loads(p.read_text())["imagePath"] for p in (out / "labelme").iterdir()]
    assert sorted(image_paths) == [f"../../monday/{name}" for name in names]
    coco = json.loads((out / "coco/annotations/instances_default.json").read_text())
    assert coco["images"][1]["file_name"] == "caf\\udce9.png"


def test_symlink_loop_and_unwritable_path_skip_only_their_images(monday, out):
    label_photos(ColorSegmenter(), monday, out)
    (monday / "loop.png").symlink_to("loop.png")
    write_image(monday / "blocked/b.png")
    write_image(monday / "z.png")
    (out / "masks/blocked").write_text("a file")
    blocked, loop = label_photos(ColorSegmenter(), monday, out).skipped
    assert "blocked/b.png: cannot write" in blocked and "not a directory" in blocked
    assert "loop.png: cannot read (Too many levels of symbolic links)" in loop
    assert read_image_names(out) == ["a.png", "z.png"]


def test_polygon_file_has_one_annotation_per_component(monday, out):
    rgb = np.array(Image.open(monday / "a.png"))
    rgb[30:, 50:] = RED
    Image.fromarray(rgb).save(monday / "a.png")
    label_photos(ColorSegmenter(), monday, out)
    coco = COCO(out / "coco/annotations/instances_default.json")
    assert (out / "coco/images/default").is_dir()
    annotations = sorted(coco.anns.values(), key=lambda annotation: annotation["bbox"])
    assert [(a["bbox"], a["area"], np.shape(a["segmentation"])) for a in annotations] == [
        ([10, 5, 20, 10], 200, (1, 8)),
        ([50, 30, 10, 10], 100, (1, 8)),
    ]
    assert np.array_equal(sum(map(coco.annToMask, annotations)), Image.open(out / "masks/a.png"))


@pytest.mark.parametrize("supports_symlinks", [True, False])
def test_yolo_dataset_pairs_each_image_with_its_label(
    tmp_path, out, monkeypatch, supports_symlinks
):
    def refuse_symlink(path, target):
        raise PermissionError

    if not supports_symlinks:
        monkeypatch.setattr(Path, "symlink_to", refuse_symlink)
    names = ["images/0.png", "images_/0.png", "site/images/0.png", "labels/0.png", "v1./0.png"]
    names += ["line\nbreak.png", os.fsdecode(b"caf\xe9.png"), "0.png", "0.bmp", "1.tif"]
    for left, name in enumerate(names):
        write_image(tmp_path / "input" / name, left=left)
    label_photos(ColorDetector(), tmp_path / "input", out, ["yolo"])

    dataset = yaml.safe_load((out / "yolo/data.yaml").read_text())
    train, val = ((out / "yolo" / dataset[s]).read_text().splitlines() for s in ("train", "val"))
    assert (len(train), len(val)) == (8, 2)
    left_edges = []
    for line in train + val:
        image_path = line.replace("./", f"{out}/yolo/")
        label_path = Path("/labels/".join(image_path.rsplit("/images/", 1))).with_suffix(".txt")
        left_edges.append(Image.open(image_path).getbbox()[0])
        assert round(float(label_path.read_text().split()[1]) * 60) == left_edges[-1] + 10
    assert sorted(left_edges) == list(range(10))
    assert (out / "yolo/images/0.bmp.bmp").is_symlink() == supports_symlinks
