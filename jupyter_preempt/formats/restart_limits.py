"""When a job is not to be started again. The supervisor and a scheduler's successors both ask."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from enum import Enum

from .attempt_report import AttemptReport, read_attempts
from .exits import FAILED, KILLED, MAX_TIME, RECHECKED, SUCCEEDED, TIME_LIMIT
from .run_layout import RunLayout
from .run_settings import RunSettings

SAME_STEP_DEATHS = 5
FRUITLESS_STARTS = 20
HAS_SUCCEEDED = f"it has {SUCCEEDED}"


class Limit(Enum):
    """A reason not to start another attempt. The values are stored in launch journals."""

    MAX_TIME = "it has reached --max-time"
    MAX_RESTARTS = "it has reached --max-restarts"
    SAME_STEP = "it keeps dying at the same step"
    FRUITLESS = "it does not advance"


def reached(
    attempts: Sequence[AttemptReport], max_restarts: int | None, drilled: Collection[int]
) -> Limit | None:
    """The limit that the attempts since the last resume have reached, if any. All have ended."""
    if attempts and attempts[-1].exit == MAX_TIME:
        return Limit.MAX_TIME
    evicted = [attempt for attempt in attempts if attempt.exit not in (TIME_LIMIT, RECHECKED)]
    if max_restarts is not None and len(evicted) > max_restarts:
        return Limit.MAX_RESTARTS
    unasked = [attempt for attempt in attempts if attempt.number not in drilled]
    if _dies_at_one_step(unasked[-SAME_STEP_DEATHS:]):
        return Limit.SAME_STEP
    if _saves_nothing_new(unasked[-FRUITLESS_STARTS:]):
        return Limit.FRUITLESS
    return None


def _dies_at_one_step(recent: Sequence[AttemptReport]) -> bool:
    if len(recent) < SAME_STEP_DEATHS or any(attempt.has_stopped for attempt in recent[1:]):
        return False
    steps = {attempt.step if attempt.exit in (None, KILLED) else None for attempt in recent}
    # Evictions may well come before the first step again and again, if the start is slow.
    return len(steps) == 1 and (None not in steps or all(each.has_crashed for each in recent))


def _saves_nothing_new(recent: Sequence[AttemptReport]) -> bool:
    return len(recent) == FRUITLESS_STARTS and all(
        attempt.saved_step in (None, attempt.resumed_at) and not attempt.has_stopped
        for attempt in recent
    )


def verdict(layout: RunLayout, settled: int, max_restarts: int | None) -> str | None:
    """Why no attempt should follow those that this run has had, in words."""
    attempts = read_attempts(layout)[settled:]
    if attempts and attempts[-1].exit in (SUCCEEDED, FAILED):
        return f"it has {attempts[-1].exit}"
    limit = reached(attempts, max_restarts, RunSettings.read(layout.settings).drilled)
    return limit.value if limit else None
