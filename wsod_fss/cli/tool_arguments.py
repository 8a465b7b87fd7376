"""The flags that `train`, `test` and the scripts in tools/ share. This imports nothing heavy."""

from argparse import ArgumentParser

from wsod_fss.cli.argument_types import parse_positive_int


def add_custom_imports_argument(parser: ArgumentParser) -> None:
    """Add `--custom-imports`."""
    parser.add_argument(
        "--custom-imports",
        nargs="+",
        action="extend",
        default=[],
        metavar="MODULE",
        help="Python modules that register the model's custom types",
    )


def add_run_arguments(parser: ArgumentParser, runs_model: bool = True) -> None:
    """Add the flags that override a config; without `runs_model`, only those of its data."""
    add = parser.add_argument
    add("--data-root", help="the dataset's directory, such as VOCdevkit or coco")
    add("--work-dir", help="default: work_dirs/<config>")
    add("--limit", type=parse_positive_int, help="keep each split's first images or episodes")
    add("--seed", type=int)
    add("--cfg-options", nargs="+", action="extend", default=[], metavar="K=V")
    add_custom_imports_argument(parser)
    if runs_model:
        add("--batch-size", type=parse_positive_int, help="per process; default: the config's")
        add("--device", help="cpu, cuda, cuda:1, mps (default: CUDA if present)")
        add("--precision", choices=["auto", "fp32", "bf16", "fp16"])
        add("--amp", action="store_true", help="mixed precision, even where it is slow")


def add_launcher_arguments(parser: ArgumentParser) -> None:
    """Add the flags of a command that can run on several processes."""
    parser.add_argument("--launcher", choices=["none", "pytorch", "slurm"])
    parser.add_argument("--local-rank", "--local_rank", help="passed by torch.distributed.launch")


def add_config_arguments(
    parser: ArgumentParser, takes_model: bool, runs_model: bool = True
) -> ArgumentParser:
    """Add CONFIG, perhaps MODEL, and the flags that override the config. Returns `parser`."""
    parser.add_argument("config", help="a config file, or the name of a packaged one")
    if takes_model:
        parser.add_argument("model", help="a model directory or a checkpoint")
    add_run_arguments(parser, runs_model)
    parser.add_argument("--fold", type=int, help="which classes a few-shot run holds out")
    parser.add_argument("--shots", type=parse_positive_int)
    return parser


def create_tool_parser(description: str | None, takes_model: bool) -> ArgumentParser:
    """Return the parser of a script in tools/."""
    parser = ArgumentParser(description=description, allow_abbrev=False)
    return add_config_arguments(parser, takes_model, runs_model=takes_model)


def add_train_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `train`."""
    add = add_config_arguments(parser, takes_model=False).add_argument
    add_launcher_arguments(parser)
    add("--max-iters", type=parse_positive_int, help="the schedule is scaled to match")
    add("--resume", action="store_true", default=None, help="continue from the last checkpoint")


def add_test_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `test`."""
    add = add_config_arguments(parser, takes_model=True).add_argument
    add_launcher_arguments(parser)
    add("--refine", action="store_true", help="refine online, on each episode")
    add("--tta", action="store_true", help="test at several scales, and flipped")
    add("--out", help="also write the metrics to this JSON file")
    add("--show-dir", help="save a figure of each result here")
