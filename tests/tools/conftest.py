import runpy
import sys

import pytest

from wsod_fss.apis import load_config, train


@pytest.fixture
def run_tool(project_root, monkeypatch, capsys):
    """Run a script of tools/ in this process, check its exit status, and return its output."""

    def run(name, *arguments, status=0):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_path(str(project_root / f"tools/{name}.py"), run_name="__main__")
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return output.out + output.err

    return run


@pytest.fixture(scope="session")
def demo_detector(synthetic_root, tmp_path_factory):
    """wccn_demo.py, trained until it detects some objects."""
    flags = {"data_root": synthetic_root, "max_iters": 60, "batch_size": 4, "device": "cpu"}
    flags["options"] = dict.fromkeys(["val_dataloader", "val_cfg", "val_evaluator"])
    return train(load_config("wccn_demo.py", work_dir=tmp_path_factory.mktemp("wccn"), **flags))
