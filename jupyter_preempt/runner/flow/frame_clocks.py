"""Keeps time away from counting in a plain frame, as `state.clocks` does in the user's code.

A variable is a start or a deadline if the function assigns it a clock's reading, or that plus a value.
"""

from __future__ import annotations

import datetime
import functools
import time
from types import CellType, CodeType
from typing import Any

from ..interpreter.bytecode import Bytecode, Instruction, bytecode_of, variables_of

_CLOCKS = {name: name for name in ("time", "monotonic", "perf_counter", "process_time")}
_CLOCKS.update(default_timer="perf_counter", now="time", utcnow="time")
_LOOKS_UP = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_BEFORE_A_CALL = ("PRECALL", "PUSH_NULL")
_PLUS = 0  # The argument of `BINARY_OP`.
_YEAR = 365 * 86400.0


@functools.lru_cache(maxsize=512)
def _starts_in(code: CodeType) -> dict[str, str]:
    """By variable: the clock that it is a reading of."""
    bytecode = bytecode_of(code)
    steps = [one for one in bytecode.instructions if one.name not in _BEFORE_A_CALL]
    found = {}
    for look_up, call in zip(steps, steps[1:]):
        is_a_clock = look_up.name in _LOOKS_UP and look_up.value in _CLOCKS
        if is_a_clock and (call.name, call.argument) == ("CALL", 0):
            found[_variable_given(bytecode, call)] = _CLOCKS[look_up.value]
    return {name: clock for name, clock in found.items() if name}


def _variable_given(bytecode: Bytecode, call: Instruction) -> str:
    """Follow a call's result on the stack, through sums, to the variable that gets it. Else ""."""
    one, place = call, bytecode.depths.get(call.end, 0)  # The depth at which it is on top.
    while one.falls_through and not one.jumps and one.end in bytecode.depths:
        one = bytecode.at(one.end)
        depth, after = bytecode.depths[one.start], bytecode.depths.get(one.end, 0)
        if one.name.startswith(("STORE_FAST", "STORE_DEREF")):
            names = one.value if type(one.value) is tuple else (one.value,)
            if depth - place < one.name.count("STORE"):
                return str(names[depth - place])
        elif one.name == "SWAP":
            ends = depth, depth - (one.argument or 1) + 1
            place = sum(ends) - place if place in ends else place
        elif (one.name, one.argument) == ("BINARY_OP", _PLUS):
            place = min(place, after)
        elif after <= place:
            break
    return ""


def readings_in(code: CodeType) -> dict[str, float]:
    """The clocks that this code reads, as they stand."""
    return {clock: getattr(time, clock)() for clock in _starts_in(code).values()}


def move_starts(code: CodeType, values: list[Any], saved: dict[str, float]) -> None:
    """Move the starts among a frame's values by as much as their clocks have moved since `saved`."""
    for name, clock in _starts_in(code).items():
        if clock not in saved:
            continue
        number = variables_of(code).index(name)
        seconds = getattr(time, clock)() - saved[clock]
        # A cell may be shared with other frames, and would be moved by each.
        if type(values[number]) is CellType:
            continue
        if type(values[number]) is datetime.datetime:
            values[number] += datetime.timedelta(seconds=seconds)
        elif type(values[number]) is float and abs(values[number] - saved[clock]) < _YEAR:
            values[number] += seconds
