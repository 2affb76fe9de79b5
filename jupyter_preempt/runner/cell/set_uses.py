"""Warns when a resume cannot keep the order of a set, and the code depends on that order."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..flow.frames import Frame
from ..rewrite.set_readers import read_in_order
from ..state import set_order
from ..state.variables import values_in


class SetUses:
    """Knows the names under which the job's code loops over, lists or pops something."""

    def __init__(
        self, trees: Callable[[], Sequence[ast.AST]], warn: Callable[[str], object]
    ) -> None:
        self._trees, self._warn = trees, warn

    @functools.cached_property
    def _names(self) -> set[str]:
        read = read_in_order(node for tree in self._trees() for node in ast.walk(tree))
        return {node.id if isinstance(node, ast.Name) else node.attr for node in read}

    def warn_of(
        self,
        disordered: list[Any],
        variables: Mapping[str, Any],
        stack: Iterable[Frame],
        objects: Iterable[Any] = (),
    ) -> None:
        """Warn of those among these sets whose order matters. The other arguments may hold them."""
        if not disordered:
            return
        if not set_order.is_available():
            self._warn(
                "On this Python the order of a set cannot be saved. If the code loops over one, "
                "lists it or pops from it, the result may differ. Use `sorted`, or a dict."
            )
            return
        tables = [values_in(frame.cells) for frame in stack]
        tables.append({name.rpartition(":")[2]: value for name, value in variables.items()})
        for value in objects:
            with contextlib.suppress(AttributeError, TypeError):
                tables.append(object.__getattribute__(value, "__dict__"))
        ids = set(map(id, disordered))
        found = {n for table in tables for n in self._names & table.keys() if id(table[n]) in ids}
        for name in sorted(found):
            self._warn(
                f"The set `{name}` has another order after a resume, because its members' hashes "
                "depend on the process, as those of plain objects do. The code depends on that "
                "order, so the result may differ. Use a list or a dict."
            )
