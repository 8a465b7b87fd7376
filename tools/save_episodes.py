#!/usr/bin/env python
"""Write a config's test episodes as a list that `episode_list` can load."""

import sys
from pathlib import Path

from wsod_fss.cli.exit_status import run_reporting_errors
from wsod_fss.cli.tool_arguments import create_tool_parser


def main() -> None:
    parser = create_tool_parser(__doc__, takes_model=False)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    from wsod_fss.annotations.episode_lists import write_episode_list
    from wsod_fss.apis.config import load_config
    from wsod_fss.apis.training import build_dataset
    from wsod_fss.cli.experiments import get_config_flags
    from wsod_fss.errors import InputError

    dataset = build_dataset(load_config(args.config, "test", **get_config_flags(args)))
    if not hasattr(dataset, "sample_episode"):
        raise InputError(f"{args.config} has no episodes. Name a few-shot config.")
    write_episode_list(args.out, map(dataset.sample_episode, range(dataset.num_present_episodes)))


if __name__ == "__main__":
    sys.exit(run_reporting_errors(main))
