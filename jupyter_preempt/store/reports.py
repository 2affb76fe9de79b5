"""Reads what a job's runner has reported. Each event file is read once, as it grows."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from ..formats.attempt_report import AttemptReport
from ..formats.checkpoints import FINAL, Checkpoint
from ..formats.event_log import stream_events
from ..formats.events import Metrics, ScalarSample, Usage
from ..formats.pieces import DamagedError
from .jobs import JobFolder


class Reports:
    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._attempts: dict[int, AttemptReport] = {}
        self._lock = threading.Lock()

    def attempts(self) -> list[AttemptReport]:
        layout = self._folder.layout
        with self._lock:
            for number in layout.attempt_numbers():
                attempt = self._attempts.setdefault(number, AttemptReport(number))
                # An attempt that has ended, or that two others have followed, says no more.
                if attempt.exit is None and number + 2 not in self._attempts:
                    attempt.update(layout)
            return list(self._attempts.values())

    def final(self) -> Checkpoint | None:
        with contextlib.suppress(DamagedError):
            return self._folder.checkpoints.manifest(FINAL)
        return None

    def safe(self) -> Checkpoint | None:
        """The newest committed checkpoint. Its pieces were verified when it was committed."""
        checkpoints = self._folder.checkpoints
        for name in (FINAL, *checkpoints.names()):
            with contextlib.suppress(DamagedError):
                return checkpoints.manifest(name)
        return None

    def metrics(self) -> list[dict[str, Any]]:
        """What an evicted attempt logged after its last checkpoint is logged again by the next."""
        rows: dict[int, dict[str, Any]] = {}
        for attempt in self.attempts():
            if attempt.running:
                rows = {
                    number: row for number, row in rows.items() if number < attempt.logged_before
                }
            for _, event in stream_events(self._folder.layout.metrics(attempt.number)):
                if (
                    isinstance(event, Metrics)
                    and event.number is not None
                    and event.values is not None
                ):
                    rows[event.number] = {"step": event.step, **event.values}
        return [rows[number] for number in sorted(rows)]

    def samples(self, kind: str) -> list[dict[str, Any]]:
        """The `scalars` or `usage` events, each with its attempt. A resume takes back scalars."""
        found: list[dict[str, Any]] = []
        for attempt in self.attempts():
            if kind == "scalars" and attempt.resumed_at is not None:
                found = [event for event in found if event["step"] <= attempt.resumed_at]
            for moment, event in stream_events(self._folder.layout.metrics(attempt.number)):
                sample: dict[str, Any] = {"time": moment, "attempt": attempt.number}
                if kind == "scalars" and isinstance(event, ScalarSample):
                    if event.step is not None and event.values is not None:
                        found.append({**sample, "step": event.step, "values": event.values})
                elif kind == "usage" and isinstance(event, Usage) and event.values is not None:
                    found.append({**sample, "values": event.values})
        return found
