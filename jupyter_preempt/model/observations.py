"""What a backend reports about a launch when it is polled."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from .findings import Finding
from .records import Queue


class Cause(Enum):
    """Why a launch ended, as far as its backend knows."""

    UNKNOWN = "unknown"
    EXITED = "exited"
    TAKEN_AWAY = "taken away"
    CANCELLED = "cancelled"
    OUT_OF_MEMORY = "out of memory"
    # With these two, `Ended.output` is what to tell the user.
    REFUSED = "refused"
    AT_LIMIT = "at a limit"


@dataclass(frozen=True)
class Pending:
    """The launch waits for a worker. `handle` is the backend's id for it."""

    handle: str
    reason: str = ""
    queue: Queue | None = None
    findings: tuple[Finding, ...] = ()
    is_hopeless: bool = False  # The scheduler says that it asks for more than it may ever have.


@dataclass(frozen=True)
class Running:
    """The launch has been given a worker. `handle` is the backend's id for it."""

    handle: str
    paused: str = ""  # Why, if it is.
    queue: Queue | None = None
    note: str = ""  # What it is doing before its first attempt.
    silent: bool = False  # Its machine does not answer.
    heard: float | None = None  # When it last did.
    first_attempt: int | None = None  # Of its present worker, where the backend can tell.
    findings: tuple[Finding, ...] = ()
    vacant: bool = False  # It is paused for lack of a worker.


@dataclass(frozen=True)
class Ended:
    """The launch is over, and the backend will not start it again."""

    cause: Cause
    output: str = ""  # The end of what the launch printed outside any attempt.
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Absent:
    """The backend answered, and has never heard of this launch."""

    asked: float = 0.0  # When. A request may have arrived while a slow answer was on its way.


@dataclass(frozen=True)
class Unreachable:
    """The backend did not answer, so nothing is known about the launch."""

    reason: str
    needs_login: bool = False
    heard: float | None = None  # When the backend last answered, if that is known.


Observation = Pending | Running | Ended | Absent | Unreachable
