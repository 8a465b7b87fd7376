"""Runs each page's code blocks in order, in one directory per page.

A Python block whose first line is `# name.py` is saved as that file. Commands that need a cluster,
a package index or minutes of CPU time are checked by their real argument parsers instead.
"""

import multiprocessing
import os
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
from markdown_it import MarkdownIt
from mmengine.registry import DefaultScope

from wsod_fss.apis import WeakDetInferencer, load_config
from wsod_fss.cli.arguments import build_parser
from wsod_fss.cli.experiments import get_config_flags
from wsod_fss.cli.main import main
from wsod_fss.registry import MODELS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("projects/*/*.md")])]
COMMAND_PATTERN = r"(\$ )?(wsod-fss |tools/|benchmarks/|torchrun |yolo |make |pip |python )"
SLOW_ARGUMENTS = {"export", "doctor", "demo", "--sam", "configs/faster_rcnn_pseudo_voc.py"}
OUTPUT_FLAGS = ("--out", "--output-dir", "--work-dir")


def list_code_blocks(page):
    """Return (language, code) of the Python and shell blocks."""
    blocks = []
    for token in MarkdownIt().parse(page.read_text()):
        if token.type == "fence":
            is_shell = not token.info and re.match(COMMAND_PATTERN, token.content)
            blocks.append(("bash" if is_shell else token.info, token.content))
    return [block for block in blocks if block[0] in ("bash", "python")]


def parse_command(arguments):
    """Parse the arguments of `wsod-fss`, and apply them to the config that they name."""
    parsed = build_parser().parse_args(arguments)
    if arguments[0] in ("train", "test"):
        load_config(parsed.config, arguments[0], **get_config_flags(parsed))


def expand_launcher(command, run_command):
    """Return the `wsod-fss` arguments that a shell script passes to torchrun or srun."""
    stubs = Path("stubs").absolute()
    stubs.mkdir(exist_ok=True)
    for name in ("torchrun", "srun", "scontrol"):
        (stubs / name).write_text('#!/bin/sh\necho "$@"\n')
        (stubs / name).chmod(0o755)
    env = {"PATH": f"{stubs}{os.pathsep}{os.environ['PATH']}", "SLURM_JOB_NODELIST": "node"}
    match = re.search(r"tools/(train|test)\.py (.*)", run_command(*command, env=env).stdout)
    return [match[1], *match[2].split()]


def run_script(path, arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [path, *arguments])
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as error:
            assert error.code == 0


def check_command(command, run_command):
    program, *arguments = command
    if program in ("tools/train.py", "tools/test.py"):
        program, arguments = "wsod-fss", [Path(program).stem, *arguments]
    if program == "wsod-fss" and SLOW_ARGUMENTS & {*arguments}:
        parse_command(arguments)
    elif program in ("wsod-fss", "python") or program.endswith(".py"):
        if program == "wsod-fss":
            shortened = ["--max-iters", "3"] if "--max-iters" in arguments else []
            assert main([*arguments, *shortened]) == 0
        elif program == "python":
            run_script(arguments[0], arguments[1:])
        else:
            run_script(program, arguments)
        for flag in {*OUTPUT_FLAGS} & {*arguments}:
            assert Path(arguments[arguments.index(flag) + 1]).exists()
    elif program == "sbatch" or program.endswith(".sh"):
        parse_command(expand_launcher(arguments if program == "sbatch" else command, run_command))
    elif program == "torchrun":
        parse_command(arguments[arguments.index("wsod_fss.cli") + 1 :])
    elif program == "mim":
        assert arguments.pop(1) == "wsod_fss"
        parse_command([item for item in arguments if item != "--checkpoint"])
    elif program == "make":
        run_command("make", "--dry-run", *arguments, cwd=ROOT)
    elif program == "pip":
        from pip._internal.commands import create_command

        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        declared = {re.split("[<>=]", item)[0] for item in project["dependencies"]}
        assert {*create_command(arguments[0]).parse_args(arguments[1:])[1]} <= {".", *declared}
    elif program == "yolo":
        assert Path(dict(item.split("=") for item in arguments[2:])["data"]).is_file()
    else:
        assert command == ["source", ".venv/bin/activate"], "This test has no rule for the command."


def run_shell_block(code, run_command, capsys):
    """A block that starts with "$ " is one command, followed by its expected output."""
    if code.startswith("$ "):
        command, _, expected = code[2:].partition("\n")
        capsys.readouterr()
        check_command(shlex.split(command), run_command)
        assert capsys.readouterr().out == expected
        return
    for line in code.replace("\\\n", " ").splitlines():
        if command := shlex.split(line, comments=True):
            check_command(command, run_command)


def run_python_block(code, namespace, read_original_config):
    if not (match := re.match(r"# (\w+\.py)\n", code)):
        exec(code, namespace)
        return
    Path(match[1]).write_text(code)
    if "backbone=" in code:  # Shrinking the config would replace the backbone under test.
        model = MODELS.build(read_original_config(match[1]).model)
        assert model.backbone.out_channels == [512]


@pytest.fixture
def working_directory(example_root, tmp_path, monkeypatch):
    """Enter a copy of `example_root`, and undo what upstream tools change in the process."""
    monkeypatch.chdir(shutil.copytree(example_root, tmp_path / "clone", symlinks=True))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("WSOD_FSS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(DefaultScope, "_instance_dict", DefaultScope._instance_dict.copy())
    start_method = multiprocessing.get_start_method(allow_none=True)
    with mock.patch.dict(os.environ):
        yield
    multiprocessing.set_start_method(start_method, force=True)


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(
    "page", [*filter(list_code_blocks, PAGES)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_code_blocks_run(page, tiny_configs, run_command, capsys):
    # These two pages continue from a step that another page describes.
    namespace = {"inferencer": WeakDetInferencer()} if page.name == "outputs.md" else {}
    if page.name == "data.md":
        assert main(["train", "configs/brinet_dinov2_pascal.py", "--fold", "1"]) == 0

    for language, code in list_code_blocks(page):
        if language == "bash":
            run_shell_block(code, run_command, capsys)
        else:
            run_python_block(code, namespace, tiny_configs)
