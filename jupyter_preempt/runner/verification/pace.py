"""Chooses the steps to sample, so that verifying takes a small share of a job's time."""

from __future__ import annotations

import math
import time

_SHARE = 0.001  # For the samples. The digests of checkpoints get as much again, at most.
_TO_BEGIN_WITH = 0.01  # Seconds.
_LONGEST_GAP = 30.0


class Budget:
    """The seconds that a check may spend: a share of those that the attempt has run."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._spent = -_TO_BEGIN_WITH

    def spend(self, seconds: float) -> None:
        """Count the time that a check has taken."""
        self._spent += seconds

    def wait(self) -> float:
        """The seconds until the next check is paid for. Zero if it is already."""
        return max(0.0, self._spent / _SHARE - (time.monotonic() - self._began))


class Pace:
    """Samples each step while that is cheap, and otherwise most densely after a checkpoint."""

    def __init__(self) -> None:
        self._budget = Budget()
        self._last = 0, time.monotonic()
        self._saved_at = 0

    def after_a_checkpoint(self, step: int) -> int:
        """The step to sample first after a checkpoint, or after the start, at this one."""
        self._saved_at = step
        self._last = step, time.monotonic()
        return step + 1

    def after_a_sample(self, step: int, cost: float) -> int:
        """The step to sample next. The sample of this one has taken `cost` seconds."""
        now = time.monotonic()
        self._budget.spend(cost)
        steps_a_second = (step - self._last[0]) / max(now - self._last[1], 1e-9)
        self._last = step, now
        affordable = math.ceil(min(self._budget.wait(), _LONGEST_GAP) * steps_a_second)
        return step + max(1, min(affordable, 7 * (step - self._saved_at)))
