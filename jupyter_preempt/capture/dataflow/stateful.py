"""Tells the values that a statement changes merely by using them."""

from __future__ import annotations

import dis
import itertools
import re
from types import FunctionType
from typing import Any

from ...runner.state import rng
from ...runner.state.registry import from_notebook
from ...runner.state.variables import values_in

# Others may hold a generator, which `--replay` starts afresh.
_ITERATORS: tuple[type, ...] = (
    itertools.count,
    type(iter([])),
    type(iter(())),
    type(iter(range(0))),
)
_FILLS = re.compile(r"append|extend|insert|pop|update|setdefault|add")


def changes_when_used(value: Any) -> bool:
    """True for a random generator, a plain iterator, and a function with state of its own."""
    kind = type(value)
    if kind is FunctionType:
        return from_notebook(value) and _keeps_state(value)
    return kind in _ITERATORS or rng.stream_of(value) is not None


def _keeps_state(function: FunctionType) -> bool:
    """Whether it has attributes, assigns a `nonlocal`, or may fill a container of its own."""
    code = function.__code__
    if any(not name.startswith("__") for name in vars(function)):
        return True
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    own = [*(function.__defaults__ or ()), *values_in(cells).values()]
    has_a_container = any(type(part) in (list, dict, set) for part in own)
    steps = list(dis.get_instructions(code)) if cells or has_a_container else []
    if any(step.opname == "STORE_DEREF" and step.argval in cells for step in steps):
        return True
    assigns_an_item = any(step.opname == "STORE_SUBSCR" for step in steps)
    return has_a_container and (assigns_an_item or any(map(_FILLS.fullmatch, code.co_names)))
