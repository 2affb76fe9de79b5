"""The generators that compiled Numba code draws from. They are apart from NumPy's and Python's."""

from __future__ import annotations

import ctypes
import sys

MODULE = "numba._helperlib"


class _Generator(ctypes.Structure):
    # Numba's own `rnd_get_state` leaves out the normal number that is held over for the next draw.
    _fields_ = (
        ("index", ctypes.c_int),
        ("words", ctypes.c_uint * 624),
        ("has_normal", ctypes.c_int),
        ("normal", ctypes.c_double),
    )


def _generators() -> list[_Generator]:
    """The calling thread's: that of `numpy.random`, and that of `random`."""
    helpers = sys.modules[MODULE]
    addresses = helpers.rnd_get_np_state_ptr(), helpers.rnd_get_py_state_ptr()
    return list(map(_Generator.from_address, addresses))


def get() -> list[bytes]:
    """Their states."""
    return list(map(bytes, _generators()))


def restore(states: list[bytes]) -> None:
    """Give them these states."""
    for generator, state in zip(_generators(), states):
        ctypes.memmove(ctypes.addressof(generator), state, ctypes.sizeof(generator))
