"""`list`, `panel`, `show`, `why`, `metrics`, `logs` and `wait`."""

from __future__ import annotations

import shutil
import sys
import time

import click

from ..api.job import Job
from ..api.job import job as find_job
from ..api.lifecycle.refresh import catch_up
from ..api.lifecycle.waiting import StalenessWarning
from ..api.results import tables
from ..api.status import status_text
from ..api.status import why as explaining
from ..api.sweep import Sweep, headline, job_or_sweep, member_statuses, records_of, store_of
from ..model import records
from ..model.units import format_duration, format_size
from ..store.jobs import Store
from ..views.board import Board
from ..views.messages import JobRow
from . import sweeps
from .following import follow
from .options import Caller, Seconds, job_argument, json_option, pass_caller
from .output import say, say_json, table

TIMED_OUT = 124


def _find_and_warn(reference: str) -> Job | Sweep:
    """Find a job or a sweep to report on, and say so if a disk keeps its news back."""
    found = job_or_sweep(reference)
    if any(job.active for job in records_of(found)):
        StalenessWarning(store_of(found)).check()
    return found


def _listing(board: Board) -> list[JobRow]:
    store = board.store
    catch_up(store, list(store.active()))
    found = list(board.rows().values())
    for text in board.unreadable.values():
        print(text, file=sys.stderr)
    if any(row["status"]["state"] not in records.ENDED for row in found):
        StalenessWarning(store).check()
    return found


def _line_of(row: JobRow) -> tuple[str, ...]:
    job, metric = row["status"], row["metric"]
    return (
        job["id"],
        job["name"],
        job["state"],
        job["profile"],
        status_text.progress_text(job),
        str(row["evictions"]),
        format_duration(time.time() - job["created"]),
        format_size(row["disk"]),
        f"{' '.join(metric[0].split())[:30]} {metric[1]:.4g}" if metric else "",
    )


def _as_table(found: list[JobRow]) -> str:
    if not found:
        return "No jobs yet. Put %%preempt_submit on a cell, or try `preempt demo`."
    heading = ("ID", "NAME", "STATE", "PROFILE", "STEP", "EVICTIONS", "AGE", "DISK", "METRIC")
    return table(heading, map(_line_of, found))


@click.command("list")
@json_option
def list_jobs(as_json: bool) -> None:
    """List jobs, newest first."""
    board = Board(Store())
    found = _listing(board)
    if as_json:
        say_json([row["status"] for row in found])
    elif found or not board.unreadable:
        say(_as_table(found))


@click.command()
@pass_caller
def panel(caller: Caller) -> None:
    """Show all jobs, live: with logs and charts in a notebook, as a table in a terminal."""
    if caller.has_a_front_end:
        from ..widgets.view import show_panel

        show_panel()
        return
    board = Board(Store())
    while sys.stdout.isatty():
        lines = _as_table(_listing(board)).splitlines()
        click.clear()
        say("\n".join(lines[: shutil.get_terminal_size().lines - 1]))
        time.sleep(2)
    say(_as_table(_listing(board)))


@click.command()
@job_argument
@json_option
def show(job: str, as_json: bool) -> None:
    """Show a job's state, attempts and checkpoint, or a sweep's table."""
    found = _find_and_warn(job)
    if isinstance(found, Sweep):
        _show_sweep(found, as_json)
    elif as_json:
        say_json(found.status())
    else:
        say(status_text.as_text(found.status()))


def _show_sweep(sweep: Sweep, as_json: bool) -> None:
    if as_json:
        say_json(member_statuses(sweep))
    else:
        say(sweeps.as_text(member_statuses(sweep)))


@click.command()
@job_argument
@json_option
def why(job: str, as_json: bool) -> None:
    """Say why a job waits, is slow, has failed or restarts, with the evidence and the fix."""
    found = _find_and_warn(job)
    if isinstance(found, Sweep):
        rows = member_statuses(found)
        title, findings = headline(rows), sweeps.reasons(rows)
    else:
        status = found.status()
        title, findings = status_text.headline(status), explaining.answers(status)
    if as_json:
        say_json(findings)
    else:
        say(explaining.written_out(title, findings))


@click.command()
@job_argument
@click.option("--usage", is_flag=True, help="CPU, memory and GPU instead.")
def metrics(job: str, usage: bool) -> None:
    """Print the metrics of a job or a sweep as CSV."""
    found = _find_and_warn(job)
    for block in tables.export(store_of(found), records_of(found), usage):
        say(block, end="")


@click.command()
@job_argument
@click.option("-f", "--follow", "until_end", is_flag=True, help="Go on until the job ends.")
@click.option("--attempt", type=int, metavar="N", help="Only this attempt.")
@click.option("--rank", type=int, default=0, metavar="N", help="This process of several.")
@click.option("--timestamps", is_flag=True, help="Begin each line with its time.")
def logs(job: str, until_end: bool, attempt: int | None, rank: int, timestamps: bool) -> None:
    """Print a job's output."""
    follow(find_job(job), attempt, until_end, rank, timestamps)


@click.command()
@job_argument
@click.option("--timeout", type=Seconds(), metavar="S", help="Give up after this long.")
@json_option
def wait(job: str, timeout: float | None, as_json: bool) -> None:
    """Wait for a job to end. Exits 0 if it succeeded, 1 for any other end, 124 on timeout."""
    found = job_or_sweep(job)
    try:
        states = found.wait(timeout) if isinstance(found, Sweep) else [found.wait(timeout)]
        code = 0 if set(states) == {records.SUCCEEDED} else 1
    except TimeoutError:
        code = TIMED_OUT
    if isinstance(found, Sweep):
        _show_sweep(found, as_json)
        raise click.exceptions.Exit(code)
    status = found.status()
    if as_json:
        say_json(status)
    else:
        lines = [
            status_text.headline(status),
            status["message"],
            *(f"Warning: {w}" for w in status["warnings"]),
        ]
        say("\n".join(filter(None, lines)))
    raise click.exceptions.Exit(code)
