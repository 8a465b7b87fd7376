import runpy
import sys
import uuid
from importlib.util import find_spec
from pathlib import Path

import pytest
from mmengine.registry import DefaultScope
from mmengine.visualization import Visualizer


@pytest.fixture(autouse=True)
def isolated_runtime(monkeypatch):
    """Restore MMEngine's global instances, and skip its slow formatting and compiler probes."""
    monkeypatch.setattr("yapf.yapflib.yapf_api.FormatCode", lambda text, **_: (text, False))
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)
    monkeypatch.setattr(DefaultScope, "_instance_dict", DefaultScope._instance_dict.copy())


@pytest.fixture
def run_upstream_tool(monkeypatch):
    """Run mmdet's or mmseg's own script, as if in a new process. `options` are `--cfg-options`."""

    def run(package, tool, *arguments, options=None):
        options = {"experiment_name": f"run{uuid.uuid4().hex}", **(options or {})}
        arguments += ("--cfg-options", *(f"{key}={value}" for key, value in options.items()))
        path = Path(find_spec(package).origin).parent / f".mim/tools/{tool}.py"
        monkeypatch.setattr(sys, "argv", [str(path), *map(str, arguments)])
        monkeypatch.setenv("LOCAL_RANK", "0")  # The script would not restore it.
        Visualizer._instance_dict.clear()
        runpy.run_path(str(path), run_name="__main__")

    return run


@pytest.fixture
def write_config(load_tiny_config, tmp_path):
    """Write a shortened config to a file, and return its path. Its work directory is `run`."""

    def write(name, options=None, **flags):
        options = {"log_level": "INFO", "test_dataloader.batch_size": 4, **(options or {})}
        config = load_tiny_config(name, **{"batch_size": 4, "precision": "fp32"} | flags)
        config.merge_from_dict(options)
        config.dump(path := tmp_path / name)
        return path

    return write
