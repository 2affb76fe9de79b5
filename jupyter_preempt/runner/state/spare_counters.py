"""Keeps an object's own pickle from changing the object.

Python cannot look at a counter without moving it, so a `__getstate__` may call `next` on one.
Each checkpoint would then change the job's result.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

from .attributes import attributes_of, set_attributes

COUNTERS: set[type] = {itertools.count, type(iter(range(0))), type(iter([])), type(iter(()))}


def _copy_of(counter: Any) -> Any:
    if type(counter) is not itertools.count:
        return copy.copy(counter)
    try:  # Python 3.14 cannot copy it.
        return itertools.count(*ast.literal_eval(f"{repr(counter).removeprefix('count')[:-1]},)"))
    except (ValueError, SyntaxError):  # It counts in numbers of another kind.
        return counter


@contextlib.contextmanager
def counters_set_aside(holder: Any) -> Iterator[None]:
    """In this block an object has copies in the place of its counters."""
    counters = {n: part for n, part in attributes_of(holder).items() if type(part) in COUNTERS}
    if counters:
        set_attributes(holder, {name: _copy_of(part) for name, part in counters.items()})
    try:
        yield
    finally:
        if counters:
            set_attributes(holder, counters)
