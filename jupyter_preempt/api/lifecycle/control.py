"""Wait, cancel, evict, remove and export."""

from __future__ import annotations

import dataclasses
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from ...backends import backend_named
from ...environments import wanted
from ...formats.bundle import ORIGIN
from ...formats.checkpoints import FINAL
from ...formats.errors import PreemptError
from ...model import records, rules
from ...model.records import Drill, Ending, JobRecord, changed
from ...store.jobs import Store
from ...store.reports import Reports
from ...supervisor.daemon import ensure_running
from ...supervisor.targets import download_checkpoints, target_of, write_settings


def wait_until(
    store: Store, job_id: str, done: Callable[[JobRecord], bool], timeout: float | None
) -> JobRecord:
    """The record once `done` holds for it, or as it is when the time is up."""
    began = time.monotonic()
    while not done(record := store.read(job_id)):
        ensure_running(store)
        waited = time.monotonic() - began
        if timeout is not None and waited >= timeout:
            break
        time.sleep(min(0.02 + waited / 50, 0.5, timeout - waited if timeout is not None else 1))
    return record


def ask_to_cancel(store: Store, job_id: str, to_go_on: bool = False) -> None:
    """`to_go_on` is for a job that is about to be resumed, whose end is no news."""
    with store.holding(job_id) as job:
        if job.active:
            ending = Ending(state=records.CANCELLED, asked=time.time())
            if job.ending:
                moves = job.ending.state == records.MOVING
                ending = changed(ending, signalled=job.ending.signalled) if moves else job.ending
            state = job.state if job.launch else records.CANCELLED
            announcement = None if to_go_on else job.announcement
            store.write(
                changed(job, ending=ending, state=state, message="", announcement=announcement)
            )


def cancel(store: Store, job_id: str, to_go_on: bool = False) -> JobRecord:
    ask_to_cancel(store, job_id, to_go_on)
    record = wait_until(store, job_id, lambda job: not job.active, timeout=rules.CANCEL_GRACE + 35)
    ensure_running(store)  # For its webhook.
    return record


def evict(store: Store, job_id: str, notice: float) -> int:
    """Returns the number of the attempt that is evicted."""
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


def _is_settled(job: JobRecord) -> bool:
    # A sweep's members wait for their turn until all of them are in the store.
    news = job.message and not (
        job.message == rules.ITS_TURN
        and job.sweep
        and not job.sweep.alone
        and time.time() - job.created < 30
    )
    return not job.active or bool(news or (job.launch and job.launch.handle))


def wait_until_delivered(store: Store, job_id: str, tell: Callable[[str], object]) -> None:
    """Wait until a job for another machine is there, so that this one can be shut."""
    job = store.read(job_id)
    if job.worker.cluster and not job.awaits_parent:
        _see_into_cluster(store, job_id, tell)
    elif job.sweep and backend_named(job.spec.backend).has_arrays:
        notes = job.notes
        job = wait_until(store, job_id, _is_settled, timeout=None)
        for text in [*job.notes[len(notes) :], *[job.message] * bool(job.stale_since)]:
            tell(text)
    elif job.spec.host and not (job.awaits_parent or job.spec.on_pods):
        job = wait_until(store, job_id, _is_settled, timeout=None)
        if job.active and not (job.launch and job.launch.handle):
            tell(
                f"The job has not reached {job.spec.host} yet, so leave this machine on. {job.message}"
            )


def _see_into_cluster(store: Store, job_id: str, tell: Callable[[str], object]) -> None:
    def settled(job: JobRecord) -> bool:
        stuck = job.stale_since or any(finding.fix and not finding.past for finding in job.findings)
        return not job.active or bool(job.queue or stuck)

    job = wait_until(store, job_id, settled, timeout=2)
    if not settled(job):
        tell(job.message or "Sending the job to the cluster.")
        job = wait_until(store, job_id, settled, timeout=None)
    if job.active and not job.queue:
        tell(f"The job has not reached the cluster yet, so leave this machine on. {job.message}")


def export(store: Store, job_id: str, target: Path) -> tuple[list[str], list[str] | None]:
    """Copy the job's bundle. Returns the secrets that it needs, and the command that submits it."""
    job, folder = store.read(job_id), store.folder(job_id)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise PreemptError(f"{target} exists and is not an empty folder. Choose another place.")
    if job.awaits_parent and job.parent and store.folder(job.parent).path.exists():
        download_checkpoints(store, store.read(job.parent), FINAL)
    if job.awaits_parent and not (job.parent and store.folder(job.parent).checkpoints.finished()):
        raise PreemptError(
            f"Job {job.name} starts from the results of job {job.parent}. Export it once that has "
            "succeeded."
        )
    shutil.copytree(
        folder.bundle.folder,
        target,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    if job.awaits_parent and job.parent:
        store.folder(job.parent).checkpoints.lend(FINAL, target / ORIGIN, ORIGIN)
    secrets = sorted(store.private(job_id).secrets)
    # Nothing would start a run by hand again after its time limit.
    settings = dataclasses.replace(
        job.run_settings(secrets), time=None, max_time=None, launch=None, settled=0, drilled=[]
    )
    settings.write(target / folder.bundle.settings.name)
    if pins := wanted.from_imports(folder.bundle.manifest().imports, gpu=False).requirements:
        (target / "requirements.txt").write_text(pins)
    return secrets, backend_named(job.spec.backend).export(job, target)
