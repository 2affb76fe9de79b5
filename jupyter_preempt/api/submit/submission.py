"""A job that has been prepared: its records, its rehearsal, and how it is queued."""

from __future__ import annotations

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
from ...supervisor.daemon import ensure_running
from ...supervisor.targets import target_of
from ..job import Job
from ..lifecycle import waiting
from ..targets import placement
from ..targets.provision import WorkerPreparation
from . import creation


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

    def queue(self, tell: Tell = print) -> tuple[Job, bool]:
        """Queue the job, unless an identical one is active.

        Returns the job or the sweep's first member, and whether it is new.
        """
        store = self.store
        identities = {record.identity for record in self.records}
        duplicates = [
            j for j in store.active() if j.active and not j.ending and j.identity in identities
        ]
        if not duplicates:
            store.require_room()
            placement.check_room(store, len(identities))
            self._make_ready(tell)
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
