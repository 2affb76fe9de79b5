"""A job's metrics and usage as series that are small enough to draw, and its timeline."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from typing import Any

from ..formats.attempt_report import AttemptReport
from ..formats.event_log import Event, read_events
from ..formats.events import Metrics, ScalarSample, Usage
from ..formats.run_layout import RunLayout
from ..store.reports import Reports
from .messages import AttemptSpan, ChartSeries, JobCharts

_POINTS = 500
_MOST_SERIES = 40
_AT_A_TIME = 1 << 21


class Series:
    """The points of one metric.

    `order` is a step or the number of a `log` call, and says which points a resume takes back.
    """

    def __init__(self) -> None:
        self.order, self.x, self.y = array("d"), array("d"), array("d")

    def add(self, order: float, x: float, y: float) -> None:
        """Append a point, in place of any that are not before it."""
        self.drop_from(order)
        self.order.append(order)
        self.x.append(x)
        self.y.append(y)

    def drop_from(self, order: float) -> None:
        """Drop the points from this order on."""
        while self.order and self.order[-1] >= order:
            del self.order[-1], self.x[-1], self.y[-1]

    def drawn(self, name: str) -> ChartSeries:
        """Thin the points out to the lowest and highest of each stretch, so that no spike is lost."""
        count = len(self.y)
        y = self.y
        kept = set(range(count)) if count <= _POINTS else {0, count - 1}
        width = math.ceil(2 * count / _POINTS)
        for start in range(0, count, width) if count > _POINTS else ():
            part = y[start : start + width]
            for extreme in (min(part), max(part)):
                kept.add(start + (0 if math.isnan(extreme) else part.index(extreme)))
        places = sorted(kept)
        x = [self.x[at] for at in places]
        by_step = x == sorted(x) and (count == 1 or x[0] < x[-1])
        return {
            "name": name[:200],
            "x": x if by_step else [*places],
            "y": [y[at] if math.isfinite(y[at]) else None for at in places],
            "over": "step" if by_step else "call",
        }


def _number(value: Any) -> float | None:
    """Convert a reported value to a float, if it is a number. A worker may report anything."""
    usable = type(value) is float or (type(value) is int and abs(value) < 1e300)
    return float(value) if usable else None


class Charts:
    """Follows a job's metric files, and keeps the series that its charts are drawn from."""

    def __init__(self, layout: RunLayout, reports: Reports) -> None:
        self._layout = layout
        self._reports = reports
        self._series: dict[str, dict[str, Series]] = defaultdict(dict)  # By the kind of event.
        self._number = 0
        self._offset = 0
        self._resumed = False
        self._told: object = None

    def news(self) -> JobCharts | None:
        """Read what is new and return all charts, or None if nothing has changed."""
        attempts = self._reports.attempts()
        for attempt in attempts:
            if attempt.number >= self._number:
                self._read(attempt)
        timeline = [_span(attempt) for attempt in attempts]
        if self._told == (told := (self._number, self._offset, self._resumed, timeline)):
            return None
        self._told = told
        metrics = {**self._series["metrics"]}
        metrics.update((n, s) for n, s in self._series["scalars"].items() if n not in metrics)
        return {
            "metrics": _drawn(metrics),
            "usage": _drawn(self._series["usage"]),
            "timeline": timeline,
        }

    def _read(self, attempt: AttemptReport) -> None:
        if attempt.number > self._number:
            self._number = attempt.number
            self._offset = 0
            self._resumed = False
        if attempt.resumed_at is not None and not self._resumed:
            # Its own points are in its file, which is read again after the old ones have gone.
            self._resumed = True
            self._offset = 0
            for kind, order in (
                ("metrics", attempt.logged_before),
                ("scalars", attempt.resumed_at + 1),
            ):
                for series in self._series[kind].values():
                    series.drop_from(order)
        while True:
            path = self._layout.metrics(attempt.number)
            before = self._offset
            events, self._offset = read_events(path, before, _AT_A_TIME)
            for moment, event in events:
                self._apply(moment, event)
            if self._offset == before:
                return

    def _apply(self, moment: float, event: Event | None) -> None:
        if not isinstance(event, Metrics | ScalarSample | Usage) or event.values is None:
            return
        values = event.values
        if isinstance(event, Metrics):
            known = self._series["metrics"]
            order, x = _number(event.number), _number(values.pop("step", event.step))
        elif isinstance(event, ScalarSample):
            known = self._series["scalars"]
            order = x = _number(event.step)
        else:
            known = self._series["usage"]
            order = x = _number(moment)
        if order is None or x is None or not math.isfinite(order + x):
            return
        for name, value in values.items():
            if (y := _number(value)) is not None and (name in known or len(known) < _MOST_SERIES):
                if name not in known:
                    known[name] = Series()
                known[name].add(order, x, y)


def _drawn(found: dict[str, Series]) -> list[ChartSeries]:
    return [series.drawn(name) for name, series in found.items() if series.y]


def _span(attempt: AttemptReport) -> AttemptSpan:
    saved = list(attempt.saved_at.items())
    return {
        "number": attempt.number,
        "from": attempt.started,
        "to": attempt.last_seen,
        "checkpoints": saved[:: -max(1, len(saved) // 60)][::-1],
    }
