"""Samples the numbers that a loop computes, such as `loss`, so that they can be charted."""

from __future__ import annotations

import ast
import contextlib
import functools
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ...formats.event_log import Event, EventLog
from ...formats.events import Diverged, FiniteAgain, ScalarSample
from ..rewrite import names

_MOST = 8
_LIKELY = re.compile(r"loss|acc|score|err|reward|auc|f1|ppl|perplex|^lr$", re.IGNORECASE)
_CLOCK = re.compile(r"^_|^(t\d?|tic|toc|now|began|start|end)$|(start|end)_time|time_(start|end)")
_LOSS = re.compile(r"loss|^(cost|nll|objective|mse)$", re.IGNORECASE)
_ARRAYS = ("torch", "numpy", "jax", "jaxlib")
_SHORTEST = 0.05
_SHARE = 1 / 500  # Of the job's time. Reading a number on a GPU waits for the GPU.
PAUSES: list[Callable[[], bool]] = []  # Each says when no number may be read from a device.


class Scalars:
    """Samples a loop's float variables now and then, and notices a loss that diverges."""

    def __init__(self, events: EventLog, tell: Callable[[Event], object]) -> None:
        """Samples go to `events`. `tell` reports a divergence among the attempt's events."""
        self.due = 0  # The step at which an innermost loop is sampled next.
        self._events = events
        self._tell = tell
        self._finite_at: dict[str, int] = {}
        self._diverged: str | None = None
        self._began = time.monotonic()
        self._last = 0, self._began
        self._outer_due: dict[ast.AST, float] = {}

    def sample(self, loop: Any, value_of: Callable[[str], Any], step: int, innermost: bool) -> None:
        """At the end of an iteration: record the loop's numbers, and decide when to do so next."""
        now = time.monotonic()
        if any(is_paused() for is_paused in PAUSES):
            return
        if not innermost and now < self._outer_due.get(loop, 0):
            return
        values: dict[str, float] = {}
        for name in _candidates(loop):
            try:
                value = as_number(value_of(name))
            except Exception:  # Not bound yet, or an array that has been given away.
                continue
            if value is not None and len(values) < _MOST:
                values[name] = value
        cost, age = time.monotonic() - now, now - self._began
        if values:
            self.record(step, values, logged_as=step - 1 if innermost else None)
        gap = max(_SHORTEST, age / 1000, min(cost / _SHARE, 10))
        if innermost:
            steps, seconds = step - self._last[0], now - self._last[1]
            stride = min(gap * steps / max(seconds, 1e-9), 2 * steps) if self.due else 1
            self.due = step + max(1, math.floor(stride))
            self._last = step, now
        else:
            self._outer_due[loop] = now + gap / 5

    def record(self, step: int, values: dict[str, float], logged_as: int | None = None) -> None:
        """Write one sample."""
        self._events.emit(ScalarSample(step=step, values=values, logged_as=logged_as))
        self.check(step, values)

    def check(self, step: int, values: Mapping[str, Any]) -> None:
        """Report when a loss stops being finite, and when it is so again."""
        for name, value in values.items():
            if type(value) is not float or not _LOSS.search(name):
                continue
            if math.isfinite(value):
                self._finite_at[name] = step
                if name == self._diverged:
                    self._diverged = None
                    self._tell(FiniteAgain())
            # A `best_loss` begins as infinity.
            elif not self._diverged and (math.isnan(value) or name in self._finite_at):
                self._diverged = name
                before = self._finite_at.get(name)
                self._tell(Diverged(name=name, value=str(value), step=step, finite_at=before))


def final_numbers(variables: Mapping[str, Any], changed: Iterable[str]) -> dict[str, float]:
    """The floats among a job's changed variables, by which jobs are compared without unpickling."""
    found: dict[str, float] = {}
    for name in _likeliest_first(changed):
        with contextlib.suppress(Exception):  # An array may have been given away.
            if (value := as_number(variables[name])) is not None and len(found) < 4 * _MOST:
                found[name] = value
    return found


def _likeliest_first(found: Iterable[str]) -> list[str]:
    wanted = [name for name in found if not _CLOCK.search(name)]
    return sorted(wanted, key=lambda name: not _LIKELY.search(name))


def as_number(value: Any) -> float | None:
    """The value of a float, of a 0-d float array, or of a list's last item. Otherwise None.

    Whole numbers are mostly counters, and are left out. None of the user's code is called.
    """
    if type(value) is list:
        value = value[-1] if value else None
    if type(value) is float:
        return value
    if type(value).__module__.partition(".")[0] in _ARRAYS and getattr(value, "ndim", None) == 0:
        return float(value.item()) if "float" in str(value.dtype) else None
    return None


@functools.cache
def _candidates(loop: Any) -> list[str]:
    """What this loop itself assigns or appends to, the likeliest metrics first."""
    inner = [node for node in names.in_scope(loop.body) if isinstance(node, names.LOOPS)]
    found = dict.fromkeys(_changed_by(loop.body))
    for name in _changed_by(inner):
        found.pop(name, None)
    return _likeliest_first(found)[: 8 * _MOST]


def _changed_by(body: list[Any]) -> Iterator[str]:
    bound = names.bindings(body)
    yield from bound
    for node in names.in_scope(body):
        if isinstance(node, ast.Call) and names.callee_name(node) == "append" and node.args:
            target = getattr(node.func, "value", None)
            # `losses.append(loss.item())` would only repeat `loss`.
            repeats = {part.id for part in ast.walk(node.args[0]) if isinstance(part, ast.Name)}
            is_copy = len(repeats - {"float"}) == 1 and repeats & set(bound)
            computed = any(isinstance(part, ast.BinOp) for part in ast.walk(node.args[0]))
            if isinstance(target, ast.Name) and (computed or not is_copy):
                yield target.id
