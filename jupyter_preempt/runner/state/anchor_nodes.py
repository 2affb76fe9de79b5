"""The record of one object in an `Anchor`: what it held, what has changed, and how to set that."""

from __future__ import annotations

import array
import collections
import contextlib
import copyreg
import enum
import functools
import io
import logging
import operator
import re
import sys
import threading
from collections.abc import Callable, Collection
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

from . import object_ids, rng, set_order
from .attributes import leaves_of
from .contexts import attributes_of
from .definition_state import is_special
from .definitions import is_constant
from .packing import ATOMS
from .registry import (
    FILE_ADAPTERS,
    IN_PLACE,
    REDUCERS,
    from_notebook,
    lookup,
)
from .sentinels import is_installed
from .variables import globals_of

ATTRIBUTE, KEY, ITEM, POSITION = "attribute", "key", "item", "position"
ObjectPath = tuple[tuple[str, Any], ...]

_HOLDS: dict[type, tuple[str, ...]] = {
    BuiltinMethodType: ("__self__",),
    MethodWrapperType: ("__self__",),
    MethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}
_SEQUENCES = (list, set, collections.deque, bytearray, array.array)
_LEAVES = (ModuleType, io.IOBase, logging.Logger, logging.Handler, threading.Thread, enum.Enum)
_RUNNER = "jupyter_preempt.runner"
# These belong to the process: the new one keeps its own.
_OF_THE_PROCESS = re.compile(
    r"(tqdm|concurrent|multiprocessing|threading|queue|wandb|mlflow|tensorboard\w*|rich|torch\._(dynamo|inductor|C\._distributed_c10d)"
    r"|torch\.utils\.tensorboard|torch\.distributed\.distributed_c10d|\w*lightning\S*\.profilers)\..*"
    r"|.*\.(PartialState|AcceleratorState|ProgressBar|ProgressCallback|ProgbarLogger)"
    r"|.*\.(ThreadLocalSharedDict|TrainerMemoryTracker|_SignalConnector)|_thread\..*"
    r"|(xgboost|lightgbm)\.\w+\.(Booster|DMatrix|Dataset)|torch\.cuda\.streams\..*"
    r"|torch\.distributed\.(device_mesh|fsdp\._fully_shard\._fsdp_\w+)\..*"
    r"|tensorflow\.python\.(eager|framework|distribute|data)\..*"
)
_OF_THE_MODEL = re.compile(r".*\.(OptimizedModule)")
_REMADE = re.compile(r"(Single)?BlockManager|TrainerState")
CHANGING = object()  # Stands for a value that is saved whole each time.
_NOTHING: list[Any] = []
_NO_MAPS: dict[str, dict[Any, Any]] = {}
_by_type: Callable[[Callable[[type], bool]], Callable[[type], bool]] = functools.cache


def _is_the_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return from_notebook(kind) or not (
        is_installed(file) or kind.__module__.startswith("jupyter_preempt")
    )


@_by_type
def is_of_the_process(kind: type) -> bool:
    is_a_local = issubclass(kind, threading.local) and (
        kind is threading.local or _is_the_users(kind)
    )
    if is_a_local or not IN_PLACE.keys().isdisjoint(kind.__mro__):
        return False
    names = [f"{base.__module__}.{base.__name__}" for base in kind.__mro__]
    return any(map(_OF_THE_PROCESS.fullmatch, names)) and not any(
        map(_OF_THE_MODEL.fullmatch, names)
    )


@_by_type
def _is_a_leaf(kind: type) -> bool:
    """Whether an anchor does not look inside. What keeps a file open is left to `FilesInPlace`."""
    return issubclass(kind, _LEAVES) or is_of_the_process(kind) or bool(lookup(FILE_ADAPTERS, kind))


@_by_type
def is_saved_whole(kind: type) -> bool:
    """Whether objects of this type hide their state, and so are replaced and not changed in place."""
    if issubclass(kind, io.IOBase) or is_of_the_process(kind) or lookup(FILE_ADAPTERS, kind):
        return False
    hidden = not kind.__dictoffset__ or lookup(REDUCERS, kind) is not None
    hidden = hidden or str(kind.__module__).startswith(_RUNNER)
    return bool(_REMADE.fullmatch(kind.__name__)) or (hasattr(kind, "__next__") and hidden)


def is_really(value: Any, kinds: Any) -> bool:
    """`isinstance`, but by the real type, whatever a proxy's `__class__` says."""
    return issubclass(type(value), kinds)


def _attributes(value: Any) -> dict[str, Any]:
    if type(value) is CellType:
        with contextlib.suppress(ValueError):
            return {"cell_contents": value.cell_contents}
    if is_really(value, type):
        return {
            n: item
            for n, item in vars(value).items()
            if type(item) is FunctionType or not (is_special(n) or n == "_abc_impl")
        }
    if is_really(value, threading.local):
        return dict(attributes_of(value))
    found = {}
    for name in copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    with contextlib.suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    return found


def _entries(value: Any) -> dict[Any, Any]:
    if is_really(value, collections.OrderedDict):
        return dict(collections.OrderedDict.items(value))
    is_a_module = type(value) is dict and "__builtins__" in value
    return globals_of(value) if is_a_module else dict(dict.items(value))


def _items(value: Any) -> list[Any] | None:
    kind = next((kind for kind in _SEQUENCES if is_really(value, kind)), None)
    if kind in (
        bytearray,
        array.array,
    ):  # As one item, since a number for each would be far larger.
        return [bytes(memoryview(value))]
    return list(kind.__iter__(value)) if kind else None


def _stand_in(value: Any) -> Any:
    return CHANGING if _is_replaced(value) else value


def _is_replaced(value: Any) -> bool:
    """Whether a value is saved whole, as is what holds such a value and cannot be given another."""
    kind = type(value)
    if kind is tuple:
        return any(map(_is_replaced, leaves_of(value)))
    if kind in _HOLDS:
        return any(_is_replaced(getattr(value, name)) for name in _HOLDS[kind])
    return is_saved_whole(kind)


def _defaults_of(function: FunctionType) -> rng.Stream:
    return rng.Stream(
        lambda: function.__defaults__, functools.partial(setattr, function, "__defaults__")
    )


def _same(one: Any, other: Any) -> bool:
    return one is other or (
        type(one) in (int, str, bytes) and type(other) is type(one) and one == other
    )


def _lasts(key: Any) -> bool:
    """Whether a key is the same in another process, which an object or its id is not."""
    if type(key) is tuple:
        return all(map(_lasts, leaves_of(key)))
    return type(key) in ATOMS and not (type(key) is int and object_ids.may_be_one(key))


def _are_the_same(items: Collection[Any], others: Collection[Any]) -> bool:
    return len(items) == len(others) and (
        all(map(operator.is_, items, others)) or all(map(_same, items, others))
    )


class Node:
    """A shallow record of one object, as it was when it was anchored."""

    __slots__ = (
        "_values",
        "content",
        "fixed",
        "is_disordered",
        "items",
        "layout",
        "maps",
        "path",
        "value",
    )

    def __init__(self, value: Any, path: ObjectPath, own: Callable[[FunctionType], bool]) -> None:
        self.value, self.path = value, path
        self.maps: dict[str, dict[Any, Any]] = {}
        self.items: list[Any] | None = None
        self.fixed: list[Any] = []  # The parts that cannot be replaced, as a tuple's.
        self.content: Any = None
        self.is_disordered = False  # Whether it is a set that lacks the order which was saved.
        self.layout: set_order.Layout | None = None
        kind = type(value)
        if stream := rng.stream_of(value):
            self.content = stream
        elif is_really(value, (tuple, frozenset)):
            self.fixed = list(value)
        elif kind in _HOLDS:
            self.fixed = [getattr(value, name) for name in _HOLDS[kind]]
        elif kind is FunctionType:
            if own(value):
                self.fixed = [vars(value), value.__defaults__, *(value.__closure__ or ())]
                self.fixed.append(value.__kwdefaults__)
                self.content = _defaults_of(value) if _is_replaced(value.__defaults__) else None
            else:
                self.fixed = [vars(value).get("__wrapped__")]
        elif not _is_a_leaf(kind):
            self._look_inside(value)

    def _look_inside(self, value: Any) -> None:
        if is_really(value, type) and not _is_the_users(value):
            return
        if make := lookup(IN_PLACE, type(value)):
            self.content = make(value)
        for view, read in ((ATTRIBUTE, _attributes), (KEY, _entries)):
            if view is ATTRIBUTE or is_really(value, dict):
                self.maps[view] = {key: _stand_in(item) for key, item in read(value).items()}
        self.items = _items(value)
        if self.items and not ATOMS.issuperset(map(type, self.items)):
            self.items = list(map(_stand_in, self.items))
        if is_really(value, set):
            self.layout = set_order.layout_of(value)

    def children(self) -> list[tuple[tuple[str, Any], Any]]:
        """The parts that are not constants, each with its step. Private attributes come last."""
        found = [
            ((view, key) if _lasts(key) else (POSITION, index), item)
            for view, entries in self.maps.items()
            for index, (key, item) in enumerate(entries.items())
            if type(item) not in ATOMS and not is_constant(item)
        ]
        items = self.items or self.fixed
        if items and not (
            is_really(self.value, set_order.SETS) or ATOMS.issuperset(map(type, items))
        ):
            found += [((ITEM, n), item) for n, item in enumerate(items) if not is_constant(item)]
        return sorted(found, key=_is_private) if ATTRIBUTE in self.maps else found

    def child(self, view: str, key: Any) -> Any:
        if view == POSITION:
            if not hasattr(self, "_values"):
                self._values = list(self.maps[KEY].values())
            return self._values[key]
        return (self.items or self.fixed)[key] if view == ITEM else self.maps[view][key]

    def changes(self, with_content: bool) -> dict[tuple[str, Any], Any]:
        """What has changed since: new values by attribute or key, and new order, items or content."""
        found: dict[tuple[str, Any], Any] = {}
        for view, before in self.maps.items():
            current = (_attributes if view is ATTRIBUTE else _entries)(self.value)
            if len(current) != len(before) or not all(map(operator.is_, current, before)):
                found["keys", view] = list(current), [key for key in before if key not in current]
            for key, item in current.items():
                # Lightning's logger has started its MLflow run by now, and a resume starts another.
                if not _same(item, before.get(key, CHANGING)) or (
                    view is ATTRIBUTE and key == "_run_id"
                ):
                    found[view, key] = item
        if self.items is not None:
            items = _items(self.value) or []
            if not _are_the_same(items, self.items):
                found["items", None] = items
            if (
                is_really(self.value, set)
                and (layout := set_order.layout_of(self.value)) != self.layout
            ):
                found["layout", None] = layout
        if self.content and with_content:
            found["content", None] = self.content.get()
        return found

    def apply(self, changes: dict[tuple[str, Any], Any], spared: list[tuple[str, Any]]) -> None:
        """Make the object what it was, with these changes. `spared` parts stay as they are."""
        for view in self.maps:
            self._apply_to_map(view, changes, spared)
        if self.items is not None and ("items", None) not in spared:
            items, present = changes.get(("items", None), self.items), _items(self.value) or []
            if not _are_the_same(items, present):
                _refill(self.value, items)
            layout = changes.get(("layout", None), self.layout)
            if layout and not set_order.lay_out(self.value, layout):
                self.is_disordered = True
        if ("content", None) in changes:
            self.content.set(changes["content", None])

    def _apply_to_map(
        self, view: str, changes: dict[tuple[str, Any], Any], spared: list[tuple[str, Any]]
    ) -> None:
        current = (_attributes if view is ATTRIBUTE else _entries)(self.value)
        order, removed = changes.get(("keys", view), (None, ()))
        wanted = {k: current.get(k) if v is CHANGING else v for k, v in self.maps[view].items()}
        for key in removed:
            wanted.pop(key, None)
        wanted.update({key: item for (of, key), item in changes.items() if of == view})
        wanted.update({key: current[key] for of, key in spared if of == view and key in current})
        if current or wanted:
            _write(self.value, view, current, wanted, order)


class Row(Node):
    """A quicker node for a plain dict or list, of which a data set may have millions."""

    __slots__ = ()

    def __init__(self, value: Any, path: ObjectPath, own: Callable[[FunctionType], bool]) -> None:
        self.value, self.path, self.fixed = value, path, _NOTHING
        self.content = self.layout = None
        self.is_disordered = False
        is_a_dict = type(value) is dict
        self.maps, self.items = ({KEY: value.copy()}, None) if is_a_dict else (_NO_MAPS, value[:])

    def _is_as_it_was(self) -> bool:
        now, before = self.value, self.maps[KEY] if self.items is None else self.items
        return (
            len(now) == len(before)
            and all(map(operator.is_, now, before))
            and (type(now) is list or all(map(operator.is_, now.values(), self.maps[KEY].values())))
        )

    def changes(self, with_content: bool) -> dict[tuple[str, Any], Any]:
        return {} if self._is_as_it_was() else super().changes(with_content)

    def apply(self, changes: dict[tuple[str, Any], Any], spared: list[tuple[str, Any]]) -> None:
        if changes or not self._is_as_it_was():
            super().apply(changes, spared)


def node_for(value: Any, path: ObjectPath, own: Callable[[FunctionType], bool]) -> Node:
    kind = type(value)
    if kind is list or (kind is dict and "__builtins__" not in value):
        items = value if kind is list else value.values()
        if ATOMS.issuperset(map(type, items)) or not any(map(_is_replaced, items)):
            return Row(value, path, own)
    return Node(value, path, own)


def _raw_access(value: Any, view: str) -> tuple[Any, Any, Any]:
    """What holds an object's attributes or entries, and the built-ins that set and delete one.

    They bypass the class's own methods, which would register, copy or refuse what is set.
    """
    if view != ATTRIBUTE:
        base: Any = collections.OrderedDict if is_really(value, collections.OrderedDict) else dict
        return value, base.__setitem__, base.__delitem__
    if is_really(value, threading.local):
        return attributes_of(value), dict.__setitem__, dict.__delitem__
    if is_really(value, (type, CellType)) or copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
        owner: Any = type if is_really(value, type) else object
        return value, owner.__setattr__, owner.__delattr__
    return object.__getattribute__(value, "__dict__"), dict.__setitem__, dict.__delitem__


def _write(value: Any, view: str, current: Any, wanted: Any, order: list[Any] | None) -> None:
    """Turn an object's `current` attributes or entries into the `wanted` ones."""
    value, put, remove = _raw_access(value, view)
    for key in [key for key in current if key not in wanted]:
        remove(value, key)
    for key, item in wanted.items():
        if current.get(key, CHANGING) is not item:
            put(value, key, item)
    if order and view == KEY and not all(map(_same, _entries(value), order)):
        for key in (key for key in order if key in wanted):
            remove(value, key)
            put(value, key, wanted[key])


def _refill(value: Any, items: list[Any]) -> None:
    kind: Any = next(kind for kind in _SEQUENCES if is_really(value, kind))
    if kind in (bytearray, array.array) and [*map(type, items)] == [bytes]:
        # With no change of size, this works even while an array looks into it.
        new = array.array(value.typecode, items[0]) if kind is array.array else items[0]
        kind.__setitem__(value, slice(None), new)
        return
    if kind is array.array:
        del value[:]
    else:
        kind.clear(value)
    (kind.update if kind is set else kind.extend)(value, items)


def _is_private(child: tuple[tuple[str, Any], Any]) -> bool:
    (view, key), _ = child
    return view == ATTRIBUTE and str(key).startswith("_")
