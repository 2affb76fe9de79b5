"""Stands in for `list`, `sum` and their kin with Python loops, in which checkpoints can be taken.

What the built-in ones have gathered so far is out of reach until they return.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from ..system.own_code import saveable

_MOST_FLOATS = 1_000_000
_READY = frozenset({list, tuple, dict, set, frozenset, range, str, bytes})


def gathered(function: Any, items: Any, /, *args: Any, **keywords: Any) -> Any:
    """`function(items, ...)`, where that was written as one of these built-in functions."""
    is_lazy = type(items) not in _READY and (
        hasattr(type(items), "__next__") or "tqdm" in type(items).__module__
    )
    if is_lazy and function in (list, tuple, sorted):
        return _collect(function, items, args, keywords)
    if is_lazy and function is sum and not (args or keywords):
        return _add_up(items)
    return function(items, *args, **keywords)


@saveable
def _collect(function: Callable[..., Any], items: Any, args: Any, keywords: Any) -> Any:
    found = []
    for item in items:
        found.append(item)
    return (
        found if function is list and not (args or keywords) else function(found, *args, **keywords)
    )


@saveable
def _add_up(items: Any) -> Any:
    """Since Python 3.12 `sum` adds floats more exactly than `+` does, so those are left to it."""
    total, rest = 0, iter(items)
    floats: list[float] = []
    for item in rest:
        if type(item) in (int, bool) and not floats:
            total += item
        elif type(item) in (int, bool, float):
            floats.append(item)
            if len(floats) == _MOST_FLOATS:
                return sum(itertools.chain(floats, rest), total)
        else:
            return _add_objects(sum(floats, total) + item, rest)
    return sum(floats, total)


@saveable
def _add_objects(total: Any, rest: Any) -> Any:
    for item in rest:
        total = total + item
    return total
