"""Spaces out the calls to one backend or site."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator

_LONGEST = 120.0


class Pace:
    """Decides when to poll: soon after a change, later when all is quiet, slow or failing."""

    def __init__(self, soonest: float, latest: float) -> None:
        self._soonest, self._latest = soonest, latest
        self._called = self._changed = -math.inf
        self._took = 0.0
        self._failures = 0
        self._news: object = None
        self._fresh = False

    def is_due(self, news: object, now: float) -> bool:
        """Whether to poll now. `news` is any value that changes when something has happened."""
        if news != self._news:
            self._news = news
            self._changed = now
            self._fresh = True
        quiet = min(self._latest, max(self._soonest, (now - self._changed) / 4))
        wait = self._soonest / 2 if self._fresh else quiet
        if self._soonest:
            wait = max(wait, self._took * (2 if self._fresh else 10), 2.0**self._failures - 1)
        return now - self._called >= min(wait, _LONGEST)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Wrap a call, to note how long it takes and whether it fails."""
        began = time.monotonic()
        self._fresh = False
        self._failures = min(self._failures + 1, 6)
        try:
            yield
            self._failures = 0
        finally:
            self._called = time.monotonic()
            self._took = self._called - began
