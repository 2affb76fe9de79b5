"""The types of a job's status: what `Job.status()` returns and `preempt show --json` prints.

They are plain dicts at run time. Times are seconds since the epoch, and sizes are bytes.
`scripts/typescript-types` writes the front end's types from these.
"""

from __future__ import annotations

from typing import Any, TypedDict

from .records import State


class AttemptSummary(TypedDict):
    """One run of the job on a worker. `reason` is why it ended, or None while it runs."""

    number: int
    host: str | None
    reason: str | None
    first_step: int | None
    last_step: int | None
    seconds: float


class ResumeCheck(TypedDict):
    """What comparing a resume with the attempt before it has found, and the same in words."""

    attempt: int
    outcome: str  # verified, unverified, unsteady, noise, differs or lost
    text: str


class QueueStatus(TypedDict):
    """What the scheduler says about the job. `reason` is set while it waits."""

    id: str
    reason: str | None
    position: int | None
    expected_start: int | None
    time_left: int | None


class Progress(TypedDict):
    """The step that the job has reached, and its total if that is known."""

    step: int
    total: int | None


class CheckpointSummary(TypedDict):
    """The step and size of one checkpoint."""

    step: int
    bytes: int


class CheckpointStatus(TypedDict):
    """The newest checkpoint, and the newest one that would survive the loss of the worker."""

    latest: CheckpointSummary | None
    safe: CheckpointSummary | None
    is_ahead: bool  # Whether `latest` is another one. Inside a long call they have the same step.


class WorkAtRisk(TypedDict):
    """What would be computed again if the worker and its disk were lost now."""

    steps: int
    seconds: int


class SyncStatus(TypedDict):
    """How the transfer of checkpoints from the worker is going. `rate` is bytes a second."""

    bytes_in_flight: int
    rate: float | None
    at_risk: WorkAtRisk | None


class Explanation(TypedDict):
    """One answer of `preempt why`. With `past`, it is about an earlier restart."""

    summary: str
    evidence: list[str]
    fix: str
    past: bool


class Usage(TypedDict):
    """The job's peak use of resources, and the options to ask for next time."""

    memory: float | None
    cpus: float | None
    gpu: float | None
    gpu_memory: float | None
    seconds: float
    suggested: dict[str, str]


class CostSummary(TypedDict):
    """Dollars spent, expected in all, lost to evictions, and saved against on-demand machines."""

    spent: float
    projected: float | None
    lost: float
    saved: float | None


class Membership(TypedDict):
    """The sweep that a job belongs to, and the job's swept values."""

    id: str
    name: str
    number: int
    values: dict[str, Any]


class Failure(TypedDict):
    """The exception that has ended a job, and the user's own line that it came from."""

    place: str
    line: str
    error: str


class Steer(TypedDict):
    """A cell that `preempt exec` has run in the job, after this step."""

    step: int
    time: float
    code: str


class JobStatus(TypedDict):
    """Everything that is shown about a job. `stale_since` is set while its backend is silent."""

    id: str
    name: str
    state: State
    message: str
    failure: Failure | None
    backend: str
    profile: str
    dir: str
    created: float
    attempts: list[AttemptSummary]
    resumes: list[ResumeCheck]
    resume: ResumeCheck | None  # The one of those that tells the most about the result.
    steered: list[Steer]
    stale_since: float | None
    queue: QueueStatus | None
    progress: Progress
    checkpoint: CheckpointStatus
    protection: str | None  # Where it resumes, in a line.
    unprotected: str | None  # How much is at risk in a call that cannot be saved, and why.
    sync: SyncStatus
    why: list[Explanation]
    usage: Usage
    cost: CostSummary | None
    fallbacks: list[str]
    sweep: Membership | None
    notes: list[str]
    warnings: list[str]


class Difference(TypedDict):
    """One thing in which some jobs differ, with its text in each, or None where a job lacks it.

    For code, each text after the first is a patch against the first job's.
    """

    kind: str  # code, value, file, option, package or commit
    name: str
    texts: list[str | None]


class MemberStatus(JobStatus):
    """A sweep member's status, with the last value of each metric (None if it is not finite)."""

    numbers: dict[str, float | None]
