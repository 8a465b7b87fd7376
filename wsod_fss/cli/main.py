"""The `wsod-fss` command. Heavy libraries are imported only after argument parsing."""

from collections.abc import Sequence
from importlib import import_module

from wsod_fss.cli.arguments import build_parser
from wsod_fss.cli.exit_status import run_reporting_errors


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv`) and return its exit status."""

    def run_command() -> int | None:
        args = build_parser().parse_args(argv)
        module, function = args.handler.split(":")
        return getattr(import_module(f"wsod_fss.cli.{module}"), function)(args)

    return run_reporting_errors(run_command)
