"""How much of the host's memory a checkpoint may take."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ...formats.parallel import ranks_on_this_node
from . import proc
from .usage import memory_of_family

_SHARE = 0.5  # The rest is for what the job itself may yet need.
# For each version of control groups: the limit's file, and the kinds of use that cannot be evicted.
# Pinned memory counts as `shmem`.
_CONTROL_GROUPS = (
    ("memory.max", ("anon", "shmem")),
    ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def room_for_a_copy() -> float:
    """How many bytes this rank may use for a copy, while the node's other ranks make theirs."""
    return min(_left_by_the_system(), _left_by_slurm()) * _SHARE / ranks_on_this_node()


def _left_by_the_system() -> float:
    available = proc.available_memory()
    limits = [float("inf") if available is None else available]
    for group in proc.memory_control_groups():
        limits += [left_in_group(folder) for folder in (group, *group.parents)]
    return min(limits)


def left_in_group(group: Path) -> float:
    """The bytes that a control group may still take. Infinite if it has no limit."""
    for limit, kinds in _CONTROL_GROUPS:
        with contextlib.suppress(OSError, ValueError):
            usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            return int((group / limit).read_text()) - sum(int(usage.get(k, 0)) for k in kinds)
    return float("inf")


def _left_by_slurm() -> float:
    """The bytes left of --mem. A site with no control groups measures the job, and kills it."""

    def number(name: str) -> int:
        return int(os.environ.get(f"SLURM_{name}") or 0)

    megabytes = number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE")
    if not megabytes:
        return float("inf")
    return (megabytes << 20) - memory_of_family(os.getpid()) * ranks_on_this_node()
