"""Mends the reduction of objects that pickle would save, and then fail to load.

It loads an object by making a blank one, and asking that for `__setstate__`. The first fails if
`__new__` needs arguments, as `pandas.ExcelWriter`'s does. The second recurses without end if
`__getattr__` hands on to an attribute, as that of a wrapper around a file does. A subclass of
`defaultdict`, such as those in an openpyxl workbook, is called with the wrong arguments.
"""

from __future__ import annotations

import copyreg
import inspect
from collections import defaultdict
from types import FunctionType
from typing import Any

from . import registry

_NEW = copyreg.__newobj__  # type: ignore[attr-defined]


def needs_mending(kind: type) -> bool:
    """Whether pickle may fail to load this type's objects."""
    return _new_needs_arguments(kind) or _hands_on(kind) or _is_an_own_defaultdict(kind)


def mended(value: Any, reduced: Any) -> Any:
    """What `__reduce_ex__` has given for an object, in a form that loads."""
    kind = type(value)
    if _is_an_own_defaultdict(kind):
        attributes = getattr(value, "__dict__", None), {"default_factory": value.default_factory}
        return _NEW, (kind,), attributes, None, iter(value.items())
    if type(reduced) is not tuple or reduced[0] is not _NEW:
        return reduced
    make, arguments, state, items, entries = (*reduced, None, None, None)[:5]
    if arguments == (kind,) and _new_needs_arguments(kind):
        make = registry.resolve("builtin.blank")
    if type(state) is dict and _hands_on(kind):
        return make, arguments, state, items, entries, registry.resolve("builtin.attributes")
    return make, arguments, state, items, entries


def _new_needs_arguments(kind: type) -> bool:
    own = [vars(base)["__new__"] for base in kind.__mro__[:-1] if "__new__" in vars(base)]
    if not own or not all(isinstance(new, staticmethod) for new in own):
        return False
    try:
        inspect.signature(kind.__new__).bind(kind)
    except TypeError:
        return True
    return False


def _is_an_own_defaultdict(kind: type) -> bool:
    if not issubclass(kind, defaultdict):
        return False
    own = {name for base in kind.__mro__[: kind.__mro__.index(defaultdict)] for name in vars(base)}
    return "__init__" in own and own.isdisjoint(("__reduce__", "__reduce_ex__", "__setstate__"))


def _hands_on(kind: type) -> bool:
    names = {name: value for base in kind.__mro__[::-1] for name, value in vars(base).items()}
    return isinstance(names.get("__getattr__"), FunctionType) and "__setstate__" not in names
