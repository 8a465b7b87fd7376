#!/usr/bin/env python
"""Report how many ground-truth objects a config's proposals cover, on its test split."""

import sys

from wsod_fss.cli.exit_status import run_reporting_errors
from wsod_fss.cli.tool_arguments import create_tool_parser


def main() -> None:
    args = create_tool_parser(__doc__, takes_model=False).parse_args()

    from wsod_fss.analysis.detection_errors import measure_proposal_recall
    from wsod_fss.apis.config import load_config
    from wsod_fss.cli.experiments import get_config_flags

    print(measure_proposal_recall(load_config(args.config, "test", **get_config_flags(args))))


if __name__ == "__main__":
    sys.exit(run_reporting_errors(main))
