import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import wsod_fss
from wsod_fss import apis
from wsod_fss.cli.main import main

DRY_RUN = ["fit", "images", "--tags", "tags.csv", "--dry-run"]


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images/shore").mkdir(parents=True)
    for name in ("a.jpg", "b.jpg", "shore/c.jpg"):
        Path("images", name).touch()
    Path("tags.csv").write_text("image,蟹,gull\na,1,\nb,0,1\nc,0,0\n", encoding="utf-8")


def test_dry_run_prints_json(capsys):
    assert main([*DRY_RUN, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "classes": ["gull", "蟹"],
        "images": {
            "a.jpg": {"present": ["蟹"], "unknown": ["gull"]},
            "b.jpg": {"present": ["gull"], "unknown": []},
            "shore/c.jpg": {"present": [], "unknown": []},
        },
    }
    assert set(Path().iterdir()) == {Path("images"), Path("tags.csv")}


def test_dry_run_prints_counts_without_torch_on_a_cp1252_stdout():
    code = "import sys; sys.modules['torch'] = None; import wsod_fss.cli.__main__"
    project = str(Path(wsod_fss.__file__).parents[1])
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": project}
    output = subprocess.check_output([sys.executable, "-c", code, *DRY_RUN], env=environment)
    assert output.decode("cp1252").splitlines() == [
        "Images: 3 (1 negative). Classes: 2.",
        " present   absent  unknown  class",
        "       1        1        1  gull",
        r"       1        2        0  \u87f9",
    ]


def test_options_become_keywords(monkeypatch, capsys):
    fit = Mock(return_value=Mock(text="Review", skipped=["c.jpg: truncated."]))
    monkeypatch.setitem(vars(apis), "fit", fit)
    command = (
        r"fit images --tags tags.csv --out model --sam --seed 3 --unlisted unknown --skip-missing "
        r"--image-column 1 --tag-column a --tag-column b --tag-separator \t --negative-tag empty "
        "--exclude *.png --boxes b.json --init old --epochs 2 --input-size 560 --backbone base"
    )
    assert main(command.split()) == 1
    fit.assert_called_once_with(
        Path("images"),
        Path("tags.csv"),
        out=Path("model"),
        boxes=Path("b.json"),
        init=Path("old"),
        epochs=2,
        input_size="560",
        backbone="base",
        dry_run=False,
        unlisted="unknown",
        image_column="1",
        tag_column=["a", "b"],
        tag_separator="\t",
        negative_tag=["empty"],
        skip_missing=True,
        exclude=["*.png"],
        sam=True,
        device=None,
        precision="auto",
        seed=3,
    )
    assert capsys.readouterr() == ("Review\n", "skipped: c.jpg: truncated.\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "--out is required"),
        (["--out", "model", "--json"], "--json requires --dry-run"),
        (["--dry-run", "--tag-separator", ""], "the separator is empty"),
        (["--out", "model", "--tags", "missing.csv"], "missing.csv: cannot read"),
    ],
)
def test_invalid_usage_gives_one_line_and_status_2(arguments, cause, capsys):
    assert main(["fit", "images", *arguments]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message and not Path("model").exists()
