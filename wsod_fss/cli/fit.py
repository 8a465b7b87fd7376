"""The `fit` command."""

import json
from argparse import Namespace

from wsod_fss import apis
from wsod_fss.annotations.label_values import PRESENT, UNKNOWN
from wsod_fss.annotations.tag_table import TagTable
from wsod_fss.cli.exit_status import report_skipped
from wsod_fss.errors import InputError


def run_fit(args: Namespace) -> int:
    """Train a detector or, with --dry-run, print how the tags were read. Return the exit status."""
    if args.json and not args.dry_run:
        raise InputError("--json requires --dry-run. See: wsod-fss fit --help")
    summary = apis.fit(
        args.images,
        args.tags,
        out=args.out,
        boxes=args.boxes,
        init=args.init,
        epochs=args.epochs,
        input_size=args.input_size,
        backbone=args.backbone,
        dry_run=args.dry_run,
        unlisted=args.unlisted,
        image_column=args.image_column,
        tag_column=args.tag_column,
        tag_separator=args.tag_separator,
        negative_tag=args.negative_tag,
        skip_missing=args.skip_missing,
        exclude=args.exclude,
        sam=args.sam,
        device=args.device,
        precision=args.precision,
        seed=args.seed,
    )
    print(_format_json(summary.table) if args.json else summary.text)
    return report_skipped(summary.skipped)


def _format_json(table: TagTable) -> str:
    classes = sorted((name, index) for index, name in enumerate(table.classes))
    images = {
        image.name: {
            key: [name for name, index in classes if states[index] == state]
            for key, state in (("present", PRESENT), ("unknown", UNKNOWN))
        }
        for image, states in zip(table.images, table.tags.tolist(), strict=True)
    }
    return json.dumps({"classes": sorted(table.classes), "images": images})
