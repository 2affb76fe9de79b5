"""Finds the changes of a cell from `exec` that no checkpoint would hold.

A resume imports the modules and defines the classes again, which takes back what was patched in.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from ..state.definitions import is_code
from ..state.own_modules import attributes_set_in, named


class Patches:
    """Made before the cell runs, and asked afterwards."""

    def __init__(self, namespace: dict[str, Any], is_the_users: Callable[[str], bool]) -> None:
        """`is_the_users` is asked about the name of a module."""
        self._namespace, self._is_the_users = namespace, is_the_users
        self._before = dict(self._users_code())

    def first(self, cell: ast.AST, variables: dict[str, Any]) -> str | None:
        """The name of something that the cell has changed only for this attempt."""
        for text, name in attributes_set_in(cell, uses=(ast.Store, ast.Del), unknown="…"):
            owner = named(variables, text)
            if owner is None:
                continue
            if not self._is_own(owner) or is_code(vars(owner).get(str(name))):
                return f"{text}.{name}"
        now = dict(self._users_code())
        return next((n for n, code in self._before.items() if now.get(n, code) is not code), None)

    def _is_own(self, code: Any) -> bool:
        name = code.__name__ if isinstance(code, ModuleType) else code.__module__
        return isinstance(name, str) and self._is_the_users(name)

    def _users_code(self) -> Iterator[tuple[str, Any]]:
        """The functions and classes of the user's modules, and the methods of the user's classes."""
        modules = (m for m in list(sys.modules.values()) if type(m) is ModuleType)
        spaces = [vars(m) for m in modules if "__name__" in vars(m) and self._is_own(m)]
        for space in [*spaces, self._namespace]:
            for name, value in list(space.items()):
                kind, path = type(value), f"{space['__name__']}.{name}"
                is_a_class = issubclass(kind, type)
                if space is not self._namespace and (is_a_class or kind is FunctionType):
                    yield path, value
                if is_a_class and self._is_own(value):
                    yield from _methods_of(value, path.removeprefix("__main__."))


def _methods_of(cls: type, path: str) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(cls).items()):
        if hasattr(type(value), "__get__"):
            yield f"{path}.{name}", value
