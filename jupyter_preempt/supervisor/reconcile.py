"""One pass over the active jobs.

All state is in the store, so it is safe to repeat after a crash.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field

from ..backends import backend_named
from ..formats.errors import DamagedFileError, PreemptError
from ..model import rules
from ..model.hosts import this_host
from ..model.observations import Absent, Observation, Unreachable
from ..model.records import JobRecord
from ..store.cancel_marks import mark_of
from ..store.jobs import NoSuchJobError, Store
from ..store.leases import Lease
from ..store.private import Private
from ..store.reports import Reports
from ..sync import jobs as sync
from ..transport import LoginNeededError, NoAnswerError, RefusedError
from .arrays import start_together, sweeps_among
from .pace import Pace
from .steps import Steps, backend_failure
from .targets import link_of, private_of, target_of

log = logging.getLogger(__name__)
_REPORTS_SECONDS = (1.0, 10.0)


@dataclass
class _Watched:
    stamp: object
    job: JobRecord
    reports: Reports
    cluster: object  # Jobs with the same one are polled together.
    siblings: list[JobRecord] = field(default_factory=list)  # Its sweep's active members.
    has_turn: bool = True


@dataclass
class _Cluster:
    polls: Pace
    fetches: Pace = field(default_factory=lambda: Pace(*_REPORTS_SECONDS))
    thread: threading.Thread | None = None
    heard: float | None = None


class Reconciler:
    """Polls the backends, and advances each active job by one step.

    With `threads`, each cluster has a thread of its own, so that a slow one holds up no other.
    """

    def __init__(self, store: Store, threads: bool = False) -> None:
        self._store = store
        self._threads = threads
        self._watched: dict[str, _Watched] = {}
        self._clusters: dict[object, _Cluster] = {}
        self._complaints: dict[str, str] = {}

    @property
    def busy(self) -> bool:
        """Whether a cluster's thread is still working."""
        return any(c.thread and c.thread.is_alive() for c in self._clusters.values())

    def run_once(self, urgent: bool = False) -> bool:
        """Make one pass. Returns False if there is nothing to supervise.

        With `urgent`, the backends are polled however recent the last poll is.
        """
        groups = defaultdict(list)
        for watched in self._look():
            groups[watched.cluster].append(watched)
        sweeps = sweeps_among(
            self._store, [w.job for w in self._watched.values()], self._complaints
        )
        turns = {i for jobs in sweeps.values() for i in rules.turns(jobs)}
        for watched in self._watched.values():
            sweep = watched.job.sweep
            watched.siblings = sweeps.get(sweep.id, []) if sweep else []
            watched.has_turn = not sweep or bool(watched.job.launch) or watched.job.id in turns
        for key, members in groups.items():
            if key not in self._clusters:
                try:
                    seconds = backend_named(members[0].job.spec.backend).poll_seconds
                except PreemptError as error:
                    self._complain(str(key), error)
                    for watched in members:
                        self._show_failure(watched, error)
                    continue
                self._clusters[key] = _Cluster(Pace(*seconds))
            cluster = self._clusters[key]
            if not self._threads:
                self._reconcile(cluster, members, urgent)
            elif not (cluster.thread and cluster.thread.is_alive()):
                arguments = cluster, members, urgent
                cluster.thread = threading.Thread(
                    target=self._reconcile, args=arguments, daemon=True
                )
                cluster.thread.start()
        return bool(groups) or self.busy

    def _look(self) -> list[_Watched]:
        """The jobs that are this host's to look after. A record is read again once it changes."""
        store = self._store
        before = self._watched
        self._watched = {}
        for job_id in store.active_ids():
            try:
                stamp = store.stamp(job_id), mark_of(store.record_file(job_id))
                known = before.get(job_id)
                if not known or known.stamp != stamp:
                    job = store.read(job_id)
                    conf = self._private(job).environment.get("SLURM_CONF")
                    site = job.worker.site and job.worker.site.model_dump_json()
                    site = job.id if job.spec.on_pods else site
                    reports = known.reports if known else Reports(store.folder(job_id))
                    known = _Watched(stamp, job, reports, (job.spec.backend, site, conf))
                self._watched[job_id] = known
            except NoSuchJobError:
                with contextlib.suppress(OSError):
                    store.drop_if_orphaned(job_id)
            except (PreemptError, OSError, ValueError) as error:
                self._complain(job_id, error)
        hosts = {watched.job.host for watched in self._watched.values()} - {this_host(store.root)}
        served = {host for host in hosts if Lease(store, host).holder()}
        return [watched for watched in self._watched.values() if watched.job.host not in served]

    def _private(self, job: JobRecord) -> Private:
        """Read the job's secrets. If they are damaged, the job shows that and is left as it is."""
        try:
            return private_of(self._store, job)
        except DamagedFileError as error:
            Steps(self._store, Reports(self._store.folder(job.id))).show(job, str(error))
            raise

    def _complain(self, about: str, error: Exception) -> None:
        if self._complaints.get(about) != repr(error):
            self._complaints[about] = repr(error)
            log.error("%s: %s", about, error, exc_info=not isinstance(error, PreemptError))

    def _show_failure(self, watched: _Watched, error: Exception) -> None:
        with contextlib.suppress(PreemptError, OSError):  # It was removed, or the disk is full.
            message = backend_failure(self._store, watched.job, error)
            Steps(self._store, watched.reports, watched.has_turn).show(watched.job, message)

    def _reconcile(self, cluster: _Cluster, members: list[_Watched], urgent: bool) -> None:
        seen: dict[str, Observation] = {}
        started = self._start_arrays(members)
        for watched in members:  # New jobs first: they need not wait for a poll.
            if not (watched.job.launch or watched.job.id in started):
                self._advance(watched, None)
        launched = [watched for watched in members if watched.job.launch]
        try:
            seen = self._poll(cluster, launched, urgent) if launched else {}
        except (NoAnswerError, RefusedError) as error:
            needs_login = isinstance(error, LoginNeededError)
            silence = Unreachable(str(error), needs_login, cluster.heard)
            seen = {watched.job.id: silence for watched in launched}
        except Exception as error:  # One backend's trouble must not stop the other jobs.
            self._complain(str(members[0].cluster), error)
            for watched in launched:
                self._show_failure(watched, error)
        for watched in launched:
            if watched.job.id in seen:
                self._advance(watched, seen[watched.job.id])

    def _is_whole(self, job: JobRecord) -> bool:
        """Whether the job's secrets can be read. One that cannot must not spoil its cluster's poll."""
        try:
            self._private(job)
        except (PreemptError, OSError) as error:
            self._complain(job.id, error)
            return False
        return True

    def _start_arrays(self, members: list[_Watched]) -> set[str]:
        started: set[str] = set()
        for first in (w for w in members if w.siblings and w.siblings[0].id == w.job.id):
            try:
                if not start_together(self._store, first.siblings):
                    continue
            except Exception as error:  # As in `_advance`.
                self._complain(first.job.id, error)
            started.update(job.id for job in first.siblings)
        return started

    def _advance(self, watched: _Watched, seen: Observation | None) -> None:
        try:
            Steps(self._store, watched.reports, watched.has_turn).advance(watched.job, seen)
        except Exception as error:  # Nor one job's, such as a full disk.
            self._complain(watched.job.id, error)

    def _poll(
        self, cluster: _Cluster, members: list[_Watched], urgent: bool
    ) -> dict[str, Observation]:
        """Ask the backend about its jobs, unless that is too soon.

        New events make it due sooner.
        """
        jobs = [watched.job for watched in members]
        now = time.monotonic()
        news = [_news(watched) for watched in members]
        fetch_is_due = cluster.fetches.is_due((news, self._store.last_viewed()), now)
        if cluster.polls.is_due(news, now) or urgent:
            absent = Absent(asked=time.time())
            if not (jobs := list(filter(self._is_whole, jobs))):
                return {}
            with cluster.polls.calling(), cluster.fetches.calling():
                targets = [target_of(self._store, job) for job in jobs]
                observations = backend_named(jobs[0].spec.backend).poll(targets)
            cluster.heard = time.time()
            return {
                job.id: absent if isinstance(seen, Absent) else seen
                for job, seen in zip(jobs, observations, strict=True)
            }
        if fetch_is_due and (transfers := link_of(self._store, jobs[0])):
            with cluster.fetches.calling():
                sync.fetch_reports(transfers, [self._store.folder(job.id).path for job in jobs])
        return {}


def _news(watched: _Watched) -> object:
    job = watched.job
    return (
        job.launch,
        job.ending,
        bool(job.queue and job.queue.reason),
        bool(job.waiting_since and time.time() - job.waiting_since > job.spec.fallback_after),
        [drill.kill_at < time.time() for drill in job.drills[-1:]],
        [(a.number, a.running, a.exit) for a in watched.reports.attempts()[-1:]],
    )
