"""Stands in for what is not loaded, and finds the variables that would lack it."""

from __future__ import annotations

import gc
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

_CONTAINERS = (tuple, list, dict, set, frozenset)


class Refused:
    """Takes the place of something that needs --trust."""

    __slots__ = ("what",)

    def __init__(self, what: str) -> None:
        self.what = repr(what)[1:-1][:120]


class RefusalError(Exception):
    """A step of the loading is not allowed. Its text names what was wanted."""


class Refusals:
    """What has been refused during one load."""

    def __init__(self) -> None:
        self._any = False
        self._lacking: dict[int, tuple[Any, Refused]] = {}

    def of(self, what: str) -> Refused:
        """Refuse something."""
        self._any = True
        return Refused(what)

    def spoil(self, value: Any, refused: Refused) -> None:
        """Note that an object has not been given all of its state."""
        self._lacking[id(value)] = value, refused

    def among(self, values: Any) -> Refused | None:
        """One that is in these nested containers."""
        return self._search(values, lambda v: gc.get_referents(v) if type(v) in _CONTAINERS else ())

    def within(self, value: Any, is_shared: Callable[[Any], bool]) -> Refused | None:
        """One that can be reached from a loaded variable."""

        def parts(one: Any) -> Any:
            if is_shared(one) or isinstance(one, ModuleType):
                return ()
            if type(one) is FunctionType:  # Its globals are variables of their own.
                return one.__closure__, one.__defaults__, one.__kwdefaults__, vars(one)
            if isinstance(one, type):
                return list(vars(one).values()) if one.__module__ == "__main__" else ()
            return gc.get_referents(one)

        return self._search(value, parts)

    def _search(self, start: Any, parts: Callable[[Any], Any]) -> Refused | None:
        waiting, seen = [start] if self._any else [], {}
        while waiting:
            value = waiting.pop()
            if type(value) is Refused:
                return value
            if id(value) in self._lacking:
                return self._lacking[id(value)][1]
            if id(value) not in seen and (found := parts(value)):
                seen[id(value)] = value
                waiting.extend(found)
        return None
