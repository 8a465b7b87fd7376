import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from wsod_fss import apis
from wsod_fss.cli import doctor
from wsod_fss.cli.arguments import build_parser
from wsod_fss.cli.exit_status import run_reporting_errors
from wsod_fss.cli.main import main
from wsod_fss.errors import InputError
from wsod_fss.images.decoding import read_image_size
from wsod_fss.results import Segmentation


def run_without_modules(modules, *arguments):
    """Run the command in a new process in which importing these modules fails."""
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({modules!r}));"
        "runpy.run_module('wsod_fss.cli', run_name='__main__')"
    )
    return subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("cat/a.png", "dog/b.png"):
        Path("images", name).parent.mkdir(parents=True)
        Image.new("RGB", (40, 30), "gray").save(f"images/{name}")
    Image.new("L", (40, 30)).save("empty.png")
    Path("notes.txt").write_text("not an image")


@pytest.fixture
def calls(monkeypatch):
    """Replaces the model API with fakes, and returns their recorded calls."""
    recorded_calls = []

    class Inferencer:
        names, identity, self_check = ["cat"], {}, {}

        def __init__(self, model, **options):
            recorded_calls.append((model, options))

        def set_support(self, supports, negative):
            recorded_calls.append((supports.names, list(map(str, negative))))

        def stream(self, images):
            for image in images:
                try:
                    maps = np.ones((1, 2, 2), np.float32)
                    yield Segmentation(self.names, read_image_size(image), np.ones(1), maps)
                except InputError as error:
                    yield error

    fakes = {"FewShotSegInferencer": Inferencer, "WeakDetInferencer": Inferencer}
    fakes["run_demo"] = lambda out: out / "report.html"
    fakes["export_onnx"] = lambda model, out, custom_imports: [out / f"{model}.onnx"]
    for name, fake in fakes.items():
        monkeypatch.setitem(vars(apis), name, fake)  # setattr would import the real one.
    return recorded_calls


def test_help_and_usage_errors_import_nothing_heavy():
    heavy = ["torch", "numpy", "cv2", "PIL", "jinja2"]
    process = run_without_modules(heavy, "segment", "--help")
    assert process.returncode == 0 and "--support IMAGE MASK [NAME]" in process.stdout
    assert run_without_modules(heavy, "detect", "images").returncode == 2


def test_input_errors_are_detected_without_torch():
    process = run_without_modules(
        ["torch"], "segment", "images", "--support", "images/cat/a.png", "empty.png", "--out", "o"
    )
    assert process.returncode == 2 and process.stderr.startswith("error: empty.png")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("detect images", "--out"),
        ("detect images --out o --score-thr nan", "not a number from 0 to 1"),
        ("detect images --out o --format yolo,csv", "not among yolo, voc, labelme"),
        ("detect images --out o --batch-size 0", "not an integer of at least 1"),
        ("detect images --out o --exclude *.png", "matches all"),
        ("detect images --out o --tile-size 8", "Give auto, off, or at least 32"),
        ("app --port 65536", "not a port number"),
        ("segment images --out o --support a b --negative missing.png", "missing.png: no such"),
        ("segment images --out o --support a b --negative notes.txt", "notes.txt: not an image"),
        ("detect missing --out o", "missing: no such file"),
        ("detect images --out images/cat", "images/cat: contains other files"),
        ("detect images --out o --model missing", "missing"),
        ("segment images --out o --support empty.png", "give IMAGE MASK"),
        ("segment images --out o --support images/cat/a.png missing.png", "missing.png"),
        ("export --out o --model missing", "missing"),
    ],
)
def test_invalid_input_prints_one_line_and_loads_no_model(line, cause, calls, capsys):
    assert main(line.split()) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert calls == [] and not Path("o").exists()


def test_segment_forwards_its_options(calls, capsys):
    line = "segment images --support images/cat/a.png 5,5,20,20 cat --out o --refine --device cpu"
    extra = ["--batch-size", "4", "--custom-imports", "plugin", "--instances", "--tile-size", "64"]
    extra += ["--negative", "images/dog", "--negative", "empty.png", "--backbone", "base"]
    assert main([*line.split(), "--format", "yolo,voc", "--format", "labelme", *extra]) == 0
    options = {"device": "cpu", "precision": "auto", "refine": True, "sam": False, "fast": False}
    options |= {"batch_size": 4, "custom_imports": ["plugin"]}
    options |= {"instances": True, "tile_size": 64, "backbone": "base"}
    assert calls == [(None, options), (["cat"], ["images/dog/b.png", "empty.png"])]
    assert capsys.readouterr().out == "Labeled 2 of 2 images. Report: o/report.html\n"
    for name in ("masks/cat/a.png", "yolo/labels/cat/a.txt", "voc/cat/a.xml", "labelme/cat/a.json"):
        assert Path("o", name).is_file()


@pytest.mark.parametrize(("iou", "warns"), [(0.5, False), (0.49, True)])
def test_segment_prints_the_self_check(calls, capsys, iou, warns):
    apis.FewShotSegInferencer.self_check = {"cat": iou}
    assert main(["segment", "images", "--support", "empty.png", "5,5,20,20", "--out", "o"]) == 0
    output = capsys.readouterr()
    assert output.out.startswith(f"Self-check IoU on the support: cat {iou:.2f}.\n")
    assert output.err.startswith('warning: the masks of "cat" are unreliable') == warns


def test_detect_names_skipped_images_and_preserved_files(calls, capsys):
    Path("images/c.jpg").write_text("not an image")
    line = ["detect", "images", "--out", "o", "--score-thr", "0", "--fast", "--precision", "fp32"]
    assert main(line) == 1
    options = {
        "device": None,
        "precision": "fp32",
        "score_thr": 0,
        "fast": True,
        "tile_size": "auto",
    }
    assert calls == [(None, options | {"batch_size": None, "custom_imports": []})]
    assert capsys.readouterr().err.splitlines()[-1].startswith("skipped: images/c.jpg: not an")
    assert len(json.loads(Path("o/predictions.json").read_text())["images"]) == 2
    Path("o/masks/cat/a.png").write_text("edited")
    main(line)
    assert "kept: your version of masks/cat/a.png." in capsys.readouterr().err


def test_demo_and_export(calls, capsys, monkeypatch):
    assert main(["demo"]) == 0
    assert capsys.readouterr().out == "Report: work_dirs/demo/report.html\n"
    monkeypatch.setattr("wsod_fss.cli.models.read_model_directory", lambda directory: None)
    assert main(["export", "--out", "o"]) == 0
    assert sorted(capsys.readouterr().out.split()) == ["o/detector.onnx", "o/segmenter.onnx"]


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (InputError("a\nb.jpg: damaged."), 2, "error: a b.jpg: damaged.\n"),
        (PermissionError(13, "Permission denied", "a"), 2, "error: a: Permission denied.\n"),
        (KeyboardInterrupt(), 130, "\nInterrupted.\n"),
        (KeyError("a bug"), 70, "Traceback"),
    ],
)
def test_exit_status(error, status, message, capsys):
    def raise_error():
        raise error

    assert run_reporting_errors(raise_error) == status
    assert capsys.readouterr().err.startswith(message)


def test_cache_clears_only_its_own_directories(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WSOD_FSS_CACHE", str(tmp_path))
    Path("features/model").mkdir(parents=True)
    Path("features/model/a.npy").write_bytes(bytes(300_000))
    assert main(["cache"]) == 0
    assert capsys.readouterr().out.split()[-3:] == ["total", "0.3", "MB"]
    assert Path("features").exists()
    Path("sam").symlink_to("images")
    assert main(["cache", "--clear"]) == 0
    assert not Path("features").exists() and Path("images/cat/a.png").exists()


def test_doctor_reports_a_broken_installation():
    process = run_without_modules(
        ["torch", "cv2", "numpy", "platformdirs", "huggingface_hub"], "doctor"
    )
    assert (process.returncode, process.stderr) == (2, "")
    lines = {line.split()[1]: line for line in process.stdout.splitlines()}
    assert lines["OpenCV"].startswith("FAIL") and "--force-reinstall" in lines["OpenCV"]
    assert lines["PyTorch"].startswith("FAIL") and "extras" in lines


def test_doctor_distinguishes_missing_from_damaged_weights(monkeypatch):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    assert isinstance(doctor._check_backbone(), doctor.Note)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: "empty.png")
    with pytest.raises(InputError, match="--force-download"):
        doctor._check_backbone()


def test_batch_size_and_custom_imports_are_parsed():
    parse = build_parser().parse_args
    args = parse(["detect", "images", "--out", "o"])
    assert (args.batch_size, args.custom_imports) == (None, [])
    args = parse(["detect", "i", "--out", "o", "--batch-size", "4", "--custom-imports", "a", "b.c"])
    assert (args.batch_size, args.custom_imports) == (4, ["a", "b.c"])
    assert parse(["export", "--out", "o", "--custom-imports", "a"]).custom_imports == ["a"]


def test_results_are_deleted_only_with_prune(calls, capsys):
    command = ["detect", "images", "--out", "o"]
    assert main(command) == 0
    assert main([*command, "--exclude", "dog"]) == 0
    assert "keep their earlier results: 1." in capsys.readouterr().out
    assert Path("o/masks/dog/b.png").exists()
    assert main([*command, "--exclude", "dog", "--prune"]) == 0
    assert "pruned: 1." in capsys.readouterr().out
    assert not Path("o/masks/dog").exists()


def test_name_collision_is_refused_before_loading_a_model(calls, capsys):
    Image.new("RGB", (40, 30), "red").save("a.png")
    assert main(["detect", "images/cat", "--out", "o"]) == 0
    assert main(["detect", "a.png", "--out", "o"]) == 2
    assert len(calls) == 1 and "Give another --out" in capsys.readouterr().err


def test_unencodable_characters_are_escaped_on_stdout(calls, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)
    assert main(["detect", "images", "--out", "é蟹"]) == 0
    assert stdout.buffer.getvalue().endswith(b"Report: \xe9\\u87f9/report.html\n")
