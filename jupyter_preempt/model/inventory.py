"""What a backend has to offer. Sizes are bytes and times are seconds."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class GpuCount:
    """How many GPUs of one type a node has, and how many are free."""

    type: str | None
    total: int
    free: int


@dataclass(frozen=True)
class Node:
    """One machine of a cluster, and what is free on it."""

    name: str
    up: bool  # It takes new jobs.
    cpus: int
    cpus_free: int
    mem: int
    disk: int = 0
    gpus: list[GpuCount] = field(default_factory=list)
    features: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Partition:
    """A group of nodes with common limits: a Slurm partition, or its like on another backend."""

    name: str
    nodes: list[Node]
    default: bool = False
    hidden: bool = False
    up: bool = True
    max_time: int | None = None
    default_time: int | None = None
    preemption: str | None = None  # requeue, cancel or suspend.
    grace: int = 0


@dataclass(frozen=True)
class Qos:
    """A Slurm quality of service."""

    name: str
    max_time: int | None
    limits: str  # As Slurm words them.
    preemptible: bool


@dataclass(frozen=True)
class GpuPrice:
    """A type of GPU on one cloud. The prices are for an hour of its smallest machine."""

    type: str
    cloud: str
    counts: list[int]  # That a machine can have.
    spot: float | None
    on_demand: float | None


@dataclass(frozen=True)
class Inventory:
    """All that a cluster offers the user, as `preempt nodes` shows it."""

    partitions: list[Partition]
    qos: list[Qos] = field(default_factory=list)  # Those that the user may ask for.
    accounts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    prices: list[GpuPrice] = field(default_factory=list)
