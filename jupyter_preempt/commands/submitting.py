"""`submit`, and the options of `%%preempt_submit`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ..api.job import Job
from ..api.status.status_text import tell
from ..api.submit import prepare as submitting
from ..api.submit import twins
from ..api.submit.rehearsal import rehearse
from ..api.submit.submission import Submission, WithATwin
from ..api.sweep import Sweep, member_statuses
from ..backends import backend_named
from ..capture import progress
from ..capture.notebook import notebook_as_cell
from ..formats.errors import PreemptError
from ..model import records
from ..model.sources import Source
from ..model.sweeps import label
from ..model.units import format_size
from . import sweeps, twin_question
from .following import wait_and_show
from .lifecycle import headline_of, pull_for
from .options import (
    HELP,
    Caller,
    TakesSlurmOptions,
    json_option,
    pass_caller,
    submit_options,
    submit_options_from,
)
from .output import note, say, say_json, table

_AS_SBATCH = (
    "sbatch's spellings work too, such as -p, -t, -c and --gres=gpu:a100:2, and #SBATCH lines."
)


def _explain(submission: Submission) -> None:
    record = submission.record
    draft = submission.captured.draft
    say(f"Job {record.name} would run on {record.profile}. Nothing was queued.\n\n--- job.py ---")
    say(draft.program)
    if script := submission.script():
        say(f"--- {backend_named(record.spec.backend).script_name} ---\n{script}")
    if packages := submission.provision.packages:
        say(f"--- packages ---\n{packages.conda or packages.requirements}")
        if packages.optional:
            say(f"--- optional packages ---\n{packages.optional}")
    rows = [
        (i.name, i.kind, "-" if i.bytes is None else format_size(i.bytes), i.how)
        for i in draft.items
    ]
    rows += [
        (s.place, "data", "-", f"from {s.origin}") for s in map(Source.parse, record.spec.data)
    ]
    say(
        table(("NAME", "TYPE", "SIZE", "SENT"), rows) if rows else "It needs no variables or files."
    )
    for member in submission.records:
        if member.sweep:
            say(f"{member.name}: {label(member.sweep.values)}")
    if record.protection:
        say(f"{record.protection}.")
    for text in record.notes:
        say(f"Note: {text}")


def _as_a_sweep(sweep: Sweep, is_new: bool, wait: bool) -> Sweep:
    if not is_new:
        tell(f"This is sweep {sweep.id}, which is still active. For a second, give another --name.")
    if wait:
        try:
            states = set(sweep.wait())
        except KeyboardInterrupt:
            raise PreemptError(f"No longer waiting. Sweep {sweep.name} goes on.") from None
        say(sweeps.as_text(member_statuses(sweep)))
        if states != {records.SUCCEEDED}:
            raise PreemptError(f"Not all members have succeeded. See `preempt why {sweep.id}`.")
    return sweep


def _carry_out(
    caller: Caller, submission: Submission, wait: bool, dry_run: bool, with_a_twin: WithATwin
) -> Job | Sweep | None:
    if dry_run:
        _explain(submission)
        return None
    if with_a_twin is WithATwin.REFUSE:
        with_a_twin = twin_question.ask(caller, submission)
    note(submission.record.notes)
    note([] if submission.members else twins.note_on_a_failure(submission.store, submission.record))
    if submission.record.protection and not caller.recorder:  # A notebook has the card.
        tell(f"{submission.record.protection}.")
    if submission.rehearse:
        rehearse(submission, tell)
    job, is_new = submission.queue(tell, with_a_twin)
    if member := submission.store.read(job.id).sweep:
        return _as_a_sweep(Sweep(submission.store, member), is_new, wait)
    if not is_new:
        tell(
            f"This is job {job.id}, which is still {job.state}. For a second run, give "
            "another --name."
        )
    if wait:
        wait_and_show(caller, job)
        pull_for(caller, job, ())
    return job


def _rule_for_a_twin(given: dict[str, Any]) -> WithATwin:
    replace, beside = given.pop("replace"), given.pop("beside")
    if replace and beside:
        raise PreemptError("Choose one of --replace and --beside.")
    if replace or beside:
        return WithATwin.REPLACE if replace else WithATwin.RUN_BESIDE
    return WithATwin.REFUSE


@click.command("%%preempt_submit", TakesSlurmOptions, context_settings=HELP, epilog=_AS_SBATCH)
@submit_options
@pass_caller
def submit_cell(
    caller: Caller, /, shell: bool, wait: bool, dry_run: bool, **given: Any
) -> Job | Sweep | None:
    """Run this cell as a job that survives eviction."""
    assert caller.recorder
    with_a_twin = _rule_for_a_twin(given)
    if failed_job := caller.recorder.take_job_to_go_on_from():
        given.update(after=None, edit_of=failed_job)
    options = submit_options_from(given, dry_run, caller.cell)
    with progress.shown():
        if shell:
            submission = submitting.prepare_command(options, ["bash", "-c", caller.cell], "job")
        else:
            submission = submitting.prepare_cell(options, caller.cell, caller.recorder)
        return _carry_out(caller, submission, wait, dry_run, with_a_twin)


@click.command(cls=TakesSlurmOptions, epilog=_AS_SBATCH)
@click.argument("words", nargs=-1, required=True, metavar="NOTEBOOK.ipynb | -- COMMAND...")
@submit_options
@json_option
@pass_caller
def submit(
    caller: Caller,
    /,
    words: tuple[str, ...],
    shell: bool,
    wait: bool,
    dry_run: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Submit a notebook, from top to bottom, or a command."""
    with_a_twin = _rule_for_a_twin(given)
    is_a_notebook = not shell and len(words) == 1 and words[0].endswith(".ipynb")
    code = notebook_as_cell(Path(words[0])).text if is_a_notebook else ""
    options = submit_options_from(given, dry_run, code)
    if as_json and (wait or dry_run):
        raise PreemptError(
            "--json describes the job once it is queued, so it goes with neither --wait nor "
            "--dry-run."
        )
    if shell:
        submission = submitting.prepare_command(options, ["bash", "-c", " ".join(words)], "job")
    elif is_a_notebook:
        submission = submitting.prepare_notebook(options, Path(words[0]))
    else:
        submission = submitting.prepare_command(options, list(words))
    found = _carry_out(caller, submission, wait, dry_run, with_a_twin)
    if found and as_json:
        say_json(member_statuses(found) if isinstance(found, Sweep) else found.status())
    elif found:
        say(headline_of(found))
