"""Keeps a learning-rate schedule at the same share of its length, where new hardware changes that.

With half the ranks, a schedule of `epochs * len(loader)` steps is twice as long.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

_COUNTS = ("last_epoch", "_step_count", "T_cur")
_NEAR = 0.3  # Lengths are rounded up, so they do not change by quite the ratio of the ranks.


class Schedule(NamedTuple):
    """A learning-rate scheduler, and its settings at the moment when it was found."""

    scheduler: Any
    lengths: list[int]
    functions: list[Any]  # Those of a `LambdaLR`.
    factor: float | None  # What the first of those last gave.


def find_schedules(objects: Iterable[Any], variables: Mapping[Any, Any]) -> list[Schedule]:
    """The schedulers among these objects. `variables` are the globals that their functions read."""
    return [
        Schedule(
            one, _lengths_of(one, variables), list(vars(one).get("lr_lambdas", ())), _factor_of(one)
        )
        for one in objects
        if any(base.__name__ == "LRScheduler" for base in type(one).__mro__)
    ]


def _factor_of(scheduler: Any) -> float | None:
    state = vars(scheduler)
    is_known = type(scheduler).__name__ == "LambdaLR" and state.get("base_lrs", [0])[0]
    return float(state["_last_lr"][0] / state["base_lrs"][0]) if is_known else None


def _lengths_of(scheduler: Any, variables: Mapping[Any, Any]) -> list[int]:
    """The whole numbers among a scheduler's settings and in its functions. One may be its length."""

    def within(value: Any) -> list[int]:
        if type(value) is functools.partial:
            return within([*value.args, *value.keywords.values()])
        if type(value) is FunctionType:
            read = [variables.get(name) for name in value.__code__.co_names]
            read += [cell.cell_contents for cell in value.__closure__ or ()]
            return [n for n in (*read, *(value.__defaults__ or ())) if type(n) is int]
        if isinstance(value, (list, tuple, dict)):
            return [number for item in value for number in within(item)]
        return [value] if type(value) is int else []

    return within([value for name, value in vars(scheduler).items() if name not in _COUNTS])


def stretch(
    scheduler: Any, old_lengths: list[int], new_lengths: list[int], ratios: Collection[float]
) -> bool:
    """Scale a scheduler's position, if a length of its has changed by about one of `ratios`.

    Those are the factors by which the training may have become longer. Returns whether it did so.
    """
    for old, new in sorted(zip(old_lengths, new_lengths), reverse=True):
        if old > 0 and old != new and any(abs(new / old / r - 1) < _NEAR for r in ratios if r != 1):
            for name in ("last_epoch", "T_cur"):
                if vars(scheduler).get(name, 0) > 0:
                    vars(scheduler)[name] = vars(scheduler)[name] * new // old
            return True
    return False


def carry_over(saved: Schedule, fresh: Schedule, ratios: Collection[float]) -> None:
    """Let a saved scheduler go on as the fresh one would, from the same share of its length.

    A function may have its length from anywhere. So its position is checked by the rate that it gives.
    """
    scheduler = saved.scheduler
    position = vars(scheduler).get("last_epoch", 0)
    is_stretched = stretch(scheduler, saved.lengths, fresh.lengths, ratios)
    functions = fresh.functions if is_stretched else vars(scheduler).get("lr_lambdas")
    if functions and saved.factor is not None:
        positions = [scheduler.last_epoch, position, *(int(position * ratio) for ratio in ratios)]
        scheduler.last_epoch = min(positions, key=lambda at: _miss(functions[0], at, saved.factor))
    if functions:
        scheduler.lr_lambdas = functions


def _miss(function: Any, position: int, factor: float | None) -> float:
    try:
        return abs(float(function(position) - factor))
    except Exception:  # The position may be past the end of a table.
        return math.inf
