"""Saves subclasses of dict and list that have their own way to add an item.

Pickle fills such an object through that method, and before it has its attributes. The method then
fails, or does to each item a second time what it did when the item was added.
"""

from __future__ import annotations

import copyreg
from collections import OrderedDict, deque
from types import FunctionType
from typing import Any

from . import own_pickles
from .attributes import by_type, items_of
from .registry import stored

_NEW = copyreg.__newobj__  # type: ignore[attr-defined]
# The methods that pickle calls to make each kind, a subclass before its base.
_CALLED = {
    OrderedDict: ("__init__", "__setitem__"),
    dict: ("__setitem__",),
    list: ("append", "extend"),
    deque: ("append", "extend"),
}


def _base_of(kind: type) -> Any:
    return next((base for base in _CALLED if issubclass(kind, base)), None)


@by_type
def is_one(kind: type) -> bool:
    """Whether pickle would run this type's own code to put its items back."""

    def is_own(name: str) -> bool:
        return isinstance(getattr(kind, name, None), FunctionType)

    has_its_own_way = is_own("__reduce__") or is_own("__reduce_ex__")
    is_known = kind in copyreg.dispatch_table or own_pickles.is_trusted(kind)
    return any(map(is_own, _CALLED.get(_base_of(kind), ()))) and not (has_its_own_way or is_known)


def with_items_as_they_are(value: Any, reduced: Any) -> Any:
    """Change such an object's reduction, so that loading it adds the items as its base class does."""
    make, arguments, state, _, _, setter = (*reduced, None, None, None, None)[:6]
    if isinstance(value, OrderedDict):
        make, arguments = _NEW, (type(value),)
    return make, arguments, (state, setter, items_of(value)), None, None, _fill


@stored("container.fill")
def _fill(value: Any, saved: tuple[Any, Any, list[Any]]) -> None:
    state, setter, items = saved
    base = _base_of(type(value))
    base.clear(value)
    if issubclass(base, dict):
        for key, item in zip(items[: len(items) // 2], items[len(items) // 2 :]):
            base.__setitem__(value, key, item)
    else:
        base.extend(value, items)
    own_pickles.set_state(value, state, setter)
