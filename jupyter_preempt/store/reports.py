"""Reads what a job's runner has reported. Each event file is read once, as it grows."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from typing import Any

from ..formats.attempt_report import AttemptReport
from ..formats.checkpoints import FINAL, Checkpoint
from ..formats.event_log import stream_events
from ..formats.events import Metrics, ScalarSample, Usage
from ..formats.exits import SUCCEEDED
from ..formats.pieces import DamagedError
from .jobs import JobFolder


class Reports:
    """Reads one job's attempts, checkpoints and metrics. Keep it to avoid reading them again."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._attempts: dict[int, AttemptReport] = {}
        self._lock = threading.Lock()
        # By name: the identity of the manifest's file, and its content unless it is damaged.
        self._manifests: dict[str, tuple[object, Checkpoint | None]] = {}

    def attempts(self) -> list[AttemptReport]:
        """A report of each attempt, oldest first, brought up to date with its new events."""
        layout = self._folder.layout
        with self._lock:
            for number in layout.attempt_numbers():
                attempt = self._attempts.setdefault(number, AttemptReport(number))
                # An attempt that has ended, or that two others have followed, says no more.
                if attempt.exit is None and number + 2 not in self._attempts:
                    attempt.update(layout)
            return list(self._attempts.values())

    def final(self) -> Checkpoint | None:
        """The manifest of the job's results, if it has finished."""
        found, last = self._manifest(FINAL), self._attempts.get(max(self._attempts, default=0))
        if found is None and last and last.exit == SUCCEEDED:
            self._folder.checkpoints.names()  # A listing makes NFS forget that it was not there.
            found = self._manifest(FINAL)
        return found

    def safe(self) -> Checkpoint | None:
        """The newest committed checkpoint. Its pieces were verified when it was committed."""
        names = [FINAL, *self._folder.checkpoints.names()]
        for position, name in enumerate(names):
            if checkpoint := self._manifest(name):
                for outdated in set(self._manifests).difference(names[: position + 1]):
                    self._manifests.pop(outdated, None)
                return checkpoint
        return None

    def _manifest(self, name: str) -> Checkpoint | None:
        """Parse a manifest only once: with many files in it, that takes a good part of a second."""
        checkpoints = self._folder.checkpoints
        try:
            status = checkpoints.path(name).stat()
        except FileNotFoundError:
            return None
        identity = status.st_ino, status.st_mtime_ns, status.st_size
        known_identity, checkpoint = self._manifests.get(name, (None, None))
        if known_identity != identity:
            try:
                checkpoint = checkpoints.manifest(name)
            except DamagedError:
                checkpoint = None
            self._manifests[name] = identity, checkpoint
        return checkpoint

    def metrics(self) -> list[dict[str, Any]]:
        """One row for each call of `preempt.log`, in order, with its `step`."""
        rows = {number: row for number, row in self.metric_rows() if number is not None}
        return [rows[number] for number in sorted(rows)]

    def metric_rows(self) -> Iterator[tuple[int | None, dict[str, Any]]]:
        """Stream what the job has logged, without what a resume has taken back.

        A call of `preempt.log` comes with its number, and replaces an earlier row with that number.
        A sample of the loop's own variables comes with None. Each row has its `step`.
        """
        for attempt, first_redone, last_step in self._with_cutoffs():
            for _, event in stream_events(self._folder.layout.metrics(attempt.number)):
                if type(event) is Metrics:
                    number, step, values = event
                    if number is not None and number < first_redone and values is not None:
                        yield number, {"step": step, **values}
                elif type(event) is ScalarSample:
                    step, values, logged_as = event
                    if step is not None and step <= last_step and values is not None:
                        yield None, {**values, "step": step if logged_as is None else logged_as}

    def _with_cutoffs(self) -> list[tuple[AttemptReport, float, float]]:
        """Each attempt, the first `log` call that a later one repeats, and the last step it keeps."""
        found = []
        first_redone = last_step = math.inf
        for attempt in reversed(self.attempts()):
            found.append((attempt, first_redone, last_step))
            if attempt.running:
                first_redone = min(first_redone, attempt.logged_before)
            if attempt.resumed_at is not None:
                last_step = min(last_step, attempt.resumed_at)
        return found[::-1]

    def usage_samples(self) -> Iterator[tuple[float, int, dict[str, Any]]]:
        """Stream the samples of CPU, memory and GPU use, each with its time and its attempt."""
        for attempt in self.attempts():
            for moment, event in stream_events(self._folder.layout.metrics(attempt.number)):
                if isinstance(event, Usage) and event.values is not None:
                    yield moment, attempt.number, event.values
