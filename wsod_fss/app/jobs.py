"""Background jobs, which run one at a time and can be canceled."""

import os
import re
import shlex
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Event, Thread
from typing import Literal

from wsod_fss.errors import InputError

PROGRAM = (sys.executable, "-P", "-m", "wsod_fss.cli")
"""`wsod-fss` in this environment. -P keeps the current directory's modules from shadowing it."""
MAX_LOG_LINES = 400
_PROGRESS_BAR = re.compile(r"(.+?): +\d+%\|.*\| *(\d+)/(\d+) \[[\d:]+<([\d:]*)")


@dataclass
class Job:
    """The state of a job, which its worker thread updates and request threads read."""

    kind: Literal["segment", "detect", "fit", "export"]
    status: Literal["running", "finished", "failed", "canceled"] = "running"
    message: str = "Starting"
    """The current step, or the outcome."""
    completed_count: int = 0
    total_count: int = 0
    """0 if the step's length is unknown."""
    remaining_time: str = ""
    command: str = ""
    """The shell command of a job that runs as a child process."""
    log: deque[str] = field(default_factory=lambda: deque(maxlen=MAX_LOG_LINES))
    cancel_event: Event = field(default_factory=Event)

    def report_progress(
        self, message: str, completed_count: int = 0, total_count: int = 0, remaining_time: str = ""
    ) -> None:
        """Set the current step. `remaining_time` is [H:]MM:SS, or empty if it is unknown."""
        self.message, self.remaining_time = message, remaining_time
        self.completed_count, self.total_count = completed_count, total_count

    def raise_if_canceled(self) -> None:
        """End the job's function if the job was canceled."""
        if self.cancel_event.is_set():
            raise _JobCanceledError


class _JobCanceledError(Exception):
    pass


class JobRunner:
    """Runs jobs on one worker thread. `job` is the last one that was started."""

    def __init__(self) -> None:
        self.job: Job | None = None
        self._executor = ThreadPoolExecutor(1)

    def start_job(self, job: Job, run: Callable[[Job], str]) -> None:
        """Call `run`, which returns the final message. It replaces a running prediction job."""
        if self.job and self.job.status == "running" and self.job.kind in ("fit", "export"):
            raise InputError(f"{self.job.kind} is still running. Wait for it, or cancel it.")
        self.cancel_job()
        self.job = job
        self._executor.submit(_run_job, job, run)

    def cancel_job(self) -> None:
        """Ask the running job, if any, to stop."""
        if self.job:
            self.job.cancel_event.set()

    def close(self) -> None:
        """Cancel the running job, and wait until it stops."""
        self.cancel_job()
        self._executor.shutdown()


def format_command(arguments: Sequence[str]) -> str:
    """Return `wsod-fss` with `arguments`, quoted for a POSIX shell."""
    return shlex.join(["wsod-fss", *arguments])


def run_command(job: Job, arguments: Sequence[str]) -> None:
    """Run `wsod-fss` as a child process, with its progress bars and output in `job`.

    Raises `InputError` with the command's message if it fails.
    """
    environment = os.environ | {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        [*PROGRAM, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment | {"TQDM_MININTERVAL": "0.5"},
        encoding="utf-8",
        errors="replace",
    ) as process:
        reader = Thread(target=_read_output, args=[job, process.stdout])
        reader.start()
        while process.poll() is None:
            if job.cancel_event.wait(0.1):
                process.terminate()  # Both commands write atomically, and resume when run again.
                process.wait()
        reader.join()
    if process.returncode in (0, 1) and not any(x.startswith("Traceback (") for x in job.log):
        return  # 1 means that the log names skipped images.
    job.raise_if_canceled()
    errors = [line.removeprefix("error: ") for line in job.log if line.startswith("error: ")]
    raise InputError(errors[-1] if errors else f"exit status {process.returncode}. See the log.")


def _read_output(job: Job, lines: Iterable[str]) -> None:
    for line in lines:
        if match := _PROGRESS_BAR.match(line):
            job.report_progress(match[1], int(match[2]), int(match[3]), match[4])
        elif line.strip():
            job.log.append(line.rstrip())


def _run_job(job: Job, run: Callable[[Job], str]) -> None:
    try:
        job.raise_if_canceled()
        job.message, job.status = run(job), "finished"
    except _JobCanceledError:
        job.message, job.status = "Start it again to resume.", "canceled"
    except InputError as error:
        job.message, job.status = str(error), "failed"
    except Exception as error:
        job.log.extend(traceback.format_exc().splitlines())
        job.message, job.status = f"{type(error).__name__}: {error}", "failed"
