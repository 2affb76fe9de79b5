"""An attempt's *trail*: the numbers of some of its steps, for the next attempt to compare with."""

from __future__ import annotations

import contextlib
import os

from ...formats.checkpoints import Checkpoint
from ...formats.event_log import EventLog, EventSink, stream_events
from ...formats.events import ResumedFrom, StepSample
from ...formats.run_layout import RunLayout
from .glimpses import Number

_WORTH_DROPPING = 2000  # Samples.


class Trail:
    """Writes an attempt's trail, and drops the part that newer checkpoints have made needless."""

    def __init__(self, layout: RunLayout, attempt: int, events: EventSink) -> None:
        self._path = layout.trail(attempt)
        self._events = events
        self._log: EventLog | None = None
        self._count = 0
        self._is_first_since_a_checkpoint = False

    def add(self, step: int, values: dict[str, Number], numbering: int) -> None:
        """Record one step's numbers. A full disk loses them."""
        sample = StepSample(step=step, values=values, numbering=numbering)
        with contextlib.suppress(OSError):
            self._log = self._log or EventLog(self._path)
            self._log.emit(sample)
        self._count += 1
        if self._is_first_since_a_checkpoint:  # Only the events reach a pod that replaces this one.
            self._is_first_since_a_checkpoint = False
            self._events.emit(sample)

    def note_checkpoint(self) -> None:
        """Call when one is taken. The samples since the one before it are kept."""
        self._is_first_since_a_checkpoint = True
        if self._log and self._count > _WORTH_DROPPING:
            self._log.close()
            self._log, self._count = None, 0
            with contextlib.suppress(OSError):
                os.replace(self._path, self._path.with_suffix(".old"))


def samples_after(
    layout: RunLayout, attempt: int, checkpoint: Checkpoint
) -> dict[int, dict[str, Number]]:
    """An attempt's samples of the steps after a checkpoint, by step."""
    step, numbering = checkpoint.step, checkpoint.details.get("numbering", 0)
    trail = layout.trail(attempt)
    paths = (trail.with_suffix(".old"), trail) if trail.exists() else (layout.events(attempt),)
    return {
        event.step: {k: v for k, v in event.values.items() if type(v) in (int, float)}
        for path in paths
        for _, event in stream_events(path)
        if isinstance(event, StepSample) and event.step > step and event.numbering == numbering
    }


def resumes_of(layout: RunLayout, checkpoint: str, attempts: range) -> list[int]:
    """Those of these attempts that have resumed from this checkpoint."""
    return [
        number
        for number in attempts
        if any(e == ResumedFrom(checkpoint) for _, e in stream_events(layout.events(number)))
    ]
