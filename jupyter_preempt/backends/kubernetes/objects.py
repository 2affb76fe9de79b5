"""Kubernetes' objects, reduced to the fields that this backend reads."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from kubernetes.utils.quantity import parse_quantity

from ...transport.kubernetes.commands import CONTAINER
from ...transport.kubernetes.helper_pod import JOB_NAME

Json = dict[str, Any]
QUEUE = "kueue.x-k8s.io/queue-name"
NVIDIA = "nvidia.com/gpu"
_GPU_RESOURCES = ("nvidia.com/gpu", "nvidia.com/mig-", "amd.com/gpu", "gpu.intel.com/")
# Where GPU Feature Discovery, GKE and Karpenter name a node's GPUs.
GPU_LABELS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
)


class StatusReason(NamedTuple):
    """A reason and a message from an object's status or from an event."""

    reason: str
    message: str = ""
    code: int | None = None

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.reason, self.message.strip()]))


def _said(entry: Json | None) -> StatusReason | None:
    if not entry:
        return None
    return StatusReason(entry.get("reason", ""), entry.get("message", ""), entry.get("exitCode"))


def condition(raw: Json, *kinds: str, status: str = "True") -> StatusReason | None:
    conditions = raw.get("status", {}).get("conditions") or ()
    return _said(
        next((c for c in conditions if c["type"] in kinds and c["status"] == status), None)
    )


def _time(text: str | None) -> float | None:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp() if text else None


def _total(amounts: Iterable[Json], *prefixes: str) -> float:
    found = (v for amount in amounts for k, v in amount.items() if k.startswith(prefixes))
    return float(sum(map(parse_quantity, found)))


@dataclass(frozen=True)
class Job:
    """A Kubernetes Job."""

    name: str
    uid: str
    suspended: bool = False
    complete: bool = False
    failed: StatusReason | None = None
    deleted: bool = False
    queue: str | None = None  # Kueue sets this by itself where a LocalQueue is named `default`.

    @classmethod
    def parse(cls, raw: Json) -> Job:
        meta = raw["metadata"]
        return cls(
            meta["name"],
            meta["uid"],
            bool(raw["spec"].get("suspend")),
            bool(condition(raw, "Complete", "SuccessCriteriaMet")),
            condition(raw, "Failed", "FailureTarget"),
            "deletionTimestamp" in meta,
            (meta.get("labels") or {}).get(QUEUE),
        )


@dataclass(frozen=True)
class Pod:
    """A pod, with the state of its main container."""

    name: str
    namespace: str = ""
    job: str = ""
    index: int = 0
    created: float = 0.0
    phase: str = "Pending"
    node: str | None = None
    due: float | None = None  # When it has to be gone, once it has been told to.
    grace: int = 30
    gone: bool = False
    cpus: float = 0.0
    gpus: int = 0
    memory_limit: int = 0
    image: str = ""
    selector: dict[str, str] = field(default_factory=dict)
    nominated: str | None = None  # The node on which others are being preempted for it.
    unschedulable: StatusReason | None = None
    waiting: StatusReason | None = None
    ended: StatusReason | None = None
    stopped: StatusReason | None = None  # By the kubelet, as a whole.
    disruption: StatusReason | None = None

    @property
    def live(self) -> bool:
        return not self.gone and self.phase not in ("Succeeded", "Failed")

    @property
    def running(self) -> bool:
        return self.live and self.phase == "Running" and not self.ended

    @classmethod
    def parse(cls, raw: Json) -> Pod:
        meta, spec, status = raw["metadata"], raw["spec"], raw.get("status", {})
        requests = [c.get("resources", {}).get("requests", {}) for c in spec["containers"]]
        main = spec["containers"][0]
        statuses = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
        waits = [c["state"]["waiting"] for c in statuses if "waiting" in c.get("state", {})]
        own: Json = next((c.get("state", {}) for c in statuses if c["name"] == CONTAINER), {})
        index = meta.get("annotations", {}).get("batch.kubernetes.io/job-completion-index", 0)
        return cls(
            name=meta["name"],
            namespace=meta["namespace"],
            job=meta.get("labels", {}).get(JOB_NAME, ""),
            index=int(index),
            created=_time(meta.get("creationTimestamp")) or 0.0,
            phase=status.get("phase", "Pending"),
            node=spec.get("nodeName"),
            due=_time(meta.get("deletionTimestamp")),
            grace=spec.get("terminationGracePeriodSeconds", 30),
            cpus=_total(requests, "cpu"),
            gpus=int(_total(requests, *_GPU_RESOURCES)),
            memory_limit=int(_total([main.get("resources", {}).get("limits", {})], "memory")),
            image=main.get("image", ""),
            selector=spec.get("nodeSelector", {}),
            nominated=status.get("nominatedNodeName"),
            unschedulable=condition(raw, "PodScheduled", status="False"),
            waiting=_said(next(iter(waits), None)),
            ended=_said(own.get("terminated")),
            stopped=_said(status) if status.get("reason") else None,
            disruption=condition(raw, "DisruptionTarget"),
        )


@dataclass(frozen=True)
class Event:
    """An event of the cluster's about the object named `about`."""

    name: str
    about: str
    said: StatusReason
    time: float

    @classmethod
    def parse(cls, raw: Json) -> Event:
        when = raw.get("lastTimestamp") or raw["metadata"].get("creationTimestamp")
        said = StatusReason(raw.get("reason", ""), raw.get("message", ""))
        about = raw["involvedObject"].get("name", "")
        return cls(raw["metadata"]["name"], about, said, _time(when) or 0.0)


@dataclass(frozen=True)
class Node:
    """A node, with what can be allocated on it."""

    name: str
    up: bool = True
    labels: dict[str, str] = field(default_factory=dict)
    taints: list[str] = field(default_factory=list)
    cpus: float = 0.0
    memory: int = 0
    disk: int = 0
    gpus: int = 0

    @property
    def gpu_type(self) -> str | None:
        return next((self.labels[key] for key in GPU_LABELS if key in self.labels), None)

    def matches(self, selector: dict[str, str]) -> bool:
        return selector.items() <= self.labels.items()

    @classmethod
    def parse(cls, raw: Json) -> Node:
        spec, room = raw.get("spec", {}), [raw["status"].get("allocatable", {})]
        return cls(
            raw["metadata"]["name"],
            bool(condition(raw, "Ready")) and not spec.get("unschedulable"),
            raw["metadata"].get("labels", {}),
            [
                "=".join(filter(None, [t["key"], t.get("value")])) + f":{t['effect']}"
                for t in spec.get("taints", ())
            ],
            _total(room, "cpu"),
            int(_total(room, "memory")),
            int(_total(room, "ephemeral-storage")),
            int(_total(room, *_GPU_RESOURCES)),
        )
