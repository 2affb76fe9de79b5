"""`export` and `import`."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from ..api.job import job as find_job
from ..api.results import export as exporting
from ..api.results import sharing
from ..api.status.status_text import tell
from ..api.submit.prepare import checked_name
from ..api.sweep import store_of
from ..store import index
from ..store.jobs import Store
from .options import job_argument
from .output import note, say


@click.command()
@job_argument
@click.argument("folder", metavar="DIR | FILE", type=Path)
@click.option("--results", is_flag=True, help="Write a finished job as a zip file, for `import`.")
def export(job: str, folder: Path, results: bool) -> None:
    """Copy a job's bundle, which runs without jupyter-preempt, or hand its results on."""
    found = find_job(job)
    if results:
        sharing.export_results(store_of(found), found.id, folder.expanduser())
        say(f"Exported job {found.name}. Add it with: preempt import {shlex.quote(str(folder))}")
        tell("It has the job's code, variables, files and log, and no secret that was recognised.")
        return
    secrets, command = exporting.export(store_of(found), found.id, folder.expanduser())
    say(f"Exported job {found.name}. Run it with: python {shlex.quote(str(folder / 'job.py'))}")
    if command:
        say(f"Or submit it with: cd {shlex.quote(str(folder))} && {shlex.join(command)}")
    if secrets:
        tell(f"It needs these secrets in its environment: {', '.join(secrets)}.")


@click.command("import")
@click.argument("file", type=Path)
@click.option("--name", help="What to call the job here.")
def import_job(file: Path, name: str | None) -> None:
    """Add a job from `export --results`. It is not trusted, and cannot be run."""
    store = Store()
    taken = {
        word for entry in index.entries(store) for word in (entry.name, entry.sweep_name) if word
    }
    job = sharing.import_results(store, file.expanduser(), name and checked_name(name), taken)
    say(f"Imported job {job.name} ({job.id}).")
    note(job.notes)
