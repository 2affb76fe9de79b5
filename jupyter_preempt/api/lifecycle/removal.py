"""Removes jobs: by name, or by their age and state."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...backends import backend_named
from ...backends.base import Client
from ...environments.provision import Tell
from ...formats.disk_usage import unshared_bytes
from ...formats.errors import DamagedFileError, PreemptError
from ...formats.sweep_ids import shared_by
from ...model.disks import DiskError
from ...model.machines import Machines
from ...model.records import JobRecord
from ...store import cancel_marks
from ...store.cancel_marks import Mark
from ...store.jobs import Store
from ...store.reports import Reports
from ...store.salvage import UNKNOWN, Guessed
from ...supervisor.targets import client_of
from ...sync import jobs as sync
from ..status import status_text
from . import control, halting


def _waiting_for(store: Store, job_id: str) -> list[str]:
    return [j.name for j in store.active() if j.parent == job_id and j.awaits_parent and j.active]


def _may_have_a_kept_pod(folder: Path) -> bool:
    try:
        return any(machine.note for machine in Machines(folder).kept())
    except DamagedFileError:
        return True


def _ended_and_matching(
    store: Store,
    among: Collection[JobRecord],
    older_than: float | None,
    states: Collection[str],
    tell: Callable[[str], object],
) -> list[JobRecord]:
    """The jobs that have ended and match the filters. Age counts from when they last ran."""
    chosen = []
    for job in among:
        if job.active or (states and job.state not in states):
            continue
        folder = store.folder(job.id)
        ran = [attempt.last_seen or 0 for attempt in Reports(folder).attempts()[-1:]]
        last = max([job.created, *ran, *(launch.made for launch in job.launches)])
        if older_than is not None and time.time() - last < older_than:
            continue
        if waiting := _waiting_for(store, job.id):
            tell(f"Job {job.name} stays, because {waiting[0]} is waiting for its results.")
        elif _may_have_a_kept_pod(folder.path):
            tell(
                f"Job {job.name} stays, because a pod is kept for it. `preempt rm {job.id}` ends that."
            )
        else:
            chosen.append(job)
    return chosen


@dataclass(frozen=True)
class Removal:
    """What one `preempt rm` asks for."""

    named: Sequence[Sequence[JobRecord]]  # The records of each job or sweep. With none, all jobs.
    older_than: float | None
    states: Collection[str]
    force: bool

    @property
    def is_filtered(self) -> bool:
        """Whether jobs are chosen by age or state, which passes over those that are active."""
        return bool(self.older_than or self.states)

    def choose(self, store: Store, tell: Callable[[str], object]) -> list[JobRecord]:
        """The jobs to remove. This changes nothing."""
        by_id = {job.id: job for group in self.named for job in group}
        jobs = list(by_id.values()) if self.named else store.all(tell)
        if self.is_filtered:
            return _ended_and_matching(store, jobs, self.older_than, self.states, tell)
        return jobs

    def carry_out(
        self,
        store: Store,
        jobs: Sequence[JobRecord],
        removed: Callable[[JobRecord, int], object],
        tell: Tell,
    ) -> None:
        """Remove the chosen jobs, and call `removed` with each and the bytes that it has freed."""
        for job in () if self.force else jobs:
            _refuse_if_active(store.read(job.id))
        if self.force and not self.is_filtered:
            for group in self.named:
                if len(group) > 1:
                    control.ask_together(store, group)
        control.for_each(jobs, lambda job: removed(job, remove(store, job.id, self.force, tell)))


def _refuse_if_active(job: JobRecord) -> None:
    if job.is_halted:
        raise PreemptError(f"The cancel of job {job.name} is not recorded yet. Pass --force.")
    if job.active:
        raise PreemptError(f"Job {job.name} is {job.state}. Cancel it first, or pass --force.")


def bytes_to_free(store: Store, jobs: Collection[JobRecord]) -> int:
    """How much disk space on this machine removing these jobs would free."""
    return unshared_bytes(*(str(store.folder(job.id).path) for job in jobs))


def remove(store: Store, job_id: str, force: bool, tell: Tell = status_text.tell) -> int:
    """Delete a job here and at its sites, and release its machines. Returns the bytes freed.

    With `force`, what cannot be ended or deleted elsewhere is told, and the job is removed here.
    """
    job = store.read_or_salvage(job_id) if force else store.read(job_id)
    waiting = _waiting_for(store, job_id)
    if waiting and not force:
        raise PreemptError(
            f"Job {waiting[0]} is waiting for the results of {job.name}. Cancel it first, or pass "
            "--force."
        )
    _refuse_if_newer(store, job)
    was_halted = False
    doubts: list[str] = []

    def doubt(text: str) -> None:
        doubts.append(text)
        tell(text)

    if job.active and force:
        after = control.cancel_through_supervisor(store, job_id, False, lambda text: None)
        if was_halted := after is None or after.active:
            try:
                halting.halt(store, job_id, discarding=True, tell=doubt)
            except PreemptError as error:
                doubt(str(error))
    with store.holding_if_possible(job_id) as job:
        if not was_halted:
            _refuse_if_active(job)
        freed = _remove_elsewhere(store, job, force, doubt)
        try:
            return freed + store.remove(job_id)
        except DiskError as error:
            if was_halted and not doubts:
                cancel_marks.set_mark(store.record_file(job_id), Mark.DONE)
            outcome = "is" if doubts else "has ended, but is"
            raise DiskError(
                f"Job {job.name} {outcome} not removed. {error} Then try again."
            ) from None


def _refuse_if_newer(store: Store, job: JobRecord) -> None:
    """Reading these raises if a newer release has written them."""
    store.private_or_none(job.id)
    with contextlib.suppress(DamagedFileError, OSError):
        Machines(store.folder(job.id).path)


def _remove_elsewhere(store: Store, job: JobRecord, force: bool, tell: Tell) -> int:
    client = Client(store.root, store.private_or_none(job.id).environment)
    with contextlib.suppress(PreemptError):
        client = client_of(store, client.environment)

    @contextlib.contextmanager
    def trying(what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A faulty backend must not make a job impossible to remove.
            cause = halting.cause_of(store, error)
            if not force:
                raise PreemptError(
                    f"Job {job.name} has files or machines elsewhere. {cause} With --force, it is "
                    "removed here and they stay."
                ) from None
            tell(f"Job {job.name} may have left {what}. {cause}")

    if isinstance(job, Guessed) and job.spec.backend != "local":
        tell(f"The record of job {job.name} is damaged, so any files that it has elsewhere stay.")
    if job.spec.backend != UNKNOWN:
        with trying(f"machines behind, which have {job.id} in their names"):
            backend_named(job.spec.backend).discard(job, store.folder(job.id).path, client)
    elif not job.active:  # Or else `halt` has said so.
        tell(f"Job {job.name} may have left machines behind, which have {job.id} in their names.")
    freed = 0
    # The other members have links of their own to the sweep's bundle, or are sent it again.
    sweep = job.sweep.id if job.sweep else None
    for site in filter(None, [job.worker.site, *job.earlier_sites]):
        with trying(f"files in {site.folder(job.id)}"):
            freed += sync.remove_job(client.link(site), job.id, sweep)
    urls = set(filter(None, {job.worker.storage, *job.earlier_storage}))
    if job.sweep and store.member_ids(job.sweep.id) == [job.id]:
        urls |= {shared_by(url) for url in urls if url.endswith(job.id[-3:])}
    for url in urls:
        with trying(f"files in {url}"):
            client.storage().ask("erase", url)
    return freed
