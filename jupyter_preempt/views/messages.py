"""The types of what the server or a kernel sends to the front end, as JSON.

`scripts/typescript-types` writes `labextension/src/messages.ts` from this module. Times are seconds
since the epoch.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from ..model.records import State
from ..model.status import JobStatus, Membership, Progress

LogPosition = tuple[int, int]  # An attempt's number, and a byte offset in its log.
LogLine = tuple[int, int, str]  # Its position, and its text with only the codes for colour.


class JobRow(TypedDict):
    """A job as the list and the card show it. `summary` is the text for a saved notebook."""

    status: JobStatus
    notebook: str
    cell: str | None
    evictions: int
    crashes: int
    metric: tuple[str, float] | None  # The newest one, with its name.
    disk: int  # The bytes on this machine that removing it would free.
    ports: list[int]  # Those that have been forwarded.
    remaining: int | None  # Estimated seconds left.
    unsynced_since: float | None
    summary: str


class JobListUpdate(TypedDict):
    """The jobs that have changed or gone since the last update. With `whole`, all jobs."""

    whole: bool
    rows: list[JobRow]
    gone: list[str]
    unreadable: list[str]


class SweepMember(TypedDict):
    """A row of a sweep's table. `numbers` has each metric's last value, if that is finite."""

    id: str
    name: str
    state: State
    message: str
    progress: Progress
    sweep: Membership
    numbers: dict[str, float | None]


class SweepTable(TypedDict):
    """A sweep's members, and the names of the metrics that they are compared by."""

    members: list[SweepMember]
    metrics: list[str]
    warnings: list[str]
    summary: str


class LogPage(TypedDict):
    """Consecutive lines of a log, and where to go on reading for earlier ones."""

    lines: list[LogLine]
    earlier: LogPosition | None


class LogUpdate(LogPage):
    """The new lines of a log. With `whole`, they replace those that were sent before."""

    whole: bool


class Output(TypedDict):
    """A rich output. Its forms are by MIME type, and any HTML among them is safe to show."""

    key: int
    forms: dict[str, str]


class OutputsUpdate(TypedDict):
    """The keys of a job's newest outputs, those that have changed, and how many came before."""

    keys: list[int]
    changed: list[Output]
    earlier: int


class ChartSeries(TypedDict):
    """One metric, thinned out for drawing. `x` counts steps, or calls of `preempt.log`."""

    name: str
    x: list[float]
    y: list[float | None]
    over: Literal["step", "call"]


# When an attempt ran, and the step and time of its checkpoints. `from` is a keyword in Python.
AttemptSpan = TypedDict(
    "AttemptSpan",
    {
        "number": int,
        "from": float | None,
        "to": float | None,
        "checkpoints": list[tuple[int | None, float]],
    },
)


class JobCharts(TypedDict):
    """A job's metrics, its use of resources, and the timeline of its attempts."""

    metrics: list[ChartSeries]
    usage: list[ChartSeries]
    timeline: list[AttemptSpan]


class JobFile(TypedDict):
    """A file that a job has written. `picture` is its MIME type, if it can be shown."""

    name: str
    bytes: int
    picture: str | None
    version: str


class FileListing(TypedDict):
    """The first of the `count` files in the safe checkpoint, which is of `step`."""

    step: int | None
    files: list[JobFile]
    count: int


class FreeGpus(TypedDict):
    """A node's GPUs of one type."""

    type: str | None
    total: int
    free: int


class FreeNode(TypedDict):
    """The fields of `model.inventory.Node` that the front end reads."""

    up: bool
    cpus: int
    cpus_free: int
    gpus: list[FreeGpus]


class FreePartition(TypedDict):
    """The fields of `model.inventory.Partition` that the front end reads."""

    name: str
    up: bool
    preemption: str | None
    max_time: int | None
    nodes: list[FreeNode]


class ClusterAnswer(TypedDict):
    """What a cluster last said was free, when it was asked, and what went wrong then."""

    asked: float
    answered: float | None
    partitions: list[FreePartition]
    trouble: str


class FreeNodes(ClusterAnswer):
    """The answer of one profile's cluster, and the names of all profiles."""

    profile: str
    profiles: list[str]


class _NewsKey(TypedDict):
    key: str


class News(_NewsKey, total=False):
    """A topic's new value, or the error in reading it. With `gone`, its job has been removed."""

    value: Any
    error: str
    gone: bool


class _Clock(TypedDict):
    now: float


class Hello(_Clock, total=False):
    """The sender's time. The rest comes only from a server."""

    home: str  # The store.
    root: str  # The Jupyter server's root folder.
    command: str  # What runs `preempt`.


class Message(TypedDict, total=False):
    """One message: a greeting, news of topics, or the value or error that answers a call."""

    hello: Hello
    news: list[News]
    call: str
    value: Any
    error: str


class _SubjectJob(TypedDict):
    job: str | None


class Subject(_SubjectJob, total=False):
    """What a cell's output shows: a job, a sweep, a port or a comparison. With no job, the panel."""

    home: str
    sweep: bool
    port: int
    others: list[str]  # The jobs that it is compared with.
    notebook: str
