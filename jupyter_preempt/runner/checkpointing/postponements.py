"""Spaces out the tries at a checkpoint in places where the state could not be saved."""

from __future__ import annotations

import time
from collections.abc import Callable

_PATIENCE = 60.0  # A checkpoint that is only waiting for its moment is reported after this long.
_LONGEST_GAP = 4096  # Iterations.


class _Postponed:
    """One place where a checkpoint has failed."""

    def __init__(self) -> None:
        self.since = time.monotonic()
        self.ready: Callable[[], bool] | None = None  # Says when another try is worth making.
        self.visits = 0
        self.hurried_from = 0.0  # Until then, even a notice does not make a try worth its time.


class Postponements:
    """The places in the code where a checkpoint has failed since the last one that was taken."""

    def __init__(self, warn: Callable[[str], object]) -> None:
        self._warn = warn
        self._places: dict[str, _Postponed] = {}

    def should_try(self, place: str, on_notice: bool, is_awaited: bool) -> bool:
        """Count a visit. After a failure, a place is tried on its 1st, 2nd, 4th, ... visit.

        It is also tried once the obstacle says that it has gone, or may have and another rank
        `is_awaited`. On notice, such tries take up to a fifth of the time.
        """
        postponed = self._places.get(place)
        if postponed is None:
            return True
        postponed.visits += 1
        urgent = is_awaited or (on_notice and time.monotonic() >= postponed.hurried_from)
        if postponed.ready is not None and (urgent or postponed.ready()):
            return True
        is_a_power_of_two = postponed.visits & (postponed.visits - 1) == 0
        return is_a_power_of_two or postponed.visits % _LONGEST_GAP == 0

    def add(self, place: str, error: Exception, is_needed: bool, seconds: float) -> None:
        """Note a try that failed after `seconds`. If it `is_needed` and the obstacle lasts, warn."""
        postponed = self._places.setdefault(place, _Postponed())
        postponed.hurried_from = time.monotonic() + 4 * seconds
        postponed.ready = getattr(error, "ready", None)
        lasts = not postponed.ready or time.monotonic() - postponed.since > _PATIENCE
        if is_needed and lasts:
            self._warn(
                f"No checkpoint can be taken in the loop at {place}: {error}. One is taken as soon "
                "as that is no longer so. Until then, an eviction goes back to the checkpoint "
                "before, or to the start."
            )

    def forget(self, place: str) -> None:
        """Forget the failures at one place."""
        self._places.pop(place, None)

    def clear(self) -> None:
        """Forget all failures."""
        self._places = {}

    def keep_only(self, place: str) -> None:
        """Forget the other places, and go on spacing out the tries at this one."""
        self._places = {place: self._places.get(place) or _Postponed()}
