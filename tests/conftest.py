import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000, 50)  # As in the commands; it saves seconds of importing.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Each MMEngine dataset calls `gc.collect`, which would scan every imported module.

    Unlike a fixture, this hook also covers the setup of session and module fixtures.
    """
    gc.freeze()
    try:
        return (yield)
    finally:
        gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WSOD_FSS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def project_root():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def synthetic_root(tmp_path_factory):
    """A VOCdevkit directory of generated images. Copy it before changing it."""
    from wsod_fss.datasets.synthetic import write_synthetic_dataset

    devkit = tmp_path_factory.mktemp("synthetic")
    write_synthetic_dataset(devkit, train=48, val=36)
    return devkit


@pytest.fixture
def load_tiny_config(synthetic_root, tmp_path):
    """Load a demo config, shortened to a few steps."""
    from wsod_fss.apis import load_config

    def load(name, work_name="run", mode="train", **flags):
        defaults = {"data_root": synthetic_root, "work_dir": tmp_path / work_name, "device": "cpu"}
        return load_config(name, mode, **defaults | {"max_iters": 6} | flags)

    return load


@pytest.fixture
def wsod_fss_scope():
    from mmengine.registry import DefaultScope

    with DefaultScope.overwrite_default_scope("wsod_fss"):
        yield


@pytest.fixture(scope="session")
def have_same_weights():
    """Whether two model directories hold exactly the same weights."""
    return lambda a, b: (
        (a / "model.safetensors").read_bytes() == (b / "model.safetensors").read_bytes()
    )


@pytest.fixture(scope="session")
def run_command():
    """Run a command of this environment, and check its exit status."""
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def run(*command, status=0, env=None, **options):
        environment = os.environ | {"PATH": programs} | (env or {})
        result = subprocess.run(
            list(map(str, command)), env=environment, capture_output=True, text=True, **options
        )
        assert result.returncode == status, result.stdout[-2000:] + result.stderr[-3000:]
        return result

    return run


@pytest.fixture
def interrupt_call(monkeypatch):
    """Interrupt a method's n-th call. Returns a list that grows by one with each call."""

    def patch(owner, name, n):
        calls, method = [], getattr(owner, name)

        def count_call(*arguments):
            calls.append(1)
            if len(calls) == n:
                raise KeyboardInterrupt
            return method(*arguments)

        monkeypatch.setattr(owner, name, count_call)
        return calls

    return patch


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # The CUDA tests run without it.

    # Without a system Chromium, Playwright uses its own: `playwright install chromium`.
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
