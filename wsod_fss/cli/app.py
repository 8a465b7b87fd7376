"""The `app` command."""

import signal
import webbrowser
from argparse import Namespace
from importlib.util import find_spec
from threading import Thread

from wsod_fss.cli.doctor import EXTRAS
from wsod_fss.errors import InputError


def run_app(args: Namespace) -> None:
    """Print the app's URL, and serve it until SIGINT or SIGTERM."""
    if not all(map(find_spec, EXTRAS["app"])):
        raise InputError('the app needs an extra. Run: pip install "wsod_fss[app]"')
    from wsod_fss.app.server import open_server

    options = {"device": args.device, "precision": args.precision, "fast": args.fast}
    with open_server(args.images, args.project, args.port, **options) as server:
        # SIGTERM would otherwise skip the cleanup that stops a child process.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(server.url, flush=True)
        if not args.no_browser:  # A terminal browser blocks until it exits.
            Thread(target=webbrowser.open, args=[server.launch_url], daemon=True).start()
        server.serve_forever()
