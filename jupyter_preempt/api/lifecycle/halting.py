"""Ends a job from this process, when its record cannot be read or written or its backend is faulty."""

from __future__ import annotations

import contextlib
import socket
import time

from ...backends import backend_named
from ...environments.provision import Tell
from ...formats.errors import PreemptError
from ...model.disks import probe
from ...model.records import CANCELLED, Ending, JobRecord, changed
from ...store import cancel_marks
from ...store.cancel_marks import Mark, Reach
from ...store.jobs import Store
from ...store.salvage import UNKNOWN, Guessed, Salvaged
from ...supervisor.targets import target_of


def halt(store: Store, job_id: str, discarding: bool, tell: Tell) -> None:
    """End the job's worker, and tell what could not be recorded. Raises if it may still run.

    `discarding` is for a job that is about to be removed, and whose rented machines end with that.
    """
    remember(store, job_id, Mark.ASKED)  # First, or a supervisor would take this for an eviction.
    job = store.read_or_salvage(job_id)
    try:
        notes = _end_worker(store, job, discarding)
    except Exception as error:  # Any backend's code runs here.
        handle = job.launch and job.launch.handle
        known_as = f" ({job.spec.backend} {handle})" if handle else ""
        raise PreemptError(
            f"Job {job.name} may still be running{known_as}. {cause_of(store, error)}"
        ) from None
    if not discarding:
        notes = [*_unrecorded(store, job, remember(store, job_id, Mark.DONE)), *notes]
    for text in notes:
        tell(text)


def _end_worker(store: Store, job: JobRecord, discarding: bool) -> list[str]:
    if not (job.active and job.launch):
        return []
    if job.spec.backend == UNKNOWN:
        raise PreemptError(
            f"Its record, {store.record_file(job.id)}, is damaged, and nothing else says where it "
            f"runs. End it there yourself: its batch script or its pods have {job.id} in their names."
        )
    target = target_of(store, job, to_start=False)
    return backend_named(job.spec.backend).halt(target, discarding)


def remember(store: Store, job_id: str, mark: Mark) -> Reach | None:
    """Keep a cancel in the job's record, or else as a mark. Returns who sees that mark, if any."""
    with store.holding_if_possible(job_id) as job:
        if isinstance(job, Salvaged) or not job.active:  # No supervisor starts such a job.
            return None
        with contextlib.suppress(OSError):
            ending = Ending(state=CANCELLED, asked=time.time(), done=mark is Mark.DONE)
            store.write(changed(job, ending=ending))
            return None
        return cancel_marks.set_mark(store.record_file(job_id), mark)


def _unrecorded(store: Store, job: JobRecord, reach: Reach | None) -> list[str]:
    if not (reach or isinstance(job, Salvaged)):
        return []
    path = store.record_file(job.id)
    start = f"Job {job.name} has ended, but its record does not say so."
    if isinstance(job, Guessed):
        return [
            f"{start} {path} is damaged, and has no spare copy. In that folder, `python "
            "bundle/job.py --run .` resumes the job by hand."
        ]
    trouble = probe(path.parent) or f"Cannot write to {path.parent}."
    if reach is None:
        return [f"{start} {trouble} Then cancel it again, which mends its damaged record."]
    outlook = {
        Reach.ALL_HOSTS: "It will not be restarted.",
        Reach.THIS_HOST: f"Only {socket.gethostname()} knows not to restart it: if you use other "
        "hosts, cancel it again then.",
        Reach.NONE: "Cancel it again then, or it may be restarted.",
    }
    if job.launch and not (job.spec.away or job.worker.site):  # Its worker saves to this disk too.
        start += " Its work since the last safe checkpoint may be lost."
    return [f"{start} {trouble} {outlook[reach]}"]


def cause_of(store: Store, error: Exception) -> str:
    """An error from a backend in one sentence."""
    if isinstance(error, PreemptError | OSError):
        return store.explain(error)
    return f"Its backend has a fault: {error!r}."
