"""`Sweep`: the public handle on a sweep."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from ..environments.provision import Tell
from ..formats.errors import PreemptError
from ..model import records
from ..model.options import parse_options
from ..model.records import JobRecord, Member
from ..store.jobs import NoSuchJobError, Store
from ..store.reports import Reports
from ..supervisor.daemon import ensure_running
from .job import Job
from .lifecycle import control
from .lifecycle.refresh import catch_up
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
        return self._id

    @property
    def name(self) -> str:
        return self._name

    @property
    def jobs(self) -> list[Job]:
        return [Job(self._store, record) for record in self._records()]

    def wait(self, timeout: float | None = None) -> list[str]:
        """Block until all members have ended, and return their states. Raises TimeoutError."""
        began = time.monotonic()
        catch_up(self._store, self._records())
        for job in self._records():
            left = None if timeout is None else max(0.0, began + timeout - time.monotonic())
            if control.wait_until(self._store, job.id, lambda job: not job.active, left).active:
                raise TimeoutError(f"Sweep {self._name} has not ended after {timeout:g} s.")
        return [record.state for record in self._records()]

    def table(self) -> list[dict[str, Any]]:
        """For each member: `job`, `state`, its swept values, and the last value of each metric."""
        return [
            {
                **(own := {"job": row["name"], "state": row["state"], **row["sweep"]["values"]}),
                **{name: value for name, value in row["numbers"].items() if name not in own},
            }
            for row in self._rows()
        ]

    def best(self, metric: str, *, highest: bool = False) -> Job:
        """Of the members that have succeeded, that with the lowest last value of the metric."""
        rows = self._rows()
        chosen = comparison.best(rows, metric, highest)
        if any(row["state"] != records.SUCCEEDED for row in rows):
            status_text.tell(
                f"Only those that have succeeded are compared: {comparison.counts(rows)}."
            )
        return Job(self._store, self._store.read(chosen["id"]))

    def cancel(self) -> None:
        """End all members, each after a last checkpoint."""
        jobs = self._records()
        # Those that wait go first, or they would take the turns of those that run.
        for job in sorted(jobs, key=lambda job: job.state != records.QUEUED):
            control.ask_to_cancel(self._store, job.id)
        for job in jobs:
            control.cancel(self._store, job.id)

    def resume(self, *, on: str | None = None, **options: Any) -> None:
        """Resume the members that have failed, stopped or been cancelled. With `on`, move the rest."""
        self._resume(on, parse_options(options), status_text.tell)

    def _resume(self, on: str | None, options: Mapping[str, Any], tell: Tell) -> None:
        jobs = [j for j in self._records() if j.state != records.SUCCEEDED and (on or not j.active)]
        if not jobs:
            raise PreemptError(f"Sweep {self._name} has no member to resume.")
        told: set[str] = set()

        def once(text: str) -> None:
            if text not in told:
                told.add(text)
                tell(text)

        with self._store.gathering(self._id):
            for job in jobs:
                requeue(self._store, job.id, on, options, once)
        ensure_running(self._store)
        control.wait_until_delivered(self._store, jobs[0].id, once)

    def _records(self) -> list[JobRecord]:
        if not (found := self._store.members(self._id)):
            raise NoSuchJobError(f"Sweep {self._name} has been removed.")
        if any(record.active for record in found):
            ensure_running(self._store)
        return found

    def _rows(self) -> list[comparison.Row]:
        rows = []
        for job in self._records():
            reports = Reports(folder := self._store.folder(job.id))
            rows.append(
                {
                    **describe.describe(job, folder, reports),
                    "numbers": comparison.numbers(folder, reports),
                }
            )
        return rows

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sweep) and (other._store.root, other.id) == (
            self._store.root,
            self.id,
        )

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        try:
            rows = [job.model_dump(include={"state", "sweep"}) for job in self._records()]
            return f"<{headline(rows)}>"
        except PreemptError as error:
            return f"<{error}>"


def headline(rows: list[comparison.Row]) -> str:
    about = rows[0]["sweep"]
    return status_text.plain_text(
        f"Sweep {about['name']} ({about['id']}): {comparison.counts(rows)}"
    )


def job_or_sweep(ref: str) -> Job | Sweep:
    store = Store()
    found = store.look_up(str(ref))
    catch_up(store, store.members(found.id) if isinstance(found, Member) else [found])
    return Sweep(store, found) if isinstance(found, Member) else Job(store, found)


def sweep(ref: str) -> Sweep:
    """The newest sweep of this name, or that with this id. A member's name or id will do too."""
    found = job_or_sweep(ref)
    if isinstance(found, Sweep):
        return found
    if not (member := found._record().sweep):
        raise PreemptError(f"Job {found.name} is not a sweep's. Use preempt.job() for it.")
    return Sweep(found._store, member)
