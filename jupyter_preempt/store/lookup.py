"""Finds the job or the sweep that a user means by a name, an id or the start of an id."""

from __future__ import annotations

import contextlib

from ..formats.errors import PreemptError
from ..formats.sweep_ids import sweep_id_of
from ..model.records import JobRecord, Member
from ..model.suggest import did_you_mean
from . import index
from .jobs import NoSuchJobError, Store

_SHORTEST_ID = 4  # A shorter start of an id could be meant as a name, such as `b2`.


def find_job(store: Store, reference: str) -> JobRecord:
    """Like `look_up`, but raise if the reference is to a sweep."""
    found = look_up(store, reference)
    if isinstance(found, Member):
        raise PreemptError(
            f"`{reference}` is a sweep. Name one of its members, such as {found.name}-"
            f"{found.number}. `preempt show {found.id}` lists them."
        )
    return found


def look_up(store: Store, reference: str) -> JobRecord | Member:
    """Find the newest job or sweep of this name, or else the one whose id begins with it.

    A sweep has no record of its own, so the `Member` of one of its jobs is returned for it. A
    damaged record is salvaged, so that its name does not come to mean an older job.
    """
    entries = index.entries(store)
    for entry in entries:
        if reference in (entry.name, entry.sweep_name):
            with contextlib.suppress(NoSuchJobError):
                job = store.read_or_salvage(entry.id)
                return job.sweep if job.sweep and job.sweep.name == reference else job
    if len(reference) >= _SHORTEST_ID and (found := _by_id(store, reference)):
        return found
    hint = did_you_mean(reference, [word for entry in entries for word in (entry.name, entry.id)])
    if 0 < len(reference) < _SHORTEST_ID and any(e.id.startswith(reference) for e in entries):
        hint += f" The start of an id needs {_SHORTEST_ID} characters."
    raise NoSuchJobError(f"There is no job `{reference}`.{hint} `preempt list` shows them all.")


def _by_id(store: Store, start: str) -> JobRecord | Member | None:
    ids = [job_id for job_id in store.ids() if job_id.startswith(start)]
    sweep_ids = set(map(sweep_id_of, ids))
    if len(sweep_ids) == 1 and sweep_ids.pop().startswith(start):
        for job_id in reversed(ids):
            with contextlib.suppress(PreemptError):
                if member := store.read_or_salvage(job_id).sweep:
                    return member
    if len(ids) > 1:
        raise PreemptError(
            f"`{start}` fits several jobs: {', '.join(ids[:8])}. Give more of the id."
        )
    return store.read_or_salvage(ids[0]) if ids else None
