"""What the events of a run say about its attempts."""

from __future__ import annotations

import contextlib
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .events import read_events
from .exits import EVICTED, KILLED
from .run_layout import RunLayout


class Stall(NamedTuple):
    step: int
    since: float
    usual: float | None  # The longest that a step had taken, to about a second.
    stack: list[str]  # Innermost first.


class Divergence(NamedTuple):
    name: str
    value: str
    step: int
    finite_at: int | None


class IdleGpu(NamedTuple):
    since: float
    usage: dict[str, float]


def _numbers(values: Any) -> dict[str, float]:
    pairs = values.items() if type(values) is dict else ()
    return {name: n for name, n in pairs if type(n) in (int, float) and 0 <= n < 1e18}


@dataclass
class AttemptReport:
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
    step: int | None = None
    total: int | None = None
    saving: tuple[int, int] | None = None  # The step and size of a checkpoint being written.
    saved_step: int | None = None
    saved_bytes: int = 0
    cannot_save: bool = False  # Its last try has failed.
    changed_bytes: int = 0
    longest_save: float = 0.0  # Seconds.
    saved_at: dict[int | None, float] = field(default_factory=dict)  # By step.
    warnings: list[str] = field(default_factory=list)
    peaks: dict[str, float] = field(default_factory=dict)
    stall: Stall | None = None
    diverged: Divergence | None = None
    idle_gpu: IdleGpu | None = None
    error: str | None = None
    exit: str | None = None  # None while it runs, and if it was killed along with its guard.
    code: int | None = None
    _offset: int = 0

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
        events, self._offset = read_events(layout.events(self.number), self._offset)
        for event in events:
            self._apply(event)
        with contextlib.suppress(OSError, struct.error):
            (step,) = struct.unpack("q", layout.step_counter(self.number).read_bytes())
            self.step = max(step, self.step or 0) if step >= 0 else self.step
        return self

    def _apply(self, event: dict[str, Any]) -> None:
        """Events come from the worker, so a field of the wrong type counts as absent."""

        def get(name: str, kind: type) -> Any:
            value: Any = event.get(name)
            is_sane = not isinstance(value, (int, float)) or abs(value) < 1e18
            return value if is_sane and type(value) is kind else None

        self.last_seen, kind = event["time"], event.get("event")
        since = event["time"] - (get("seconds", float) or 0)
        if kind == "start":
            self.started, self.launch = event["time"], get("launch", str)
            self.host, self.pid, self.worker = get("host", str), get("pid", int), get("worker", str)
        elif kind == "process":
            self.is_command = bool(event.get("command"))
        elif kind == "running":
            self.resumed_at = self.step = get("step", int)
            self.running_since = event["time"]
            self.logged_before = get("logged", int) or 0
        elif kind == "progress":
            self.step, self.total = get("step", int), get("total", int) or self.total
            seconds = event["time"] - (self.running_since or event["time"]) - self.paused
            steps = (self.step or 0) - (self.resumed_at or 0)
            self.rate = steps / seconds if steps > 0 and seconds > 1 else None
        elif kind == "saving":
            self.saving = get("step", int) or 0, get("bytes", int) or 0
        elif kind == "checkpoint":
            self.saving, self.saved_step = None, get("step", int)
            self.cannot_save = False
            self.saved_bytes = get("bytes", int) or 0
            self.changed_bytes = get("changed", int) or self.saved_bytes
            # Only an attempt's first checkpoint has to write what never changes.
            earlier = self.longest_save if len(self.saved_at) > 1 else 0
            self.longest_save = max(earlier, get("seconds", float) or 0)
            self.saved_at[self.saved_step] = since
        elif kind == "unsaved":
            self.saving, self.cannot_save = None, True
        elif kind == "paused":
            self.paused += get("seconds", float) or 0.0
        elif kind == "peaks":
            self.peaks = _numbers(event.get("values"))
        elif kind in ("stalled", "unstalled"):
            stack = (get("stack", str) or "").splitlines()[:100]
            stall = Stall(get("step", int) or 0, since, get("usual", float), stack)
            self.stall = stall if kind == "stalled" else None
        elif kind in ("diverged", "finite"):
            what = get("name", str), get("value", str), get("step", int) or 0
            self.diverged = Divergence(*what, get("finite_at", int)) if what[0] else None
        elif kind == "gpu":
            idle = IdleGpu(since, _numbers(event.get("values")))
            self.idle_gpu = idle if event.get("idle") else None
        elif kind == "warning" and get("text", str):
            self.warnings.append(event["text"])
        elif kind == "error":
            place = get("place", str)
            self.error = (get("message", str) or "") + (f" ({place})" if place else "")
        elif kind == "exit":
            self.exit, self.code, self.saving = get("reason", str), get("code", int), None


def events_named(layout: RunLayout, name: str) -> list[dict[str, Any]]:
    """From all attempts, oldest first."""
    events = (e for n in layout.attempt_numbers() for e in read_events(layout.events(n))[0])
    return [event for event in events if event.get("event") == name]


def read_attempts(layout: RunLayout) -> list[AttemptReport]:
    return [AttemptReport(number).update(layout) for number in layout.attempt_numbers()]


def earlier_attempts(layout: RunLayout, before: int) -> tuple[float, int]:
    """Their running time in seconds, and how many of them were evicted."""
    earlier = [attempt for attempt in read_attempts(layout) if attempt.number < before]
    evictions = sum(attempt.exit in (None, EVICTED, KILLED) for attempt in earlier)
    return sum(attempt.seconds for attempt in earlier), evictions
