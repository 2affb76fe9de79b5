"""Cancels jobs, and evicts them as a drill."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ...backends import backend_named
from ...formats.errors import PreemptError
from ...model import records, rules
from ...model.records import Drill, Ending, JobRecord, changed
from ...store.jobs import Store
from ...store.reports import Reports
from ...supervisor.daemon import ensure_running
from ...supervisor.targets import target_of, write_settings
from .waiting import wait_until


def ask_to_cancel(store: Store, job_id: str, before_resume: bool = False) -> None:
    """Ask the supervisor to cancel a job, without waiting.

    `before_resume` is for a job that is about to be resumed, so its webhook is not called.
    """
    with store.holding(job_id) as job:
        if job.active:
            ending = Ending(state=records.CANCELLED, asked=time.time())
            if job.ending:
                moves = job.ending.state == records.MOVING
                ending = changed(ending, signalled=job.ending.signalled) if moves else job.ending
            state = job.state if job.launch else records.CANCELLED
            announcement = None if before_resume else job.announcement
            store.write(
                changed(job, ending=ending, state=state, message="", announcement=announcement)
            )


def cancel(store: Store, job_id: str, before_resume: bool = False) -> JobRecord:
    """Cancel a job, and wait a while for it to end. Returns its record as it is then."""
    ask_to_cancel(store, job_id, before_resume)
    record = wait_until(store, job_id, lambda job: not job.active, timeout=rules.CANCEL_GRACE + 35)
    ensure_running(store)  # For its webhook.
    return record


def cancel_together(store: Store, jobs: Sequence[JobRecord]) -> None:
    """Cancel the members of a sweep, and wait for them to end."""
    # Those that wait go first, or they would take the turns of those that run.
    for job in sorted(jobs, key=lambda job: job.state != records.QUEUED):
        ask_to_cancel(store, job.id)
    for job in jobs:
        cancel(store, job.id)


def evict(store: Store, job_id: str, notice: float) -> int:
    """Kill a job's attempt after `notice` seconds of warning. Returns that attempt's number."""
    reports = Reports(store.folder(job_id))

    def on_worker(job: JobRecord) -> int | None:
        if not (job.launch and job.launch.handle):
            return None
        own = [attempt for attempt in reports.attempts() if attempt.launch == job.launch.tag]
        return own[-1].number if own and not own[-1].exit else None

    wait_until(store, job_id, lambda job: not job.active or bool(on_worker(job)), timeout=15)
    with store.holding(job_id) as job:
        number = on_worker(job)
        if number is None or job.launch is None:
            raise PreemptError(
                f"Job {job.name} has no worker to take away: its state is {job.state}."
            )
        drill = Drill(attempt=number, launch=job.launch.tag, kill_at=time.time() + notice)
        job = store.write(changed(job, drills=[*job.drills, drill]))
        write_settings(store, job)
        worker = reports.attempts()[-1].worker
        backend_named(job.spec.backend).evict(target_of(store, job), worker, notice=notice > 0)

    def gone(job: JobRecord) -> bool:
        same_launch = job.launch is not None and job.launch.tag == drill.launch
        return not same_launch or on_worker(job) not in (None, number)

    wait_until(store, job_id, gone, timeout=notice + 60)
    return number
