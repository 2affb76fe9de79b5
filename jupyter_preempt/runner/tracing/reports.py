"""How a tracer tells the user something, and how it ends the job."""

from __future__ import annotations

import collections
import contextlib
import os
from typing import NoReturn

from ...formats.event_log import EventLog
from ...formats.events import Errored, Warned
from ...formats.run_layout import RunLayout
from ...formats.secrets import Secrets

_MOST_OF_A_KIND = 3


class Reports:
    """Writes to the attempt's events, and to the job's output."""

    def __init__(self, layout: RunLayout, attempt: int, secrets: Secrets) -> None:
        self._stopped = layout.stopped(attempt)
        self._events = EventLog(layout.events(attempt), secrets)
        self._given: dict[str, set[str]] = collections.defaultdict(set)

    def warn(self, kind: str, text: str) -> None:
        """Show a warning, unless several of its kind have been shown."""
        given = self._given[kind]
        if text not in given and len(given) < _MOST_OF_A_KIND:
            given.add(text)
            self._events.emit(Warned(text=text))
            _say(text)

    def fail(self, message: str) -> NoReturn:
        """Have the job fail. The kernel kills the traced processes when their tracer exits."""
        self._events.emit(Errored(message=message))
        _say(message)
        with contextlib.suppress(OSError):
            self._stopped.touch()
        os._exit(1)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"[preempt] {text}\n"))
