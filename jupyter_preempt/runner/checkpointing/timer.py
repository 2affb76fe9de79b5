"""Keeps the time at which an attempt's next checkpoint is due."""

from __future__ import annotations

import math
import time

from ...formats.attempt_report import earlier_attempts
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ..system.usage import Load
from . import checkpoint_interval


class CheckpointTimer:
    """Sets `due_at` from `--every`, or from the cost of checkpoints and the rate of evictions."""

    def __init__(self, layout: RunLayout, attempt: int, settings: RunSettings) -> None:
        self._every_seconds = settings.every_seconds
        self._earlier_seconds, self._evictions = earlier_attempts(layout, attempt)
        self.began = time.monotonic()
        self.due_at = math.inf  # On the monotonic clock.
        self._load = Load(settings.ranks)

    def restart(self, stall: float, write: float) -> None:
        """The last checkpoint took `write` seconds, and held the training up for `stall`."""
        now = time.monotonic()
        age = now - self.began
        cost = checkpoint_interval.cost_of(stall, write, self._load.since_last())
        seconds = self._every_seconds or checkpoint_interval.interval(
            cost, write, age, self._earlier_seconds + age, self._evictions
        )
        self.due_at = now + seconds
