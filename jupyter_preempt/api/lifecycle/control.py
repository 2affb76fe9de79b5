"""Cancels jobs, and evicts them as a drill."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ...backends import backend_named
from ...environments.provision import Tell
from ...formats.errors import DamagedFileError, PreemptError
from ...model import records, rules
from ...model.records import Drill, Ending, JobRecord, changed
from ...store.cancel_marks import Mark
from ...store.jobs import Store
from ...store.reports import Reports
from ...store.salvage import Guessed, Salvaged
from ...supervisor.daemon import ensure_running
from ...supervisor.steps import BACKEND_FAILURE
from ...supervisor.targets import target_of, write_settings
from ...sync.checkpoint_download import has_local_trouble
from ..status import status_text
from . import halting
from .waiting import wait_until

T = TypeVar("T")
_UNANSWERED = 20.0  # Seconds in which a supervisor that works has passed a cancel on.


def _cancelled(job: JobRecord, before_resume: bool = False) -> JobRecord:
    """The record with a cancel in it."""
    if not job.active:
        return job
    ending = Ending(state=records.CANCELLED, asked=time.time())
    if job.ending:
        moves = job.ending.state == records.MOVING
        ending = changed(ending, signalled=job.ending.signalled) if moves else job.ending
    state = job.state if job.launch else records.CANCELLED
    announcement = None if before_resume else job.announcement
    return changed(job, ending=ending, state=state, message="", announcement=announcement)


def ask_to_cancel(store: Store, job_id: str, before_resume: bool = False) -> None:
    """Ask the supervisor to cancel a job, without waiting.

    `before_resume` is for a job that is about to be resumed, so its webhook is not called.
    """
    with store.holding(job_id) as job:
        if job.active:
            store.write(_cancelled(job, before_resume))


def cancel(
    store: Store, job_id: str, before_resume: bool = False, tell: Tell = status_text.tell
) -> JobRecord:
    """Cancel a job, and wait a while for it to end. Returns its record as it is then.

    If the supervisor cannot do that, this process ends the job's worker. It raises if that fails.
    """
    if (job := cancel_through_supervisor(store, job_id, before_resume, tell)) is not None:
        return job
    halting.halt(store, job_id, discarding=False, tell=tell)
    return store.read_or_salvage(job_id)


def cancel_through_supervisor(
    store: Store, job_id: str, before_resume: bool, tell: Tell
) -> JobRecord | None:
    """Record a cancel, and wait for the supervisor. None if either is not possible."""
    job = store.read_or_salvage(job_id)
    if not (job.active or isinstance(job, Salvaged)):
        return job
    try:
        if isinstance(job, Salvaged):
            if isinstance(job, Guessed) or store.trouble():
                return None
            _mend(store, job_id, tell)
        ask_to_cancel(store, job_id, before_resume)
    except OSError:
        return None
    began = time.monotonic()

    def is_stuck(job: JobRecord) -> bool:
        is_unheard = job.ending and not (job.ending.signalled or job.stale_since)
        # A download's trouble is shown until it has been tried again, so it may be over by now.
        waited = time.monotonic() - began
        return job.active and bool(
            job.message.startswith(BACKEND_FAILURE)
            or (waited > rules.CANCEL_GRACE and has_local_trouble(store.folder(job_id).path))
            or (waited > _UNANSWERED and is_unheard)
        )

    job = wait_until(
        store, job_id, lambda job: not job.active or is_stuck(job), rules.CANCEL_GRACE + 35
    )
    ensure_running(store)  # For its webhook.
    return None if is_stuck(job) else job


def _mend(store: Store, job_id: str, tell: Tell) -> None:
    """Put the spare copy in a damaged record's place. It may be behind, so it starts nothing."""
    with store.holding_if_possible(job_id) as job:
        if isinstance(job, Salvaged) and not isinstance(job, Guessed):
            store.mend(_cancelled(job))
            tell(f"The record of job {job.name} was damaged, and is mended from its spare copy.")


def cancel_together(store: Store, jobs: Sequence[JobRecord], tell: Tell = status_text.tell) -> None:
    """Cancel the members of a sweep, and wait for them to end."""
    ask_together(store, jobs)
    for_each(jobs, lambda job: cancel(store, job.id, tell=tell))


def ask_together(store: Store, jobs: Sequence[JobRecord]) -> None:
    """Ask for the cancel of a sweep's members, as far as that can be recorded."""
    # Those that wait go first, or they would take the turns of those that run.
    for job in sorted(jobs, key=lambda job: job.state != records.QUEUED):
        with contextlib.suppress(DamagedFileError):
            try:
                ask_to_cancel(store, job.id)
            except OSError:
                halting.remember(store, job.id, Mark.ASKED)


def for_each(jobs: Iterable[T], act: Callable[[T], object]) -> None:
    """Act on every job, so that trouble with one leaves no other running. Then raise for all."""
    errors = []
    for job in jobs:
        try:
            act(job)
        except PreemptError as error:
            errors.append(error)
    if errors:
        raise errors[0] if len(errors) == 1 else PreemptError("\n".join(map(str, errors)))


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
