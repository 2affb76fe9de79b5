"""Tells the job's own background work from that of libraries, and sees what it shares with the job."""

from __future__ import annotations

import contextlib
import functools
import sys
from types import CellType, FrameType, FunctionType, MethodType
from typing import Any

from ..flow import frames
from ..flow.iterators import Tape
from ..rewrite.sources import SOURCES, nested_code
from ..state import temporary_state
from ..state.definitions import global_reads, is_code
from ..state.groups import can_change
from ..state.registry import type_name
from ..system.own_code import is_runner_code

_PASSED_THROUGH = ("concurrent.futures", "multiprocessing", "threading")
_OF_A_TAPE = (Tape.items.__code__, Tape.seek.__code__)


def is_called_by_the_job() -> bool:
    """Whether the nearest caller, beyond the runner and Python's own pools, is the user's code."""
    frame: Any = sys._getframe(1)
    while frame and (
        is_runner_code(frame.f_code.co_filename)
        or str(frame.f_globals.get("__name__")).startswith(_PASSED_THROUGH)
    ):
        frame = frame.f_back
    return bool(frame) and is_the_jobs_frame(frame)


def is_the_jobs_frame(frame: FrameType) -> bool:
    """Whether a frame runs the notebook's code, or that of one of the user's modules."""
    return frame.f_globals is frames.notebook() or frame.f_code.co_filename in SOURCES.modules


def name_of(call: Any) -> str:
    """The name of the function behind a call, for a message."""
    function = call.func if type(call) is functools.partial else call
    return str(getattr(function, "__qualname__", type_name(function))).rpartition("<locals>.")[2]


def tape_at_work() -> tuple[Tape, bool] | None:
    """The outermost tape whose iterator is running in this thread, and whether that is its replay."""
    frame: Any = sys._getframe(1)
    found = None
    while frame:
        if frame.f_code in _OF_A_TAPE:
            found = frame.f_locals["self"], frame.f_code is Tape.seek.__code__
        frame = frame.f_back
    return found


def is_inside_a_tape() -> bool:
    """Whether a library's iterator is running, whose replay will start the same work again."""
    return tape_at_work() is not None


def globals_used_around(root: Any) -> dict[tuple[str, str], dict[str, Any]]:
    """The global variables that the user's code near `root` names: by module and name, their home."""
    return used_around(root)[0]


def used_around(root: Any) -> tuple[dict[tuple[str, str], dict[str, Any]], list[Any]]:
    """`globals_used_around`, and the functions, classes and modules that lead to them."""
    parts = [root.func, root.args, root.keywords] if type(root) is functools.partial else root
    parts = [root, root.__self__] if type(root) is MethodType else parts
    near = [value for _, value in temporary_state.reachable(parts)]
    waiting, seen = [*near, *map(type, near)], dict[int, Any]()
    found = {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, type):
            own = [base for base in value.__mro__ if not base.__module__.startswith("torch.")]
            waiting += [member for base in own for member in vars(base).values()]
        elif type(value) in (MethodType, staticmethod, classmethod, functools.partial):
            waiting.append(getattr(value, "__func__", None) or value.func)
        elif type(value) is FunctionType and frames.unwrap(value):
            home = value.__globals__
            for name in sorted(_names_in(value) & home.keys()):
                waiting.append(home[name])
                if not (is_code(home[name]) or name.startswith("_preempt_")):
                    found[home.get("__name__", ""), name] = home
    return dict(sorted(found.items(), key=lambda entry: entry[0])), [
        *filter(is_code, seen.values())
    ]


def _names_in(function: FunctionType) -> set[str]:
    codes = (function.__code__, *nested_code(function.__code__))
    names = {name for code in codes for name in code.co_names}
    source = SOURCES.of(function.__code__)  # A generator's body is compiled apart.
    return names | {read.name for read in (global_reads(source) if source else ())}


def shares_state(call: Any) -> bool:
    """Whether a call can reach anything that may change: by arguments, closures or globals."""
    waiting, seen = [call], set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        parts = parts_of(value)
        if parts is None and can_change(value):
            return True
        waiting += parts or ()
    return False


def parts_of(value: Any) -> list[Any] | None:
    """What a function, or something that only wraps one, leads to. None for any other value."""
    kind = type(value)
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is tuple:
        return list(value)
    if kind is CellType:
        with contextlib.suppress(ValueError):
            return [value.cell_contents]
        return []
    if kind is not FunctionType or not frames.unwrap(value):
        return None
    named = [value.__globals__[name] for name in _names_in(value) if name in value.__globals__]
    return [*named, *(value.__closure__ or ()), *(value.__defaults__ or ())]
