"""Reads a live frame's variables and value stack, which Python does not show, from its memory.

Nothing is ever written there. A slot is turned into an object only where the interpreter is known
to own it. `is_known` has to confirm the layout before anything else is read.
"""

from __future__ import annotations

import ctypes
import struct
import sys
import sysconfig
from types import FrameType
from typing import Any, NamedTuple

from .bytecode import variables_of


class _Layout(NamedTuple):
    """The offsets of some fields of `_PyInterpreterFrame`."""

    code: int
    previous: int
    function: int
    slots: int


_LAYOUTS = {
    (3, 11): _Layout(code=32, previous=48, function=0, slots=72),
    (3, 12): _Layout(code=0, previous=8, function=16, slots=72),
    (3, 13): _Layout(code=0, previous=8, function=16, slots=72),
    (3, 14): _Layout(code=0, previous=8, function=16, slots=80),
}
_WORD = 8
_DATA_OF_A_FRAME_OBJECT = 24
_IS_ENTRY = 68  # In Python 3.11: whether C code has made the call.
_TAGS = 0b11  # Since Python 3.14 these bits mark a borrowed reference, or with both, a number.
_layout = _LAYOUTS.get(sys.version_info[:2], _Layout(0, 0, 0, 0))


class Empty:
    """Stands for a slot that holds nothing, such as a variable that has no value."""


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _data_of(frame: FrameType) -> int:
    return _word_at(id(frame) + _DATA_OF_A_FRAME_OBJECT)


def is_known(frame: FrameType) -> bool:
    """Whether this Python keeps its frames in a way that is known here, going by one of them."""
    is_usual = struct.calcsize("P") == _WORD and object.__basicsize__ == 2 * _WORD
    is_cpython = sys.implementation.name == "cpython"
    if not (is_usual and is_cpython and sys.version_info[:2] in _LAYOUTS):
        return False
    if sysconfig.get_config_var("Py_GIL_DISABLED") or sysconfig.get_config_var("Py_DEBUG"):
        return False
    return _word_at(_data_of(frame) + _layout.code) & ~_TAGS == id(frame.f_code)


def addresses_in(frame: FrameType, first: int, count: int) -> list[int]:
    """The addresses in some slots, with 0 for an empty one. The variables come before the stack."""
    start = _data_of(frame) + _layout.slots
    words = (_word_at(start + _WORD * number) for number in range(first, first + count))
    return [0 if word & _TAGS == _TAGS else word & ~_TAGS for word in words]


def is_alive(address: int) -> bool:
    """Whether the object in a slot still has references."""
    return ctypes.c_uint32.from_address(address).value != 0


def object_at(address: int) -> Any:
    """The object in a slot that the frame owns."""
    return ctypes.cast(address, ctypes.py_object).value if address else Empty


def values_in(frame: FrameType, depth: int) -> list[Any]:
    """A frame's variables, and then the lowest `depth` values of its stack."""
    count = len(variables_of(frame.f_code)) + depth
    return [object_at(address) for address in addresses_in(frame, 0, count)]


def function_of(frame: FrameType) -> Any:
    """The function that a frame is a call of."""
    return object_at(_word_at(_data_of(frame) + _layout.function) & ~_TAGS)


def is_called_directly(callee: FrameType, caller: FrameType) -> bool:
    """Whether the interpreter has gone from one frame into the other with no C code in between."""
    if sys.version_info[:2] == (3, 11):
        return not ctypes.c_bool.from_address(_data_of(callee) + _IS_ENTRY).value
    return _word_at(_data_of(callee) + _layout.previous) == _data_of(caller)
