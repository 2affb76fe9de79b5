"""The last value of each of a job's metrics, however long ago it was logged."""

from __future__ import annotations

import contextlib
import json
import os

from pydantic import BaseModel, ValidationError

from ..formats.atomic_files import replacing
from ..formats.event_log import read_events, stream_events
from ..formats.events import Metrics, ScalarSample
from ..formats.run_layout import RunLayout

_AT_A_TIME = 1 << 20
_TAIL = 1 << 14


class _Progress(BaseModel, ser_json_inf_nan="constants"):
    """How far the metric files have been read, and what was found."""

    attempt: int = 0
    offset: int = 0
    logged: dict[str, int | float] = {}
    sampled: dict[str, int | float] = {}


def _numbers(values: dict[str, object] | None) -> dict[str, int | float]:
    return {
        name: value
        for name, value in (values or {}).items()
        if isinstance(value, int | float) and not isinstance(value, bool) and name != "step"
    }


class LastValues:
    """Reads a job's metric files once. For long ones, `last-values.json` keeps how far it has come."""

    def __init__(self, layout: RunLayout) -> None:
        self._layout = layout
        self._cache = layout.root / "last-values.json"
        self._progress = _Progress()
        with contextlib.suppress(OSError, ValidationError):
            self._progress = _Progress.model_validate_json(self._cache.read_bytes())

    def read(self) -> tuple[dict[str, int | float], dict[str, int | float]]:
        """The numbers that were given to `preempt.log`, and those sampled from the job's loops."""
        known, amount = self._progress, 0
        for number in self._layout.attempt_numbers():
            if number > known.attempt:
                known.attempt, known.offset = number, 0
            while number == known.attempt and (more := self._read_a_block()):
                amount += more
        if amount > _AT_A_TIME:
            with contextlib.suppress(OSError), replacing(self._cache) as file:
                file.write(json.dumps(known.model_dump()).encode())
        return known.logged, known.sampled

    def _read_a_block(self) -> int:
        known, start = self._progress, self._progress.offset
        events, known.offset = read_events(self._layout.metrics(known.attempt), start, _AT_A_TIME)
        for _, event in events:
            if isinstance(event, Metrics):
                known.logged.update(_numbers(event.values))
            elif isinstance(event, ScalarSample):
                known.sampled.update(_numbers(event.values))
        return known.offset - start


def newest_metric(layout: RunLayout) -> tuple[str, int | float] | None:
    """The first number of the last `preempt.log`, or else of the last sample. This reads little."""
    for number in reversed(layout.attempt_numbers()):
        path, found = layout.metrics(number), {}
        with contextlib.suppress(OSError):
            for _, event in stream_events(path, max(0, os.path.getsize(path) - _TAIL)):
                if isinstance(event, Metrics | ScalarSample) and (values := _numbers(event.values)):
                    found[type(event)] = next(iter(values.items()))
        if found:
            return found.get(Metrics) or found[ScalarSample]
    return None
