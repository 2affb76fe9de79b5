"""Asks what is to become of a cell's active job, when the cell is run again with a difference."""

from __future__ import annotations

import sys

from ..api.job import Job
from ..api.submit.submission import Submission, WithATwin
from ..api.sweep import Sweep
from .options import Caller
from .output import say

_QUESTION = "Keep it, replace it with this one, or run this one beside it? [K/r/b] "
_ANSWERS = {"keep": WithATwin.KEEP, "replace": WithATwin.REPLACE, "beside": WithATwin.RUN_BESIDE}


def _is_attended(caller: Caller) -> bool:
    if caller.recorder and caller.has_a_front_end:
        return bool(getattr(caller.recorder.shell.kernel, "_allow_stdin", False))
    return sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()


def ask(caller: Caller, submission: Submission) -> WithATwin:
    """Show the job that differs, and return the user's choice. Raises if nobody can be asked."""
    twin = next(iter(submission.twins()), None)
    if not (twin and twin.changes):
        return WithATwin.REFUSE
    card = None
    if caller.has_a_front_end:
        from IPython.display import display

        first, store = twin.jobs[0], submission.store
        card = display(
            Sweep(store, first.sweep) if first.sweep else Job(store, first), display_id=True
        )
    if not _is_attended(caller):
        raise twin.refusal()
    say(twin.as_text())
    while True:
        try:
            typed = input(_QUESTION).strip().lower()
        except (EOFError, KeyboardInterrupt):
            raise twin.refusal() from None
        if word := next((word for word in _ANSWERS if word.startswith(typed)), None):
            if card and _ANSWERS[word] is not WithATwin.RUN_BESIDE:
                card.update({"text/plain": ""}, raw=True)  # The cell's result is a card too.
            return _ANSWERS[word]
