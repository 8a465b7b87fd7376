"""The arguments of `fit`."""

from argparse import ArgumentParser, ArgumentTypeError

from wsod_fss.apis.backbone_names import BACKBONE_NAMES
from wsod_fss.cli.argument_types import parse_path, parse_positive_int


def add_fit_arguments(parser: ArgumentParser) -> None:
    """Add all arguments of `fit` except --device and --precision."""
    add = parser.add_argument
    add(
        "images",
        type=parse_path,
        metavar="IMAGES",
        help="an image directory; without --tags and --boxes, each directory in it is a class",
    )
    add(
        "--tags",
        type=parse_path,
        metavar="FILE",
        help="a CSV, TSV or xlsx table, or COCO, VOC, CVAT, YOLO or LabelMe annotations",
    )
    add(
        "--boxes",
        type=parse_path,
        metavar="FILE",
        help="COCO, VOC, CVAT, YOLO or LabelMe annotations with every box of some images",
    )
    add("--out", type=parse_path, metavar="MODEL", help="a new or empty directory for the model")
    add("--dry-run", action="store_true", help="print the class counts and stop; needs no --out")
    add("--json", action="store_true", help="with --dry-run, print each image's tags as JSON")

    add = parser.add_argument_group("training").add_argument
    add("--init", type=parse_path, metavar="MODEL", help="continue from this model")
    add(
        "--epochs",
        type=parse_positive_int,
        metavar="N",
        help="default: chosen from the numbers of images and classes",
    )
    add(
        "--input-size",
        default="auto",
        metavar="auto|N",
        help="the resized images' long side; auto enlarges images of small objects",
    )
    add("--backbone", choices=BACKBONE_NAMES, help="DINOv2's size (default: small)")
    add("--sam", action="store_true", help="let SAM 2 redraw the mined boxes; slower")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")

    add = parser.add_argument_group("reading tags").add_argument
    add(
        "--unlisted",
        choices=["absent", "unknown"],
        default="absent",
        help="the state of a class that an image's tags do not name (default: absent)",
    )
    add("--image-column", metavar="C", help="the title or 1-based number of the image column")
    add(
        "--tag-separator",
        type=_parse_separator,
        metavar="S",
        help="the text between the tags in a cell (default: any of ; , |)",
    )
    for flag, metavar, description in [
        ("--tag-column", "C", "the title or 1-based number of a tag column"),
        ("--negative-tag", "T", "a tag, column or directory that marks images without objects"),
        ("--exclude", "GLOB", "omit the files and directories that match"),
    ]:
        add(flag, action="append", default=[], metavar=metavar, help=f"{description}; repeatable")
    add("--skip-missing", action="store_true", help="ignore entries whose image does not exist")


def _parse_separator(text: str) -> str:
    if not text:
        raise ArgumentTypeError('the separator is empty; pass " " for a space')
    return {r"\t": "\t", r"\n": "\n"}.get(text, text)
