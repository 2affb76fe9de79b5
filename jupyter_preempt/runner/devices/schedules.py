"""Keeps a learning-rate schedule at the same share of its length, where new hardware changes that.

With half the ranks, a schedule of `epochs * len(loader)` steps is twice as long.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping
from types import FunctionType
from typing import Any

_COUNTS = ("last_epoch", "_step_count", "T_cur")
_NEAR = 0.3  # Lengths are rounded up, so they do not change by quite the ratio of the ranks.


def among(objects: Iterable[Any]) -> list[Any]:
    return [o for o in objects if any(base.__name__ == "LRScheduler" for base in type(o).__mro__)]


def lengths_of(scheduler: Any, variables: Mapping[Any, Any]) -> list[int]:
    """The whole numbers among its settings, and among those of its functions."""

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


def stretch(scheduler: Any, then: list[int], now: list[int], ratios: Collection[float]) -> bool:
    """Whether one of its lengths has changed as the training's has, by one of these `ratios`."""
    for old, new in sorted(zip(then, now), reverse=True):
        if 0 < old != new and any(abs(new / old / r - 1) < _NEAR for r in ratios if r != 1):
            for name in ("last_epoch", "T_cur"):
                if vars(scheduler).get(name, 0) > 0:
                    vars(scheduler)[name] = vars(scheduler)[name] * new // old
            return True
    return False
