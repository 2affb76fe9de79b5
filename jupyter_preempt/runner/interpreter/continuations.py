"""Makes a *continuation*: a copy of a code object that begins in the middle.

It is the original's instructions behind a prologue, which fills the variables and the stack and then
jumps. The prologue takes each value from a `Feed` as `-feed`. Negation is the one way to run Python
code whose instruction is the same in every version.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from .bytecode import Handler, bytecode_of, variables_of
from .frame_memory import Empty

_UNIT = 2  # Bytes in an instruction without its caches.
_NO_LINE, _ONLY_A_LINE = 15, 13  # Kinds of entry in a line table.


class Position(NamedTuple):
    """Where a continuation goes on. `filled` has False for each slot that is empty there."""

    offset: int  # Of the instruction that is to run next, or of the call that is under way.
    is_in_a_call: bool
    filled: tuple[bool, ...]


class Feed:
    """Gives a prologue its values, and then makes its last step."""

    def __init__(self, code: CodeType, position: Position) -> None:
        self.code = code  # The original, which the continuation's frames are saved with.
        self.position = position
        self.shift = 0  # The length of the prologue.
        self._values: list[Any] = []
        self._last_step: Callable[[], Any] | None = None

    def fill(self, values: Sequence[Any], last_step: Callable[[], Any]) -> None:
        """In a call, what `last_step` returns is that call's result."""
        self._values = [value for value in reversed(values) if value is not Empty]
        self._last_step = last_step

    def __neg__(self) -> Any:
        if self._values:
            return self._values.pop()
        last_step, self._last_step = self._last_step, None
        assert last_step
        return last_step()


def feed_of(code: CodeType) -> Feed | None:
    """The feed of a continuation. Other code has none."""
    last = code.co_consts[-1:]
    return last[0] if last and type(last[0]) is Feed else None


def place_of(frame: FrameType) -> tuple[CodeType, int]:
    """A frame's original code, and its offset in that."""
    feed = feed_of(frame.f_code)
    if feed is None:
        return frame.f_code, frame.f_lasti
    offset = frame.f_lasti - feed.shift
    return feed.code, offset if offset >= 0 else feed.position.offset


def is_in_its_prologue(frame: FrameType) -> bool:
    """Whether a frame is a continuation's that has not made its jump."""
    feed = feed_of(frame.f_code)
    return feed is not None and frame.f_lasti < feed.shift


def _instruction(name: str, argument: int = 0) -> bytes:
    high = _instruction("EXTENDED_ARG", argument >> 8) if argument > 0xFF else b""
    return high + bytes([dis.opmap[name], argument & 0xFF])


def _parameter_count(code: CodeType) -> int:
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(
        code.co_flags & inspect.CO_VARKEYWORDS
    )
    return code.co_argcount + code.co_kwonlyargcount + starred


def continuation(feed: Feed) -> CodeType:
    """Make the code that goes on from the feed's position."""
    code, position = feed.code, feed.position
    bytecode = bytecode_of(code)
    site = bytecode.at(position.offset)
    take = _instruction("LOAD_CONST", len(code.co_consts)) + _instruction("UNARY_NEGATIVE")
    # The original's first instructions make its cells, and its generator if it is one.
    filling = code.co_code[: next(one.end for one in bytecode.instructions if one.name == "RESUME")]
    count = len(variables_of(code))
    for number, is_filled in enumerate(position.filled):
        if number - count in bytecode.open_excepts(
            site.start
        ):  # It is given the one being handled.
            filling += take + _instruction("PUSH_EXC_INFO") + _instruction("POP_TOP")
        elif number >= count:
            filling += take if is_filled else _instruction("PUSH_NULL")
        elif is_filled:
            filling += take + _instruction("STORE_FAST", number)
        elif number < _parameter_count(code):
            filling += _instruction("DELETE_FAST", number)
    if position.is_in_a_call:
        jump = _instruction("JUMP_FORWARD", site.end // _UNIT)
    else:
        jump = _instruction("POP_TOP") + _instruction("JUMP_FORWARD", site.start // _UNIT)
    shift = feed.shift = len(filling + take + jump)

    handlers = [
        Handler(one.start + shift, one.end + shift, one.target + shift, *one[3:])
        for one in bytecode.handlers
    ]
    if around := bytecode.handler_of(site.start):  # The last step's errors are those of the site.
        step = len(filling), len(filling + take)
        handlers.insert(0, Handler(*step, around.target + shift, *around[3:]))
    down = (site.line or code.co_firstlineno) - code.co_firstlineno
    lines = _no_lines(len(filling)) + _line(len(take), down) + _line(len(jump), -down)
    changes: dict[str, Any] = {
        "co_code": filling + take + jump + code.co_code,
        "co_consts": (*code.co_consts, feed),
        "co_stacksize": code.co_stacksize + 2,
        "co_linetable": lines + code.co_linetable,
        "co_exceptiontable": b"".join(map(_table_entry, handlers)),
    }
    return code.replace(**changes)


def start(code: CodeType, namespace: dict[str, Any]) -> Any:
    """Call a function's continuation. That of a generator function returns its generator."""
    closure = tuple(CellType() for _ in code.co_freevars)
    keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    function = FunctionType(code, namespace, None, None, closure)
    return function(*[None] * code.co_argcount, **dict.fromkeys(keywords))


def _no_lines(size: int) -> bytes:
    whole, rest = divmod(size // _UNIT, 8)
    return bytes(0x80 | _NO_LINE << 3 | units - 1 for units in [8] * whole + [rest] if units)


def _line(size: int, down: int) -> bytes:
    """An entry for up to 8 units, whose line is `down` from that of the entry before."""
    number = -down << 1 | 1 if down < 0 else down << 1
    entry = [0x80 | _ONLY_A_LINE << 3 | size // _UNIT - 1]
    while number >= 0x40:
        entry.append(0x40 | number & 0x3F)
        number >>= 6
    return bytes([*entry, number])


def _table_entry(handler: Handler) -> bytes:
    start, end, target = (offset // _UNIT for offset in handler[:3])
    entry: list[int] = []
    for number in (start, end - start, target, handler.depth << 1 | handler.pushes_offset):
        digits = [number & 0x3F]
        while number := number >> 6:
            digits.insert(0, 0x40 | number & 0x3F)
        entry += digits
    entry[0] |= 0x80
    return bytes(entry)
