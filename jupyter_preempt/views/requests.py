"""Parses and carries out the front end's requests. None of them unpickles anything."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..api.access import tunnels
from ..api.lifecycle import control, removal
from ..api.lifecycle.resume import resume
from ..api.results import differences, tables
from ..api.sweep import Sweep, resume_members
from ..formats.errors import PreemptError
from ..model.status import Difference
from ..model.units import format_size
from ..store.jobs import Store
from ..store.lookup import look_up
from . import lines
from .feed import checked_id
from .messages import LogPage

M = TypeVar("M", bound=BaseModel)


class Follow(BaseModel):
    """A request to follow these topics, and to send those in `afresh` from their beginning."""

    follow: list[str]
    afresh: list[str] = []


class LinesQuery(BaseModel):
    """A request for a page of a job's log, perhaps only of the lines that contain `find`."""

    job: str
    before: tuple[int, int] | None = None
    find: str = Field("", max_length=1000)


class NodesQuery(BaseModel):
    """A request for what is free on a profile's cluster."""

    profile: str | None = None
    notebook: str = ""


class JobsQuery(BaseModel):
    """A request about some jobs."""

    jobs: list[str] = Field(min_length=1, max_length=8)


class Action(BaseModel):
    """A request to cancel, resume, evict or remove a job, or to forward one of its ports."""

    model_config = ConfigDict(extra="forbid")
    job: str
    do: Literal["cancel", "resume", "evict", "remove", "forward"]
    notice: float = Field(0, ge=0, le=3600)
    port: int = Field(6006, ge=1, le=65535)
    command: str = Field("", max_length=2000)


def parsed(kind: type[M], given: Any) -> M:
    """Validate a request's JSON as this model. Raises a PreemptError that names the field."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the request"
        raise PreemptError(f"Cannot read `{where}`: {first['msg']}.") from None


def earlier_lines(store: Store, query: LinesQuery) -> LogPage:
    """Read the page of a log that a query asks for."""
    layout = store.folder(checked_id(query.job)).layout
    found, earlier = lines.page(layout, query.before, query.find)
    return {"lines": found, "earlier": earlier}


def differences_of(store: Store, query: JobsQuery) -> list[Difference]:
    """Compare the jobs that a query names."""
    jobs = [store.read(checked_id(job_id)) for job_id in query.jobs]
    return differences.between([differences.made(store, job) for job in jobs])


def word_for(store: Store, query: JobsQuery) -> str:
    """How a cell should name a job or a sweep, quoted for a magic's line.

    That is its name, so that the cell gives the new result after a new submit, unless the name
    means another one by now.
    """
    wanted = checked_id(query.jobs[0])
    members = store.members(wanted)
    name = members[0].sweep.name if members and members[0].sweep else store.read(wanted).name
    if name.startswith("-") or look_up(store, name).id != wanted:
        return wanted
    return shlex.quote(name).replace("{", "{{").replace("}", "}}")


ABOUT_JOBS: dict[str, Callable[[Store, JobsQuery], object]] = {
    "differences": differences_of,
    "word": word_for,
}


def act(store: Store, action: Action) -> list[str]:
    """Carry out an action on a job or a sweep. Returns notes for the user."""
    job_id = checked_id(action.job)
    notes: list[str] = []
    members = store.members(job_id)
    if members and members[0].sweep and action.do in ("cancel", "resume"):
        sweep = Sweep(store, members[0].sweep)
        if action.do == "cancel":
            control.cancel_together(store, members, notes.append)
        else:
            resume_members(sweep, None, {}, notes.append)
    elif action.do == "forward":
        try:
            tunnels.allow(store, job_id, action.port, shlex.split(action.command))
        except ValueError:
            raise PreemptError("A quote in the command is not closed.") from None
    elif action.do == "cancel":
        control.cancel(store, job_id, tell=notes.append)
    elif action.do == "remove":
        notes.append(f"Freed {format_size(removal.remove(store, job_id, False, notes.append))}.")
    elif action.do == "evict":
        control.evict(store, job_id, action.notice)
    else:
        resume(store, job_id, None, {}, notes.append)
    return notes


def table(store: Store, job_id: Any, which: str) -> Iterator[bytes]:
    """The `metrics` or the `usage` of a job or a sweep, as blocks of CSV."""
    jobs = store.members(checked_id(job_id)) or [store.read_or_salvage(job_id)]
    return map(str.encode, tables.export(store, jobs, usage=which == "usage"))


def folder_of(notebook: str, root: Path) -> Path:
    """The folder in which to look for a notebook's own profiles. It is never outside `root`."""
    folder = (root / notebook.replace("\0", "")).parent.resolve() if notebook else root
    return folder if folder.is_relative_to(root.resolve()) else root
