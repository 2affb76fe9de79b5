"""Saves what has changed in a graph of live objects, and makes the same changes in place.

A library's loop holds its objects in local variables, which a resume cannot rebind. So an `Anchor`
records the graph once the library has set its loop up, and a checkpoint holds only the changes
since. A resume starts the loop again, anchors the new objects at the same point, matches them with
the old ones by their paths from the roots, and applies the changes.
"""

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
import threading
from collections.abc import Callable, Collection, Iterable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from ...formats.errors import PreemptError
from . import instance_caches, rng
from .definitions import is_constant, is_importable
from .memory import Places
from .packing import ATOMS
from .registry import (
    FILE_ADAPTERS,
    IN_PLACE,
    MEMORY,
    OF_THE_JOB,
    REDUCERS,
    from_notebook,
    load_tables,
    lookup,
)
from .variables import globals_of

ATTRIBUTE, KEY, ITEM, POSITION = "attribute", "key", "item", "position"
ObjectPath = tuple[tuple[str, Any], ...]

KIND = "kind", None  # Among an object's changes: the name of its type.
_WIDEST = 2000  # The items of a longer container are taken for data, which does not change.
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
_WRAPPERS = ("DistributedDataParallel", "DataParallel")
_OF_THE_MODEL = re.compile(r".*\.(OptimizedModule)")
_REMADE = re.compile(r"(Single)?BlockManager|TrainerState")
_CHANGING = object()  # Stands for a value that is saved whole each time.
_by_type: Callable[[Callable[[type], bool]], Callable[[type], bool]] = functools.cache


@_by_type
def _of_the_process(kind: type) -> bool:
    names = [f"{base.__module__}.{base.__name__}" for base in kind.__mro__]
    return any(map(_OF_THE_PROCESS.fullmatch, names)) and not any(
        map(_OF_THE_MODEL.fullmatch, names)
    )


def _is_a_leaf(kind: type) -> bool:
    """Whether an anchor does not look inside. What keeps a file open is left to `FilesInPlace`."""
    return issubclass(kind, _LEAVES) or _of_the_process(kind) or bool(lookup(FILE_ADAPTERS, kind))


@_by_type
def _saved_whole(kind: type) -> bool:
    """Whether objects of this type hide their state, and so are replaced and not changed in place."""
    if issubclass(kind, io.IOBase) or _of_the_process(kind) or lookup(FILE_ADAPTERS, kind):
        return False
    hidden = not kind.__dictoffset__ or lookup(REDUCERS, kind) is not None
    hidden = hidden or str(kind.__module__).startswith(_RUNNER)
    return bool(_REMADE.fullmatch(kind.__name__)) or (hasattr(kind, "__next__") and hidden)


def _is(value: Any, kinds: Any) -> bool:
    """`isinstance`, but by the real type, whatever a proxy's `__class__` says."""
    return issubclass(type(value), kinds)


def _attributes(value: Any) -> dict[str, Any]:
    if type(value) is CellType:
        with contextlib.suppress(ValueError):
            return {"cell_contents": value.cell_contents}
    if _is(value, type):
        return {name: item for name, item in vars(value).items() if not name.startswith("_")}
    found = {}
    for name in copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    with contextlib.suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    return found


def _entries(value: Any) -> dict[Any, Any]:
    if _is(value, collections.OrderedDict):
        return dict(collections.OrderedDict.items(value))
    is_a_module = type(value) is dict and "__builtins__" in value
    return globals_of(value) if is_a_module else dict(dict.items(value))


def _items(value: Any) -> list[Any] | None:
    kind = next((kind for kind in _SEQUENCES if _is(value, kind)), None)
    return list(kind.__iter__(value)) if kind else None


def _stand_in(value: Any) -> Any:
    return _CHANGING if _saved_whole(type(value)) else value


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in (int, str) and type(other) is type(one) and one == other)


class _Node:
    """A shallow record of one object, as it was when it was anchored."""

    __slots__ = ("content", "fixed", "items", "maps", "path", "value")

    def __init__(self, value: Any, path: ObjectPath, own: Callable[[FunctionType], bool]) -> None:
        self.value, self.path = value, path
        self.maps: dict[str, dict[Any, Any]] = {}
        self.items: list[Any] | None = None
        self.fixed: list[Any] = []  # The parts that cannot be replaced, as a tuple's.
        self.content: Any = None
        kind = type(value)
        if stream := rng.stream_of(value):
            self.content = stream
        elif _is(value, (tuple, frozenset)):
            self.fixed = list(value)
        elif kind is MethodType:
            self.fixed = [value.__self__]
        elif kind is functools.partial:
            self.fixed = [value.func, value.args, value.keywords]
        elif kind is FunctionType:
            if own(value):
                self.fixed = [vars(value), value.__defaults__, *(value.__closure__ or ())]
        elif not _is_a_leaf(kind):
            self._look_inside(value)

    def _look_inside(self, value: Any) -> None:
        if _is(value, type) and not from_notebook(value):
            return
        if make := lookup(IN_PLACE, type(value)):
            self.content = make(value)
        for view, read in ((ATTRIBUTE, _attributes), (KEY, _entries)):
            if view is ATTRIBUTE or _is(value, dict):
                self.maps[view] = {key: _stand_in(item) for key, item in read(value).items()}
        self.items = _items(value)
        if self.items and len(self.items) <= _WIDEST:
            self.items = list(map(_stand_in, self.items))

    def children(self) -> Iterable[tuple[tuple[str, Any], Any]]:
        for view, entries in self.maps.items():
            if len(entries) <= _WIDEST:
                for index, (key, item) in enumerate(entries.items()):
                    yield (view, key) if is_constant(key) else (POSITION, index), item
        items = self.items or self.fixed
        if len(items) <= _WIDEST and not _is(self.value, (set, frozenset)):
            yield from (((ITEM, index), item) for index, item in enumerate(items))

    def child(self, view: str, key: Any) -> Any:
        if view == POSITION:
            return list(self.maps[KEY].values())[key]
        return (self.items or self.fixed)[key] if view == ITEM else self.maps[view][key]

    def changes(self) -> dict[tuple[str, Any], Any]:
        """What has changed since: new values by attribute or key, and new order, items or content."""
        found: dict[tuple[str, Any], Any] = {}
        for view, before in self.maps.items():
            current = (_attributes if view is ATTRIBUTE else _entries)(self.value)
            if len(current) != len(before) or not all(map(operator.is_, current, before)):
                found["keys", view] = list(current), [key for key in before if key not in current]
            for key, item in current.items():
                # Lightning's logger has started its MLflow run by now, and a resume starts another.
                if not _same(item, before.get(key, _CHANGING)) or (
                    view is ATTRIBUTE and key == "_run_id"
                ):
                    found[view, key] = item
        if self.items is not None:
            items = _items(self.value) or []
            if len(items) != len(self.items) or not all(map(_same, items, self.items)):
                found["items", None] = items
        if self.content:
            found["content", None] = self.content.get()
        return found

    def apply(self, changes: dict[tuple[str, Any], Any], spared: list[tuple[str, Any]]) -> None:
        """Make the object what it was, with these changes. `spared` parts stay as they are."""
        for view in self.maps:
            self._apply_to_map(view, changes, spared)
        if self.items is not None and ("items", None) not in spared:
            items, present = changes.get(("items", None), self.items), _items(self.value) or []
            if len(items) != len(present) or not all(map(_same, items, present)):
                _refill(self.value, items)
        if ("content", None) in changes:
            self.content.set(changes["content", None])

    def _apply_to_map(
        self, view: str, changes: dict[tuple[str, Any], Any], spared: list[tuple[str, Any]]
    ) -> None:
        current = (_attributes if view is ATTRIBUTE else _entries)(self.value)
        order, removed = changes.get(("keys", view), (None, ()))
        wanted = {k: current.get(k) if v is _CHANGING else v for k, v in self.maps[view].items()}
        for key in removed:
            wanted.pop(key, None)
        wanted.update({key: item for (of, key), item in changes.items() if of == view})
        wanted.update({key: current[key] for of, key in spared if of == view and key in current})
        if current or wanted:
            _write(self.value, view, current, wanted, order)


def _raw_access(value: Any, view: str) -> tuple[Any, Any, Any]:
    """What holds an object's attributes or entries, and the built-ins that set and delete one.

    They bypass the class's own methods, which would register, copy or refuse what is set.
    """
    if view != ATTRIBUTE:
        base: Any = collections.OrderedDict if _is(value, collections.OrderedDict) else dict
        return value, base.__setitem__, base.__delitem__
    if _is(value, (type, CellType)) or copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
        owner: Any = type if _is(value, type) else object
        return value, owner.__setattr__, owner.__delattr__
    return object.__getattribute__(value, "__dict__"), dict.__setitem__, dict.__delitem__


def _write(value: Any, view: str, current: Any, wanted: Any, order: list[Any] | None) -> None:
    """Turn an object's `current` attributes or entries into the `wanted` ones."""
    value, put, remove = _raw_access(value, view)
    for key in [key for key in current if key not in wanted]:
        remove(value, key)
    for key, item in wanted.items():
        if current.get(key, _CHANGING) is not item:
            put(value, key, item)
    if order and view == KEY and not all(map(_same, _entries(value), order)):
        for key in (key for key in order if key in wanted):
            remove(value, key)
            put(value, key, wanted[key])


def _refill(value: Any, items: list[Any]) -> None:
    kind: Any = next(kind for kind in _SEQUENCES if _is(value, kind))
    if kind is array.array:
        del value[:]
    else:
        kind.clear(value)
    (kind.update if kind is set else kind.extend)(value, items)


Changes = list[tuple[ObjectPath, dict[tuple[str, Any], Any], list[tuple[str, Any]]]]


class Anchor:
    """A record of a graph of objects, from which to find their changes or to apply saved ones."""

    def __init__(
        self, roots: dict[str, Any], own: Callable[[FunctionType], bool], leave: Collection[str]
    ) -> None:
        """Record what `roots` lead to. Attributes that are named in `leave` will not be saved.

        `own` says whether a function is the user's, so that its closure may hold state.
        """
        load_tables()
        self._leave = leave
        self._nodes = {id(roots): _Node(roots, (), own)}
        self._root = self._nodes[id(roots)]
        self._walk(own)
        self.paths = {key: n.path for key, n in self._nodes.items() if _has_identity(n.value)}
        memory = ((n.path, lookup(MEMORY, type(n.value)), n.value) for n in self._nodes.values())
        owners = ((path, owner_of(value)) for path, owner_of, value in memory if owner_of)
        self.places = Places((path, owner) for path, owner in owners if owner is not None)

    def _walk(self, own: Callable[[FunctionType], bool]) -> None:
        """Make a node for each object under the roots, breadth first."""
        # Other hardware may lack a wrapper or a private name, so other paths go first.
        waiting, wrappers = collections.deque([self._root]), collections.deque[_Node]()
        while waiting or wrappers:
            parent = (waiting or wrappers).popleft()
            if instance_caches.is_one(parent.value):
                continue
            for step, child in sorted(parent.children(), key=_is_private):
                kind = type(child)
                if kind in ATOMS or child is _CHANGING or id(child) in self._nodes:
                    continue
                if not _saved_whole(kind):
                    node = self._nodes[id(child)] = _Node(child, (*parent.path, step), own)
                    (wrappers if kind.__name__ in _WRAPPERS else waiting).append(node)

    def objects(self) -> list[Any]:
        """All the objects that were recorded."""
        return [node.value for node in self._nodes.values()]

    def changes(self, spare: Callable[[Any, str], bool]) -> Changes:
        """The changes since the record was made, with the path of each changed object.

        `spare(value, name)` says whether a new value is left out, for the resuming process to make.
        """

        def is_spared(node: _Node, step: tuple[str, Any], value: Any) -> bool:
            if step[0] == ATTRIBUTE and step[1] in self._leave:
                return True
            is_new = type(value) not in ATOMS and id(value) not in self.paths
            if not is_new or step[0] not in (ATTRIBUTE, KEY, "items"):
                return False
            if _of_the_process(type(value)) and not any(is_ours(value) for is_ours in OF_THE_JOB):
                return True
            return spare(value, _name(node, step))

        found = []
        for node in self._nodes.values():
            if changes := node.changes():
                spared = [step for step, value in changes.items() if is_spared(node, step, value)]
                kept = {step: value for step, value in changes.items() if step not in spared}
                kept[KIND] = type(node.value).__name__
                found.append((node.path, kept, spared))
        return found

    def paths_within(self, value: Any) -> dict[ObjectPath, ObjectPath]:
        """For each object inside `value`: its path from the roots, mapped to its path from `value`."""
        first = self._nodes.get(id(value))
        found: dict[ObjectPath, ObjectPath] = {first.path: ()} if first else {}
        waiting = collections.deque([first] if first else [])
        while waiting:
            parent = waiting.popleft()
            for step, child in parent.children():
                # Not by way of a trainer, which only a running loop has set up.
                is_own = not any(
                    base.__name__.endswith("Optimizer") for base in type(child).__mro__
                )
                is_own = is_own and not type(child).__name__.endswith("Trainer")
                if is_own and (node := self._nodes.get(id(child))) and node.path not in found:
                    found[node.path] = (*found[parent.path], step)
                    waiting.append(node)
        return found

    def _find(self, path: ObjectPath) -> _Node | None:
        node = self._root
        try:
            for step in path:
                node = self._nodes[id(node.child(*step))]
        except LookupError:
            return None
        return node

    def apply_to(self, path: ObjectPath, changes: dict[tuple[str, Any], Any]) -> bool:
        """Apply changes to the object at `path`. False if there is none."""
        if node := self._find(path):
            node.apply(changes, [])
        return node is not None

    def resolve(self, path: ObjectPath) -> Any:
        """The object at `path`. Raises `PreemptError` if there is none."""
        if node := self._find(path):
            return node.value
        raise PreemptError(
            f"The checkpoint refers to `{_spelled(path)}`, which the library "
            "has not made this time. Resume with the library versions that the job started with."
        )

    def apply(self, changes: Changes) -> list[str]:
        """Apply saved changes. Returns the names of the changed objects that are not here."""
        given = {id(self._find(path)): rest for path, *rest in changes}
        for node in self._nodes.values():
            node.apply(*given.get(id(node), ({}, [])))
        return [_spelled(path) for path, _, _ in changes if self._find(path) is None]


def _is_private(child: tuple[tuple[str, Any], Any]) -> bool:
    (view, key), _ = child
    return view == ATTRIBUTE and str(key).startswith("_")


def _spelled(path: ObjectPath) -> str:
    return ".".join(str(key) for _, key in path)


def _has_identity(value: Any) -> bool:
    """Whether a checkpoint must refer to this very object, and cannot hold an equal one."""
    if _is(value, (type, FunctionType)):
        return not is_importable(value)
    plain = type(value).__name__ in ("dtype", "device", "method", "builtin_function_or_method")
    return not (plain or _is(value, (tuple, frozenset, ModuleType, enum.Enum)))


def _name(node: _Node, step: tuple[str, Any]) -> str:
    owner = type(node.value).__name__ if step[0] == ATTRIBUTE else str(node.path[-1:][0][1])
    return f"{owner}.{step[1]}" if type(step[1]) is str else owner
