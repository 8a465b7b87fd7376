"""`eval`."""

import json
from argparse import Namespace

from wsod_fss import apis
from wsod_fss.cli.exit_status import print_message
from wsod_fss.errors import InputError


def run_eval(args: Namespace) -> None:
    """Print the scores, and write their plot beside the predictions."""
    path = args.predictions
    scores = apis.score_predictions(path, args.ground_truth, match_class=args.match_class)
    plot_path = None
    try:
        plot_path = str(scores.save_plot(path if path.is_dir() else path.parent))
    except InputError as error:  # The predictions may be in a read-only directory.
        print_message("no plot", error)
    if args.json:
        print(json.dumps(scores.metrics | {"plot": plot_path}, indent=1))
    else:
        print(scores.text + (f"\nPlot: {plot_path}" if plot_path else ""))
