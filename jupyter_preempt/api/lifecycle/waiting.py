"""Waits until a job has ended, or has reached its cluster."""

from __future__ import annotations

import time
from collections.abc import Callable

from ...backends import backend_named
from ...environments.provision import Tell
from ...model import rules
from ...model.records import JobRecord
from ...store.jobs import Store
from ...supervisor.daemon import ensure_running
from ..status import status_text

_PROBE_SECONDS = 30.0


class StalenessWarning:
    """Says once that the store cannot be written, so that what it has of active jobs is old."""

    def __init__(self, store: Store, delay: float = 0.0) -> None:
        self._store = store
        self._due = time.monotonic() + delay

    def check(self) -> None:
        """Try the disk, unless that has been done lately. A loop may call this at any rate."""
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _PROBE_SECONDS
            if trouble := self._store.trouble():
                self._due = float("inf")
                status_text.tell(f"{trouble} Until then, nothing new is recorded of active jobs.")


def has_ended(job: JobRecord) -> bool:
    """Whether nothing of the job runs any more, even if that is not recorded yet."""
    return not job.active or job.is_halted


def wait_until(
    store: Store, job_id: str, done: Callable[[JobRecord], bool], timeout: float | None
) -> JobRecord:
    """Poll a job's record until `done` holds for it or the time is up, and return it."""
    began, staleness = time.monotonic(), StalenessWarning(store, delay=0.5)
    while not done(record := store.read(job_id)):
        ensure_running(store)
        staleness.check()
        waited = time.monotonic() - began
        if timeout is not None and waited >= timeout:
            break
        time.sleep(min(0.02 + waited / 50, 0.5, timeout - waited if timeout is not None else 1))
    return record


def wait_until_delivered(store: Store, job_id: str, tell: Tell) -> None:
    """Wait until a job for another machine is there, so that this one can be shut down."""
    job = store.read(job_id)
    if job.worker.cluster and not job.awaits_parent:
        _wait_for_kubernetes(store, job_id, tell)
    elif job.worker.delivery and not job.awaits_parent:
        members = store.member_ids(job.sweep.id) if job.sweep else [job_id]
        for member in members[: job.spec.max_parallel] if job_id == members[0] else [job_id]:
            _wait_for_skypilot(store, member, tell)
    elif job.sweep and backend_named(job.spec.backend).has_arrays:
        notes_before = len(job.notes)
        job = wait_until(store, job_id, _has_an_answer, timeout=None)
        for text in job.notes[notes_before:]:
            tell(text)
        if job.stale_since:
            tell(job.message)
    elif job.spec.host and not (job.awaits_parent or job.spec.on_pods):
        job = wait_until(store, job_id, _has_an_answer, timeout=None)
        if job.active and not (job.launch and job.launch.handle):
            tell(
                f"The job has not reached {job.spec.host} yet, so leave this machine on. {job.message}"
            )


def _has_an_answer(job: JobRecord) -> bool:
    """Whether the backend has taken the job, or there is a message that says why not."""
    # A sweep's members wait for their turn until all of them are in the store.
    is_held_back = (
        job.message == rules.ITS_TURN
        and job.sweep
        and not job.sweep.alone
        and time.time() - job.created < 30
    )
    has_news = job.message and not is_held_back
    return not job.active or bool(has_news or (job.launch and job.launch.handle))


def _wait_for_skypilot(store: Store, job_id: str, tell: Tell) -> None:
    told = [""]

    def settled(job: JobRecord) -> bool:
        is_held = job.message == rules.ITS_TURN and time.time() - job.created > 30
        if not job.active or job.queue or job.stale_since or is_held:
            return True
        if job.message not in told and not (job.sweep and job.sweep.number):
            told.append(job.message)
            tell(job.message)
        return False

    job = wait_until(store, job_id, settled, timeout=None)
    if job.active and not job.queue:
        tell(
            f"Job {job.name} has not reached SkyPilot yet, so leave this machine on. {job.message}"
        )


def _wait_for_kubernetes(store: Store, job_id: str, tell: Tell) -> None:
    def settled(job: JobRecord) -> bool:
        stuck = job.stale_since or any(finding.fix and not finding.past for finding in job.findings)
        return not job.active or bool(job.queue or stuck)

    job = wait_until(store, job_id, settled, timeout=2)
    if not settled(job):
        tell(job.message or "Sending the job to the cluster.")
        job = wait_until(store, job_id, settled, timeout=None)
    if job.active and not job.queue:
        tell(f"The job has not reached the cluster yet, so leave this machine on. {job.message}")
