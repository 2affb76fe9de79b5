"""Finds the variables that a cell's open loops use, by which their steps are compared."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ..flow.frames import Frame, Loop
from ..rewrite import names


def in_use(stack: Sequence[Frame], key: str) -> Iterator[tuple[str, Any]]:
    """Each with its value: first those of the innermost loop, whose key this is, then outwards."""
    seen = set()
    for frame in reversed(stack):
        points = frame.outline.points
        loops = [k for k, slot in reversed(list(frame.slots.items())) if type(slot) is Loop]
        for place in (key if frame is stack[-1] else frame.at, *loops):
            for name in _names_in(points[place].node) if place in points else ():
                if name not in seen:
                    with contextlib.suppress(KeyError, ValueError):  # A built-in, or not bound yet.
                        value = frame.value_of(name)
                        seen.add(name)
                        yield name, value


@functools.cache
def _names_in(node: ast.AST) -> list[str]:
    """What the code assigns, and then what it reads."""
    read = (part.id for part in names.in_scope([node]) if isinstance(part, ast.Name))
    return [name for name in dict.fromkeys([*names.bindings([node]), *read]) if name[0] != "_"]
