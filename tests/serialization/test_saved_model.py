import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from wsod_fss.apis import WeakDetInferencer, evaluate, train
from wsod_fss.errors import InputError
from wsod_fss.fileio import weights
from wsod_fss.models import SmallCNN
from wsod_fss.serialization.saved_model import SavedModel


@pytest.fixture
def directory(project_root, tmp_path):
    SavedModel.open(project_root / "tests/fixtures/format1_first_release").write(tmp_path / "model")
    return tmp_path / "model"


def edit_metadata(directory, key, value):
    node = metadata = json.loads((directory / "model.json").read_text())
    *parents, last = (int(part) if part.isdigit() else part for part in key.split("."))
    for part in parents:
        node = node[part]
    node[last] = value
    (directory / "model.json").write_text(json.dumps(metadata))


@pytest.mark.parametrize("name", ["model.safetensors", "model.json"])
def test_truncated_file_is_refused(directory, name):
    (directory / name).write_bytes((directory / name).read_bytes()[:-40])
    with pytest.raises(InputError, match=name):
        WeakDetInferencer(directory)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("format_version", 3, "Upgrade wsod_fss"),
        ("model.type", "builtins.print", "not a registered type"),
        ("model.backbone.type", "this.s", "not a registered type"),
        ("model.backbone._scope_", "this", "_scope_"),
        ("model.backbone.pretrained", "x.pth", "pretrained"),
        ("preprocessing.pipeline.0.type", "os.getcwd", "not a registered type"),
        ("model.color", 3, "color"),
        ("model.backbone.channels", 8, "does not match"),
        ("classes", ["a", "b"], r"model\.json: classes has 2 names.* is 12"),
        ("classes", "a", r"model\.json: classes"),
        ("preprocessing.pipeline.1.size", 44800, r"model\.json: .*size: 44800 .* 4096"),
        ("preprocessing.pipeline.1.size", [96, 10**6], r"size\.1: 1000000 .* 4096"),
        ("preprocessing.pipeline.1.size", "large", "size: 'large' is not of type"),
        ("preprocessing.pipeline.1.size", 0, "size: 0 is less than"),
        ("preprocessing.pipeline.1.side", 9, "argument 'side'"),
        ("preprocessing.pipeline", [], "pipeline"),
        ("preprocessing.pipeline", [{"type": "Other", "size": 44800}], "size: 44800 .* 4096"),
        ("model.mil_head.roi_extractor.hidden_channels", 10**6, "hidden_channels.* 8192"),
        ("model.smoothing_rounds", 10**9, "smoothing_rounds"),
        ("model.loc_head", 5, r"model\.json"),
        ("score_threshold", "high", "score_threshold"),
    ],
)
def test_edited_metadata_is_refused_in_one_line(directory, key, value, message):
    edit_metadata(directory, key, value)
    with pytest.raises(InputError, match=message) as error:
        WeakDetInferencer(directory)
    assert "\n" not in str(error.value)


def test_edited_format1_metadata_is_refused(project_root, tmp_path):
    source = project_root / "tests/fixtures/format1_first_release"
    edit_metadata(shutil.copytree(source, tmp_path / "old"), "preprocessing.pipeline.0.size", 44800)
    with pytest.raises(InputError, match=r"size: 44800 .* 4096"):
        WeakDetInferencer(tmp_path / "old")


class DirectoryCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_checkpoint_opens_whole_or_not_at_all(load_tiny_config, tmp_path):
    train(load_tiny_config("wccn_demo.py", max_iters=1, limit=8))
    checkpoint = tmp_path / "run/iter_1.pth"
    assert len(WeakDetInferencer(checkpoint).names) == 12
    checkpoint.write_bytes(checkpoint.read_bytes()[:-200])
    with pytest.raises(InputError, match="truncated"):
        WeakDetInferencer(checkpoint)
    torch.save({"meta": DirectoryCreator(tmp_path / "executed")}, checkpoint)
    with pytest.raises(InputError, match="not a checkpoint"):
        WeakDetInferencer(checkpoint)
    assert not (tmp_path / "executed").exists()


def test_changed_backbone_file_is_refused(load_tiny_config, tmp_path):
    path = tmp_path / "backbone.safetensors"
    state = SmallCNN().state_dict()
    save_file(state, path)
    options = {"model.pretrained": str(path), "model.freeze_backbone": True}
    config = load_tiny_config("wccn_demo.py", max_iters=1, limit=8, options=options, resume=True)
    model = train(config)
    assert not any(key.startswith("backbone") for key in SavedModel.open(model).weights)
    save_file({key: -value for key, value in state.items()}, path)
    for open_model in (WeakDetInferencer, lambda directory: evaluate(config, directory)):
        with pytest.raises(InputError, match=r"backbone\.safetensors.* but the model was trained"):
            open_model(model)
    with pytest.raises(InputError, match="pretrained_hash"):
        train(config)


def test_pinned_revision_is_used_after_the_main_branch_moves(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--owner--name"
    (repository / "refs").mkdir(parents=True)

    def publish(revision):
        (repository / "snapshots" / revision).mkdir(parents=True)
        (repository / "snapshots" / revision / "model.safetensors").write_text(revision)
        (repository / "refs/main").write_text(revision)

    publish("a" * 40)
    pin = weights.pin_weights("owner/name")
    publish("b" * 40)
    assert weights.locate_pinned_weights("owner/name", pin).read_text() == "a" * 40
