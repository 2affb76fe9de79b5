"""Writes a job's rich outputs to `displays.jsonl`, and text that stands for them to its log."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

from ...formats import display_marks
from ...formats.checkpoint_details import DisplayDetails
from ...formats.event_log import Event, EventLog
from ...formats.events import Cleared, Displayed
from ...formats.secrets import Secrets
from .mime_bundles import PLAIN

_LARGEST = 8 << 20
_MOST_NAMES = 1000
_UPDATES_IN_THE_LOG = 30.0  # Seconds between the texts of an output that is being updated.
_CLEAR_WAITS = 2.0
# Bytes a second for outputs that replace others: at the start, and at the least.
_FIRST_RATE, _LEAST_RATE = 400_000, 500


class DisplayLog:
    """Each output has a key, which counts up through all attempts, as do the events.

    A plot that is drawn anew at each step would fill the disk. So changes are written at a rate that
    falls as the attempt ages, and what is replaced before its turn is never written.
    """

    def __init__(self, path: Path, secrets: Secrets) -> None:
        self.is_on = False  # Until the job's own code runs, it only repeats what has been shown.
        self.events = 0
        self._path, self._secrets = path, secrets
        self._file: EventLog | None = None
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._next_key = self._cleared_below = 0
        self._named: dict[str, int] = {}  # The user's own display ids.
        self._pending: dict[int, dict[str, str]] = {}
        self._has_a_clear_to_write = self._replaces = False
        self._clear: tuple[int, float] | None = None  # One that waits for the next output.
        self._logged: dict[int, tuple[float, str, str]] = {}  # When and what, and the newest text.
        self._began = time.monotonic()
        self._due = 0.0

    @property
    def is_writing(self) -> bool:
        """False too in a forked child, whose outputs are only text."""
        return self.is_on and os.getpid() == self._pid

    def add(self, forms: dict[str, str], name: str | None = None) -> int:
        """Show a new output, and return its key. `name` is the user's id for it."""
        key, self._next_key = self._next_key, self._next_key + 1
        if name is not None and len(self._named) < _MOST_NAMES:
            self._named[name] = key
        if not self.is_writing:
            print(forms[PLAIN])
            return key
        with self._lock:
            self._carry_out_the_clear()
            self._pending[key] = forms
        _to_the_log(display_marks.standing_for(key, forms[PLAIN]))
        self._logged[key] = time.monotonic(), forms[PLAIN], forms[PLAIN]
        self._logged.pop(key - _MOST_NAMES, None)
        return key

    def update(self, which: int | str, forms: dict[str, str]) -> None:
        """Replace the output of this key or name, unless it has been cleared."""
        key = self._named.get(which, -1) if isinstance(which, str) else which
        if not self.is_writing or key < self._cleared_below:
            return
        with self._lock:
            self._pending[key], self._replaces = forms, True
        when, logged, _ = self._logged.get(key, (time.monotonic(), "", ""))
        self._logged[key] = when, logged, forms[PLAIN]
        if time.monotonic() - when > _UPDATES_IN_THE_LOG:
            self._log_the_update(key)

    def _log_the_update(self, key: int) -> None:
        """Write the lines that are new, so that a table that grows is not repeated whole."""
        _, logged, newest = self._logged[key]
        known = set(logged.split("\n"))
        if lines := [line for line in newest.split("\n") if line not in known]:
            _to_the_log(display_marks.standing_for(None, "\n".join(lines)))
        self._logged[key] = time.monotonic(), newest, newest

    def clear(self) -> None:
        """Remove all outputs. That waits a moment for the next one, so that nothing flickers."""
        if self.is_writing:
            with self._lock:
                self._clear = self._next_key, self._clear[1] if self._clear else time.monotonic()
            _to_the_log(display_marks.CLEAR)

    def _carry_out_the_clear(self) -> None:
        if self._clear and self._clear[0] > self._cleared_below:
            self._cleared_below, self._has_a_clear_to_write = self._clear[0], True
            self._pending, self._replaces = {}, True
        self._clear = None

    def write_if_due(self) -> None:
        """Called now and then, from another thread."""
        now = time.monotonic()
        with self._lock:
            if self._clear and not self._pending and now - self._clear[1] > _CLEAR_WAITS:
                self._carry_out_the_clear()
            if now >= self._due or not self._replaces:
                self._write()

    def _write(self) -> None:
        if self._has_a_clear_to_write:
            self._emit(Cleared(number=self.events, below=self._cleared_below))
        written = 0
        for key, forms in self._pending.items():
            if (size := sum(map(len, forms.values()))) > _LARGEST:
                forms = {PLAIN: f"[An output of {size >> 20} MB, which is too large to show]"}
            self._emit(Displayed(number=self.events, key=key, forms=forms))
            written += min(size, _LARGEST)
        if self._replaces:
            now = time.monotonic()
            rate = max(_LEAST_RATE, _FIRST_RATE * 20 / (20 + now - self._began))
            self._due = now + written / rate
        self._pending, self._has_a_clear_to_write, self._replaces = {}, False, False

    def _emit(self, event: Event) -> None:
        with contextlib.suppress(OSError):  # A full disk loses outputs, and the job goes on.
            self._file = self._file or EventLog(self._path, self._secrets)
            self._file.emit(event)
        self.events += 1

    def for_a_checkpoint(self) -> DisplayDetails:
        """Write all that is waiting, and return the counts that a resume goes on from."""
        with self._lock:
            self._carry_out_the_clear()
            self._write()
            return {
                "events": self.events,
                "next key": self._next_key,
                "cleared below": self._cleared_below,
                "named": dict(self._named),
            }

    def go_on_from(self, saved: DisplayDetails, is_another_jobs: bool) -> None:
        self.events = 0 if is_another_jobs else saved["events"]
        self._next_key, self._cleared_below = saved["next key"], saved["cleared below"]
        self._named = dict(saved["named"])

    def conclude(self) -> None:
        """At the job's end or failure: write the last state of each output."""
        if self.is_writing:
            self.for_a_checkpoint()
            for key in [key for key in self._logged if key >= self._cleared_below]:
                self._log_the_update(key)


def _to_the_log(text: str) -> None:
    """Past any redirection of `sys.stdout`, which a notebook's `display` does not heed either."""
    if sys.__stdout__:
        sys.__stdout__.write(text)
        sys.__stdout__.flush()
