"""`pull`, `cancel`, `resume`, `evict`, `rm` and `clean`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ..api.job import Job
from ..api.job import job as find_job
from ..api.lifecycle import cleaning, control, removal
from ..api.lifecycle import resume as resuming
from ..api.results import pull as pulling
from ..api.status import status_text
from ..api.status.status_text import tell
from ..api.sweep import (
    Sweep,
    headline,
    job_or_sweep,
    member_statuses,
    records_of,
    resume_members,
    store_of,
)
from ..formats.errors import DamagedFileError, PreemptError
from ..model import records
from ..model.sweeps import label
from ..model.units import format_size, parse_duration
from ..store.jobs import Store
from .completion import complete_job, complete_profile
from .following import wait_for_success
from .options import (
    Caller,
    Seconds,
    TakesSlurmOptions,
    job_argument,
    job_options,
    json_option,
    parsed,
    pass_caller,
)
from .output import note, say, say_json


def headline_of(found: Job | Sweep) -> str:
    """One line on the state of a job or a sweep."""
    if isinstance(found, Sweep):
        return headline(member_statuses(found))
    return status_text.headline(found.status())


def pull_for(
    caller: Caller, job: Job, names: Sequence[str], as_json: bool = False, trust: bool = False
) -> None:
    """Pull a job, and print what came. Variables go into the kernel, or else become files."""
    if caller.recorder:
        pulled = pulling.pull_into(caller.recorder, store_of(job), job.id, names, trust)
    else:
        pulled = pulling.pull(store_of(job), job.id, names, None, Path.cwd(), trust)
        try:
            pulled.files += pulling.write_variables(pulled, Path.cwd() / f"preempt-{job.id}")
        except PreemptError:
            note(pulled.notes)  # One may say where a file of the user's has been moved.
            raise
    shown = [os.path.relpath(path) for path in pulled.files]
    if as_json:
        say_json({"variables": list(pulled.variables), "files": shown})
    else:
        say(pulled.as_text(job.name))
    note(pulled.notes)


@click.command()
@job_argument
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--lowest", metavar="METRIC", help="Of a sweep, the member with the lowest of this.")
@click.option(
    "--highest", metavar="METRIC", help="Of a sweep, the member with the highest of this."
)
@click.option("--wait", is_flag=True, help="First wait until it has ended.")
@click.option("--trust", is_flag=True, help="Load all that a rented machine has written, code too.")
@json_option
@pass_caller
def pull(
    caller: Caller,
    job: str,
    names: tuple[str, ...],
    lowest: str | None,
    highest: str | None,
    wait: bool,
    trust: bool,
    as_json: bool,
) -> None:
    """Fetch a job's variables (all that it changed, if none is named) and its files."""
    found = job_or_sweep(job)
    if wait and isinstance(found, Job):
        wait_for_success(caller, found)
    if isinstance(found, Sweep):
        if bool(lowest) == bool(highest):
            raise PreemptError(
                f"`{job}` is a sweep. Choose its best member with one of --lowest METRIC and "
                f"--highest METRIC, or name one, such as {found.jobs[0].name}."
            )
        if wait:
            found.wait()
        found = found.best(str(lowest or highest), highest=bool(highest))
        member = records_of(found)[0].sweep
        tell(f"The best is {found.name}, with {label(member.values if member else {})}.")
    elif lowest or highest:
        raise PreemptError(f"--lowest and --highest choose among a sweep, and `{job}` is one job.")
    pull_for(caller, found, names, as_json, trust)


@click.command()
@click.argument("jobs", nargs=-1, required=True, metavar="JOB...", shell_complete=complete_job)
def cancel(jobs: tuple[str, ...]) -> None:
    """End jobs, after a last checkpoint. They can be resumed."""

    def cancel_one(found: Job | Sweep) -> None:
        found.cancel()
        with contextlib.suppress(DamagedFileError):  # The cancel has said what became of it.
            say(headline_of(found))

    control.for_each(list(map(job_or_sweep, jobs)), cancel_one)
    left = (job for job in Store().active() if job.active and not job.ending)
    namesakes = {
        (job.sweep or job).id: (job.sweep or job).name
        for job in left
        if (job.sweep or job).name in jobs
    }
    for job_id, name in namesakes.items():
        tell(f"Another `{name}` goes on. `preempt cancel {job_id}` ends that one.")


@click.command(cls=TakesSlurmOptions)
@job_argument
@job_options(at_capture=False)
def resume(job: str, profile: str | None, **given: Any) -> None:
    """Go on from a job's last safe checkpoint, perhaps with other resources or elsewhere."""
    found = job_or_sweep(job)
    if isinstance(found, Sweep):
        resume_members(found, profile, parsed(given), tell)
    else:
        resuming.resume(store_of(found), found.id, profile, parsed(given), tell)
    say(headline_of(found))


@click.command()
@job_argument
@click.option(
    "--notice",
    type=Seconds(),
    default=0,
    metavar="S",
    help="Send SIGTERM this long before SIGKILL.",
)
def evict(job: str, notice: float) -> None:
    """Take a job's worker away for real, as a drill."""
    found = find_job(job)
    say(f"Evicted attempt {control.evict(store_of(found), found.id, notice)} of job {found.name}.")


@click.command()
@click.argument("jobs", nargs=-1, metavar="[JOB]...", shell_complete=complete_job)
@click.option("--older-than", metavar="TIME", help="Those that ended longer ago, such as 7d.")
@click.option(
    "--state",
    "states",
    multiple=True,
    type=click.Choice(records.ENDED),
    help="Those in this state.",
)
@click.option("--dry-run", is_flag=True, help="Only list them.")
@click.option("-f", "--force", is_flag=True, help="Also one that is active or damaged.")
def rm(
    jobs: tuple[str, ...],
    older_than: str | None,
    states: tuple[str, ...],
    dry_run: bool,
    force: bool,
) -> None:
    """Delete jobs, with their checkpoints, results and secrets."""
    if not (jobs or older_than or states):
        raise click.UsageError("Name a job, or give --older-than or --state.")
    try:
        age = parse_duration(older_than) if older_than is not None else None
    except ValueError as error:
        raise PreemptError(f"Cannot read `{older_than}` for --older-than: {error}.") from None
    store = Store()
    named = [records_of(found) for found in map(job_or_sweep, jobs)]
    request = removal.Removal(named, age, states, force)
    chosen = request.choose(store, tell)
    if not chosen:
        say("No job fits.")
    elif dry_run:
        for job in chosen:
            say(f"Would remove job {job.name} ({job.id}).")
        say(f"That would free {format_size(removal.bytes_to_free(store, chosen))} on this machine.")
    else:
        sizes: list[int] = []

        def removed(job: records.JobRecord, size: int) -> None:
            sizes.append(size)
            say(f"Removed job {job.name} ({job.id}).")

        request.carry_out(store, chosen, removed, tell)
        say(f"Freed {format_size(sum(sizes))}.")


@click.command()
@click.argument("profile", required=False, shell_complete=complete_profile)
@click.option(
    "--older-than",
    type=Seconds(),
    default="1h",
    metavar="TIME",
    help="Only those unused for so long (1h).",
)
@click.option("--dry-run", is_flag=True, help="Only list them.")
def clean(profile: str | None, older_than: float, dry_run: bool) -> None:
    """Delete the environments and the data that no unfinished job uses."""
    freed = recent = 0
    for found in cleaning.clean(Store(), profile, older_than, dry_run, tell):
        if found.is_recent:
            recent += 1
        else:
            freed += found.bytes
            say(
                f"{'Would remove' if dry_run else 'Removed'} {found.path} ({format_size(found.bytes)})."
            )
    say(f"{'That would free' if dry_run else 'Freed'} {format_size(freed)}.")
    if recent:
        tell(
            f"{recent} more were used lately, perhaps by a submit under way. --older-than 0 "
            "removes those too."
        )
