"""One pass over the active jobs. All truth is in the store, so any pass may be the first."""

from __future__ import annotations

import logging
import socket
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass

from ..backends import backend_named
from ..backends.base import NoAnswerError, RefusedError, Target
from ..model import records, rules
from ..model.records import Ending, JobRecord, Launch, changed
from ..runner.bundle import ORIGIN
from ..runner.disk.checkpoints import FINAL
from ..runner.formats import PreemptError
from ..store.jobs import NoSuchJobError, Store
from ..store.leases import Lease
from ..store.reports import Reports

log = logging.getLogger(__name__)


def target_of(store: Store, job: JobRecord) -> Target:
    assert job.launch
    folder, private = store.folder(job.id).path, store.private_file(job.id)
    return Target(job, job.launch, folder, private, store.private(job.id).environment)


@dataclass
class _Pace:
    """Spaces out the polls of one backend."""

    polled: float = 0.0
    changed: float = 0.0
    news: object = None


class Reconciler:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._reports: dict[str, Reports] = {}
        self._paces: dict[str, _Pace] = defaultdict(_Pace)
        self._complaints: dict[str, str] = {}

    def run_once(self) -> bool:
        """False when there is nothing to supervise."""
        by_backend = defaultdict(list)
        for job_id in self._store.active_ids():
            try:
                job = self._store.read(job_id)
            except NoSuchJobError:
                self._store.drop_if_orphaned(job_id)
            except PreemptError as error:
                self._complain(job_id, error)
            else:
                if job.host == socket.gethostname() or not Lease(self._store, job.host).holder():
                    by_backend[job.spec.backend].append(job)
        ids = {job.id for jobs in by_backend.values() for job in jobs}
        self._reports = {i: self._reports.get(i) or Reports(self._store.folder(i)) for i in ids}
        for backend, jobs in by_backend.items():
            try:
                seen = self._poll(backend, [job for job in jobs if job.launch])
            except Exception as error:  # One backend's trouble must not stop the other jobs.
                self._complain(backend, error)
                continue
            for job in jobs:
                try:
                    if job.launch is None or job.id in seen:
                        self._advance(job, seen.get(job.id))
                except Exception as error:  # Nor one job's, such as a full disk.
                    self._complain(job.id, error)
        return bool(by_backend)

    def _complain(self, about: str, error: Exception) -> None:
        if self._complaints.get(about) != repr(error):
            self._complaints[about] = repr(error)
            log.error("%s: %s", about, error, exc_info=not isinstance(error, PreemptError))

    def _poll(self, name: str, jobs: list[JobRecord]) -> dict[str, rules.Observation]:
        """Nothing, if it is too soon. The runner's own events say when to look again sooner."""
        if not jobs:
            return {}
        backend, pace, now = backend_named(name), self._paces[name], time.monotonic()
        news = [
            (
                job.launches,
                job.ending,
                [drill.kill_at < time.time() for drill in job.drills[-1:]],
                [(a.number, a.running, a.exit) for a in self._reports[job.id].attempts()[-1:]],
            )
            for job in jobs
        ]
        is_new = news != pace.news
        if is_new:
            pace.changed = now
        soonest, latest = backend.poll_seconds
        wait = soonest / 4 if is_new else min(latest, max(soonest, (now - pace.changed) / 4))
        if now - pace.polled < wait:
            return {}
        pace.polled, pace.news = now, news
        observations = backend.poll([target_of(self._store, job) for job in jobs])
        return {job.id: seen for job, seen in zip(jobs, observations, strict=True)}

    def _advance(self, polled: JobRecord, seen: rules.Observation | None) -> None:
        with self._store.holding(polled.id) as job:
            if not job.active:
                self._store.unmark(job.id)
            elif job.launch == polled.launch:
                if (
                    job.launch
                    and not job.launch.handle
                    and isinstance(seen, rules.Pending | rules.Running)
                ):
                    job = self._store.write(job.with_launch(handle=seen.handle))
                job = self._act(job, self._decide(job, seen))
                if polled.launch and job.active and not job.launch:
                    self._act(job, self._decide(job, None))

    def _decide(self, job: JobRecord, seen: rules.Observation | None) -> rules.Action:
        reports, parent_state = self._reports[job.id], None
        if job.awaits_parent and job.parent:
            try:
                parent_state = self._store.read(job.parent).state
            except NoSuchJobError:
                parent_state = None
        facts = rules.Facts(reports.attempts(), reports.final() is not None, seen, parent_state)
        return rules.next_action(job, facts, time.time())

    def _act(self, job: JobRecord, action: rules.Action) -> JobRecord:
        write, backend = self._store.write, backend_named(job.spec.backend)
        match action:
            case rules.Show(state, message) if (state, message) != (job.state, job.message):
                return write(changed(job, state=state, message=message))
            case rules.Close(outcome, state, message):
                began = len(self._reports[job.id].attempts()) > job.settled_attempts
                state = state or (records.RECOVERING if began else job.state)
                return write(changed(job.with_launch(ended=outcome), state=state, message=message))
            case rules.Start():
                return self._start(job)
            case rules.Stop(state, message, force):
                ending = job.ending or Ending(state=state, message=message, asked=time.time())
                job = write(changed(job, ending=ending))
                backend.cancel(target_of(self._store, job), force)
                return write(changed(job, ending=changed(ending, signalled=time.time())))
            case rules.Kill():
                backend.evict(target_of(self._store, job), notice=False)
        return job

    def _start(self, job: JobRecord) -> JobRecord:
        write = self._store.write
        if job.awaits_parent and job.parent:
            try:
                origin = self._store.folder(job.id).bundle.origin.folder
                self._store.folder(job.parent).checkpoints.lend(FINAL, origin, ORIGIN)
            except PreemptError as error:
                message = f"Cannot take the results of job {job.parent}: {error}."
                return write(changed(job, state=records.FAILED, message=message))
        launch = Launch(tag=f"{job.id}-{uuid.uuid4().hex[:8]}", made=time.time())
        job = write(changed(job, launches=[*job.launches, launch], awaits_parent=False, message=""))
        try:
            handle = backend_named(job.spec.backend).submit(target_of(self._store, job))
        except (
            NoAnswerError
        ) as error:  # It may have been accepted. The next poll looks for its tag.
            job = job.with_launch(made=time.time())
            return write(changed(job, message=str(error)))
        except RefusedError as error:
            return write(
                changed(
                    job.with_launch(ended=records.FAILED), state=records.FAILED, message=str(error)
                )
            )
        return write(job.with_launch(handle=handle))
