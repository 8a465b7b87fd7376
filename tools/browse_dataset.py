#!/usr/bin/env python
"""Draw a dataset's samples after their pipeline, with tags, boxes, proposals or support masks."""

import sys
from pathlib import Path

from wsod_fss.cli.argument_types import parse_positive_int
from wsod_fss.cli.exit_status import run_reporting_errors
from wsod_fss.cli.tool_arguments import create_tool_parser


def main() -> None:
    parser = create_tool_parser(__doc__, takes_model=False)
    parser.add_argument("--phase", choices=["train", "val", "test"], default="train")
    parser.add_argument("--count", type=parse_positive_int, default=20, help="default: 20")
    parser.add_argument("--output-dir", type=Path, help="default: WORK/samples")
    args = parser.parse_args()

    from wsod_fss.analysis.browsing import save_dataset_samples
    from wsod_fss.apis import load_config
    from wsod_fss.cli.experiments import get_config_flags

    mode = "test" if args.phase == "test" else "train"
    config = load_config(args.config, mode, **get_config_flags(args))
    directory = args.output_dir or Path(config.work_dir) / "samples"
    count = save_dataset_samples(config, args.phase, args.count, directory)
    print(f"Wrote {count} figures to {directory}")


if __name__ == "__main__":
    sys.exit(run_reporting_errors(main))
