#!/usr/bin/env python
"""Explain a detector's errors: a table per class, precision-recall plots and each stage's maps."""

import sys

from wsod_fss.cli.exit_status import run_reporting_errors
from wsod_fss.cli.tool_arguments import create_tool_parser


def main() -> None:
    parser = create_tool_parser(__doc__, takes_model=True)
    parser.add_argument("--split", help="default: the test split")
    parser.add_argument("--images", nargs="+", metavar="ID", help="default: the first four")
    args = parser.parse_args()

    from wsod_fss.analysis.detection_errors import analyze_errors
    from wsod_fss.cli.experiments import load_config_for_model

    print(analyze_errors(load_config_for_model(args), args.model, args.split, args.images))


if __name__ == "__main__":
    sys.exit(run_reporting_errors(main))
