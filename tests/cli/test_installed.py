"""The wheel and the editable install, used outside the checkout and as openmim uses them."""

import json
import os
import shutil
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from PIL import Image

from wsod_fss.annotations.coco import open_coco

# Each script runs several steps in one process, as the imports take most of the time.
BUILD_SCRIPT = """
from setuptools import build_meta
build_meta.build_wheel("../wheel")
build_meta.build_editable("../editable")
"""
COMMAND_SCRIPT = """
import contextlib, gc, importlib, io, json, pathlib, runpy, sys

results = {}
for name, sys.argv in json.loads(sys.argv[1]).items():
    if name == "fit":
        importlib.import_module("wsod_fss.apis.fit_training").MIN_ITERATIONS = 4
    gc.freeze()  # Each MMEngine dataset calls gc.collect.
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as error:
            results[name] = {"status": error.code, "output": output.getvalue()}
    results[name]["modules"] = list(sys.modules)
pathlib.Path("results.json").write_text(json.dumps(results))
"""


def list_dependencies(distribution):
    """Return the distributions that pip would install with it, directly or not."""
    dependencies, pending = {}, [(distribution, ("",))]
    while pending:
        distribution, extras = pending.pop()
        for item in map(Requirement, distribution.requires or []):
            applies = not item.marker or any(item.marker.evaluate({"extra": e}) for e in extras)
            if applies and (key := (item.name, *item.extras)) not in dependencies:
                dependencies[key] = metadata.distribution(item.name)
                pending.append((dependencies[key], ("", *item.extras)))
    return dependencies.values()


def find_files(directory, name):
    """Search as openmim does for a config's name, which must match exactly one file."""
    return [Path(x, name) for x, _, names in os.walk(directory, followlinks=True) if name in names]


@pytest.fixture(scope="module")
def build_directory(project_root, run_command, tmp_path_factory):
    """Contains `source`, a copy of the project, and its wheels in `wheel` and `editable`."""
    directory = tmp_path_factory.mktemp("installed")
    ignore = shutil.ignore_patterns("__pycache__")
    for name in ("wsod_fss", "configs", "tools"):
        shutil.copytree(project_root / name, directory / "source" / name, True, ignore)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", "model-index.yml"):
        shutil.copy(project_root / name, directory / "source")
    run_command(sys.executable, "-c", BUILD_SCRIPT, cwd=directory / "source")
    return directory


@pytest.fixture(scope="module")
def site_packages(build_directory, run_command):
    """A new environment with the wheel, and symlinks to only the dependencies that it declares."""
    venv.create(build_directory / "env")
    (directory,) = build_directory.glob("env/lib/python*/site-packages")
    python = build_directory / "env/bin/python"
    options = ["--no-deps", "--no-index", "--no-compile", *build_directory.glob("wheel/*.whl")]
    run_command(sys.executable, "-m", "pip", "--python", python, "install", *options)
    (installed,) = metadata.distributions(path=[str(directory)])
    for dependency in list_dependencies(installed):
        # `Distribution.files` would take seconds for torch alone.
        lines = dependency.read_text("RECORD").splitlines()
        names = {line.split(",")[0].split("/")[0] for line in lines}
        for name in names - {"..", "__pycache__"}:
            if not (directory / name).is_symlink():
                (directory / name).symlink_to(dependency.locate_file(name))
    run_command(python, "-c", "import transformers", status=1)
    script = "import wsod_fss; print(wsod_fss.__file__)"
    assert run_command(python, "-c", script, cwd=build_directory).stdout.startswith(str(directory))
    return directory


def write_user_images(directory):
    pixels = np.full((42, 448, 3), 90, np.uint8)
    for number in range(4):
        name = "apple" if number % 2 else "none"
        (directory / "tagged" / name).mkdir(parents=True, exist_ok=True)
        pixels[8:34, 40:120] = (220, 30 * number, 20) if number % 2 else number
        Image.fromarray(pixels).save(directory / "tagged" / name / f"{number}.png")
    rows, columns = np.mgrid[:96, :128]
    (directory / "my images/été").mkdir(parents=True)
    for name, center in [("support.jpg", 44), ("my images/été/A.JPG", 84)]:
        mask = np.hypot(rows - 48, columns - center) < 30
        pixels = np.where(mask[..., None], (220, 30, 20), (90, 110, 90)).astype(np.uint8)
        Image.fromarray(pixels).save(directory / name)
        Image.fromarray(mask).save(directory / f"{Path(name).stem}_mask.png")
    (directory / "my images/broken.jpg").write_bytes(b"not an image")


@pytest.fixture(scope="module")
def results(build_directory, site_packages, synthetic_root, run_command):
    """The status, output and modules of each command, run by the wheel in `build_directory`."""
    write_user_images(build_directory)
    program, package = build_directory / "env/bin/wsod-fss", site_packages / "wsod_fss"
    (config,) = find_files(package, "brinet_demo.py")
    data = ["--data-root", synthetic_root, "--limit", "4"]
    mim_tools, mim_options = package / ".mim/tools", ["--launcher", "none", *data]
    support = ["--support", "support.jpg", "support_mask.png", "apple"]
    commands = {
        # These two run first, so that their `modules` are only their own imports.
        "detect": [program, "detect", "tagged/apple/1.png", "--out", "detected"],
        "segment": [program, "segment", "my images", *support, "--fast", "--out", "segmented"],
        "train": [program, "train", "wccn_demo.py", *data, "--max-iters", "2"],
        "test": [program, "test", "wccn_demo.py", "work_dirs/wccn_demo/model", *data],
        "mim_train": [mim_tools / "train.py", config, *mim_options, "--max-iters", "2"],
        "mim_test": [mim_tools / "test.py", config, "work_dirs/brinet_demo/model", *mim_options],
        "fit": [program, "fit", "tagged", "--out", "model"],
        "detect_fitted": [program, "detect", "tagged/apple", "--model", "model", "--out", "fitted"],
        "doctor": [program, "doctor"],
    }
    arguments = ["-c", COMMAND_SCRIPT, json.dumps(commands, default=str)]
    run_command(build_directory / "env/bin/python", *arguments, cwd=build_directory)
    return json.loads((build_directory / "results.json").read_text())


def get_output(results, name, status=0):
    assert results[name]["status"] == status, results[name]["output"]
    return results[name]["output"]


def read_class_names(directory):
    categories = open_coco(directory / "predictions.json").dataset["categories"]
    return [category["name"] for category in categories]


def test_wheel_contains_every_package_file_and_config(build_directory):
    source = build_directory / "source"
    files = [x for name in ("wsod_fss", "configs") for x in (source / name).rglob("*")]
    names = {x.relative_to(source).as_posix() for x in files if x.is_file()}
    expected = {name.replace("configs/", "wsod_fss/configs/") for name in names}
    expected |= {"wsod_fss/.mim/tools/train.py", "wsod_fss/.mim/tools/test.py"}
    expected |= {"wsod_fss/.mim/model-index.yml"}

    with zipfile.ZipFile(*build_directory.glob("wheel/*.whl")) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_editable_install_has_the_layout_that_mim_reads(build_directory, tmp_path):
    with zipfile.ZipFile(*build_directory.glob("editable/*.whl")) as wheel:
        wheel.extractall(tmp_path)
    (installed,) = metadata.distributions(path=[str(tmp_path)])

    package = tmp_path / installed.read_text("top_level.txt").split("\n")[0]

    (config,) = find_files(package, "wccn_demo.py")
    assert config.samefile(build_directory / "source/configs/wccn_demo.py")
    for name in ("train.py", "test.py"):
        assert (package / ".mim/tools" / name).samefile(build_directory / "source/tools" / name)


def test_train_help_does_not_make_mim_add_a_gpus_flag(build_directory, site_packages, run_command):
    script = site_packages / "wsod_fss/.mim/tools/train.py"
    usage = run_command(build_directory / "env/bin/python", script, "-h").stdout
    assert "--launcher" in usage and "--gpus" not in usage


@pytest.mark.parametrize(
    ("prefix", "config_name", "metric"), [("", "wccn_demo", "mAP"), ("mim_", "brinet_demo", "mIoU")]
)
def test_train_and_test_a_packaged_config(results, build_directory, prefix, config_name, metric):
    work_directory = build_directory / "work_dirs" / config_name
    get_output(results, f"{prefix}train")
    output = get_output(results, f"{prefix}test")

    trained_on = json.loads((work_directory / "model/model.json").read_text())["trained_on"]
    assert trained_on["iterations"] == 2
    assert f"{json.loads((work_directory / 'metrics.json').read_text())[metric]:.1f}" in output


def test_segment_with_the_bundled_model(results, build_directory):
    output = get_output(results, "segment", status=1)

    assert "broken.jpg" in output and "Traceback" not in output
    assert read_class_names(build_directory / "segmented") == ["apple"]
    mask = np.asarray(Image.open(build_directory / "segmented/masks/été/A.png")) == 1
    expected = np.asarray(Image.open(build_directory / "A_mask.png"))
    assert (mask & expected).sum() / (mask | expected).sum() > 0.8


def test_detect_with_the_bundled_model(results, build_directory):
    assert "Labeled 1 of 1 images" in get_output(results, "detect")
    assert read_class_names(build_directory / "detected")[5] == "bus"
    assert "1.png" in (build_directory / "detected/report.html").read_text()


@pytest.mark.parametrize("command", ["detect", "segment"])
def test_inference_imports_no_module_that_only_other_commands_need(results, command):
    modules = set(results[command]["modules"])
    assert "wsod_fss.models" in modules
    assert not modules & {
        *("scipy", "skimage", "matplotlib", "pandas", "openpyxl"),
        *("mmdet.models", "mmdet.datasets", "mmdet.evaluation", "mmseg.models", "mmseg.datasets"),
        *("wsod_fss.engine", "wsod_fss.evaluation", "wsod_fss.scoring", "wsod_fss.app"),
    }


def test_fit_then_detect(results, build_directory):
    get_output(results, "fit")
    assert "Labeled 2 of 2 images" in get_output(results, "detect_fitted")
    assert read_class_names(build_directory / "fitted") == ["apple"]


def test_doctor_passes(results):
    assert "OpenCV" in get_output(results, "doctor")
