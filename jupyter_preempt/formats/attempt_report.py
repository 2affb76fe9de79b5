"""What the events of a run say about its attempts."""

from __future__ import annotations

import bisect
import contextlib
import signal
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import events
from .event_log import E, Event, events_of_kind, read_events
from .exits import EVICTED, KILLED
from .resume_outcomes import LOST
from .run_layout import RunLayout


class Stall(NamedTuple):
    """A job that has taken no step since the time `since`."""

    step: int
    since: float
    usual: float | None  # The longest that a step had taken, to about a second.
    stack: list[str]  # Innermost first.


class IdleGpu(NamedTuple):
    """A GPU that has been idle since the time `since`, and what the job used meanwhile."""

    since: float
    usage: dict[str, float]


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    return {name: n for name, n in values.items() if type(n) in (int, float) and 0 <= n < 1e18}


_SENT = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP, -signal.SIGINT)


@dataclass
class AttemptReport:
    """What one attempt has reported so far. Times are seconds since the epoch."""

    number: int
    launch: str | None = None
    host: str | None = None
    pid: int | None = None
    worker: str | None = None  # The scheduler's name for it, such as Slurm's JOB.STEP.
    started: float | None = None
    last_seen: float | None = None
    paused: float = 0.0
    is_command: bool = False
    resumed_at: int | None = None  # The step at which the job's own code began to run.
    running_since: float | None = None
    rate: float | None = None  # Steps a second.
    logged_before: int = 0
    displayed_before: int = 0
    steered_before: int = 0
    steered: list[tuple[float, events.Steered]] = field(default_factory=list)  # With their times.
    undid_a_cell: bool = False
    step: int | None = None
    total: int | None = None
    saving: tuple[int, int] | None = None  # The step and size of a checkpoint being written.
    saved_step: int | None = None
    saved_bytes: int = 0
    stop: float | None = None  # When its last checkpoint was taken, if inside a long call.
    has_stopped: bool = False  # Whether it has any such checkpoint, which is progress with no step.
    call: events.LongCall | None = None
    cannot_save: bool = False  # Its last try has failed.
    changed_bytes: int = 0
    longest_save: float = 0.0  # Seconds.
    saved_at: dict[int | None, float] = field(default_factory=dict)  # By step.
    warnings: list[str] = field(default_factory=list)
    peaks: dict[str, float] = field(default_factory=dict)
    stall: Stall | None = None
    diverged: events.Diverged | None = None
    idle_gpu: IdleGpu | None = None
    checked: events.ResumeChecked | None = None
    error: str | None = None
    raised: events.Errored | None = None  # The event that `error` is from.
    exit: str | None = None  # None while it runs, and if it was killed along with its monitor.
    code: int | None = None
    _offset: int = 0
    _progress: list[tuple[int, float]] = field(default_factory=list)  # Steps, and running times.

    @property
    def has_crashed(self) -> bool:
        """Whether its process has died of a signal that no scheduler sends, such as SIGSEGV."""
        return self.exit == KILLED and (self.code or 0) < 0 and self.code not in _SENT

    @property
    def running(self) -> bool:
        return self.resumed_at is not None or self.is_command

    @property
    def seconds(self) -> float:
        return (
            self.last_seen - self.started - self.paused if self.last_seen and self.started else 0.0
        )

    def update(self, layout: RunLayout) -> AttemptReport:
        """Read what has been reported since the last call."""
        logged, self._offset = read_events(layout.events(self.number), self._offset)
        for moment, event in logged:
            self.last_seen = moment
            self._note_progress(event, moment)
            self._note_saving(event, moment)
            self._note_trouble(event, moment)
        with contextlib.suppress(OSError, struct.error):
            (step,) = struct.unpack("q", layout.step_counter(self.number).read_bytes())
            self.step = max(step, self.step or 0) if step >= 0 else self.step
        return self

    def _note_progress(self, event: Event | None, moment: float) -> None:
        if isinstance(event, events.Start):
            self.started, self.launch = moment, event.launch
            self.host, self.pid, self.worker = event.host, event.pid, event.worker
        elif isinstance(event, events.ProcessStarted):
            self.is_command = event.command
        elif isinstance(event, events.Running):
            self.resumed_at = self.step = event.step
            self.running_since = moment
            self.logged_before, self.displayed_before = event.logged, event.displayed
            self.steered_before = event.steered
        elif isinstance(event, events.Steered):
            self.steered.append((moment, event))
        elif isinstance(event, events.SteeringUndone):
            self.undid_a_cell = True
        elif isinstance(event, events.Progress):
            self.step = event.step
            self.total = event.total or self.total
            self.rate = self._rate_until(moment)
        elif isinstance(event, events.ResumeChecked):
            self.checked = event
        elif isinstance(event, events.LongCall):
            self.call = event if event.work else None
        elif isinstance(event, events.Paused):
            self.paused += event.seconds
        elif isinstance(event, events.PeakUsage):
            self.peaks = _numbers(event.values)
        elif isinstance(event, events.Exit):
            self.exit, self.code = event.reason, event.code
            self.saving = None

    def _rate_until(self, moment: float) -> float | None:
        """The rate since the warm-up, which is taken to be the first step and a tenth of the rest."""
        step, first, now = self.step or 0, self.resumed_at or 0, moment - self.paused
        if step <= first or self.running_since is None:
            return None
        self._progress.append((step, now))
        warm = bisect.bisect_left(self._progress, (first + (step - first) // 10, 0.0))
        del self._progress[: min(warm, len(self._progress) - 1)]
        earlier, since = self._progress[0]
        if step == earlier or now - since <= 1:
            earlier, since = first, self.running_since
        return (step - earlier) / (now - since) if now - since > 1 else None

    def _note_saving(self, event: Event | None, moment: float) -> None:
        if isinstance(event, events.Saving):
            self.saving = event.step, event.bytes
        elif isinstance(event, events.Saved):
            self.saving, self.cannot_save = None, False
            self.saved_step, self.saved_bytes = event.step, event.bytes
            self.stop, self.has_stopped = event.stop, self.has_stopped or event.stop is not None
            self.changed_bytes = event.changed or event.bytes
            # Only an attempt's first checkpoint has to write what never changes.
            earlier = self.longest_save if len(self.saved_at) > 1 else 0
            self.longest_save = max(earlier, event.seconds)
            self.saved_at[event.step] = moment - event.seconds
        elif isinstance(event, events.NotSaved):
            self.saving, self.cannot_save = None, True

    def _note_trouble(self, event: Event | None, moment: float) -> None:
        is_a_stop = isinstance(event, events.Saved) and event.stop
        if isinstance(event, events.Stalled):
            if self.stop and self.call and not self.call.obstacle:
                return  # A long call takes no steps, but its checkpoints show that it goes on.
            stack = event.stack.splitlines()[:100]
            self.stall = Stall(event.step, moment - event.seconds, event.usual, stack)
        elif isinstance(event, events.Unstalled) or is_a_stop:
            self.stall = None
        elif isinstance(event, events.Diverged) and event.name:
            self.diverged = event
        elif isinstance(event, events.FiniteAgain):
            self.diverged = None
        elif isinstance(event, events.GpuIdle):
            idle = IdleGpu(moment - event.seconds, _numbers(event.values))
            self.idle_gpu = idle if event.idle else None
        elif isinstance(event, events.Warned) and event.text:
            self.warnings.append(event.text)
        elif isinstance(event, events.Errored):
            self.raised = event
            self.error = f"{event.message} ({event.place})" if event.place else event.message


def events_of_run(layout: RunLayout, kind: type[E]) -> list[E]:
    """The events of one kind from all of a run's attempts, oldest first."""
    return [e for n in layout.attempt_numbers() for e in events_of_kind(layout.events(n), kind)]


def read_attempts(layout: RunLayout) -> list[AttemptReport]:
    """A report for each of a run's attempts, oldest first."""
    return [AttemptReport(number).update(layout) for number in layout.attempt_numbers()]


def lost_state(attempts: Sequence[AttemptReport]) -> str | None:
    """The message for a job that is proven to have lost state in a resume, or None."""
    for attempt in attempts:
        if attempt.checked and attempt.checked.outcome == LOST:
            return (
                f"The job has run to its end, but attempt {attempt.number} lost state as it resumed: "
                f"{attempt.checked.detail}. Its results may differ from those of an uninterrupted "
                "run. They can still be pulled."
            )
    return None


def earlier_attempts(layout: RunLayout, before: int) -> tuple[float, int]:
    """For the attempts before this one: their running time in seconds, and how many were evicted."""
    earlier = [attempt for attempt in read_attempts(layout) if attempt.number < before]
    evictions = sum(attempt.exit in (None, EVICTED, KILLED) for attempt in earlier)
    return sum(attempt.seconds for attempt in earlier), evictions
