"""Decides when a cell's long call is to be held for a checkpoint, and takes that checkpoint."""

from __future__ import annotations

import functools
import math
import os
import signal
import sys
import threading
import time
from types import CodeType, FrameType
from typing import Any

from ...formats.attempt_report import events_of_run
from ...formats.checkpoint_details import INSIDE, STOP, StopDetails
from ...formats.checkpoints import Checkpoint
from ...formats.events import LongCall, TurnSample
from ...formats.run_variables import LONG_CALLS, RESTART
from ..background.ownership import is_the_jobs_frame
from ..cell.cell_attempt import CellAttempt
from ..cell.snapshot import Stop
from ..checkpointing.attempt import CheckpointContent
from ..flow import frames, plain_frames
from ..interpreter import continuations, frame_memory
from ..interpreter.bytecode import bytecode_of
from ..rewrite import edits, statement_points, syntax
from ..rewrite.sources import SOURCES
from ..state import library_globals
from ..state.registry import UnsaveableError
from ..system import machine
from ..verification.glimpses import Number
from ..verification.pace import Budget
from . import call_stack, next_turn
from .next_turn import NextTurn
from .watch import Watch

_GLANCE = 0.15
_GLANCE_AT_STEPS = 0.6  # Each glance takes the interpreter's lock from the job for a moment.
# Seconds for which a call has to run to count as long: by itself, and as a part of a loop's step.
_LONG, _LONG_FOR_A_STEP = 0.75, 5.0
_SHORTEST_GAP = 1.0  # With `--every N`, which has no steps to go by in a long call.
_WORTH_TELLING = 2.0  # Seconds in one statement, from which the status names its call.
_OVERDUE = 10.0  # Seconds for which a checkpoint is wanted in vain, before the status says why.
_TO_TURN, _TO_TURN_AGAIN = 2.0, 20.0  # Seconds for which a loop's next turn is waited for.
_NO_CALL = LongCall(None, None, None)


def install(cell: CellAttempt) -> None:
    """Begin to watch the calling thread for long calls."""
    if not cell.rank:
        stops = Stops(cell)
        threading.Thread(target=stops.keep_watch, name="preempt", daemon=True).start()


class Stops:
    """A *stop* is a checkpoint at a place in plain code. The job's step stays as it is."""

    def __init__(self, cell: CellAttempt) -> None:
        self._cell = cell
        self._watch = Watch(self)
        cell.end_tracing = self._watch.end_tracing
        cell.after_training = self._stop_for_a_base
        cell.after_arriving = self._arrive
        self._never = self._obstacle = self._why_never()
        cell.can_stop = self._never is None
        # The id of the rewritten frame, and its line. None for the one that a resume has come into.
        self._statement: tuple[int, int] | None = 0, 0
        self._unwanted_at = time.monotonic()  # When no checkpoint was last wanted.
        self._stepped = time.monotonic()  # When the step was last seen to have changed.
        self._saved = 0, 0.0  # The count of checkpoints, and the same for that.
        self._stall = 0.0
        self._step_of_the_resume = -1
        self._told = _NO_CALL
        self._left_out: set[plain_frames.Variable] = set()
        self._budget = Budget()
        self._no_bases: set[CodeType] = set()  # Whose loops have given none.

    def _why_never(self) -> str | None:
        if not frame_memory.is_known(sys._getframe()):
            return "that takes CPython 3.11 to 3.14"
        if os.environ.get(LONG_CALLS) == RESTART:
            return f"{LONG_CALLS} is set to {RESTART}"
        if self._cell.coordinator:
            return "the job has several ranks"
        return None

    def keep_watch(self) -> None:
        """In a thread: look at the main thread until the process ends."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are the job's.
        longest = (self._cell.settings.every_seconds or math.inf) / 8
        step, is_stepping = -1, False
        while True:
            time.sleep(min(longest, _GLANCE_AT_STEPS if is_stepping and step else _GLANCE))
            is_stepping, step = self._cell.step != step, self._cell.step
            self._watch.look(is_stepping)
            if is_stepping:
                self._stepped = time.monotonic()
                self._cell.is_in_a_saved_call &= step == self._step_of_the_resume
                self._tell(_NO_CALL)

    def _is_the_jobs_turn(self) -> bool:
        """Whether the job's own code runs, with nothing else in charge of its checkpoints."""
        cell = self._cell
        return cell.is_running and not (
            cell.is_saving
            or cell.arriving
            or cell.waiting
            or cell.explicit_loops
            or cell.awaits_explicit_loop
            or cell.setting_up
            or cell.rehearsal
            or cell.trainings.awaited
            or cell.trainings.is_inside_one_that_resumes
        )

    def frames_to_watch(self, innermost: FrameType) -> list[FrameType]:
        """The innermost rewritten frame and those under it, as far as a checkpoint could reach."""
        stack = list(self._cell.stack)
        if not (stack and self._is_the_jobs_turn()):
            return []
        top, found = stack[-1], []
        frame: FrameType | None = innermost
        while frame and frame.f_back:
            found.append(frame)
            if _runs_the_body_of(top, frame):
                found.reverse()
                return found[
                    : next((n for n, f in enumerate(found) if call_stack.is_in_the_way(f)), None)
                ]
            frame = frame.f_back
        return []

    def age_wanted(self) -> float | None:
        """How many seconds old a frame has to be for a stop. None if no checkpoint is wanted."""
        cell, now = self._cell, time.monotonic()
        if cell.saves != self._saved[0]:
            self._saved = cell.saves, now
        long = _LONG_FOR_A_STEP if cell.in_tracked_loop else _LONG
        long = min(long, (cell.settings.every_seconds or math.inf) / 2)
        if not (cell.can_stop and self._is_the_jobs_turn()) or now - self._stepped < long:
            return None
        gap = max(_SHORTEST_GAP, 100 * self._stall)
        is_overdue = bool(cell.settings.every_steps) and now - self._saved[1] >= gap
        # What cannot be saved should be known long before an eviction.
        is_first = cell.saved_step < 0 and not cell.saves
        return long if cell.step >= cell.alarm or is_first or is_overdue else None

    def _stop_for_a_base(self) -> None:
        """After a library's training: if a loop in plain code has run it, save where that turns.

        A checkpoint inside the next training builds on that, so a resume need not repeat this one.
        """
        cell = self._cell
        last = cell.writer.writing or cell.writer.last
        is_built_on = last is not None and INSIDE in last.details
        if not (cell.can_stop and (is_built_on or cell.trainings.wants_a_base)):
            return
        for frame in reversed(self.frames_to_watch(sys._getframe())[1:]):
            code, offset = continuations.place_of(frame)
            if bytecode_of(code).is_in_a_loop(offset) and code not in self._no_bases:
                self._watch.follow(frame, self._take_a_base, _TO_TURN_AGAIN)
                return

    def _take_a_base(self, frame: FrameType) -> bool:
        if not self.stop_in(frame, is_followed=False):
            self._no_bases.add(continuations.place_of(frame)[0])
        return True

    def stop_in(self, frame: FrameType, is_followed: bool = True) -> bool:
        """In the main thread: take a checkpoint where this frame stands. False if that fails."""
        cell, chain = self._cell, self.frames_to_watch(frame)
        if os.getpid() != cell.pid or chain[-1:] != [frame]:
            return False
        top, began, saves = cell.stack[-1], time.monotonic(), cell.saves
        try:
            saved, stopped = call_stack.saved(chain, frames.arrive)
        except UnsaveableError as error:
            self._obstacle = str(error)
            return False
        point = statement_points.point_at(top.outline, _line_of(chain))
        packages = set().union(*(library_globals.packages_used_by(f.f_globals) for f in chain[1:]))
        stop = Stop(saved, library_globals.LibraryGlobals(packages))
        details: StopDetails = {
            "python": plain_frames.PYTHON,
            "version": sys.version.split()[0],
            "time": time.time(),
            "is_in_a_call": len(chain) > 1,
            "functions": _own_functions(chain[1:]),
        }
        stopped.left_out = self._left_out
        at, top.at, plain_frames.stopped = top.at, point.key, stopped
        try:
            cell.save_a_stop(point.place, functools.partial(self._snapshot, stop, details))
        finally:
            top.at, plain_frames.stopped = at, None
        if cell.saves == saves:
            self._obstacle, cell.is_in_a_saved_call = cell.obstacle, False
            return False
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            cell.catch_notice()
        self._obstacle, self._stall = None, time.monotonic() - began
        self._statement = id(top), chain[0].f_lineno
        self._unwanted_at, cell.is_in_a_saved_call = time.monotonic(), len(chain) > 1
        if is_followed and not self._budget.wait():
            record = functools.partial(self._record_turn, details["time"], time.monotonic())
            self._watch.follow(frame, NextTurn(frame, record).is_over, _TO_TURN)
            self._budget.spend(_TO_TURN / 2)  # Tracing is taken to double the time.
        return True

    def _snapshot(self, stop: Stop, stop_details: StopDetails) -> CheckpointContent:
        packs, details = self._cell.take_snapshot(stop)
        details[STOP] = stop_details
        return packs, details

    def _record_turn(self, stop: float, since: float, numbers: dict[str, Number]) -> None:
        self._budget.spend((time.monotonic() - since - _TO_TURN) / 2)
        self._cell.events.emit(TurnSample(stop, numbers))

    def _arrive(self, checkpoint: Checkpoint) -> None:
        """After a resume. The call that it has come into counts as one that can be saved."""
        if STOP in checkpoint.details:
            self._statement, self._step_of_the_resume = None, self._cell.step
            self._cell.is_in_a_saved_call = checkpoint.details[STOP].get("is_in_a_call", False)
        self._follow_again(checkpoint)

    def _follow_again(self, checkpoint: Checkpoint) -> None:
        """After a resume from a stop: compare the loop's next turn with its first run, if any."""
        cell, stop = self._cell, checkpoint.details.get(STOP)
        is_as_it_was = not (cell.edited or cell.refit or cell.trainings.awaited)
        samples = events_of_run(cell.layout, TurnSample) if stop and is_as_it_was else []
        first = next((one.values for one in samples if stop and one.stop == stop["time"]), None)
        if first is None or machine.changes(checkpoint.details["machine"]):
            return
        frame: Any = sys._getframe()
        while not continuations.is_in_its_prologue(frame):
            frame = frame.f_back
        name = frame.f_code.co_name

        def compare(again: dict[str, Number]) -> None:
            if verdict := next_turn.verdict(name, first, again):
                cell.verifier.say(verdict)

        self._watch.follow(frame, NextTurn(frame, compare).is_over, _TO_TURN_AGAIN)

    def note(self, frames: list[FrameType], seconds: float) -> None:
        """Report the call that the job has been in for a while, and what keeps it from being saved."""
        stack, now, told = list(self._cell.stack), time.monotonic(), _NO_CALL
        if not stack:
            return
        statement = id(stack[-1]), frames[0].f_lineno
        if self._statement not in (statement, None):
            self._obstacle, self._cell.is_in_a_saved_call = self._never, False
        self._statement = statement
        if self._watch.age is None:
            self._unwanted_at = now
        elif min(now - self._unwanted_at, seconds) > _OVERDUE and not self._obstacle:
            self._obstacle = (
                "it stays in compiled code or in a wait, where no loop of Python's turns"
            )
            self._cell.is_in_a_saved_call = False
        if min(seconds, now - self._stepped) >= _WORTH_TELLING:
            point = statement_points.point_at(stack[-1].outline, frames[0].f_lineno or 0)
            running = {frame.f_code.co_name for frame in frames[1:]}
            work = statement_points.work_in(point.node, running)
            told = LongCall(work, point.place, self._obstacle) if work else told
        self._tell(told)

    def _tell(self, call: LongCall) -> None:
        if call != self._told:
            self._told = call
            self._cell.events.emit(call)


def _runs_the_body_of(top: frames.Frame, frame: FrameType) -> bool:
    code, source = frame.f_code, top.outline.source
    if code.co_filename != source.label:
        return False
    if source.path:
        return code.co_varnames[:1] == (syntax.FRAME,) and code.co_name == source.name
    return code.co_name == "<module>" and frame.f_globals is top.namespace


def _line_of(chain: list[FrameType]) -> int:
    """The rewritten frame's line. If it stands between two statements, that of the one behind it."""
    code, offset = continuations.place_of(chain[0])
    behind = bytecode_of(code).at(offset - 1)
    return (behind.falls_through and len(chain) == 1 and behind.line) or chain[0].f_lineno


def _own_functions(chain: list[FrameType]) -> dict[str, int]:
    codes = (continuations.place_of(frame)[0] for frame in chain if is_the_jobs_frame(frame))
    return {source.path: edits.digest(source.node()) for source in map(SOURCES.of, codes) if source}
