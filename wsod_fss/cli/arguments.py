"""The argument parser. Each command names its handler as "module:function", imported on use."""

from argparse import ArgumentParser, _SubParsersAction
from typing import Any, NoReturn

from wsod_fss import __version__
from wsod_fss.apis.backbone_names import BACKBONE_NAMES
from wsod_fss.cli.argument_types import (
    parse_formats,
    parse_path,
    parse_port,
    parse_positive_int,
    parse_score,
)
from wsod_fss.cli.fit_arguments import add_fit_arguments
from wsod_fss.cli.tool_arguments import (
    add_custom_imports_argument,
    add_test_arguments,
    add_train_arguments,
)
from wsod_fss.errors import InputError
from wsod_fss.exporters import FORMATS


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See: {self.prog} --help")


def build_parser() -> ArgumentParser:
    """Build the parser of `wsod-fss`, with a subparser per command."""
    parser = _Parser(
        prog="wsod-fss",
        description="Weakly supervised object detection and few-shot segmentation.",
        epilog="Exit status: 0 success; 1 finished, but some images were skipped; "
        "2 invalid input or usage.",
    )
    parser.add_argument("--version", action="version", version=f"wsod-fss {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_segment_command(commands)
    _add_fit_command(commands)
    _add_detect_command(commands)
    _add_eval_command(commands)
    _add_app_command(commands)
    add_train_arguments(
        _add_command(commands, "train", "experiments:run_train", "train a model from a config")
    )
    add_test_arguments(
        _add_command(
            commands, "test", "experiments:run_test", "evaluate a model on a config's test set"
        )
    )
    _add_demo_command(commands)
    _add_doctor_command(commands)
    _add_export_command(commands)
    _add_cache_command(commands)
    return parser


def _add_command(
    commands: _SubParsersAction, name: str, handler: str, summary: str, **options: Any
) -> ArgumentParser:
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = commands.add_parser(
        name,
        help=summary,
        description=description,
        allow_abbrev=name not in ("train", "test"),
        **options,
    )
    parser.set_defaults(handler=handler)
    return parser


def _add_segment_command(commands: _SubParsersAction) -> None:
    parser = _add_command(
        commands,
        "segment",
        "predict:run_segment",
        "segment images from a few annotated examples",
        usage="%(prog)s IMAGES... --support IMAGE MASK [NAME] [--support ...] --out DIR [options]",
    )
    parser.add_argument(
        "--support",
        required=True,
        action="append",
        nargs="+",
        metavar=("IMAGE MASK", "NAME"),
        help="an example; MASK is a mask image, an annotation file (LabelMe, COCO, VOC, CVAT, "
        "YOLO) or a box x1,y1,x2,y2. NAME=all merges a mask's classes. "
        "Repeat for more shots or classes",
    )
    parser.add_argument(
        "--negative",
        action="append",
        type=parse_path,
        default=[],
        metavar="IMAGE",
        help="an image, or a directory of images, that shows none of the classes; repeatable",
    )
    _add_job_arguments(parser)
    parser.add_argument(
        "--backbone",
        choices=BACKBONE_NAMES,
        help="the bundled model's DINOv2; a larger one is slower (default: small)",
    )
    parser.add_argument(
        "--instances", action="store_true", help="separate touching objects, and write counts.csv"
    )
    parser.add_argument("--refine", action="store_true", help="adapt to each image; slower")
    parser.add_argument("--sam", action="store_true", help="refine masks with SAM 2; slower")


def _add_fit_command(commands: _SubParsersAction) -> None:
    parser = _add_command(
        commands,
        "fit",
        "fit:run_fit",
        "train a detector from images and their tags",
        usage="%(prog)s IMAGES [--tags FILE] (--out MODEL | --dry-run) [options]",
    )
    add_fit_arguments(parser)
    _add_device_arguments(parser)


def _add_detect_command(commands: _SubParsersAction) -> None:
    parser = _add_command(
        commands,
        "detect",
        "predict:run_detect",
        "detect objects in images",
        usage="%(prog)s IMAGES... --out DIR [options]",
    )
    _add_job_arguments(parser)
    parser.add_argument(
        "--score-thr", type=parse_score, metavar="T", help="minimum score (default: the model's)"
    )


def _add_eval_command(commands: _SubParsersAction) -> None:
    summary = "score predictions against ground truth"
    add = _add_command(commands, "eval", "evaluate:run_eval", summary).add_argument
    add(
        "predictions",
        type=parse_path,
        metavar="PREDICTIONS",
        help="a predictions.json, or the output directory that contains it",
    )
    add(
        "--ground-truth",
        required=True,
        type=parse_path,
        metavar="PATH",
        help="an annotation file or directory (COCO, VOC, YOLO, LabelMe, CVAT), or a directory "
        "of mask images",
    )
    add(
        "--match-class",
        action="append",
        default=[],
        metavar="NAME=CLASS",
        help="score the predicted class NAME against the ground truth's CLASS; NAME=all merges "
        "its classes. Repeatable",
    )
    add("--json", action="store_true", help="print the scores as one JSON object")


def _add_app_command(commands: _SubParsersAction) -> None:
    parser = _add_command(commands, "app", "app:run_app", "label images in a browser")
    add = parser.add_argument
    add("images", nargs="?", type=parse_path, metavar="IMAGES", help="a directory of images")
    add(
        "--project",
        type=parse_path,
        default="wsod_fss_project",
        metavar="DIR",
        help="the directory that stores the work (default: %(default)s)",
    )
    add("--port", type=parse_port, default=0, metavar="N", help="default: any free port")
    add("--no-browser", action="store_true", help="print the URL without opening it")
    add("--fast", action="store_true", help="trade some accuracy for speed, also in exports")
    _add_device_arguments(parser)


def _add_demo_command(commands: _SubParsersAction) -> None:
    summary = "train and test on synthetic images, with no download"
    _add_command(commands, "demo", "models:run_demo", summary).add_argument(
        "--out",
        type=parse_path,
        default="work_dirs/demo",
        metavar="DIR",
        help="default: %(default)s",
    )


def _add_doctor_command(commands: _SubParsersAction) -> None:
    summary = "check the installation and print how to repair it"
    _add_device_arguments(_add_command(commands, "doctor", "doctor:run_diagnostics", summary))


def _add_export_command(commands: _SubParsersAction) -> None:
    parser = _add_command(commands, "export", "models:run_export", "export models to ONNX")
    parser.add_argument(
        "--model", metavar="M", help='a model directory, "segmenter" or "detector" (default: both)'
    )
    parser.add_argument(
        "--out", required=True, type=parse_path, metavar="DIR", help="the output directory"
    )
    add_custom_imports_argument(parser)


def _add_cache_command(commands: _SubParsersAction) -> None:
    summary = "show the location and size of the caches"
    _add_command(commands, "cache", "cache:run_cache", summary).add_argument(
        "--clear", action="store_true", help="delete the caches; they are rebuilt on demand"
    )


def _add_job_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", type=parse_path, metavar="IMAGES", help="files or directories")
    add(
        "--out",
        required=True,
        type=parse_path,
        metavar="DIR",
        help="a new output directory, or that of an earlier run",
    )
    add(
        "--model", type=parse_path, metavar="M", help="a model directory (default: the bundled one)"
    )
    add(
        "--format",
        dest="formats",
        action="extend",
        type=parse_formats,
        default=[],
        metavar="F[,F]",
        help=f"also write labels as {', '.join(FORMATS)}",
    )
    add(
        "--exclude",
        action="append",
        default=[],
        metavar="GLOB",
        help="omit images whose relative path, base name or directory matches; repeatable",
    )
    add("--prune", action="store_true", help="delete results in DIR of images that are not inputs")
    add(
        "--tile-size",
        default="auto",
        metavar="auto|off|N",
        help="process images in overlapping tiles of N x N pixels (default: %(default)s)",
    )
    add("--fast", action="store_true", help="trade some accuracy for speed")
    add(
        "--batch-size",
        type=parse_positive_int,
        metavar="N",
        help="images per forward pass (default: chosen for the device)",
    )
    add_custom_imports_argument(parser)
    _add_device_arguments(parser)


def _add_device_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device", metavar="D", help="cpu, cuda, cuda:1, mps (default: CUDA if present)"
    )
    parser.add_argument(
        "--precision",
        choices=["auto", "fp32", "bf16", "fp16"],
        default="auto",
        help="default: the fastest that the device supports",
    )
