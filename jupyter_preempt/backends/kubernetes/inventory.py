"""A cluster's nodes, by pool, with what is allocated on each."""

from __future__ import annotations

from collections import defaultdict

from ...model import inventory
from ...transport import RefusedError
from .cluster import Capacity
from .node_selection import SPOT
from .objects import Node

_POOLS = (
    "cloud.google.com/gke-nodepool",
    "eks.amazonaws.com/nodegroup",
    "karpenter.sh/nodepool",
    "kubernetes.azure.com/agentpool",
    "node.kubernetes.io/instance-type",
)


def _notice(node: Node) -> int | None:
    kinds = (spot for spot in SPOT.values() if spot.labels.items() & node.labels.items())
    return next((spot.notice for spot in kinds), None)


def _node(node: Node, capacity: Capacity) -> inventory.Node:
    pods = capacity.on(node)
    cpus = int(max(0, node.cpus - sum(pod.cpus for pod in pods)))
    gpus = max(0, node.gpus - sum(pod.gpus for pod in pods))
    if not node.up:
        cpus = gpus = 0
    has_gpus = node.gpus or node.gpu_type
    return inventory.Node(
        node.name,
        node.up,
        int(node.cpus),
        cpus,
        node.memory,
        node.disk,
        [inventory.GpuCount(node.gpu_type, node.gpus, gpus)] if has_gpus else [],
        node.taints,
    )


def read(capacity: Capacity) -> inventory.Inventory:
    if capacity.nodes is None:
        raise RefusedError(
            "You may not list the cluster's nodes. An administrator can allow that with the "
            "ClusterRole in the manual's rbac-nodes.yaml. Jobs run without it."
        )
    pools: dict[tuple[str, int | None], list[inventory.Node]] = defaultdict(list)
    for node in capacity.nodes:
        pool = next((node.labels[key] for key in _POOLS if key in node.labels), node.name)
        pools[pool, _notice(node)].append(_node(node, capacity))
    partial = "Only this namespace's pods can be seen, so less may be free than is shown."
    return inventory.Inventory(
        [
            inventory.Partition(
                name,
                nodes,
                up=any(node.up for node in nodes),
                preemption="requeue" if notice else None,
                grace=notice or 0,
            )
            for (name, notice), nodes in sorted(pools.items(), key=str)
        ],
        notes=[] if capacity.everyones else [partial],
    )
