"""Takes a kernel's value back to the settings that it had when a training ended.

The kernel sends only its final values. A rebuild repeats the statements after the training, so what
these have set or added has to be undone first. The numbers in tensors cannot be taken back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..state import device_names
from ..state.definitions import is_constant
from . import outline
from .outline import Outline
from .parts import ITEM, Step, is_a, length_of, parts_of, put, remove

Edit = Callable[[], object]


class _CannotRewindError(Exception):
    """A part has been removed, or replaced by something of another kind."""


def rewind(value: Any, then: Outline) -> bool:
    """Make a value match an earlier outline of it. If that cannot be done, change nothing."""
    edits: list[Edit] = []
    waiting, seen = [(value, then)], set()
    try:
        while waiting:
            holder, known = waiting.pop()
            if id(holder) not in seen:
                seen.add(id(holder))
                waiting += _compare(holder, known, edits)
    except _CannotRewindError:
        return False
    for edit in edits:
        edit()
    return True


def _compare(holder: Any, then: Outline, edits: list[Edit]) -> list[tuple[Any, Outline]]:
    """Add the edits for one object. Returns its parts that are still to be compared."""
    now = outline.summary_of(holder)
    if now.get("kind") == then.get("kind") == "array":
        is_switched = {now["learns"], then["learns"]} == {True, False}
        if is_switched and holder.is_leaf and now["of"] == then["of"]:
            edits.append(functools.partial(setattr, holder, "requires_grad", then["learns"]))
        return []
    if "text" in now or "parts" not in then:
        _require(outline.matches(then, holder))
        return []
    parts, known = parts_of(holder), then["parts"]
    _require(now["kind"] == then["kind"] and known.keys() <= parts.keys())
    added = [step for step in parts if step not in known and is_constant(step[1])]
    _undo_additions(holder, then["size"], added, edits)
    inner = []
    for step, earlier in known.items():
        if "text" not in earlier:
            inner.append((parts[step], earlier))
        elif not (outline.matches(earlier, parts[step]) or device_names.is_device(parts[step])):
            _require(outline.has_its_whole_text(earlier) and not is_a(holder, tuple))
            edits.append(functools.partial(put, holder, step, earlier["text"]))
    return inner


def _undo_additions(holder: Any, size: int | None, added: list[Step], edits: list[Edit]) -> None:
    extra = (length_of(holder) or 0) - (size or 0)
    if is_a(holder, list) and extra > 0:
        edits.append(functools.partial(list.__delitem__, holder, slice(size, None)))
    elif not (is_a(holder, dict) and extra == len(added)):
        _require(extra == 0)
    edits += [functools.partial(remove, holder, step) for step in added if step[0] != ITEM]


def _require(condition: bool) -> None:
    if not condition:
        raise _CannotRewindError
