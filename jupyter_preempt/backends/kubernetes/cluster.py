"""A process's cached view of a namespace, which any number of jobs share."""

from __future__ import annotations

import collections
import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ...transport.kubernetes.api import Api, Json, ignoring
from ...transport.kubernetes.helper_pod import PREFIX
from .manifests import OURS
from .objects import Event, Job, Node, Pod, StatusReason, condition
from .watch import Watch

T = TypeVar("T")
_ACTIVE = "status.phase!=Failed,status.phase!=Succeeded"
_KUEUE = "kueue.x-k8s.io"


@dataclass(frozen=True)
class JobObservation:
    """What the cluster last reported about one Kubernetes Job and its pods."""

    job: Job | None
    pods: list[Pod] = field(default_factory=list)  # Oldest first, with those lately removed.
    events: list[Event] = field(default_factory=list)  # Newest first.

    @property
    def live(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.live]

    @property
    def first(self) -> Pod | None:
        """The running pod that has rank 0."""
        return next((p for p in reversed(self.pods) if p.running and not p.index), None)


@dataclass(frozen=True)
class Capacity:
    """A cluster's nodes and the pods on them, as far as the user may list those."""

    nodes: list[Node] | None  # None if they may not be listed.
    pods: list[Pod]
    everyones: bool  # Else only the namespace's.

    def on(self, node: Node) -> list[Pod]:
        return [pod for pod in self.pods if pod.node == node.name]


def _job(raw: Json) -> tuple[str, Job]:
    return raw["metadata"]["name"], Job.parse(raw)


def _pod(raw: Json) -> tuple[str, Pod]:
    return (pod := Pod.parse(raw)).job, pod


def _event(raw: Json) -> tuple[str, Event] | None:
    event = Event.parse(raw)
    return (event.about, event) if event.about.startswith(PREFIX) else None


class Cluster:
    """Watches one namespace's Jobs, pods and events, and caches slower questions."""

    @staticmethod
    @functools.cache
    def of(api: Api) -> Cluster:
        return Cluster(api)

    def __init__(self, api: Api) -> None:
        self.api = api
        ours = ",".join(map("=".join, OURS.items()))
        self._removed: collections.deque[Pod] = collections.deque(maxlen=1000)
        self._jobs = Watch(api, "jobs", _job, labelSelector=ours)
        self._pods = Watch(api, "pods", _pod, self._remember, labelSelector=ours)
        self._events = Watch(api, "events", _event)
        self._lock = threading.Lock()
        self._answers: dict[str, tuple[float, Any]] = {}

    def _remember(self, pod: Pod) -> None:
        self._removed.append(dataclasses.replace(pod, gone=True))

    def observe(self, name: str) -> JobObservation:
        pods = {pod.name: pod for pod in self._pods.of(name)}
        pods.update({pod.name: pod for pod in self._removed.copy() if pod.job == name})
        events = [event for about in (name, *pods) for event in self._events.of(about)]
        return JobObservation(
            next(iter(self._jobs.of(name)), None),
            sorted(pods.values(), key=lambda pod: (pod.created, pod.live)),
            sorted(events, key=lambda event: (event.time, event.name), reverse=True),
        )

    def _lately(self, topic: str, seconds: float, ask: Callable[[], T]) -> T:
        with self._lock:
            if time.monotonic() >= self._answers.get(topic, (0.0, None))[0]:
                self._answers[topic] = time.monotonic() + seconds, ask()
            return self._answers[topic][1]  # type: ignore[no-any-return,unused-ignore]

    def _anywhere(self, path: str, **query: Any) -> list[Json] | None:
        with ignoring(403, 404):
            # Version 0 lets the server answer from its cache.
            return self.api.call("GET", path, resourceVersion="0", **query)["items"] or []
        return None

    def nodes(self) -> list[Node] | None:
        def ask() -> list[Node] | None:
            found = self._anywhere("/api/v1/nodes")
            return None if found is None else list(map(Node.parse, found))

        return self._lately("nodes", 10, ask)

    def capacity(self) -> Capacity:
        def ask() -> tuple[list[Pod], bool]:
            every = self._anywhere("/api/v1/pods", fieldSelector=_ACTIVE)
            found = self.api.find("pods", fieldSelector=_ACTIVE) if every is None else every
            return list(map(Pod.parse, found)), every is not None

        return Capacity(self.nodes(), *self._lately("pods", 30, ask))

    def admission(self, job: Job) -> StatusReason | None:
        """What Kueue says of a Job that it holds back."""

        def ask() -> dict[str, StatusReason | None]:
            for version in ("v1beta2", "v1beta1"):
                path = f"/apis/{_KUEUE}/{version}/namespaces/{self.api.namespace}/workloads"
                if (found := self._anywhere(path)) is not None:
                    return {
                        w["metadata"].get("labels", {}).get(f"{_KUEUE}/job-uid"): _standing(w)
                        for w in found
                    }
            return {}

        return self._lately("workloads", 5, ask).get(job.uid)


def _standing(workload: Json) -> StatusReason | None:
    checks = workload.get("status", {}).get("admissionChecks") or ()
    open_checks = (
        StatusReason(f"The admission check {c['name']} is {c['state']}", c.get("message", ""))
        for c in checks
        if c["state"] != "Ready"
    )
    return (
        condition(workload, "QuotaReserved", status="False")
        or next(open_checks, None)
        or condition(workload, "Evicted")
        or condition(workload, "Admitted", status="False")
    )
