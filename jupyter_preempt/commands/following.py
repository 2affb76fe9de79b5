"""Follows a job's output until it ends, for `logs -f` and `--wait`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import click

from ..api.job import Job
from ..api.lifecycle.refresh import read_supervised
from ..api.lifecycle.waiting import StalenessWarning, has_ended
from ..api.results.logs import LogReader
from ..api.status import status_text
from ..api.status.status_text import tell
from ..api.sweep import store_of
from ..formats.errors import PreemptError
from ..model import records
from .options import Caller


def _turns(job: Job, attempt: int | None = None, until_end: bool = True) -> Iterator[bool]:
    """Yield whenever the log is to be read, and say whether that is the last time."""
    store = store_of(job)
    layout = store.folder(job.id).layout
    record, staleness = read_supervised(store, job.id, or_salvage=True), StalenessWarning(store)
    while True:
        over = not until_end or has_ended(read_supervised(store, job.id))
        over = over or (attempt is not None and layout.superseded(attempt))
        yield over
        if record.active:
            staleness.check()
        if over:
            return
        time.sleep(0.1)


def follow(
    job: Job,
    attempt: int | None = None,
    until_end: bool = True,
    rank: int = 0,
    timestamps: bool = False,
) -> None:
    """Print a job's log, and with `until_end` go on until the job or the attempt has ended."""
    store = store_of(job)
    spec = read_supervised(store, job.id, or_salvage=True).spec
    if not 0 <= rank < (count := spec.nodes * (spec.ranks or 1)):
        raise PreemptError(f"The job has no rank {rank}. Its ranks are 0 to {count - 1}.")
    reader = LogReader(store.folder(job.id).layout, attempt, rank, timestamps)
    for _ in _turns(job, attempt, until_end):
        for text in reader.read():
            print(text, end="", flush=True)  # The reader has made it plain.


def _follow_in_a_cell(job: Job) -> None:
    from .cell_output import CellOutput

    layout = store_of(job).folder(job.id).layout
    reader, output = LogReader(layout), CellOutput(layout)
    for is_last in _turns(job):
        for text in reader.read_with_codes():
            output.add(reader.attempt, text)
        output.show(is_complete=is_last)


@contextlib.contextmanager
def _expecting_success(job: Job, is_in_a_kernel: bool) -> Iterator[None]:
    """Raise if the wait is interrupted or the job does not succeed. Later cells need its results."""
    try:
        yield
    except KeyboardInterrupt:
        tell(f"No longer waiting. Job {job.name} goes on; `preempt cancel {job.id}` would end it.")
        if is_in_a_kernel:
            raise PreemptError(
                f"Interrupted. Fetch the results later with `%preempt pull {job.id}`."
            ) from None
        raise click.exceptions.Exit(130) from None
    status = job.status()
    if status["state"] != records.SUCCEEDED:
        lines = [status_text.headline(status), *status_text.failure_lines(status)]
        raise PreemptError(status_text.plain_text("\n".join(lines)))


def wait_and_show(caller: Caller, job: Job) -> None:
    """Show a job's output until it ends. Raises unless it succeeds."""
    with _expecting_success(job, caller.recorder is not None):
        if caller.has_a_front_end:
            _follow_in_a_cell(job)
        else:
            follow(job)


def wait_for_success(caller: Caller, job: Job) -> None:
    """Wait until a job has ended. Raises unless it succeeds."""
    with _expecting_success(job, caller.recorder is not None):
        if job.state not in records.ENDED:
            tell(f"Waiting for job {job.name} ({job.id}) to end.")
        job.wait()
