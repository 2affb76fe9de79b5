"""What the store keeps about a job. Times are seconds since the epoch."""

from __future__ import annotations

from typing import Any, TypeVar

from .spec import Spec, Stored

QUEUED = "queued"
STARTING = "starting"
RUNNING = "running"
RECOVERING = "recovering"
SUCCEEDED = "succeeded"
FAILED = "failed"
CANCELLED = "cancelled"
STOPPED = "stopped"
ENDED = (SUCCEEDED, FAILED, CANCELLED, STOPPED)

R = TypeVar("R", bound=Stored)


def changed(record: R, **fields: Any) -> R:
    return record.model_copy(update=fields)


class Launch(Stored):
    """One request to a backend. A scheduler that requeues makes several attempts out of it."""

    tag: str  # Written before the request is made, so that the request can be found after a crash.
    made: float
    handle: str | None = None
    ended: str | None = None


class Ending(Stored):
    """The job is to end in this state, once its worker has gone."""

    state: str
    message: str = ""
    asked: float
    signalled: float | None = None


class Drill(Stored):
    """An eviction that the user asked for."""

    attempt: int
    launch: str
    kill_at: float


class CellFacts(Stored):
    """What a later cell needs to know about this one."""

    code: str = ""
    changes: list[str] = []
    origins: dict[str, str] = {}


class JobRecord(Stored):
    id: str
    name: str
    created: float
    host: str  # Where it was submitted or resumed.
    folder: str  # The working directory of the submit.
    notebook: str = ""
    profile: str
    spec: Spec
    python: str
    identity: str
    cell: CellFacts = CellFacts()
    notes: list[str] = []
    parent: str | None = None
    awaits_parent: bool = False
    state: str = QUEUED
    message: str = ""
    launches: list[Launch] = []
    ending: Ending | None = None
    drills: list[Drill] = []
    # What had been before the last `resume`, and counts towards no limit of restarts.
    settled_attempts: int = 0
    settled_launches: int = 0
    pulled: list[str] = []

    @property
    def active(self) -> bool:
        return self.state not in ENDED

    @property
    def launch(self) -> Launch | None:
        """The one that is open."""
        return self.launches[-1] if self.launches and not self.launches[-1].ended else None

    def with_launch(self, **fields: Any) -> JobRecord:
        return changed(self, launches=[*self.launches[:-1], changed(self.launches[-1], **fields)])
