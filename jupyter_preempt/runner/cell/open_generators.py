"""Finds the job's own generators that are under way, and says what each was started with.

One that divides the data among the ranks cannot be carried over to another number of them.
"""

from __future__ import annotations

import collections
import gc
from collections.abc import Iterable, Iterator
from types import GeneratorType
from typing import Any

from ..devices import outline
from ..devices.parts import length_of, parts_of
from ..flow.frames import Frame, Loop
from ..rewrite import names
from ..rewrite.syntax import FRAME
from ..state.packing import ATOMS
from ..state.variables import values_in

_MOST = 5000


def _held_by(value: Any) -> Iterable[Any]:
    if type(value) is Frame:
        return [*values_in(value.cells).values(), *value.slots.values()]
    if type(value) is GeneratorType and value.gi_frame and FRAME in value.gi_code.co_varnames:
        return [value.gi_frame.f_locals[FRAME]]
    if hasattr(type(value), "__next__") and not type(value).__dictoffset__:
        return gc.get_referents(value)  # As for `enumerate` or `zip`.
    # A DataLoader's iterator is made anew for other ranks.
    is_torchs = any(str(kind.__module__).startswith("torch.") for kind in type(value).__mro__)
    is_passed_over = is_torchs or outline.is_array(value) or (length_of(value) or 0) > _MOST
    return () if is_passed_over else parts_of(value).values()


def behind(roots: Iterable[Any]) -> Iterator[Any]:
    """The nearest objects under these, also in iterators and generators, but not in torch's."""
    waiting, seen = collections.deque(roots), dict[int, Any]()
    while waiting and len(seen) < _MOST:
        value = waiting.popleft()
        if type(value) not in ATOMS and id(value) not in seen:
            seen[id(value)] = value
            waiting += _held_by(value)
            yield value


def under(roots: Iterable[Any]) -> dict[str, list[Any]]:
    """By "generator" and its path: its whole-number arguments, and the strides of its loops."""
    found: dict[str, list[Any]] = {}
    for frame in (value for value in behind(roots) if type(value) is Frame):
        source, values = frame.outline.source, values_in(frame.cells)
        parameters = () if source.path == "<genexpr>" else names.parameters(source.node())
        facts = found.setdefault(f"generator {source.path}", [])
        facts += [values[name] for name in parameters if type(values.get(name)) is int]
        facts += [own.range.step for own in frame.slots.values() if type(own) is Loop and own.range]
    return found
