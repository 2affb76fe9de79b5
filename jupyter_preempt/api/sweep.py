"""`Sweep`: the public handle on a sweep."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from ..environments.provision import Tell
from ..formats.errors import PreemptError
from ..model import records
from ..model.options import parse_options
from ..model.records import JobRecord, Member
from ..model.status import MemberStatus
from ..store.jobs import NoSuchJobError, Store
from ..store.last_values import LastValues
from ..store.lookup import look_up
from ..store.reports import Reports
from ..store.salvage import Salvaged
from ..store.sweep_barrier import holding_back
from ..supervisor.daemon import ensure_running
from .job import Job, store_of_job
from .lifecycle import control, waiting
from .lifecycle.refresh import catch_up, read_supervised
from .lifecycle.resume import requeue
from .results import comparison
from .status import describe, status_text


class Sweep:
    """The jobs of one `--sweep`. Get one from `%%preempt_submit` or `preempt.sweep(ref)`."""

    def __init__(self, store: Store, member: Member) -> None:
        self._store = store
        self._id = member.id
        self._name = member.name

    @property
    def id(self) -> str:
        """The sweep's id. A member's id is this and three digits."""
        return self._id

    @property
    def name(self) -> str:
        """The sweep's name. A member's name is this and its number."""
        return self._name

    @property
    def jobs(self) -> list[Job]:
        """The members, in order."""
        return [Job(self._store, record) for record in member_records(self)]

    def wait(self, timeout: float | None = None) -> list[str]:
        """Block until all members have ended, and return their states. Raises TimeoutError."""
        began = time.monotonic()
        catch_up(self._store, member_records(self))
        for job in member_records(self):
            left = None if timeout is None else max(0.0, began + timeout - time.monotonic())
            if waiting.wait_until(self._store, job.id, lambda job: not job.active, left).active:
                raise TimeoutError(f"Sweep {self._name} has not ended after {timeout:g} s.")
        return [record.state for record in member_records(self)]

    def table(self) -> list[dict[str, Any]]:
        """For each member: `job`, `state`, its swept values, and the last value of each metric."""
        table = []
        for row in member_statuses(self):
            own = {
                "job": row["name"],
                "state": row["state"],
                **comparison.membership(row)["values"],
            }
            metrics = {name: value for name, value in row["numbers"].items() if name not in own}
            table.append({**own, **metrics})
        return table

    def best(self, metric: str, *, highest: bool = False) -> Job:
        """Of the members that have succeeded, that with the lowest last value of the metric."""
        rows = member_statuses(self)
        chosen = comparison.best(rows, metric, highest)
        if any(row["state"] != records.SUCCEEDED for row in rows):
            counts = comparison.counts(row["state"] for row in rows)
            status_text.tell(f"Only those that have succeeded are compared: {counts}.")
        return Job(self._store, self._store.read_or_salvage(chosen["id"]))

    def cancel(self) -> None:
        """End all members, each after a last checkpoint."""
        control.cancel_together(self._store, member_records(self))

    def resume(self, *, on: str | None = None, **options: Any) -> None:
        """Resume the members that have failed, stopped or been cancelled. With `on`, move the rest."""
        resume_members(self, on, parse_options(options), status_text.tell)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sweep) and (other._store.root, other.id) == (
            self._store.root,
            self.id,
        )

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        try:
            return (
                f"<{_headline(self._name, self._id, [job.state for job in member_records(self)])}>"
            )
        except PreemptError as error:
            return f"<{error}>"


def store_of(found: Job | Sweep) -> Store:
    """The store that holds this job or sweep."""
    return found._store if isinstance(found, Sweep) else store_of_job(found)


def member_records(sweep: Sweep) -> list[JobRecord]:
    """Read the members' records, and start the supervisor if one is active and none runs."""
    if not (found := sweep._store.members(sweep.id)):
        raise NoSuchJobError(f"Sweep {sweep.name} has been removed.")
    if any(record.active for record in found):
        ensure_running(sweep._store)
    return found


def member_statuses(sweep: Sweep) -> list[MemberStatus]:
    """Each member's status, with the last value of each of its metrics."""
    rows: list[MemberStatus] = []
    for job in member_records(sweep):
        folder = sweep._store.folder(job.id)
        reports = Reports(folder)
        status = describe.describe(job, folder, reports)
        if isinstance(job, Salvaged):
            status["warnings"].append(f"Its record is damaged. See `preempt show {job.id}`.")
        rows.append({**status, "numbers": comparison.numbers(LastValues(folder.layout), reports)})
    return rows


def resume_members(sweep: Sweep, on: str | None, options: Mapping[str, Any], tell: Tell) -> None:
    """Resume the members that have ended without success. With `on`, move the active ones too."""
    store = sweep._store
    unfinished = [job for job in member_records(sweep) if job.state != records.SUCCEEDED]
    jobs = [job for job in unfinished if on or not job.active]
    if not jobs:
        raise PreemptError(f"Sweep {sweep.name} has no member to resume.")
    told: set[str] = set()

    def tell_once(text: str) -> None:
        if text not in told:
            told.add(text)
            tell(text)

    with holding_back(store, sweep.id):
        for job in jobs:
            requeue(store, job.id, on, options, tell_once)
    ensure_running(store)
    waiting.wait_until_delivered(store, jobs[0].id, tell_once)


def headline(rows: Sequence[MemberStatus]) -> str:
    """One line with a sweep's name and id, and how many members are in each state."""
    about = comparison.membership(rows[0])
    return _headline(about["name"], about["id"], [row["state"] for row in rows])


def _headline(name: str, sweep_id: str, states: Sequence[str]) -> str:
    return status_text.plain_text(f"Sweep {name} ({sweep_id}): {comparison.counts(states)}")


def records_of(found: Job | Sweep) -> list[JobRecord]:
    """The record of a job, or those of a sweep's members."""
    if isinstance(found, Sweep):
        return member_records(found)
    return [read_supervised(store_of_job(found), found.id, or_salvage=True)]


def job_or_sweep(ref: str) -> Job | Sweep:
    """Find a job or a sweep by its name, its id or the start of that, with its state up to date."""
    store = Store()
    found = look_up(store, str(ref))
    catch_up(store, store.members(found.id) if isinstance(found, Member) else [found])
    return Sweep(store, found) if isinstance(found, Member) else Job(store, found)


def sweep(ref: str) -> Sweep:
    """The newest sweep of this name, or that with this id. A member's name or id will do too."""
    found = job_or_sweep(ref)
    if isinstance(found, Sweep):
        return found
    if not (member := records_of(found)[0].sweep):
        raise PreemptError(f"Job {found.name} is not a sweep's. Use preempt.job() for it.")
    return Sweep(store_of_job(found), member)
