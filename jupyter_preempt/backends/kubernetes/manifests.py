"""The manifests of a launch's objects, and of the helper pod that reaches a job's volume."""

from __future__ import annotations

import base64
import copy
import dataclasses
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from ...formats.attempt_report import AttemptReport
from ...formats.exits import LEFT_ON_NOTICE
from ...formats.json_files import FORMAT
from ...model.spec import Spec
from ...runner.kubernetes import paths as there
from ...runner.pod.folder import ELSEWHERE
from ...runner.remote.programs import module_arguments, program_source
from ...runner.unattended.pod_config import POD_ADDRESS, PodConfig
from ...sync.runtime_archive import runtime_archive
from ...transport.kubernetes.commands import CONTAINER
from ...transport.kubernetes.helper_pod import PREFIX
from ..unattended import after_setup
from . import node_selection
from .objects import NVIDIA, QUEUE, Json, Node
from .template import merged

OURS = {"app.kubernetes.io/managed-by": "jupyter-preempt"}
JOB_ID = "jupyter-preempt/job"
USER = "jupyter-preempt/user"
_KEPT = 7 * 86400  # With no supervisor to remove it. Its reports outlive it.
# Those of JupyterHub's images and chart, so that a user's home claim keeps its owner.
_UID, _GID = 1000, 100
_NOTICED = LEFT_ON_NOTICE, 143
RESTARTED = (*_NOTICED, 137, 255)  # Exit statuses. The last is that of a node that was restarted.
_UNEXPLAINED_DEATHS = 20
_GRACE_UNMEASURED, _LEAST_GRACE, _MOST_GRACE = 120, 30, 3600


def name_of(tag: str) -> str:
    return f"{PREFIX}{tag.lower()}"


def python_of(spec: Spec) -> str:
    return spec.python or "python3"


def time_to_save(attempts: Sequence[AttemptReport], rate: float | None) -> float | None:
    """Seconds from a notice to a safe checkpoint: the rest of a step, the write, and any upload."""
    times = [
        (1 / a.rate if a.rate else 0) + a.longest_save + (a.changed_bytes / rate if rate else 0)
        for a in attempts[-5:]
        if a.saved_step is not None
    ]
    return max(times, default=None)


def grace_for(seconds: float | None) -> int:
    """The grace period for a pod that needs this long to save.

    A pod leaves as soon as it has saved, so a margin costs nothing.
    """
    if seconds is None:
        return _GRACE_UNMEASURED
    return min(max(math.ceil(3 * seconds + 15), _LEAST_GRACE), _MOST_GRACE)


def _literal(words: Sequence[str]) -> list[str]:
    """The kubelet would replace `$(NAME)`."""
    return [word.replace("$", "$$") for word in words]


def _base(spec: Spec, template: Json, nodes: Sequence[Node]) -> Json:
    """What a job's pods and its helper pods share. The template wins, but options win over it."""
    claim = (
        {"persistentVolumeClaim": {"claimName": spec.volume}} if spec.volume else {"emptyDir": {}}
    )
    container = {
        "name": CONTAINER,
        "image": f"python:3.{sys.version_info.minor}-slim",
        "env": [
            {"name": "HOME", "value": there.OWN},
            # The user has no name in the image, and torch asks for one.
            {"name": "USER", "value": "preempt"},
        ],
        "volumeMounts": [
            {"name": "preempt-volume", "mountPath": there.VOLUME},
            {"name": "preempt-own", "mountPath": there.OWN},
            {"name": "preempt-shm", "mountPath": "/dev/shm"},
        ],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    shm = {"medium": "Memory", **({"sizeLimit": str(spec.shm)} if spec.shm else {})}
    ours = {
        "restartPolicy": "Never",
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _UID,
            "runAsGroup": _GID,
            "fsGroup": _GID,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": [
            {"name": "preempt-volume", **claim},
            {"name": "preempt-own", "emptyDir": {}},
            {"name": "preempt-shm", "emptyDir": shm},
        ],
    }
    asked = {
        "nodeSelector": spec.node_selector,
        "tolerations": node_selection.tolerations(spec),
        "priorityClassName": spec.priority_class,
        "imagePullSecrets": [{"name": name} for name in spec.pull_secrets],
        "containers": spec.image and [{"name": CONTAINER, "image": spec.image}],
    }
    pod = merged({"metadata": {}, "spec": ours}, copy.deepcopy(template))
    pod = merged(pod, {"spec": {key: value for key, value in asked.items() if value}})
    node_selection.narrow(pod["spec"], spec, nodes)
    return dict(pod)


def image_of(spec: Spec, template: Json) -> str:
    return str(_base(spec, template, ())["spec"]["containers"][0]["image"])


def _resources(spec: Spec) -> Json:
    """A limit alone is the request too."""
    limits = {
        "cpu": spec.cpus,
        "memory": spec.mem,
        "ephemeral-storage": spec.disk,
        NVIDIA: spec.gpus and spec.gpus.count,
    }
    given = {name: str(amount) for name, amount in limits.items() if amount}
    return {"requests": given, "limits": dict(given)} if given else {}


def _job(pod: Json, metadata: Json, **spec: object) -> Json:
    marks = {key: metadata[key] for key in ("labels", "annotations") if key in metadata}
    template = merged(pod, {"metadata": copy.deepcopy(marks)})
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": {**spec, "template": template},
    }


def _metadata(job_id: str, tag: str) -> Json:
    return {"name": name_of(tag), "labels": {**OURS, JOB_ID: job_id}}


def job(
    spec: Spec, template: Json, job_id: str, tag: str, user: str, nodes: Sequence[Node], grace: int
) -> Json:
    boot = [python_of(spec), *module_arguments(there.RUNTIME, "runner.kubernetes.boot")]
    fields = {there.POD_NAME: "metadata.name", POD_ADDRESS: "status.podIP"}
    container = {
        "name": CONTAINER,
        "command": _literal([*after_setup(spec), *boot]),
        "resources": _resources(spec),
        "env": [
            *([{"name": ELSEWHERE, "value": f"{there.OWN}/pod"}] if spec.volume else []),
            *({"name": n, "valueFrom": {"fieldRef": {"fieldPath": f}}} for n, f in fields.items()),
        ],
        "volumeMounts": [
            {"name": "preempt-given", "mountPath": there.GIVEN, "readOnly": True},
            {
                "name": "preempt-secrets",
                "mountPath": str(Path(there.SECRETS).parent),
                "readOnly": True,
            },
        ],
    }
    volumes = [
        {"name": "preempt-given", "configMap": {"name": name_of(tag)}},
        {"name": "preempt-secrets", "secret": {"secretName": name_of(tag), "defaultMode": 0o440}},
    ]
    pod = merged(
        _base(spec, template, nodes), {"spec": {"containers": [container], "volumes": volumes}}
    )
    pod["spec"].setdefault("terminationGracePeriodSeconds", grace)
    several = {"completionMode": "Indexed", "completions": spec.nodes, "parallelism": spec.nodes}
    manifest = _job(
        pod,
        {**_metadata(job_id, tag), "annotations": {USER: user}},
        **(several if spec.nodes > 1 else {}),
        backoffLimit=_UNEXPLAINED_DEATHS,
        podFailurePolicy={"rules": _failure_rules()},
        ttlSecondsAfterFinished=_KEPT,
    )
    return _queued(manifest, spec)


def _queued(manifest: Json, spec: Spec) -> Json:
    """With `manageJobsWithoutQueueName`, Kueue never starts a Job that has no queue."""
    if spec.queue:  # On the Job alone: on a pod, the label would make that a workload of its own.
        manifest["metadata"]["labels"][QUEUE] = spec.queue
        manifest["spec"]["suspend"] = True
    return manifest


def _failure_rules() -> list[Json]:
    """A SIGKILL may be a forced delete or a lack of memory, so those are counted."""

    def exits(operator: str, *codes: int) -> Json:
        return {
            "onExitCodes": {
                "containerName": CONTAINER,
                "operator": operator,
                "values": sorted(codes),
            }
        }

    return [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", **exits("In", *_NOTICED)},
        {"action": "FailJob", **exits("NotIn", *RESTARTED)},
    ]


def helper(
    spec: Spec, template: Json, nodes: Sequence[Node] = (), job_id: str | None = None
) -> Json:
    """The Job of a helper pod. With a job's id, it is for `shell` and has the template's volumes."""
    pod = _base(spec, template, nodes)
    container = pod["spec"]["containers"][0]
    if not job_id:  # They may be another node's, and large.
        for holder, key in ((pod["spec"], "volumes"), (container, "volumeMounts")):
            holder[key] = [entry for entry in holder[key] if entry["name"].startswith(PREFIX)]
    for key in ("initContainers", "priorityClassName", "resourceClaims", "runtimeClassName"):
        pod["spec"].pop(key, None)
    for key in ("livenessProbe", "readinessProbe", "startupProbe", "lifecycle"):
        container.pop(key, None)
    idle = [python_of(spec), "-I", "-c", program_source("runner.system.proc", "runner.remote.idle")]
    container["command"] = _literal(idle)
    container["resources"] = {
        "requests": {"cpu": "10m", "memory": "64Mi"},
        "limits": {"cpu": "1", "memory": "2Gi" if job_id else "256Mi"},
    }
    pod["spec"]["terminationGracePeriodSeconds"] = 2
    labels = {**OURS, **({JOB_ID: job_id} if job_id else {})}
    manifest = _job(
        pod,
        {"labels": labels},
        backoffLimit=0,
        activeDeadlineSeconds=86400,
        ttlSecondsAfterFinished=0,
    )
    return _queued(manifest, spec)


def _versioned(content: Json) -> str:
    return json.dumps({"format": FORMAT, **content}, indent=1)


def config_map(config: PodConfig) -> Json:
    """All that a pod needs to fetch the rest. The bundle may be of any size, so it is not in here."""
    runtime = runtime_archive(with_bytecode=False)  # A ConfigMap holds at most 1 MiB.
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": _metadata(config.job, config.tag),
        "immutable": True,
        "data": {"order.json": _versioned(dataclasses.asdict(config))},
        "binaryData": {Path(there.RUNTIME).name: base64.b64encode(runtime).decode()},
    }


def secret(config: PodConfig, secrets: dict[str, str], storage: dict[str, str]) -> Json:
    content = _versioned({"secrets": secrets, "storage": storage})
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": _metadata(config.job, config.tag),
        "stringData": {Path(there.SECRETS).name: content},
    }
