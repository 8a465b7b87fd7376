"""Exit statuses and error reporting."""

import atexit
import gc
import io
import sys
import traceback
from collections.abc import Callable, Sequence

from wsod_fss.errors import InputError
from wsod_fss.runtime.memory import reuse_freed_memory

EXIT_SUCCESS = 0
EXIT_SOME_SKIPPED = 1
EXIT_INVALID_INPUT = 2
EXIT_INTERNAL_ERROR = 70
"""Python exits with 1 on an uncaught exception, which would mean `EXIT_SOME_SKIPPED`."""
EXIT_INTERRUPTED = 130


def print_message(kind: str, message: object) -> None:
    """Print one line to stderr, even if a file name in `message` contains a line break."""
    print(f"{kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)


def report_skipped(messages: Sequence[str]) -> int:
    """Print a message per skipped item, and return the command's exit status."""
    for message in messages:
        print_message("skipped", message)
    return EXIT_SOME_SKIPPED if messages else EXIT_SUCCESS


def run_reporting_errors(action: Callable[[], int | None]) -> int:
    """Run a command and return its exit status. Only an internal error prints a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Its encoding may not cover every name.
            stream.reconfigure(errors="backslashreplace")
    # Importing torch and OpenMMLab creates a million long-lived objects. Garbage collection
    # during import and at exit would take a third of a short command's run time. With these
    # thresholds, each of those objects is scanned once.
    gc.set_threshold(50_000, 50)
    atexit.register(gc.freeze)
    reuse_freed_memory()
    sys.path.append("")  # Lets custom imports name modules in the current directory.
    try:
        return action() or EXIT_SUCCESS
    except InputError as error:
        print_message("error", error)
    except OSError as error:
        print_message("error", f"{error.filename}: {error.strerror}." if error.filename else error)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return EXIT_INTERRUPTED
    except Exception:
        traceback.print_exc()
        return EXIT_INTERNAL_ERROR
    return EXIT_INVALID_INPUT
