"""Cancel, evict, resume, remove and export."""

from __future__ import annotations

import dataclasses
import shutil
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..backends import backend_named
from ..capture.credentials import Credentials
from ..model import records, rules
from ..model.records import Drill, Ending, JobRecord, changed
from ..model.spec import BACKEND_OWN, Spec, overlay
from ..model.units import format_duration
from ..runner.bundle import ORIGIN
from ..runner.disk.checkpoints import FINAL
from ..runner.formats import PreemptError
from ..runner.secrets import Secrets
from ..store.jobs import Private, Store
from ..store.reports import Reports
from ..supervisor.daemon import ensure_running
from ..supervisor.reconcile import target_of
from . import placement

_PLACE = {"backend", "host", "workdir", "setup", *BACKEND_OWN}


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


def cancel(store: Store, job_id: str) -> JobRecord:
    with store.holding(job_id) as job:
        if job.active:
            ending = Ending(state=records.CANCELLED, asked=time.time())
            state = job.state if job.launch else records.CANCELLED
            store.write(changed(job, ending=job.ending or ending, state=state, message=""))
    return wait_until(store, job_id, lambda job: not job.active, timeout=rules.CANCEL_GRACE + 35)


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
        backend_named(job.spec.backend).evict(target_of(store, job), notice=notice > 0)

    def gone(job: JobRecord) -> bool:
        same_launch = job.launch is not None and job.launch.tag == drill.launch
        return not same_launch or on_worker(job) not in (None, number)

    wait_until(store, job_id, gone, timeout=notice + 60)
    return number


def resume(store: Store, job_id: str, profile: str | None, options: Mapping[str, Any]) -> list[str]:
    """Returns what the user should know."""
    folder = store.folder(job_id)
    with store.holding(job_id) as job:
        if job.active:
            raise PreemptError(
                f"Job {job.name} is {job.state} already. To change its options, cancel it first."
            )
        if folder.checkpoints.finished():
            raise PreemptError(
                f"Job {job.name} has finished. To run more, edit its cell and submit it with "
                f"--from {job.id}."
            )
        kept = {name: getattr(job.spec, name) for name in job.spec.model_fields_set}
        if profile:
            profile, there = placement.resolve(profile, {})
            moved = {name: getattr(there, name) for name in there.model_fields_set}
            kept = overlay(
                {name: value for name, value in kept.items() if name not in _PLACE}, moved
            )
        spec = Spec(**overlay(kept, options))
        attempts = Reports(folder).attempts()
        spec, notes = _with_time_left(spec, sum(a.seconds for a in attempts), "max_time" in options)

        private = store.private(job_id)
        credentials = Credentials(
            name
            for name in spec.secret
            if name not in private.secrets or name in options.get("secret", ())
        )
        env = credentials.sift(spec.env)
        secrets = {**private.secrets, **credentials.values}
        spec = changed(
            spec, env={name: Secrets(secrets).hide(value or "") for name, value in env.items()}
        )
        # Another backend needs this shell's variables, such as where Slurm's commands are.
        environment = (
            {**private.environment, **placement.inherited_environment()}
            if profile
            else private.environment
        )
        notes += placement.check(profile or job.profile, spec, environment)

        store.set_private(job_id, Private(secrets, environment))
        folder.checkpoints.path(FINAL).unlink(
            missing_ok=True
        )  # Damaged, or this would have refused.
        spec.run_settings(sorted(secrets)).write(folder.layout.settings)
        store.write(
            changed(
                job,
                state=records.QUEUED,
                message="",
                ending=None,
                spec=spec,
                profile=profile or job.profile,
                python=placement.interpreter(spec)
                if spec.python != job.spec.python
                else job.python,
                host=socket.gethostname(),
                settled_attempts=len(attempts),
                settled_launches=len(job.launches),
            )
        )
    ensure_running(store)
    return notes


def _with_time_left(spec: Spec, used: float, asked: bool) -> tuple[Spec, list[str]]:
    if spec.max_time is None or spec.max_time - used > min(60, spec.max_time / 10):
        return spec, []
    if asked:
        raise PreemptError(
            f"--max-time counts all attempts, and the job has run for {format_duration(used)} "
            "already. Give a longer time."
        )
    note = (
        f"The job has used up its --max-time, and is given {format_duration(spec.max_time)} more."
    )
    return changed(spec, max_time=used + spec.max_time), [note]


def remove(store: Store, job_id: str, force: bool) -> None:
    job = store.read(job_id)
    waiting = [
        other.name
        for other in store.all()
        if other.parent == job_id and other.awaits_parent and other.active
    ]
    if waiting and not force:
        raise PreemptError(
            f"Job {waiting[0]} is waiting for the results of {job.name}. Cancel it first, or pass "
            "--force."
        )
    if job.active and force:
        cancel(store, job_id)
    with store.holding(job_id) as job:
        if job.active:
            raise PreemptError(
                f"Job {job.name} is {job.state}. Cancel it "
                f"first{'' if force else ', or pass --force'}."
            )
        store.remove(job_id)


def export(store: Store, job_id: str, target: Path) -> list[str]:
    """Copy the job's bundle. Returns the names of the secrets that it needs."""
    job, folder = store.read(job_id), store.folder(job_id)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise PreemptError(f"{target} exists and is not an empty folder. Choose another place.")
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
    settings = dataclasses.replace(job.spec.run_settings(secrets), time=None, max_time=None)
    settings.write(target / folder.bundle.settings.name)
    return secrets
