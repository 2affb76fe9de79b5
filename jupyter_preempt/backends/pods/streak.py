"""Measures for how long something has kept failing."""

from __future__ import annotations

import time


class Streak:
    """A run of failures. A pause of `gap` seconds ends it."""

    def __init__(self, gap: float) -> None:
        self._gap = gap
        self._first = self._last = -float("inf")

    def add(self) -> float:
        """Note a failure, and return the seconds since the first one of the run."""
        now = time.monotonic()
        if now - self._last > self._gap:
            self._first = now
        self._last = now
        return now - self._first
