"""`list`, `show`, `logs` and `wait`."""

from __future__ import annotations

import time

import click

from .. import api
from ..api import status
from ..api.logs import LogReader
from ..model import records
from ..model.units import format_duration
from .options import Seconds, json_option
from .output import say, say_json, table

TIMED_OUT = 124


@click.command("list")
@json_option
def list_jobs(as_json: bool) -> None:
    """List jobs, newest first."""
    found = [job._status() for job in api.jobs()]
    if as_json:
        say_json(found)
    elif not found:
        say("No jobs yet. Put %%preempt_submit on a cell, or try `preempt demo`.")
    else:
        rows = [
            (
                *(job[key] for key in ("id", "name", "state", "profile")),
                status.progress_text(job),
                str(status.evictions(job)),
                format_duration(time.time() - job["created"]),
            )
            for job in found
        ]
        say(table(("ID", "NAME", "STATE", "PROFILE", "STEP", "EVICTIONS", "AGE"), rows))


@click.command()
@click.argument("job")
@json_option
def show(job: str, as_json: bool) -> None:
    """Show a job's state, attempts and checkpoint."""
    found = api.job(job)._status()
    say_json(found) if as_json else say(status.as_text(found))


def follow(job: api.Job, attempt: int | None = None, until_end: bool = True) -> None:
    reader = LogReader(job._folder.layout, attempt)
    while True:
        over = not until_end or not job._record().active
        over = over or (attempt is not None and job._folder.layout.superseded(attempt))
        for text in reader.read():
            say(text, end="")
        if over:
            return
        time.sleep(0.1)


@click.command()
@click.argument("job")
@click.option("-f", "--follow", "until_end", is_flag=True, help="Go on until the job ends.")
@click.option("--attempt", type=int, metavar="N", help="Only this attempt.")
def logs(job: str, until_end: bool, attempt: int | None) -> None:
    """Print a job's output."""
    follow(api.job(job), attempt, until_end)


@click.command()
@click.argument("job")
@click.option("--timeout", type=Seconds(), metavar="S", help="Give up after this long.")
@json_option
def wait(job: str, timeout: float | None, as_json: bool) -> None:
    """Wait for a job to end. Exits 0 if it succeeded, 1 for any other end, 124 on timeout."""
    found = api.job(job)
    try:
        code = int(found.wait(timeout) != records.SUCCEEDED)
    except TimeoutError:
        code = TIMED_OUT
    now = found._status()
    if as_json:
        say_json(now)
    else:
        say(
            "\n".join(
                filter(
                    None,
                    [
                        status.headline(now),
                        now["message"],
                        *(f"Warning: {w}" for w in now["warnings"]),
                    ],
                )
            )
        )
    raise click.exceptions.Exit(code)
