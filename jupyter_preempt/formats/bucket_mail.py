"""The small files through which the client and a machine talk, when they share only a bucket.

Each has one writer, and says all that there is to say, so it can be written and read again.
"""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from .json_files import FORMAT, parse_json

ORDERS = "orders.json"
DRILL = "drill.json"
CELL = "cell.json"

# Why a machine has ended a launch, besides the reasons of `runner.pod.folder`.
KEY_EXPIRES = "its key for the bucket is about to expire"
UNUSED = "it has done no work that could be saved for too long"


def reports_of(tag: str) -> str:
    """The folder of the `MachineReport`s of a launch. Their names sort by age."""
    return f"machines/{tag}"


@dataclass(frozen=True)
class Terms:
    """What is fixed at a launch: the prices, and the limits that its machines keep by themselves."""

    max_unused: float
    prices: dict[str, float] = field(default_factory=dict)  # All nodes' for an hour, by place.
    on_demand: dict[str, float] = field(default_factory=dict)
    max_cost: float | None = None
    spent: float = 0.0  # Until `began`.
    began: float = 0.0
    controller_price: float = 0.0
    leave_at: float | None = None  # In time to save with a key that still works.
    expires: float | None = None
    notices: dict[str, float] = field(default_factory=dict)  # Their seconds, by the cloud.
    notice_url: str | None = None
    allowed_keys: list[str] = field(default_factory=list)  # As `key_files.owner_of` names them.
    aws_profile: str | None = None  # Empty for no role. With None, any.


def price_at(prices: dict[str, float], place: str) -> float:
    """The price in a zone. For one that is not listed, the highest of those nearest to it."""
    parts = place.split("/")
    for depth in range(len(parts), 0, -1):
        if near := [p for name, p in prices.items() if name.split("/")[:depth] == parts[:depth]]:
            return max(near)
    return max(prices.values(), default=0.0)


@dataclass(frozen=True)
class Orders:
    """`orders.json`: which launch may run, and whether it is to stop."""

    launch: str
    stop: bool | None = None  # With True, at once.


@dataclass(frozen=True)
class Drill:
    """`drill.json`: the last eviction that the user has asked for."""

    attempt: int
    notice: bool
    drilled: list[int]


@dataclass(frozen=True)
class SentCell:
    """`cell.json`: the last cell from `preempt exec`. One with no `request` is withdrawn."""

    name: str
    attempt: int
    request: str
    count: int = 0  # It rises for as long as the client waits.


def reply_to(cell: str) -> str:
    """Where the machine puts the reply to the `SentCell` of this name."""
    return f"replies/{cell}.json"


@dataclass(frozen=True)
class MachineReport:
    """A machine's sign of life. It is also its bill."""

    place: str  # `cloud/region/zone`.
    since: float
    until: float
    doing: str = ""  # Before its first attempt.
    first_attempt: int | None = None
    unsent: int = 0  # Bytes of a checkpoint.
    rate: float | None = None
    trouble: str = ""  # Why it cannot store a checkpoint.
    had_notice: bool = False
    over: str | None = None  # Why it has left. The bucket then has all that it made.


def as_text(message: Any) -> str:
    """One of these messages, as it is stored."""
    return json.dumps({"format": FORMAT, **dataclasses.asdict(message)})


def fields_of(kind: Any, text: str) -> dict[str, Any]:
    """The fields of a stored message that this release knows."""
    stored = parse_json(text.encode(), "A message in the bucket")
    return {name: value for name, value in stored.items() if name in kind.__dataclass_fields__}
