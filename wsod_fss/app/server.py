"""The HTTP server, on the loopback interface."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from waitress.server import create_server

from wsod_fss.app.access import HOST, AccessControl
from wsod_fss.app.project import Project
from wsod_fss.app.routes import create_flask_app
from wsod_fss.app.session import Session
from wsod_fss.errors import InputError

THREAD_COUNT = 8
MAX_REQUEST_BYTES = 256 << 20


class AppServer:
    """Serves `session` on a bound socket.

    Attributes:
        url: The address with the access token.
        launch_url: An address with a single-use token, for a browser's command line, which other
            users of the machine can read.
    """

    def __init__(self, session: Session, listener: socket.socket) -> None:
        port = listener.getsockname()[1]
        access = AccessControl(port)
        self.url = f"http://{HOST}:{port}/?token={access.token}"
        self.launch_url = f"http://{HOST}:{port}/?token={access.create_single_use_token()}"
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # Thumbnails queue by design.
        self._server = create_server(
            create_flask_app(session, access),
            sockets=[listener],
            threads=THREAD_COUNT,
            max_request_body_size=MAX_REQUEST_BYTES,
        )

    def serve_forever(self) -> None:
        """Handle requests until `KeyboardInterrupt`, which is raised again."""
        self._server.run()  # It catches KeyboardInterrupt, and has no other way to return.
        raise KeyboardInterrupt


@contextmanager
def open_server(
    images: Path | None, project_directory: Path, port: int, **options: Any
) -> Iterator[AppServer]:
    """Listen on `port` (0: any free one) and lock the project. On exit, cancel the running job.

    `options` are those of `Session`.
    """
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        cause = os.strerror(error.errno or 0) if isinstance(error, OSError) else "out of range"
        raise InputError(f"--port {port}: cannot listen ({cause}). Give another port.") from None
    with (
        listener,
        closing(Project(project_directory, images)) as project,
        closing(Session(project, **options)) as session,
    ):
        yield AppServer(session, listener)
