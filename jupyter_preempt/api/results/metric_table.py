"""Puts a job's logged metrics and its sampled variables into one table, without holding it."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import operator
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

from ...store.reports import Reports
from .spool import Spool

Row = dict[str, Any]
_STEP = operator.itemgetter("step")
_NUMBER = operator.itemgetter(0)


class _Logged:
    """The rows of `preempt.log` in the order of their calls, from one reading of the job's files."""

    def __init__(self, reports: Reports, spool: Spool[tuple[int, Row]]) -> None:
        self.samples: list[Row] = []  # They are taken ever more rarely, so there are few.
        self._repeated: dict[int, Row] = {}  # As by a script that runs again up to its loop.
        self._spool = spool
        spool.extend(self._in_order(reports))

    def _in_order(self, reports: Reports) -> Iterator[tuple[int, Row]]:
        highest = -math.inf
        for number, row in reports.metric_rows():
            if number is None:
                self.samples.append(row)
            elif number > highest:
                highest = number
                yield number, row
            else:
                self._repeated[number] = row

    def __iter__(self) -> Iterator[Row]:
        pairs: Iterable[tuple[int, Row]] = self._spool
        if self._repeated:
            others = (pair for pair in pairs if pair[0] not in self._repeated)
            pairs = heapq.merge(others, sorted(self._repeated.items()), key=_NUMBER)
        return map(operator.itemgetter(1), pairs)


def metric_rows(reports: Reports) -> Iterator[Row]:
    """Yield what the job has logged, and beside it what was sampled of its loop's other numbers.

    If each row has a step of its own, the rows are in the order of the steps. Otherwise they are in
    the order of the calls, and the steps that have only a sample follow.
    """
    with contextlib.closing(Spool[tuple[int, Row]]()) as spool:
        logged = _Logged(reports, spool)
        names: set[str] = set()
        steps = array("d")
        for row in logged:
            names.update(row)
            steps.append(_as_float(row["step"]))
        sampled = _by_step(logged.samples, names)
        # A sample joins the last row of its step.
        position_of = {int(step): at for at, step in enumerate(steps) if step in sampled}
        joining = {at: sampled.pop(step) for step, at in position_of.items()}
        rows = ({**row, **joining[at]} if at in joining else row for at, row in enumerate(logged))
        if any(map(math.isnan, steps)):
            yield from itertools.chain(rows, sampled.values())
        elif all(itertools.starmap(operator.lt, itertools.pairwise(steps))):
            yield from heapq.merge(rows, sorted(sampled.values(), key=_STEP), key=_STEP)
        elif _has_repeats(steps):
            yield from itertools.chain(rows, sampled.values())
        else:  # The user has given steps of their own, out of order.
            yield from sorted([*rows, *sampled.values()], key=_STEP)


def _as_float(step: Any) -> float:
    """NaN for what is not a step. `preempt.log(step=...)` may be given anything."""
    return step if type(step) is int and abs(step) < 2**53 else math.nan


def _by_step(samples: Iterable[Row], logged_names: set[str]) -> dict[float, Row]:
    """One row for each step with a sample, with only the names that the job never logs itself."""
    found: dict[float, Row] = {}
    for sample in samples:
        step = sample.pop("step")
        if values := {name: value for name, value in sample.items() if name not in logged_names}:
            found.setdefault(step, {"step": step}).update(values)
    return found


def _has_repeats(steps: Iterable[float]) -> bool:
    seen = set()
    for step in steps:
        if step in seen:
            return True
        seen.add(step)
    return False
