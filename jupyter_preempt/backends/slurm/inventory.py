"""Reads a cluster's partitions, nodes and limits."""

from __future__ import annotations

import re
from collections import defaultdict

from ...model.inventory import GpuCount, Inventory, Node, Partition
from ...runner.slurm.commands import number, seconds
from ...transport import Transport
from .accounting import Accounting
from .calls import call

_NODE_FIELDS = (
    "NodeList:|,PartitionName:|,StateLong:|,CPUsState:|,Memory:|,Disk:|,Gres:|,GresUsed:|,Features:"
)
_TAKES_JOBS = re.compile(r"(idle|mixed|allocated|completing|planned)[~#%!+-]?")


def partition_settings(transport: Transport) -> list[dict[str, str]]:
    lines = call(
        transport, ["scontrol", "--all", "--oneliner", "show", "partition"]
    ).out.splitlines()
    found = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
    return [settings for settings in found if "PartitionName" in settings]


def read(transport: Transport) -> Inventory:
    lines = call(transport, ["sinfo", "--all", "--noheader", "--Node", f"--Format={_NODE_FIELDS}"])
    nodes = defaultdict(list)
    for line in lines.out.splitlines():
        if len(fields := [field.strip() for field in line.split("|", 8)]) == 9:
            nodes[fields[1]].append(_node(fields))
    said = call(transport, ["scontrol", "show", "config"]).out
    config = dict(re.findall(r"^(\w+) *= *(.*)", said, re.MULTILINE))
    books = Accounting.read(transport)
    preemptible = books.preemptible if config.get("PreemptType") == "preempt/qos" else set()
    inventory = Inventory([], books.own_qos(preemptible), books.accounts)
    every = partition_settings(transport)
    for settings in every:
        name = settings["PartitionName"]
        above = [o["PartitionName"] for o in every if _tier(o) > _tier(settings)]
        if config.get("PreemptType") == "preempt/partition_prio":
            wanted = {node.name for other in above for node in nodes[other]}
            exposed = any(node.name in wanted for node in nodes[name])
        else:
            exposed = set(settings.get("AllowQos", "ALL").split(",")) <= preemptible
        mode = re.search("REQUEUE|CANCEL|SUSPEND", settings.get("PreemptMode", ""))
        inventory.partitions.append(
            Partition(
                name,
                nodes[name],
                default=settings.get("Default") == "YES",
                hidden=settings.get("Hidden") == "YES",
                up=settings.get("State") == "UP",
                max_time=seconds(settings.get("MaxTime", "")),
                default_time=seconds(settings.get("DefaultTime", "")),
                preemption=mode[0].lower() if mode and exposed else None,
                grace=number(settings.get("GraceTime", "")) or 0,
            )
        )
    return inventory


def _tier(settings: dict[str, str]) -> int:
    return number(settings.get("PriorityTier", "")) or 0


def _node(fields: list[str]) -> Node:
    name, _, state, cpus, mem, disk, gres, used, features = fields
    up, counts = bool(_TAKES_JOBS.fullmatch(state)), [*cpus.split("/"), "", "", ""]
    idle, total, megabytes, scratch = (number(n) or 0 for n in (counts[1], counts[3], mem, disk))
    in_use = _gpus(used)
    gpus = [
        GpuCount(kind, n, max(0, n - in_use[kind]) if up else 0)
        for kind, n in _gpus(gres).items()
        if n
    ]
    listed = [] if features == "(null)" else features.split(",")
    return Node(name, up, total, idle, megabytes << 20, scratch << 20, gpus, listed)


def _gpus(gres: str) -> dict[str | None, int]:
    """From such as `gpu:a100:2(S:0-1),gpu:(null):0(IDX:N/A),shard:8`."""
    counts: dict[str | None, int] = defaultdict(int)
    for item in re.sub(r"\(.*?\)", "", gres).split(","):
        if found := re.fullmatch(r"gpu:(?:(.*):)?([0-9]{1,9})", item):
            counts[found[1] or None] += int(found[2])
    return counts
