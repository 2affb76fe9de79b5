"""Saves the standard library's objects that pickle refuses, or brings back as something else."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import enum
import functools
import gc
import importlib
import itertools
import operator
import os
import random
import sys
import tempfile
import threading
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from . import sentinels
from .packing import Packer, reduce_plainly
from .registry import UnsaveableError, reduces, stored, type_name


@stored("builtin.missing")
class Missing:
    """Is loaded in place of an object that could not be saved."""

    def __init__(self, what: str) -> None:
        self.what = what

    def __repr__(self) -> str:
        return f"<{self.what}, which could not be saved>"

    def __reduce__(self) -> Any:
        return Missing, (self.what,)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"this {self.what} could not be saved, so it has no `{name}`")


@stored("builtin.global")
def module_global(module: str, path: str = "") -> Any:
    """Import a module, and return it or the attribute at a dotted path in it."""
    found = importlib.import_module(module)
    return functools.reduce(getattr, filter(None, path.split(".")), found)


def by_reference(packer: Packer, value: Any, module: str, path: str) -> Any:
    """Reduce one of a library's global objects to its name, so that the reader uses its own."""
    packer.note("by reference", value)
    return module_global, (module, path)


def by_attributes(value: Any, attributes: dict[str, Any] | None = None) -> Any:
    """Reduce an object to its attributes, bypassing its class's own pickling."""
    state = dict(vars(value) if attributes is None else attributes)
    return _blank, (type(value),), state, None, None, _set_attributes


def by_the_objects(table: Mapping[int, Any]) -> list[tuple[Any, Any]]:
    """The entries of a table that a library keeps by `id()`, each with the object that has the id."""
    found = {id(value): value for value in gc.get_objects() if id(value) in table} if table else {}
    return [(found[key], entry) for key, entry in table.items() if key in found]


@stored("builtin.blank")
def _blank(kind: type) -> Any:
    return object.__new__(kind)


@stored("builtin.attributes")
def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    object.__getattribute__(value, "__dict__").update(attributes)


@reduces(types.ModuleType)
def _module(packer: Packer, module: types.ModuleType) -> Any:
    loaded = sys.modules.get(module.__name__)
    # transformers replaces its own module with a copy.
    is_a_copy = loaded and vars(module).get("__file__", 0) == vars(loaded).get("__file__")
    if loaded is not module and not is_a_copy:
        raise UnsaveableError(f"holds the module {module.__name__}, which cannot be imported")
    packer.note("module", module.__name__)
    return module_global, (module.__name__,)


@reduces(random.Random)
def _random(packer: Packer, generator: random.Random) -> Any:
    if generator is random._inst:
        return by_reference(packer, generator, "random", "_inst")
    return (random.SystemRandom, ()) if type(generator) is random.SystemRandom else None


@reduces(enum.Enum)
def _enum_member(packer: Packer, member: enum.Enum) -> Any:
    """Pickle finds a member by its value, whose copy is not equal if it holds NaN or an object."""
    kind = type(member)
    is_named = kind.__members__.get(member._name_) is member  # A union of flags is not.
    if not is_named or type(member._value_) in (int, str):
        return None
    return operator.getitem, (kind, member._name_)


@reduces(type(os.environ))
def _environment(packer: Packer, environment: Any) -> Any:
    return by_reference(
        packer, environment, "os", "environ" if environment is os.environ else "environb"
    )


@reduces(type(dataclasses.MISSING), type(dataclasses._FIELD))  # type: ignore[attr-defined]
def _dataclass_marker(packer: Packer, marker: Any) -> Any:
    return by_reference(packer, marker, "dataclasses", getattr(marker, "name", "MISSING"))


@stored("builtin.new")
def _new(kind: str, *arguments: Any) -> Any:
    makers: dict[str, Any] = {
        "mappingproxy": types.MappingProxyType,
        "lock": threading.Lock,
        "RLock": threading.RLock,
        "_local": threading.local,
        "ref": weakref.ref,
        "dead ref": lambda: weakref.ref(set()),
        "exception": lambda kind, args: kind.__new__(kind, *args),
        "view": lambda mapping, name: getattr(mapping, name)(),
    }
    return makers[kind](*arguments)


@reduces(types.MethodType)
def _method(packer: Packer, method: types.MethodType) -> Any:
    if method is builtins.open:  # The job's replacement, which holds this attempt's own files.
        return by_reference(packer, method, "builtins", "open")
    # Pickle would look the method up by name, which misses one that was attached to the instance.
    owner, function = method.__self__, method.__func__
    if isinstance(function, types.FunctionType):
        return _bind, (owner, function)
    if getattr(owner, getattr(function, "__name__", ""), None) != method:
        return _bind, (owner, function)
    return None


@stored("builtin.bind")
def _bind(instance: Any, function: Any) -> types.MethodType:
    return types.MethodType(function, instance)


@reduces(types.MappingProxyType)
def _mapping_proxy(packer: Packer, proxy: Any) -> Any:
    return _new, ("mappingproxy", gc.get_referents(proxy)[0])


@reduces(type(threading.Lock()), type(threading.RLock()))
def _lock(packer: Packer, lock: Any) -> Any:
    return _new, (type(lock).__name__,)


@reduces(weakref.ref)
def _weak(packer: Packer, reference: Any) -> Any:
    target = reference()
    if isinstance(reference, weakref.WeakMethod):
        return (weakref.WeakMethod, (target,)) if target else (_new, ("dead ref",))
    if target is None:
        return _new, ("dead ref",)
    # Nothing would keep a copy of a library's own object alive. Flax refers so to JAX's trace.
    if not callable(target) and (home := sentinels.home_of(target)):
        return _weak_to_a_global, home
    return _new, ("ref", target)


@stored("builtin.weak-global")
def _weak_to_a_global(module: str, name: str) -> Any:
    target = getattr(importlib.import_module(module), name, None)
    return _new("dead ref") if target is None else weakref.ref(target)


@reduces(weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
def _weak_mapping(packer: Packer, mapping: Any) -> Any:
    return type(mapping), (), None, None, iter(list(mapping.items()))


@reduces(tempfile.TemporaryDirectory, contextlib.ExitStack, weakref.finalize)
def refuse(packer: Packer, value: Any) -> NoReturn:
    """The reducer of what ends with its process."""
    raise UnsaveableError(f"holds a {type_name(value)}, which does not outlive its process")


@reduces(BaseException)
def _exception(packer: Packer, error: BaseException) -> Any:
    # Pickle would pass `args` to a constructor that takes others.
    kind = type(error)
    has_its_own_form = isinstance(kind.__init__, types.FunctionType)
    if has_its_own_form and kind.__reduce__ is BaseException.__reduce__:
        return _new, ("exception", kind, error.args), dict(vars(error))
    return None


@reduces(property)
def _property(packer: Packer, value: property) -> Any:
    return type(value), (value.fget, value.fset, value.fdel, value.__doc__)


@reduces(staticmethod, classmethod)
def _wrapped_method(packer: Packer, value: Any) -> Any:
    return type(value), (value.__func__,)


@stored("builtin.cache")
def cache_again(function: Any, parameters: dict[str, Any]) -> Any:
    """An empty `lru_cache` around a function."""
    return functools.lru_cache(**parameters)(function)


@reduces(type({}.keys()), type({}.values()), type({}.items()))
def _dict_view(packer: Packer, view: Any) -> Any:
    return _new, ("view", gc.get_referents(view)[0], type(view).__name__.rpartition("_")[2])


@reduces(type(iter({}.values())), type(iter({}.items())))
def _dict_iterator(packer: Packer, iterator: Any) -> Any:
    # Pickle would copy the remaining values, and miss what the loop stores in the dict later.
    left = iterator.__length_hint__()
    if not left:
        return iter, ((),)
    view = "values" if type(iterator) is type(iter({}.values())) else "items"
    return _dict_iterator_again, (gc.get_referents(iterator)[0], view, left)


@stored("builtin.dict-iterator")
def _dict_iterator_again(mapping: dict[Any, Any], view: str, left: int) -> Iterator[Any]:
    iterator: Iterator[Any] = iter(getattr(dict, view)(mapping))
    for _ in range(len(mapping) - left):
        next(iterator)
    return iterator


@stored("builtin.onward")
class Onward:
    """Wraps an iterator so that `iter()` leaves it where it is. Many custom ones rewind instead."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator

    def __iter__(self) -> Onward:
        return self

    def __next__(self) -> Any:
        return next(self.iterator)


_WRAPPERS = [kind for kind in vars(itertools).values() if hasattr(kind, "__next__")]


@reduces(enumerate, zip, map, filter, *_WRAPPERS)
def _wrapper(packer: Packer, iterator: Any) -> Any:
    # Their constructors call `iter()` on the iterators inside.
    make, arguments, *rest = reduce_plainly(iterator)
    safe = [
        Onward(part)
        if hasattr(part, "__next__") and hasattr(part, "__dict__") and type(part) is not Onward
        else part
        for part in arguments
    ]
    return make, tuple(safe), *rest
