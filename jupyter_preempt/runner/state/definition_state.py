"""Finds the state inside the user's functions and classes, which defining them again would reset.

That is in closures, mutable defaults, attributes and caches. Each part has a dotted *path* from its
module or class, such as `Counter.total`, `bump.__closure__.calls` or `noise.__cache__`.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from . import caches, sentinels
from .attributes import leaves_of
from .groups import can_change

_CLOSURE, _DEFAULTS, _KEYWORDS, _CACHE = (
    "__closure__",
    "__defaults__",
    "__kwdefaults__",
    "__cache__",
)
_Part = tuple[str, Any]


def is_special(name: str) -> bool:
    """Whether a name is of the form `__name__`."""
    return name.startswith("__") and name.endswith("__")


def is_mutable(value: Any) -> bool:
    """Whether a value can hold state, by itself or as a tuple with such a value in it."""
    if type(value) is tuple:
        return any(map(is_mutable, leaves_of(value)))
    is_a_hint = type(value).__module__ in ("typing", "__future__") or _is_a_union(value)
    return can_change(value) and not is_a_hint and id(value) not in sentinels.of_libraries()


def _is_a_union(value: Any) -> bool:
    return type(value).__name__ == "UnionType"


def is_class_data(cls: type, name: str, value: Any) -> bool:
    """Whether an attribute is a plain value: not Python's own, a descriptor or a nested class."""
    return not (
        is_special(name)
        or name in ("_abc_impl", "_is_protocol", "_field_defaults")
        or hasattr(type(value), "__get__")
        or (isinstance(value, type) and value.__qualname__ == f"{cls.__qualname__}.{name}")
    )


class Search:
    """Walks through definitions, each only once, and gives the parts that are state."""

    def __init__(
        self, is_own: Callable[[Any], bool], is_set: Callable[[Any, str, Any], bool]
    ) -> None:
        """`is_own` says whether a function or class is the user's.

        `is_set(owner, name, value)` says whether code may have replaced a value that is not mutable.
        """
        self._is_own, self._is_set = is_own, is_set
        self._seen: set[int] = set()

    def within(self, value: Any, path: str) -> Iterator[_Part]:
        """The state in a function, a class or a wrapper of one, with paths that go on from `path`."""
        kind = type(value)
        if id(value) in self._seen:
            return
        if kind is FunctionType or kind is caches.CACHED:
            self._seen.add(id(value))
            yield from self._in_function(value, path)
        elif issubclass(kind, type) and self._is_own(value):
            self._seen.add(id(value))
            yield from self._in_class(value, path)
        elif kind is staticmethod:
            yield from self.within(value.__func__, path)
        elif kind is classmethod:
            yield from self.within(value.__func__, f"{path}.__func__")
        elif kind is property:
            yield from self.within(value.fget, f"{path}.fget")
            yield from self.within(value.fset, f"{path}.fset")

    def _part(self, owner: Any, name: str, value: Any, path: str) -> Iterator[_Part]:
        is_a_cache = type(value) is caches.CACHED
        if not is_a_cache and (is_mutable(value) or self._is_set(owner, name, value)):
            yield path, value
        else:
            yield from self.within(value, path)

    def _in_class(self, cls: type, path: str) -> Iterator[_Part]:
        # A library's metaclass keeps tables of its own among the attributes.
        is_plain = type(cls) in (type, abc.ABCMeta) or self._is_own(type(cls))
        for name, value in list(vars(cls).items()):
            if not is_class_data(cls, name, value):
                yield from self.within(value, f"{path}.{name}")
            elif is_plain:
                yield from self._part(cls, name, value, f"{path}.{name}")

    def _in_function(self, function: Any, path: str) -> Iterator[_Part]:
        is_a_cache = type(function) is caches.CACHED
        if is_a_cache and not caches.is_the_users(function):
            return
        if is_a_cache:
            yield f"{path}.{_CACHE}", caches.Content(function)
        elif self._is_own(function):
            yield from self._in_code(function, path)
        if is_a_cache or self._is_own(function):
            for name, value in list(vars(function).items()):
                if not is_special(name) and name != "cache_parameters" and name.isidentifier():
                    yield from self._part(function, name, value, f"{path}.{name}")
        yield from self.within(vars(function).get("__wrapped__"), f"{path}.__wrapped__")

    def _in_code(self, function: FunctionType, path: str) -> Iterator[_Part]:
        for view in (_CLOSURE, _DEFAULTS, _KEYWORDS):
            for name, value in _view(function, view).items():
                owner = function.__code__ if view == _CLOSURE else None
                if not (is_special(name) or name.startswith("_type_")) or name.startswith(
                    "__dataclass_dflt"
                ):
                    yield from self._part(owner, name, value, f"{path}.{view}.{name}")


def _view(function: FunctionType, view: str) -> dict[str, Any]:
    """A function's closure, defaults or keyword defaults, by name or number."""
    if view == _DEFAULTS:
        return {str(number): value for number, value in enumerate(function.__defaults__ or ())}
    if view == _KEYWORDS:
        return function.__kwdefaults__ or {}
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # Not bound yet.
            found[name] = cell.cell_contents
    return found


def value_at(root: Any, path: str) -> Any:
    """The value at a path. Raises `AttributeError` if there is none."""
    value, steps = root, iter(path.split("."))
    for step in steps:
        if step in (_CLOSURE, _DEFAULTS, _KEYWORDS) and (name := next(steps, None)):
            if name not in _view(value, step):
                raise AttributeError(name)
            value = _view(value, step)[name]
        else:
            value = caches.Content(value) if step == _CACHE else getattr(value, step)
    return value


def put_at(root: Any, path: str, value: Any) -> None:
    """Set the value at a path. A part of a function that it no longer has is passed over."""
    *steps, name = path.split(".")
    view = steps.pop() if steps and steps[-1] in (_CLOSURE, _DEFAULTS, _KEYWORDS) else None
    try:
        owner = value_at(root, ".".join(steps)) if steps else root
    except AttributeError:
        if view or name == _CACHE:
            return
        raise
    if name == _CACHE:
        if type(owner) is caches.CACHED:
            value.put_into(owner)
    elif view is None:
        setattr(owner, name, value)
    elif type(owner) is FunctionType:
        _put_in_function(owner, view, name, value)


def _put_in_function(function: Any, view: str, name: str, value: Any) -> None:
    free = function.__code__.co_freevars
    if view == _CLOSURE and name in free:
        function.__closure__[free.index(name)].cell_contents = value
    elif view == _DEFAULTS and name in _view(function, view):
        function.__defaults__ = tuple({**_view(function, view), name: value}.values())
    elif view == _KEYWORDS and name in _view(function, view):
        function.__kwdefaults__[name] = value
