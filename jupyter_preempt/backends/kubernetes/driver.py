"""Drives one launch on Kubernetes."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import sys
import threading
import time

from ...formats import restart_limits
from ...formats.errors import PreemptError
from ...formats.json_files import read_json, write_json
from ...formats.run_layout import RunLayout
from ...model.findings import Finding
from ...model.observations import Cause, Ended, Observation, Pending, Running, Unreachable
from ...model.records import Queue
from ...model.units import format_duration
from ...sync.bucket_access import BucketAccess
from ...sync.checkpoint_download import local_trouble
from ...sync.progress import TransferProgress
from ...transport import NoAnswerError, RefusedError
from ...transport.kubernetes.api import ignoring
from ..base import Target
from . import delivery, diagnosis, endings, launch, manifests, node_selection
from .cluster import Cluster, JobObservation
from .evidence import Evidence
from .objects import Job
from .pod_connection import PodConnection
from .report_fetcher import ReportFetcher

log = logging.getLogger(__name__)
_TO_BE_ADMITTED = 10.0  # Seconds for which a helper's wait for Kueue is no news.
_GLANCE = 0.1
_DEAF = 20.0  # How long a cancel waits for a pod that cannot be reached, before it deletes it.
_QUIET = 15.0  # How long a job has no pod before a helper pod fetches its logs.
# A pod that was lost unseen may be replaced at any moment, and a new Job would then restart the run
# once more. After this long, the Job controller is known to be in one of its long waits.
_LEFT_TO_THE_CLUSTER = 30.0


class KubernetesDriver:
    """A thread that creates a launch's Job, follows its pods, and removes it at the end.

    The cluster restarts the pods by itself. This downloads their reports and explains their waits.
    """

    def __init__(self, target: Target, cluster: Cluster, is_new: bool) -> None:
        self.target = target
        self._cluster, self._api = cluster, cluster.api
        self._name = manifests.name_of(target.launch.tag)
        self._access: BucketAccess | None = None
        self._renew_at = 0.0
        self._helpers_seen: dict[str, float] = {}
        self._verdict = target.output.with_suffix(".end")
        self._progress = TransferProgress(target.folder)
        self._fetcher = ReportFetcher(target, self._progress, behind=not is_new)
        self._connection: PodConnection | None = None
        self._exists = bool(target.job.queue)
        self._stop: bool | None = False if target.job.ending else None
        self._stop_at = self._quiet_since = self._changed = self._began = self._measured = (
            time.monotonic()
        )
        self._woken = threading.Event()
        self._doing = ""
        self._earlier = [finding for finding in target.job.findings if finding.past]
        self._seen: Observation = (
            Pending(self._name, findings=(*self._earlier,))
            if is_new
            else Unreachable(f"No answer from {self._api.name} yet.")
        )
        self._ended: Ended | None = None
        self.informed = threading.Event()  # Its first look at the cluster is over.
        threading.Thread(target=self._run, name=target.job.id, daemon=True).start()

    def update(self, target: Target) -> None:
        """Take the job's latest record. A cancel in it counts, even if nothing can be written."""
        self.target = target
        if target.job.ending and self._stop is None:
            self.cancel(force=False)

    def cancel(self, force: bool) -> None:
        self._stop_at = time.monotonic() if self._stop is None else self._stop_at
        self._stop, self._changed = force, time.monotonic()
        self._woken.set()

    def release(self) -> None:
        if not self._verdict.exists():  # It has left its Job to be replaced.
            launch.remove(self._api, self.target.job)

    def observe(self) -> Observation:
        if self._ended or not self._doing:
            return self._ended or self._seen
        findings: list[Finding] = []
        with contextlib.suppress(PreemptError):  # Of the helper pod.
            if helper := self._fetcher.helper_name():
                observed = self._cluster.observe(helper)
                since = self._helpers_seen.setdefault(helper, time.monotonic())
                is_queued = observed.job and observed.job.suspended
                if not is_queued or time.monotonic() - since > _TO_BE_ADMITTED:
                    findings = diagnosis.why_waiting(self._case(observed), 1)
        text = " ".join([self._doing, *(finding.summary for finding in findings[:1])])
        known = (*findings, *self._earlier)
        if self._exists:
            queue = self.target.job.queue or Queue(id=self._name)
            first = sys.maxsize if findings else 0
            return Running(self._name, "", queue, text, first_attempt=first, findings=known)
        return Pending(self._name, text, findings=known)

    def _show(self, seen: Observation) -> None:
        before, self._seen = self._seen, seen
        if seen != before:
            self._changed = time.monotonic()
            with contextlib.suppress(OSError):  # The supervisor looks at once.
                os.utime(self.target.client.folder / "active")

    def _run(self) -> None:
        pause = 0.5
        while not self._ended and self.target.folder.exists():
            try:
                self._ended = self._wind_up(self._recall() or self._see_through())
                self._show(self._ended)
            except PreemptError as error:
                self._doing = ""
                self._show(Unreachable(str(error)))
            except OSError as error:
                self._progress.show(trouble=local_trouble(error, self.target.folder))
            except Exception:  # The job is running, and must not be left alone for this.
                log.exception("%s", self.target.job.id)
            self.informed.set()
            time.sleep(pause := min(1.5 * pause, 5))

    def _recall(self) -> Ended | None:
        if not self._verdict.exists():
            return None
        stored = read_json(self._verdict)
        findings = tuple(map(Finding.model_validate, stored["findings"]))
        return Ended(Cause(stored["cause"]), stored["output"], findings)

    def _remember(self, ended: Ended) -> None:
        """The Job is about to be deleted, and with it the evidence."""
        self._verdict.parent.mkdir(exist_ok=True)
        findings = [finding.model_dump() for finding in ended.findings]
        write_json(
            self._verdict,
            {"cause": ended.cause.value, "output": ended.output, "findings": findings},
        )

    def _see_through(self) -> Ended:
        if not self._exists and (ended := self._begin()):
            return ended
        relaunch_from = None
        while self.target.folder.exists():
            observed = self._cluster.observe(self._name)
            if not observed.job and (
                raw := self._api.get("jobs", self._name)
            ):  # The watch is behind.
                observed = JobObservation(Job.parse(raw), observed.pods, observed.events)
            if len(observed.live) >= self.target.job.spec.nodes:
                relaunch_from = time.monotonic()
            relaunch_from = relaunch_from or time.monotonic() + _LEFT_TO_THE_CLUSTER
            self._attend(observed)
            self._renew_the_key()
            if ended := self._ending(observed, may_relaunch=time.monotonic() >= relaunch_from):
                if ended.cause is Cause.TAKEN_AWAY:  # It has a reason of its own, or none.
                    return ended
                return dataclasses.replace(ended, findings=(*ended.findings, *self._earlier))
            self._show(self._describe(observed))
            self._woken.wait(min(1.0, _GLANCE + (time.monotonic() - self._changed) / 20))
            self._woken.clear()
        return Ended(Cause.UNKNOWN)

    def _begin(self) -> Ended | None:
        def tell(text: str) -> None:
            self._doing = text

        self.informed.set()
        try:
            while self._stop is None:
                try:
                    link = self._fetcher.link(give_up=lambda: self._stop is not None)
                    delivery.ahead(self.target, link, tell)
                    break
                except NoAnswerError as error:
                    if ended := self._helper_cannot_start(error):
                        return ended
                    time.sleep(2)
            self._fetcher.leave()
            if self._stop is not None:
                return Ended(Cause.UNKNOWN)
            self._access = launch.bucket_access(self.target)
            nodes = self._cluster.nodes() or ()
            launch.create(self._api, launch.objects(self.target, nodes, self._access))
        except RefusedError as error:
            return Ended(Cause.REFUSED, str(error))
        finally:
            self._doing = ""
        launch.remove(self._api, self.target.job, but=self._name)
        self._exists, self._quiet_since = True, time.monotonic()
        return None

    def _renew_the_key(self) -> None:
        is_due = self._access is None or self._access.is_due
        if not (is_due and self.target.job.worker.storage) or time.monotonic() < self._renew_at:
            return
        self._renew_at = time.monotonic() + 300
        try:
            access = launch.bucket_access(self.target)
            if access.expires:
                with ignoring(422):  # The Secret is immutable, and so has a key that lasts.
                    launch.renew_secret(self._api, self.target, access)
            self._access = access
        except PreemptError as error:
            self._progress.show(bucket=f"The pod's key for its bucket is not renewed. {error}")

    def _helper_cannot_start(self, error: NoAnswerError) -> Ended | None:
        """An image with no Python shows here first."""
        if self._fetcher.helper_name():  # It waits, and `observe` says why.
            return None
        self._doing = str(error)
        for pod in self._cluster.observe(self._fetcher.helper_name(ended=True)).pods:
            if pod.ended and pod.ended.reason in endings.NOT_STARTED:
                found = endings.no_python(self.target.job.spec, pod)
                return Ended(Cause.REFUSED, f"{found.summary} {found.fix}", (found,))
        return None

    def _attend(self, observed: JobObservation) -> None:
        first, connection, fetcher = observed.first, self._connection, self._fetcher
        if connection and connection.pod != (first and first.name):
            self._part()
        if connection and connection.heard_the_end:
            self._changed = time.monotonic()
        fetcher.note(observed)
        if first and not self._connection:
            self._connection = PodConnection(
                self._api,
                first.name,
                self.target,
                self._progress,
                lambda: self._stop,
                fetcher.before_a_pod,
            )
        if first:
            self._quiet_since = time.monotonic()
            self._compare_grace(first.grace)
        elif fetcher.behind and time.monotonic() - self._quiet_since > _QUIET:
            self._quiet_since = time.monotonic() + 4 * _QUIET
            with contextlib.suppress(PreemptError):
                fetcher.catch_up(patience=_QUIET, give_up=lambda: self._stop is not None)

    def _part(self) -> None:
        if connection := self._connection:
            connection.close()
            self._connection, self._fetcher.behind = None, not connection.heard_the_end

    def _compare_grace(self, grace: int) -> None:
        if time.monotonic() < self._measured:
            return
        self._measured = time.monotonic() + min(600, max(5, (time.monotonic() - self._began) / 4))
        spot, needed = (
            node_selection.spot_of(self.target.job.spec),
            launch.time_to_save(self.target) or 0,
        )
        notice = min(grace, spot.notice) if spot else grace
        if needed > notice:
            cause = "The next Job that the supervisor makes gets longer." if needed > grace else ""
            self._progress.show(
                notice=f"Saving takes about {format_duration(needed)}, and the pod gets "
                f"{format_duration(notice)} of notice. An eviction may go back to the last safe "
                f"checkpoint. {cause}".strip()
            )
        else:
            self._progress.show(notice="")

    def _ending(self, observed: JobObservation, may_relaunch: bool) -> Ended | None:
        job, connection = self.target.job, self._connection
        if connection and connection.refusal:
            return Ended(Cause.REFUSED, connection.refusal)
        if ended := endings.ending(job.id, job.spec, observed):
            return ended
        if self._stop is not None:
            # A pod that hears it saves and leaves by itself, and may have the only copy till then.
            is_deaf = connection and (connection.trouble or not connection.follower.following)
            if not connection or (is_deaf and time.monotonic() - self._stop_at > _DEAF):
                return Ended(Cause.UNKNOWN)
        elif (
            may_relaunch and endings.is_better_relaunched(job.spec, observed) and self._may_go_on()
        ):
            return Ended(Cause.TAKEN_AWAY, findings=tuple(diagnosis.why_lost(job.id, observed)))
        return None

    def _may_go_on(self) -> bool:
        """The rules will start another launch, which is what removes this one's Job."""
        job, layout = self.target.job, RunLayout(self.target.folder)
        over = restart_limits.verdict(layout, job.settled_attempts, job.spec.max_restarts)
        return not over and self._fetcher.has_seen_an_attempt()

    def _wind_up(self, ended: Ended) -> Ended:
        job = self.target.job
        if ended.cause is Cause.TAKEN_AWAY and self._stop is None and self._may_go_on():
            # The Job stays until its successor is there, in case this process does not.
            self._part()
            self._fetcher.before_a_pod()
            return ended
        self._remember(ended)
        launch.remove(self._api, job)
        self._await_pods()
        self._part()
        if self._fetcher.behind:
            self._doing = "Fetching its logs and results."
            try:
                self._fetcher.catch_up(patience=30 if job.ending else 600)
            except PreemptError:
                if not job.ending:  # Its volume keeps them for a resume.
                    raise
        self._fetcher.leave()
        if ended.cause is Cause.CANCELLED and restart_limits.verdict(
            RunLayout(self.target.folder), job.settled_attempts, job.spec.max_restarts
        ):
            return Ended(Cause.UNKNOWN)  # It ended long ago, and the cluster has tidied it away.
        return ended

    def _await_pods(self) -> None:
        """One on a node that is out of reach is never seen to go. The next attempt fences it off."""
        began = time.monotonic()
        while live := self._cluster.observe(self._name).live:
            if time.monotonic() - began > max(pod.grace for pod in live) + _DEAF:
                return
            if any(pod.due and time.time() > pod.due + _DEAF for pod in live):
                return
            self._fetcher.behind |= any(pod.running for pod in live)
            time.sleep(_GLANCE)

    def _case(self, observed: JobObservation) -> Evidence:
        job, cluster = self.target.job, self._cluster
        return Evidence(
            job.id,
            job.spec,
            self._api.namespace,
            observed,
            time.time(),
            cluster.capacity,
            cluster.admission,
        )

    def _describe(self, observed: JobObservation) -> Observation:
        job, connection = self.target.job, self._connection
        self._earlier = diagnosis.why_lost(job.id, observed) or self._earlier
        present = diagnosis.why_waiting(self._case(observed), job.spec.nodes)
        findings, reason = (*present, *self._earlier), present[0].summary if present else ""
        if not connection or sum(pod.running for pod in observed.pods) < job.spec.nodes:
            self.informed.set()
            return Pending(
                self._name, reason, Queue(id=self._name, reason=reason or None), findings
            )
        follower, queue = connection.follower, Queue(id=self._name)
        if connection.trouble and time.monotonic() - self._progress.heard > _DEAF:
            self.informed.set()
            return Running(self._name, connection.trouble, queue, silent=True, findings=findings)
        if not follower.heard_all and not self.informed.is_set():
            return self._seen
        self.informed.set()
        first = follower.first_attempt or sys.maxsize
        return Running(
            self._name, "", queue, follower.doing, first_attempt=first, findings=findings
        )
