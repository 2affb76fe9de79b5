"""Finds, in the attempt monitor, that a resumed job hangs, and says where."""

from __future__ import annotations

import os
import time

from ...formats.attempt_report import events_of_run
from ...formats.event_log import EventLog
from ...formats.events import Silent
from ...formats.run_layout import RunLayout
from ..system import proc, stalls
from ..system.silence import LONGEST, Activity, Silence

_FOR_THE_STACK = 0.5  # Seconds.


class HangWatch:
    """Watches every attempt, to learn the job's own pauses. Only a resume is ever taken for hung."""

    def __init__(
        self, layout: RunLayout, attempt: int, events: EventLog, limit: float | None
    ) -> None:
        self._layout = layout
        self._attempt = attempt
        self._events = events
        known = [event.seconds for event in events_of_run(layout, Silent)]
        self._silence = Silence(limit, max(known, default=0.0))
        self._told = max(self._silence.longest_known, LONGEST / 10)
        self.is_a_resume = False

    def look(self, age: float, step: int, gpu_load: float) -> str | None:
        """Call about once a second. Returns why the job has to be stopped, if it has to."""
        family = [pid for pid in proc.family(os.getpid()) if pid != os.getpid()]
        output = self._layout.log(self._attempt).stat().st_size
        silence = self._silence
        silence.look(age, Activity.of(step, output, family), gpu_load)
        if silence.longest_known > 1.5 * self._told:
            self._told = silence.longest_known
            self._events.emit(Silent(seconds=self._told))
        if not (self.is_a_resume and family and silence.is_too_long):
            return None
        asked = stalls.ask_for_stacks(self._layout.attempt(self._attempt), set(family))
        time.sleep(_FOR_THE_STACK)
        stack = "".join(f"\n  in {line}" for line in stalls.stacks(asked))
        return (
            f"The resumed job hangs: for {silence.seconds:.0f} s it has had no step, output, CPU, GPU "
            "or I/O. It may be waiting for a thread or process that the resume has not started "
            f"again. If it waits by design, resume it with a longer --max-idle.{stack}"
        )
