"""Keeps a time budget going across the resumes of `preempt.loop`, whose set-up reads the clock anew."""

from __future__ import annotations

import ctypes
import sys
from types import CellType, FrameType
from typing import Any

from ..state import temporary_state
from ..state.clocks import JobClocks, SavedClocks
from ..state.variables import globals_of


def go_on(clocks: JobClocks, saved: SavedClocks, state: dict[str, Any], caller: FrameType) -> None:
    """Move the starts in the restored `state` ahead, and those around the loop's `caller` back."""
    named = [value for _, value in temporary_state.reachable(state)]
    is_a_function = caller.f_locals is not caller.f_globals
    local = dict(caller.f_locals) if is_a_function else {}
    cells = {name: CellType(value) for name, value in local.items()}
    nearby = (
        pair for v in globals_of(caller.f_globals).values() for pair in temporary_state.reachable(v)
    )
    objects = [caller.f_globals, *(v for _, v in nearby), *local.values()]
    ids = set(map(id, named))
    own = clocks.starts_in(
        [value for value in objects if id(value) not in ids],
        [([caller.f_code.co_name], cells)],
        None,
    )
    clocks.go_on_from(saved, [*own, *clocks.starts_in(named, [], saved)], own)
    for name, cell in cells.items():
        if cell.cell_contents is not local[name]:
            caller.f_locals[name] = cell.cell_contents
            if sys.version_info < (3, 13):  # Until then, `f_locals` is only a copy.
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(caller), ctypes.c_int(0))
