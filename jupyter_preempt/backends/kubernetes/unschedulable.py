"""Why the scheduler finds no node for a pod. Pure.

Its message gives each node's first objection, and it looks at taints, labels, resources and volumes
in that order. So the latest kind that is named is that of the nodes that came nearest.
"""

from __future__ import annotations

import re

from ...model.findings import Finding
from .cluster import Capacity
from .evidence import Evidence
from .node_selection import is_of_type, spot_of
from .objects import Node, Pod

_SHOWN = 8
_HIDDEN = "You may not list nodes, so that is all that can be seen."


def why_unplaced(case: Evidence, pod: Pod) -> Finding:
    assert pod.unschedulable
    message = pod.unschedulable.message.partition(" preemption:")[0].strip()
    message = message.removesuffix("no new claims to deallocate,").strip()
    scaling = case.event(
        pod.name, "TriggeredScaleUp", "Nominated", "NotTriggerScaleUp", "FailedScaleUp"
    )
    if pod.nominated:
        found = Finding(summary=f"Waiting for pods of lower priority to leave {pod.nominated}.")
    elif scaling and scaling.reason in ("TriggeredScaleUp", "Nominated"):
        found = Finding(
            summary="Waiting for the autoscaler to add a node.",
            fix="That takes some minutes, and longer while the cloud has no spot machine to give.",
        )
    else:
        found = _objection(case, pod, message)
    evidence = [f"The scheduler: {message}", *found.evidence]
    evidence += [f"The autoscaler: {scaling.message}"] if scaling else []
    return found.model_copy(update={"evidence": evidence})


def _objection(case: Evidence, pod: Pod, message: str) -> Finding:
    return (
        _volume(case, message)
        or _resources(case, pod, message)
        or _unusable_nodes(case, pod, message)
        or _taints_or_labels(case, pod, message)
        or Finding(
            summary="No node takes the pod.",
            fix=f"See `kubectl -n {case.namespace} describe pod {pod.name}`.",
        )
    )


def _volume(case: Evidence, message: str) -> Finding | None:
    kubectl = f"kubectl -n {case.namespace}"
    if re.search(r"PersistentVolumeClaim|persistentvolumeclaim|persistent volumes", message):
        in_use = "ReadWriteOncePod" in message
        return Finding(
            summary="Its volume claim is " + ("in use." if in_use else "not bound to a volume."),
            fix=f"`{kubectl} describe pvc {case.spec.volume or 'NAME'}` says why. Check that "
            "its storage class exists and offers its access mode.",
        )
    if re.search(r"volume node affinity|PersistentVolume's node affinity|volume zone", message):
        return Finding(
            summary="Its volume is in another zone than the nodes that have room.",
            fix="Use a claim that every zone can mount, or `storage`.",
        )
    return None


def _resources(case: Evidence, pod: Pod, message: str) -> Finding | None:
    lacking = set(re.findall(r"Insufficient ([\w./-]*\w)", message))
    if pod.gpus and any("/" in name for name in lacking):
        return _gpus(case, pod)
    if lacking or "Too many pods" in message:
        return Finding(
            summary=f"No node has enough free {' and '.join(sorted(lacking)) or 'room for pods'}.",
            fix=f"It starts when there is. `preempt nodes` shows what is free. To ask for less: "
            f"{case.resume('--cpus N --mem SIZE')}.",
        )
    return None


def _unusable_nodes(case: Evidence, pod: Pod, message: str) -> Finding | None:
    nodes = case.capacity().nodes
    suitable = [node for node in nodes or () if _suits(case, pod, node)]
    full = [node.name for node in suitable if any("disk-pressure" in t for t in node.taints)]
    if full or (nodes is None and "disk-pressure" in message):
        return Finding(
            summary="The nodes that would suit it are under disk pressure.",
            evidence=[f"{name} has a full disk, and takes no pods." for name in full[:_SHOWN]],
            fix="The kubelet frees space by itself. If this lasts, tell the cluster's administrator.",
        )
    if suitable and not any(node.up for node in suitable):
        return Finding(
            summary="The nodes that would suit it are cordoned or not ready.",
            evidence=[", ".join(node.name for node in suitable[:_SHOWN]) + "."],
            fix="It starts when one is back.",
        )
    return None


def _taints_or_labels(case: Evidence, pod: Pod, message: str) -> Finding | None:
    nodes = case.capacity().nodes
    suitable = [node for node in nodes or () if _suits(case, pod, node)]
    if "taint" in message and (suitable or "selector" not in message):
        return Finding(
            summary="The nodes that would suit it have a taint that it does not tolerate.",
            evidence=[
                f"{n.name} has {', '.join(n.taints)}." for n in suitable[:_SHOWN] if n.taints
            ],
            fix="If the job belongs there, add the taint to the profile's `tolerations`: "
            f"{case.resume('--on PROFILE')}.",
        )
    if "selector" in message:
        return _labels(case, pod, nodes)
    return None


def _suits(case: Evidence, pod: Pod, node: Node) -> bool:
    kind, spot = case.spec.gpus and case.spec.gpus.type, spot_of(case.spec)
    return (
        node.matches(pod.selector)
        and (not kind or is_of_type(node.gpu_type or "", kind))
        and (not spot or bool(spot.labels.items() & node.labels.items()))
    )


def _labels(case: Evidence, pod: Pod, nodes: list[Node] | None) -> Finding:
    evidence = [_HIDDEN] if nodes is None else []
    for key, value in pod.selector.items() if nodes else ():
        if value not in (values := {n.labels[key] for n in nodes or () if key in n.labels}):
            others = f"They have: {', '.join(sorted(values)[:_SHOWN])}." if values else ""
            evidence.append(f"No node has {key}={value}. {others}".strip())
    if nodes and case.spec.gpus and case.spec.gpus.type:
        kinds = ", ".join(sorted({node.gpu_type for node in nodes if node.gpu_type})) or "none"
        evidence.append(f"It asks for the GPU type {case.spec.gpus.type}. The nodes have: {kinds}.")
    return Finding(
        summary="No node has the labels that it asks for.",
        evidence=evidence,
        fix="Mend the profile's `node-selector` or `spot`, or the type in --gpus: "
        f"{case.resume('--on PROFILE')}. `preempt nodes` shows what there is.",
    )


def _gpus(case: Evidence, pod: Pod) -> Finding:
    capacity = case.capacity()
    nodes = [node for node in capacity.nodes or () if _suits(case, pod, node)]
    most = max((node.gpus for node in nodes), default=0)
    if nodes and not most:
        fitted = [node for node in nodes if node.gpu_type]
        return Finding(
            summary="No node offers GPUs"
            + (
                ": the device plugin is missing."
                if fitted
                else ", or the device plugin is missing."
            ),
            evidence=[f"{n.name} has {n.gpu_type}, and advertises no GPU." for n in fitted[:_SHOWN]]
            or [f"None of {len(nodes)} nodes advertises a GPU."],
            fix="An administrator has to install NVIDIA's device plugin or GPU operator. "
            "`kubectl get pods -A | grep device-plugin` shows whether it runs.",
        )
    if nodes and most < pod.gpus:
        return Finding(
            summary=f"No node has {pod.gpus} GPUs: the most is {most}.",
            fix=f"Spread the job: {case.resume(f'--gpus {most} --nodes N')}.",
        )
    return _gpus_in_use(capacity, pod, nodes)


def _gpus_in_use(capacity: Capacity, pod: Pod, nodes: list[Node]) -> Finding:
    names = {node.name for node in nodes}
    holders = [p for p in capacity.pods if p.gpus and p.node and (p.node in names or not nodes)]
    holders.sort(key=lambda p: (-p.gpus, p.name))
    evidence = [f"{p.namespace}/{p.name} holds {p.gpus} on {p.node}." for p in holders[:_SHOWN]]
    if len(holders) > _SHOWN:
        evidence.append(f"And {len(holders) - _SHOWN} more.")
    if not capacity.everyones:
        evidence.append("You may not list the pods of other namespaces, which may hold some too.")
    if capacity.nodes is None:
        evidence.append(
            "You may not list nodes. If none has GPUs, its device plugin may be missing."
        )
    return Finding(
        summary="No GPU is free." if pod.gpus == 1 else f"No node has {pod.gpus} GPUs free.",
        evidence=evidence,
        fix="It starts when a holder ends. A higher `priority-class` would preempt lower ones.",
    )
