#!/usr/bin/env python
"""Train and test configs of one task, and write the tables. Run it again to continue."""

import argparse
import sys
from pathlib import Path

from wsod_fss.cli.argument_types import parse_positive_int
from wsod_fss.cli.exit_status import run_reporting_errors
from wsod_fss.cli.tool_arguments import add_launcher_arguments, add_run_arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("configs", nargs="+")
    add_run_arguments(parser)
    add_launcher_arguments(parser)
    parser.add_argument("--folds", type=int, nargs="+", help="default: all, if the data has folds")
    parser.add_argument(
        "--test-shots", type=parse_positive_int, nargs="+", help="default: the config's"
    )
    parser.add_argument(
        "--episodes", type=parse_positive_int, help="test on this many episodes a fold"
    )
    parser.add_argument("--refine", action="store_true", help="also test with online refinement")
    parser.add_argument("--max-iters", type=parse_positive_int)
    parser.add_argument("--figure", action="store_true", help="draw the first fold side by side")
    parser.set_defaults(work_dir="work_dirs/compare")
    args = parser.parse_args()

    from wsod_fss.analysis.comparison import Comparison
    from wsod_fss.cli.experiments import get_config_flags

    comparison = Comparison(
        list(map(Path, args.configs)),
        args.folds,
        args.test_shots,
        args.refine,
        args.episodes,
        get_config_flags(args),
    )
    print(comparison.write_tables())
    if args.figure:
        print(comparison.write_figure())


if __name__ == "__main__":
    sys.exit(run_reporting_errors(main))
