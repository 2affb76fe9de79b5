"""A job's metrics and usage as series that are small enough to draw, and its timeline."""

from __future__ import annotations

import contextlib
import functools
import math
from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ..formats.attempt_report import AttemptReport
from ..formats.bundle import ORIGIN
from ..formats.errors import PreemptError
from ..formats.event_log import Event, read_events
from ..formats.events import Metrics, ScalarSample, Usage
from ..formats.pieces import DamagedError
from ..formats.run_layout import RunLayout
from ..store.jobs import JobFolder, Store
from ..store.reports import Reports
from .messages import AttemptSpan, ChartSeries, JobCharts

_POINTS = 500
_MOST_SERIES = 40
_MOST_ANCESTORS = 20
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

    def until(self, step: float) -> Series:
        """A copy with the points up to this step."""
        copy = Series()
        for x, y in zip(self.x, self.y, strict=True):
            if x <= step:
                copy.x.append(x)
                copy.y.append(y)
        return copy

    def followed_by(self, later: Series, shift: int) -> Series:
        """These points and then those, whose steps are moved by `shift`. Only for drawing."""
        joined, kept = Series(), len(self.x)
        while kept and later.x and self.x[kept - 1] >= later.x[0] + shift:
            kept -= 1
        joined.x = self.x[:kept] + (array("d", [x + shift for x in later.x]) if shift else later.x)
        joined.y = self.y[:kept] + later.y
        return joined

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
        self._earlier: dict[str, Series] = {}  # The curves of the jobs that it goes on from.
        self._shift = 0  # Their steps, if its own count from zero.
        self._parent: tuple[Charts, Callable[[], int | None], bool] | None = None

    @classmethod
    def of(cls, store: Store, job_id: str, reports: Reports, depth: int = 0) -> Charts:
        """The charts of a job. With `--from` or `--after`, they begin with its parent's curves."""
        folder = store.folder(job_id)
        charts = cls(folder.layout, reports)
        parent = store.read_or_salvage(job_id).parent
        with contextlib.suppress(PreemptError, OSError):  # The parent may have been removed.
            if parent and depth < _MOST_ANCESTORS:
                is_after = (folder.bundle.manifest().origin or {}).get("kind") == "after"
                earlier = cls.of(store, parent, Reports(store.folder(parent)), depth + 1)
                charts._parent = earlier, functools.partial(_first_step, folder), is_after
        return charts

    def _inherit(self) -> None:
        """Take the parent's points up to the step that this job starts from, once that is known."""
        if not self._parent or (step := self._parent[1]()) is None:
            return
        parent, _, is_after = self._parent
        self._parent = None
        parent._catch_up()
        end = parent._shift + step
        self._shift = end if is_after else parent._shift
        curves = parent._curves()
        self._earlier = {name: series.until(end) for name, series in curves.items()}

    def _catch_up(self) -> list[AttemptReport]:
        self._inherit()
        attempts = self._reports.attempts()
        for attempt in attempts:
            if attempt.number >= self._number:
                self._read(attempt)
        return attempts

    def _curves(self) -> dict[str, Series]:
        own = {**self._series["metrics"]}
        own.update((n, s) for n, s in self._series["scalars"].items() if n not in own)
        joined = {
            n: s.followed_by(own.get(n, Series()), self._shift) for n, s in self._earlier.items()
        }
        if self._shift:
            own = {name: Series().followed_by(series, self._shift) for name, series in own.items()}
        return {**own, **joined}

    def news(self) -> JobCharts | None:
        """Read what is new and return all charts, or None if nothing has changed."""
        attempts = self._catch_up()
        timeline = [_span(attempt) for attempt in attempts]
        if self._told == (
            told := (self._number, self._offset, self._resumed, timeline, bool(self._parent))
        ):
            return None
        self._told = told
        return {
            "metrics": _drawn(self._curves()),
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
            order = _number(event.step)
            x = order if event.logged_as is None else _number(event.logged_as)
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


def _first_step(folder: JobFolder) -> int | None:
    """The step of the parent's checkpoint that a job starts from. None while it waits for that."""
    with contextlib.suppress(DamagedError, OSError):
        return folder.bundle.origin.manifest(ORIGIN).step
    return None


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
