"""Jobs that run as real child processes."""

import os
import sys
from contextlib import closing

import pytest

from wsod_fss.app.jobs import Job, JobRunner, run_command
from wsod_fss.errors import InputError

ENDLESS_SCRIPT = """
import os, time
from wsod_fss.progress import create_progress_bar

print(os.getpid())
bar = create_progress_bar(None, "Training", 50, 7, True)
while bar.update(0) or True:
    time.sleep(0.05)
"""


@pytest.fixture
def runner():
    with closing(JobRunner()) as opened:
        yield opened


def test_a_command_reports_progress_and_stops_on_cancel(runner, monkeypatch, wait_until):
    monkeypatch.setattr("wsod_fss.app.jobs.PROGRAM", (sys.executable, "-c"))
    job = Job("fit")
    runner.start_job(job, lambda job: run_command(job, [ENDLESS_SCRIPT]))
    wait_until(lambda: job.total_count, timeout_seconds=25)  # The default interval is 30 s.
    assert (job.message, job.completed_count, job.total_count) == ("Training", 7, 50)
    with pytest.raises(InputError, match="fit is still running"):
        runner.start_job(Job("export"), str)
    runner.cancel_job()
    wait_until(lambda: job.status == "canceled")
    with pytest.raises(ProcessLookupError):
        os.kill(int(job.log[0]), 0)


def test_a_failed_job_reports_its_cause_and_the_next_one_runs(runner, tmp_path, wait_until):
    arguments = ["fit", str(tmp_path / "typo"), "--dry-run"]
    for run, status, message in [
        (lambda job: run_command(job, arguments), "failed", f"{tmp_path}/typo: no such file"),
        (lambda job: 1 / 0, "failed", "ZeroDivisionError: division by zero"),
        (lambda job: "Done.", "finished", "Done."),
    ]:
        runner.start_job(Job("fit"), run)
        wait_until(lambda: runner.job.status != "running")
        assert runner.job.status == status and runner.job.message.startswith(message)
