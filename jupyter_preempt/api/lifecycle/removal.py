"""Removes jobs: by name, or by their age and state."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from ...backends import backend_named
from ...formats.disk_usage import unshared_bytes
from ...formats.errors import PreemptError
from ...model.machines import Machines
from ...model.records import JobRecord
from ...store.jobs import Store
from ...store.reports import Reports
from ...supervisor.targets import client_of
from ...sync import jobs as sync
from ...sync.storage import Storage
from . import control


def _waiting_for(store: Store, job_id: str) -> list[str]:
    return [j.name for j in store.active() if j.parent == job_id and j.awaits_parent and j.active]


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
        elif any(machine.note for machine in Machines(folder.path).kept()):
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
        jobs = list(by_id.values()) if self.named else store.all()
        if self.is_filtered:
            return _ended_and_matching(store, jobs, self.older_than, self.states, tell)
        return jobs

    def carry_out(self, store: Store, jobs: Sequence[JobRecord]) -> Iterator[tuple[JobRecord, int]]:
        """Remove the chosen jobs, and yield each with the bytes that it has freed."""
        active = [job for job in jobs if job.active]
        if active and not self.force:
            raise PreemptError(
                f"Job {active[0].name} is {active[0].state}. Cancel it first, or pass --force."
            )
        if self.force and not self.is_filtered:
            for group in self.named:
                if len(group) > 1:
                    control.cancel_together(store, group)
        for job in jobs:
            yield job, remove(store, job.id, self.force)


def bytes_to_free(store: Store, jobs: Collection[JobRecord]) -> int:
    """How much disk space on this machine removing these jobs would free."""
    return unshared_bytes(*(str(store.folder(job.id).path) for job in jobs))


def remove(store: Store, job_id: str, force: bool) -> int:
    """Delete a job here and at its sites, and release its machines. Returns the bytes freed."""
    freed = 0
    job = store.read(job_id)
    waiting = _waiting_for(store, job_id)
    if waiting and not force:
        raise PreemptError(
            f"Job {waiting[0]} is waiting for the results of {job.name}. Cancel it first, or pass "
            "--force."
        )
    if job.active and force:
        control.cancel(store, job_id)
    with store.holding(job_id) as job:
        if job.active:
            raise PreemptError(
                f"Job {job.name} is {job.state}. Cancel it "
                f"first{'' if force else ', or pass --force'}."
            )
        try:
            freed = _remove_elsewhere(store, job)
        except PreemptError as error:
            if not force:
                raise PreemptError(
                    f"Job {job.name} has files or machines elsewhere. {error} With --force, it is "
                    "removed here and they stay."
                ) from None
        return freed + store.remove(job_id)


def _remove_elsewhere(store: Store, job: JobRecord) -> int:
    client = client_of(store, store.private(job.id).environment)
    backend_named(job.spec.backend).discard(job, store.folder(job.id).path, client)
    # The other members have links of their own to the sweep's bundle, or are sent it again.
    sweep = job.sweep.id if job.sweep else None
    sites = filter(None, [job.worker.site, *job.earlier_sites])
    freed = sum(sync.remove_job(client.link(site), job.id, sweep) for site in sites)
    for url in filter(None, {job.worker.storage, *job.earlier_storage}):
        Storage(client.connect(None)).ask("erase", url)
    return freed
