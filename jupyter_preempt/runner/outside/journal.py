"""In the tracer: notes each change outside the working folder before it is made.

Each method is called with a system call about to be carried out, and may return a function to call
with that call's result.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Optional

from ..system import proc
from .segment_writer import MOST_KEPT, Noted, SegmentWriter
from .segments import ABSENT, ANY_SIZE, FOLDER, SPECIAL, Slot, State, Status, state_of

Then = Optional[Callable[[int], None]]

KILLED = -(1 << 20)  # In place of the result of a call in which its thread has died.
_SECOND = 1_000_000_000
_SLOWEST_DISK = 50  # Nanoseconds for a byte.
_LATEST_WRITE_BACK = 60 * _SECOND


class _Allowance:
    """Limits some work to a share of the time. On NFS, a `stat` first sends all that was written."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._spent = 0.0

    @property
    def is_left(self) -> bool:
        return self._spent < 0.5 + (time.monotonic() - self._began) / 10

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._spent += time.monotonic() - began


class Journal:
    """Notes enough of each path to put it back as it was at the last mark."""

    def __init__(self, segment: Path, warn: Callable[[str, str], object]) -> None:
        """`warn` gets the kind of a warning, of which it shows only a few, and its text."""
        self._segment = SegmentWriter(segment)
        self._warn = warn
        self._noted: dict[str, Noted] = {}
        self._mapped: dict[str, tuple[int, State]] = {}  # By whom, and how it was then.
        self._looks, self._syncs = _Allowance(), _Allowance()

    def needs_the_offset(self, path: str) -> bool:
        """Whether `write` does anything with the offset, which takes time to find out."""
        noted = self._noted.get(path)
        return not noted or not noted.is_covered or bool(noted.slot.only_appended)

    def write(self, path: str, offset: int | None, size: int) -> Then:
        """Bytes are written at an offset, or with None are appended."""
        if not (noted := self._note(path, may_hurry=True)):
            return None
        if offset is not None:
            self._keep(noted, lambda: self._segment.keep_blocks(noted, offset, offset + size))
        return self._begin(noted, size, appends=offset is None, may_hurry=True)

    def cut(self, path: str, size: int) -> Then:
        """A file is given another size."""
        if not (noted := self._note(path)):
            return None
        if size:
            self._keep(noted, lambda: self._segment.keep_blocks(noted, size, ANY_SIZE))
        else:
            self._keep(noted, lambda: self._segment.keep_whole(noted))
        return self._begin(noted)

    def touch(self, path: str) -> Then:
        """A path is created, or gets another mode or time."""
        noted = self._note(path)
        return self._begin(noted, appends=True) if noted else None

    def remove(self, path: str) -> Then:
        """A path is removed, or something else takes its name."""
        if path in self._noted and state_of(path) == FOLDER:
            self._settle(self._noted.pop(path))  # It has to be back before what was in it.
        if not (noted := self._note(path)):
            return None
        is_the_last_name = noted.before.size > 0 and not noted.is_covered and _names_of(path) == 1
        unchanging = Path(path) if is_the_last_name and path not in self._mapped else None
        self._keep(noted, lambda: self._segment.keep_whole(noted, unchanging))
        return self._begin(noted)

    def move(self, old: str, new: str) -> Then:
        """A path is renamed."""
        source, state = self._noted.get(old), state_of(old)
        if state != FOLDER and source and source.is_covered:  # As with a temporary file.
            return all_of([self.remove(old), self.remove(new)])
        replaced = self.remove(new)
        target, segment = self._noted.get(new), self._segment
        names = self._noted_under(old, new) if state == FOLDER else {old, new} & self._noted.keys()
        for path in names - {new}:
            self._settle(self._noted[path])
        moved = segment.note(old, state, moved_to=new)
        segment.set_slot(moved, Slot(Status.LEFT, *state))

        def then(result: int) -> None:
            if replaced:
                replaced(result)
            if result < 0 and os.path.lexists(old):
                segment.set_slot(moved, Slot())
                return
            if target and target.slot.status == Status.LEFT:
                segment.set_slot(target, Slot(Status.LEFT, *ABSENT))  # Once the move is undone.
            for path in names:  # Both names begin anew.
                self._noted.pop(path, None)
            for path in [p for p in self._mapped if f"{p}/".startswith(f"{old}/")]:
                self.map(new + path[len(old) :], self._mapped.pop(path)[0])

        return then

    def _noted_under(self, *folders: str) -> set[str]:
        starts = tuple(f"{folder}/" for folder in folders)
        return {path for path in self._noted if f"{path}/".startswith(starts)}

    def is_mapped(self, path: str) -> bool:
        """Whether the job has mapped a file, and may still have it so."""
        return path in self._mapped

    def map(self, path: str, pid: int, unchanged_copy: Path | None = None) -> None:
        """A file is mapped into a process's memory, through which it is changed unseen."""
        if noted := self._note(path):
            self._mapped[path] = pid, self._mapped.get(path, (0, state_of(path)))[1]
            self._segment.keep_whole(noted, unchanged_copy)
            self._segment.add(noted, is_mapped=True)
            if noted.slot.status in (Status.LEFT, Status.CHANGING):
                self._segment.add(noted, is_written=True)
            if noted.slot.status != Status.SHARED:
                self._segment.set_slot(noted, Slot(Status.MAPPED, only_appended=False))

    def mark(self, segment: Path) -> None:
        """End the segment, and go on in another."""
        ended, noted = self._segment, self._noted
        self.close()
        self._segment, self._noted = SegmentWriter(segment), {}
        for path, (pid, first) in list(self._mapped.items()):
            inodes = {inode for member in proc.family(pid) for inode in proc.mapped_inodes(member)}
            if not os.path.exists(path) or os.stat(path).st_ino not in inodes:
                del self._mapped[path]
                continue
            # Programs often map for writing what they only read. The first write changes its time.
            is_unchanged = state_of(path) == first and path in noted
            self.map(path, pid, ended.folder / str(noted[path].number) if is_unchanged else None)
            if self._noted[path].is_lost and not is_unchanged:
                self._warn_of_size(path)

    def close(self) -> None:
        """Note how the job has left each path."""
        for noted in self._noted.values():
            self._settle(noted)
        self._segment.close()

    def _note(self, path: str, may_hurry: bool = False) -> Noted | None:
        """The entry of a path that is about to change. None if that change cannot be undone."""
        noted = self._noted.get(path)
        if noted and noted.slot.status != Status.UNTOUCHED:
            if not noted.calls and (self._looks.is_left or not may_hurry):
                self._check(noted, self._look(path))
            return None if noted.slot.status == Status.SHARED else noted
        now = state_of(path)
        if now != SPECIAL and not (noted and noted.before == now):
            noted = self._noted[path] = self._segment.note(path, now)
        return None if now == SPECIAL else noted

    def _look(self, path: str) -> State:
        with self._looks.spending():
            return state_of(path)

    def _check(self, noted: Noted, now: State) -> bool:
        if not noted.slot.allows(now) and noted.slot.status != Status.SHARED:
            self._segment.set_slot(noted, noted.slot._replace(status=Status.SHARED))
            self._warn(
                "shared",
                f"Something else also writes to {noted.path}, so a resume cannot take back what this "
                "job has written there since its last checkpoint. Give the job a file of its own.",
            )
        return noted.slot.status != Status.SHARED

    def _keep(self, noted: Noted, keep: Callable[[], None]) -> None:
        was_lost = noted.is_lost
        try:
            keep()
        except PermissionError:  # The job may remove a file that it cannot read.
            self._segment.give_up(noted)
        if noted.is_lost and not was_lost:
            self._warn_of_size(noted.path)

    def _warn_of_size(self, path: str) -> None:
        self._warn(
            "large",
            f"A resume cannot undo the job's changes to {path}. At most {MOST_KEPT >> 30} GB of what "
            "the job replaces between two checkpoints is kept, if its own disk has room. That is "
            "harmless if the job only ever writes the file anew.",
        )

    def _begin(
        self, noted: Noted, size: int = 0, appends: bool = False, may_hurry: bool = False
    ) -> Then:
        """Write what the call can leave at most, in case the tracer is killed before its end."""
        earlier = noted.slot
        if earlier.status == Status.MAPPED:
            return None
        hurries = may_hurry and not self._looks.is_left
        only_appended = earlier.only_appended and appends
        noted.appended += size
        largest = max(noted.before.size, 0) + noted.appended if only_appended and size else ANY_SIZE
        latest = (
            time.time_ns() + (_LATEST_WRITE_BACK if hurries else _SECOND) + size * _SLOWEST_DISK
        )
        self._segment.set_slot(noted, Slot(Status.CHANGING, largest, latest, only_appended))
        if earlier.status == Status.UNTOUCHED and noted.before.size >= 0 and self._syncs.is_left:
            with self._syncs.spending():
                self._segment.sync()
        if hurries:
            return None
        noted.calls += 1
        return functools.partial(self._end, noted, earlier, size)

    def _end(self, noted: Noted, earlier: Slot, size: int, result: int) -> None:
        noted.calls -= 1
        if size and result != KILLED:
            noted.appended -= size - max(result, 0)
        is_current = self._noted.get(noted.path) is noted and noted.slot.status == Status.CHANGING
        if noted.calls or not is_current:
            return
        has_failed = KILLED < result < 0 and earlier.status == Status.UNTOUCHED
        if has_failed and (not size or self._look(noted.path) == noted.before):
            self._segment.set_slot(noted, earlier)
            return
        self._segment.set_slot(noted, noted.slot._replace(time=ANY_SIZE))  # However long it took.
        self._settle(noted)

    def _settle(self, noted: Noted) -> None:
        if noted.slot.status in (Status.CHANGING, Status.MAPPED):
            now = self._look(noted.path)
            if self._check(noted, now):
                self._segment.set_slot(noted, Slot(Status.LEFT, *now, noted.slot.only_appended))


def _names_of(path: str) -> int:
    return os.lstat(path).st_nlink


def all_of(steps: list[Then]) -> Then:
    """One function that passes a call's result to several."""

    def then(result: int) -> None:
        for step in filter(None, steps):
            step(result)

    return then
