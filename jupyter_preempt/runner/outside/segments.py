"""The undo journal on disk.

A checkpoint sets a *mark*. A *segment* is a folder with what one tracer has noted between two marks:

- `changes.jsonl`: a line for each path before the job first changes it, and for each rename;
- `slots`: for each of those, how the job has left the path, which is rewritten at every change;
- `blocks`, and a file named by a change's number: the content that the job has replaced.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
import struct
import zlib
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from ...formats.run_layout import RunLayout

CHANGES, SLOTS, BLOCKS = "changes.jsonl", "slots", "blocks"
BLOCK = 1 << 16
ANY_SIZE = 1 << 62
_SLOT = struct.Struct("<4q")

Mark = tuple[int, int]  # The attempt, and its count of marks.


class State(NamedTuple):
    """A file's size and time of change. A negative size stands for something else than a file."""

    size: int
    time: int = 0


ABSENT, FOLDER, SPECIAL = State(-1), State(-2), State(-3)
LINK_SIZE = -4


def state_of(path: str) -> State:
    """What is at a path now."""
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            return State(LINK_SIZE, zlib.crc32(os.fsencode(os.readlink(path))))
    except OSError:
        return ABSENT
    if stat.S_ISREG(status.st_mode):
        return State(status.st_size, status.st_mtime_ns)
    return FOLDER if stat.S_ISDIR(status.st_mode) else SPECIAL


class Status(IntEnum):
    """What is known of a path since the job first set out to change it."""

    UNTOUCHED = 0  # The job's calls have failed, or have been undone.
    LEFT = 1  # The slot has the state that the job has left.
    CHANGING = 2  # A call is under way. The slot has the largest size and latest time it can leave.
    MAPPED = 3  # The job can write to it through its memory at any time.
    SHARED = 4  # Something else has changed it between two of the job's changes.
    UNDOING = 5


class Slot(NamedTuple):
    """The proof that a path has nothing in it but what the job has put there."""

    status: int = Status.UNTOUCHED
    size: int = 0
    time: int = 0
    only_appended: int = True

    @property
    def state(self) -> State:
        return State(self.size, self.time)

    def allows(self, now: State) -> bool:
        """Whether the job's own changes account for this state."""
        if self.status == Status.CHANGING:
            return now.size < 0 or (now.size <= self.size and now.time <= self.time)
        return now == self.state if self.status == Status.LEFT else self.status != Status.SHARED


def write_slot(descriptor: int, number: int, slot: Slot) -> None:
    """Rewrite a change's slot in the open file `slots`."""
    os.pwrite(descriptor, _SLOT.pack(*slot), number * _SLOT.size)


@dataclass
class Change:
    """A path as it was before the job changed it, or else a rename from `path` to `moved_to`."""

    segment: Path
    number: int
    time: int
    path: str
    before: State = ABSENT
    mode: int = 0
    target: str = ""  # Of a link.
    moved_to: str = ""
    slot: Slot = field(default_factory=Slot)
    blocks: list[list[int]] = field(default_factory=list)  # Offset, size, and offset in `blocks`.
    is_lost: bool = False  # What the job has replaced was too large to keep.
    is_mapped: bool = False
    is_written: bool = False  # The job had changed it by a call before it mapped it.

    @property
    def copy(self) -> Path:
        """Where the whole file is kept, if it is. Its `blocks` are older than that."""
        return self.segment / str(self.number)

    def set_slot(self, slot: Slot) -> None:
        """Rewrite the slot of a segment that no tracer has open."""
        with open(self.segment / SLOTS, "r+b") as slots:
            write_slot(slots.fileno(), self.number, slot)


def folder_of(layout: RunLayout, mark: Mark, tracer: str) -> Path:
    """The segment in which a tracer notes what is changed after this mark."""
    return layout.undo / f"{mark[0]}-{mark[1]}-{tracer}"


def mark_of(segment: Path) -> Mark:
    """The mark at which a segment begins."""
    attempt, count, _ = segment.name.split("-")
    return int(attempt), int(count)


def all_in(layout: RunLayout) -> list[Path]:
    """A run's segments."""
    return list(layout.undo.glob("*-*-*"))


def read(segment: Path) -> list[Change]:
    """The changes that a segment's job has made and that are not undone, oldest first."""
    try:
        lines, slots = (segment / CHANGES).read_bytes().splitlines(), (segment / SLOTS).read_bytes()
    except FileNotFoundError:
        return []
    changes: dict[int, Change] = {}
    for line in lines:
        # A kill cuts off the last line, or comes before its slot. That change was then not made.
        with contextlib.suppress(ValueError, KeyError, struct.error):
            fields = json.loads(line)
            number = fields["number"]
            if "path" in fields:
                fields["before"] = State(*fields.get("before", ABSENT))
                slot = Slot(*_SLOT.unpack_from(slots, number * _SLOT.size))
                changes[number] = Change(segment, **fields, slot=slot)
            elif "block" in fields:
                changes[number].blocks.append(fields["block"])
            else:
                vars(changes[number]).update(fields)
    return [change for change in changes.values() if change.slot.status != Status.UNTOUCHED]
