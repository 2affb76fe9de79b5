"""`exec`, and `%%preempt_exec`."""

from __future__ import annotations

import re
import sys

import click

from ..api.access import steering
from ..api.job import job as find_job
from ..api.status.status_text import plain_text, tell
from ..api.sweep import records_of, store_of
from ..formats.errors import PreemptError
from ..views.rich_output import safe_forms
from .options import HELP, Caller, job_argument, pass_caller
from .output import say


def _why_not_lent(caller: Caller, error: str) -> str:
    missing = re.search(r"NameError: name '(\w+)'", error)
    if not (missing and caller.recorder and missing[1] in caller.recorder.shell.user_ns):
        return ""
    return (
        f"\nOnly the notebook has `{missing[1]}`. It lends imports, definitions and unchanged "
        "literals, and no credentials. Make it in this cell."
    )


def _run(caller: Caller, reference: str, code: str) -> None:
    def show(reply: steering.Reply) -> None:
        say(reply.text, end="")
        for forms in map(safe_forms, reply.outputs):
            if caller.has_a_front_end:
                from IPython.display import display

                display(forms, raw=True)
            else:
                say(forms["text/plain"])

    job = find_job(reference)
    try:
        reply = steering.run_in(
            store_of(job), records_of(job)[0], code, caller.recorder, show, tell
        )
    except KeyboardInterrupt:
        raise PreemptError(
            f"Interrupted. A cell that was still running is undone. `preempt show {job.id}` lists "
            "those that have taken effect."
        ) from None
    if reply.error:
        raise PreemptError(
            f"{plain_text(reply.error)}{_why_not_lent(caller, reply.error)}\n"
            f"Job {job.name} goes on, with any changes made by then."
        )
    tell(f"Ran in job {job.name} after step {reply.step}. What it changed is in a safe checkpoint.")


@click.command("exec")
@job_argument
@click.argument("code", required=False)
@pass_caller
def exec_code(caller: Caller, job: str, code: str | None) -> None:
    """Run Python inside a running job, between two steps. With no CODE, read it from the input."""
    if code in (None, "-") and (caller.recorder or sys.stdin.isatty()):
        raise click.UsageError("Give the code as an argument, or below %%preempt_exec in a cell.")
    _run(caller, job, sys.stdin.read() if code is None or code == "-" else code)


@click.command("%%preempt_exec", context_settings=HELP)
@job_argument
@pass_caller
def exec_cell(caller: Caller, job: str) -> None:
    """Run this cell inside a running job, between two of its steps."""
    _run(caller, job, caller.cell)
