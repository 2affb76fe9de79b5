"""Takes the variables that need --trust out of a pull, and names them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....formats.errors import PreemptError
from ....model.records import JobRecord
from .guard import Guard
from .refusals import Refused


def set_aside(variables: dict[str, Any], guard: Guard | None) -> dict[str, Refused]:
    """Remove and return those that were refused. With `guard`, also those that lack a part."""
    found = {
        name: guard.refusals.within(value, guard.is_shared) if guard else value
        for name, value in variables.items()
    }
    refused = {name: value for name, value in found.items() if type(value) is Refused}
    for name in refused:
        del variables[name]
    return refused


def report(
    job: JobRecord, refused: dict[str, Refused], asked: Sequence[str], notes: list[str]
) -> None:
    """Add a note on what is left out. Raises if the user has asked for some of it by name."""
    named = {name: value for name, value in refused.items() if name in asked}
    shown = {n: v for n, v in (named or refused).items() if n.isidentifier() and n[0] != "_"}
    if not (shown or named):
        return
    listed = ", ".join(f"`{name}` ({value.what})" for name, value in (shown or named).items())
    text = (
        f"Not loaded, since the machine that wrote them could run code here through what they "
        f"hold: {listed}. "
        f"If you trust that machine: `preempt pull {job.id} --trust`."
    )
    if named:
        raise PreemptError(text)
    notes.append(text)
