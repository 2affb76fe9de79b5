"""A job that has been prepared: its records, its rehearsal, and how it is queued."""

from __future__ import annotations

import enum
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from ...backends import backend_named
from ...capture import progress
from ...capture.cell import Captured
from ...capture.kernel import recorder
from ...environments.provision import Tell
from ...formats.sweep_ids import member_id, shared_by
from ...model.records import JobRecord, Launch, Member, Worker, changed
from ...store.jobs import Store
from ...store.locks import locked
from ...supervisor.daemon import ensure_running
from ...supervisor.targets import target_of
from ..job import Job
from ..lifecycle import control, waiting
from ..targets import placement
from ..targets.provision import WorkerPreparation
from . import creation, twins
from .twins import Twin


class WithATwin(enum.Enum):
    """What a submit does if its cell has an active job that differs."""

    REFUSE = enum.auto()
    KEEP = enum.auto()
    REPLACE = enum.auto()
    RUN_BESIDE = enum.auto()


@dataclass
class Submission:
    """A job that is ready to be queued."""

    store: Store
    record: JobRecord
    captured: Captured
    provision: WorkerPreparation
    fallbacks: list[WorkerPreparation]
    members: list[dict[str, str]]  # The swept values of each member of a sweep.
    webhook: str | None
    rehearse: bool
    rehearsal: Callable[[], Submission]  # The same bundle, as a job that stops after a few steps.

    @property
    def records(self) -> list[JobRecord]:
        """The record of the job, or one for each member of the sweep."""
        record = self.record
        members = self.members
        return [
            changed(
                record,
                id=member_id(record.id, number),
                name=f"{record.name}-{number}",
                identity=hashlib.sha256(f"{record.identity}{values}".encode()).hexdigest(),
                worker=_for_member(record.worker, number),
                fallbacks=[
                    changed(p, worker=_for_member(p.worker, number)) for p in record.fallbacks
                ],
                sweep=Member(
                    id=record.id, name=record.name, number=number, size=len(members), values=values
                ),
            )
            for number, values in enumerate(members)
        ] or [record]

    def script(self) -> str | None:
        """The batch script or manifests for `--dry-run`, with placeholders for what is not built."""
        record = self.records[0]
        if self.provision.packages:
            record = changed(record, python="ENVIRONMENT/bin/python")
        target = target_of(self.store, record, Launch(tag=f"{record.id}-LAUNCH", made=0))
        return backend_named(record.spec.backend).script(target)

    def twins(self) -> list[Twin]:
        """The active jobs of the same cell. One that this would only repeat comes first."""
        return twins.of(self.store, self.records, self.captured.recipe)

    def _same_as(self, rule: WithATwin) -> list[JobRecord]:
        """The active jobs that stand for this one. Raises for a twin that the rule does not allow."""
        identities = {record.identity for record in self.records}
        active = (job for job in self.store.active() if job.active and not job.ending)
        if identical := [job for job in active if job.identity in identities]:
            return identical
        for twin in self.twins()[:1]:
            if not twin.changes or rule is WithATwin.KEEP:
                return twin.jobs
            if rule is WithATwin.REFUSE:
                raise twin.refusal()
        return []

    def queue(
        self, tell: Tell = print, with_a_twin: WithATwin = WithATwin.RUN_BESIDE
    ) -> tuple[Job, bool]:
        """Queue the job, unless one that is no different is active.

        Returns the job or the sweep's first member, and whether it is new.
        """
        store = self.store
        if not (duplicates := self._same_as(with_a_twin)):
            store.require_room()
            replaced = self.twins() if with_a_twin is WithATwin.REPLACE else []
            placement.check_room(store, len(self.records) - sum(len(t.jobs) for t in replaced))
            self._make_ready(tell)
            for twin in replaced:
                tell(f"Cancelling {twin.title}. It saves first, and can be resumed.")
                control.cancel_together(store, twin.jobs, tell)
            with locked(store.root / "submit-lock"):  # Or two submits at once would make two jobs.
                if not (duplicates := self._same_as(with_a_twin)):
                    with progress.doing("writing the bundle"):
                        creation.create(store, self.records, self.captured, self.webhook)
        queued = duplicates or self.records
        if recording := recorder.active:
            for record in queued:
                recording.add(recorder.Cell(recording.number, "", submitted=record.id))
        ensure_running(store)
        waiting.wait_until_delivered(store, queued[0].id, tell)
        return Job(store, queued[0]), not duplicates

    def _make_ready(self, tell: Tell) -> None:
        """Prepare the job's profile and its fallbacks now, so that none can refuse it later."""
        record = self.record
        first, *rest = (
            provision.ready(place, tell, {})
            for provision, place in zip(
                [self.provision, *self.fallbacks], [record.place, *record.fallbacks], strict=True
            )
        )
        self.record = changed(
            record, python=first.python, worker=first.worker, fallbacks=rest, created=time.time()
        )


def _for_member(worker: Worker, number: int) -> Worker:
    """Give a member its own folder in the bucket, whose name ends in the member's id."""
    own = worker.storage and member_id(worker.storage, number)
    return changed(worker, storage=own, sweep_storage=own and shared_by(own))
