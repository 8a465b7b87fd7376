#!/usr/bin/env python
"""Write a detector's boxes on its training images as COCO JSON, to train another detector on."""

import sys
from pathlib import Path

from wsod_fss.cli.exit_status import run_reporting_errors
from wsod_fss.cli.tool_arguments import create_tool_parser


def main() -> None:
    parser = create_tool_parser(__doc__, takes_model=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--min-share",
        type=float,
        default=0.7,
        help="keep boxes with this fraction of their class's best score",
    )
    args = parser.parse_args()

    from wsod_fss.analysis.pseudo_boxes import export_pseudo_boxes
    from wsod_fss.cli.experiments import load_config_for_model

    config = load_config_for_model(args, "train")
    count = export_pseudo_boxes(config, args.model, args.out, args.min_share)
    print(f"Wrote {count} model-labelled boxes to {args.out}")


if __name__ == "__main__":
    sys.exit(run_reporting_errors(main))
