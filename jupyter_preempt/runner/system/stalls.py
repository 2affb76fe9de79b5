"""Notices when a job takes no step for far longer than usual, and finds out where it stands."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import signal
from collections.abc import Iterable
from pathlib import Path

from ...formats.event_log import EventLog
from ...formats.events import Stalled, Unstalled
from .own_code import is_runner_code

# A process that has no handler for it ignores it.
_ASK = signal.SIGURG
_TIMES_USUAL = 10
_SOONEST, _USUALLY, _FIRST_STEP = 8.0, 60.0, 600.0
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_GENERATED = ("<job>", "<string>")
_DEPTH = 12


def offer_stack(folder: Path, rank: int) -> None:
    """In the job's process: write the stack to a file on a signal, even from inside C code."""
    with contextlib.suppress(OSError):
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        descriptor = os.open(folder / f"stack-{rank}-{os.getpid()}", flags, 0o666)
        # Other threads run on meanwhile, so their frames cannot be read safely.
        faulthandler.register(_ASK, descriptor, all_threads=False)


class Stalls:
    """In the attempt monitor: reports a stall, with the job's stacks. Times count from its start."""

    def __init__(self, folder: Path, events: EventLog) -> None:
        self._folder = folder
        self._events = events
        self._step = -1
        self._since = self._longest = 0.0
        self._stepped = self._reported = False
        self._asked: dict[Path, int] | None = None

    def look(self, step: int, now: float, family: Iterable[int]) -> None:
        """Note the current step. Call about once a second, with the ids of the job's processes."""
        if step != self._step:
            if self._step >= 0:
                self._longest = max(self._longest, now - self._since)
                self._stepped = True
            if self._reported:
                self._events.emit(Unstalled())
            self._step, self._since = step, now
            self._reported = False
            self._asked = None
        elif self._reported or now - self._since < self._patience():
            return
        elif self._asked is None:
            self._asked = ask_for_stacks(self._folder, set(family))
        else:
            self._reported = True
            usual = self._longest if self._stepped else None
            stack = "\n".join(stacks(self._asked))
            self._events.emit(
                Stalled(step=step, seconds=now - self._since, usual=usual, stack=stack)
            )

    def _patience(self) -> float:
        if not self._stepped:
            return _FIRST_STEP
        return max(_TIMES_USUAL * self._longest, _SOONEST, min(_USUALLY, self._since))


def ask_for_stacks(folder: Path, family: set[int]) -> dict[Path, int]:
    """Signal an attempt's processes for their stacks. Returns each one's file, and its size before."""
    asked = {}
    for path in sorted(folder.glob("stack-*-*")):
        with contextlib.suppress(OSError, ValueError):
            if (pid := int(path.name.rpartition("-")[2])) in family:
                asked[path] = path.stat().st_size
                os.kill(pid, _ASK)
    return asked


def stacks(asked: dict[Path, int]) -> Iterable[str]:
    """The lines of the stacks that have been written since they were asked for, innermost first."""
    for path, offset in asked.items():
        with contextlib.suppress(OSError):
            frames = _FRAME.findall(path.read_bytes()[offset:].decode(errors="replace"))
            rank = f"Rank {path.name.split('-')[1]}: " if len(asked) > 1 else ""
            shown = [
                frame
                for frame in frames
                if not (is_runner_code(frame[0]) or frame[0] in _GENERATED)
            ]
            # The innermost are often a library's, and the outermost the user's.
            shown[_DEPTH // 2 : -_DEPTH // 2] = []
            for file, line, function in shown:
                yield f"{rank}{file.strip('<>')}, line {line}, in {function}"
