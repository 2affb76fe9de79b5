"""Carries what a long call has changed in its libraries' modules and classes.

A resume enters the call in the middle, so what it did there before would be missing: a singleton
that it has made, or a table that it has filled. Each library's globals are noted when it has been
imported, and a checkpoint inside a call has what differs from that.
"""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
import threading
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from ..system.own_code import is_of_the_standard_library
from . import process_bound, rng
from .attributes import is_only_attributes
from .definitions import is_code
from .own_pickles import has_its_own
from .packing import Packer
from .reducers import module_global
from .registry import REDUCERS, lookup
from .sentinels import is_installed

# What these keep is saved by their adapters, or is only a cache.
_SAVED_OTHERWISE = {
    *("jupyter_preempt", "numpy", "scipy", "pandas", "pyarrow", "sympy", "matplotlib", "tqdm"),
    *("torch", "triton", "jax", "jaxlib", "tensorflow", "keras", "IPython", "wandb", "mlflow"),
}
_OF_THE_PROCESS = re.compile(r"(?i)^__|^_abc_|cache|memo|warn|seen|initial|lock|logg|executor|pool")
_WIDEST = 2000  # A longer table is constant data.
_ABSENT = object()

Place = tuple[str, str]  # A module, and the dotted path of a value in it.


class Change(NamedTuple):
    """The entries that an object has got or lost. A module's or a class's are its attributes."""

    place: Place
    added: dict[Any, Any]
    changed: dict[Any, Any]
    removed: list[Any]


class _Noted(NamedTuple):
    place: Place
    holder: Any
    entries: dict[Any, Any]  # As they were after the import.


_noted: dict[str, dict[int, _Noted]] = {}  # By package, and then by the holder's id.
_modules: set[str] = set()
# By id: each holder that `apply` has changed, with the entries that it had before.
_displaced: dict[int, tuple[Any, dict[Any, Any]]] = {}


def _entries_of(holder: Any) -> Any:
    """A mapping of what is in a module, a class, a container, a generator or a plain object."""
    if type(holder) in (list, set):
        return {None: tuple(holder)}
    if stream := rng.stream_of(holder):
        return {None: stream.get()}
    return holder if issubclass(type(holder), dict) else vars(holder)


def _is_a_holder(value: Any, package: str) -> bool:
    kind = type(value)
    if kind in (list, set) or issubclass(kind, dict):
        return kind.__module__ in ("builtins", "collections") and len(value) <= _WIDEST
    if issubclass(kind, threading.local) or rng.stream_of(value):
        return True
    return (
        str(kind.__module__).partition(".")[0] == package
        and bool(kind.__dictoffset__)
        and is_only_attributes(kind)
        and not has_its_own(kind)
        and lookup(REDUCERS, kind) is None
    )


def _note(holder: Any, place: Place, noted: dict[int, _Noted]) -> None:
    entries = dict(_entries_of(holder))
    noted[id(holder)] = _Noted(place, holder, entries)
    if not issubclass(type(holder), (ModuleType, type)):
        return
    module, path = place
    for name, value in entries.items():
        if id(value) in noted or type(name) is not str or name.startswith(("__", "_abc_")):
            continue
        is_a_class = issubclass(type(value), type)
        if (
            vars(value).get("__module__") == module and not path
            if is_a_class
            else _is_a_holder(value, module.partition(".")[0])
        ):
            _note(value, (module, f"{path}.{name}".lstrip(".")), noted)


def _note_new_modules() -> None:
    for name in sorted(sys.modules.keys() - _modules):
        _modules.add(name)
        module, package = sys.modules.get(name), name.partition(".")[0]
        if package in _SAVED_OTHERWISE or type(module) is not ModuleType:
            continue
        file = vars(module).get("__file__")
        is_a_library = file and is_installed(file) and not is_of_the_standard_library(name)
        if is_a_library and module.__name__ == name:
            _note(module, (name, ""), _noted.setdefault(package, {}))


def install() -> None:
    """From now on, note each library's globals when its outermost import has ended."""
    machinery: Any = importlib._bootstrap
    load = machinery._load_unlocked

    def load_and_note(spec: Any) -> Any:
        machinery._load_unlocked = load
        try:
            return load(spec)
        finally:
            machinery._load_unlocked = load_and_note
            with contextlib.suppress(RuntimeError):  # Another thread is importing.
                _note_new_modules()

    machinery._load_unlocked = load_and_note
    _note_new_modules()


def packages_used_by(namespace: dict[str, Any]) -> set[str]:
    """The library that these globals are of, and those that it has imported from."""
    names = [namespace.get("__name__")]
    for value in list(namespace.values()):
        is_a_module = type(value) is ModuleType
        if is_a_module or issubclass(type(value), type) or type(value) is type(install):
            names.append(value.__name__ if is_a_module else value.__module__)
    return {str(name).partition(".")[0] for name in names} & _noted.keys()


class LibraryGlobals:
    """The globals of some libraries, for one checkpoint."""

    def __init__(self, packages: Collection[str]) -> None:
        self._noted = {k: one for name in sorted(packages) for k, one in _noted[name].items()}

    def references(self) -> dict[int, Place]:
        """By id: the objects that a pack is to name, since the library looks for them by identity."""
        return {
            key: noted.place
            for key, noted in self._noted.items()
            if not issubclass(type(noted.holder), (ModuleType, type)) and _is_in_its_place(noted)
        }

    def add_to(self, packer: Packer) -> None:
        """Add lists of changes to a pack, of which the last is empty."""
        changes = [change for noted in self._noted.values() if (change := _change_of(noted))]
        whole: set[Place] = set()
        while True:
            # What the call has its hands on may have changed at any depth.
            named = set(packer.found.get("library", ())) - whole
            whole |= named
            for noted in self._noted.values():
                if noted.place in named:
                    changes.append(Change(noted.place, {}, dict(_entries_of(noted.holder)), []))
            packer.add([tuple(_saveable_part(change, packer)) for change in changes])
            if not changes:
                return
            changes = []


def _is_in_its_place(noted: _Noted) -> bool:
    module, path = noted.place
    value: Any = sys.modules.get(module)
    for name in path.split("."):
        value = vars(value).get(name) if issubclass(type(value), (ModuleType, type)) else None
    return value is noted.holder


def _change_of(noted: _Noted) -> Change | None:
    holder, before = noted.holder, noted.entries
    now = dict(_entries_of(holder))
    differing: list[Any]
    if None in before and not issubclass(type(holder), dict):
        is_same = _is_same(before[None], now[None])
        differing = [] if is_same else [None]
    else:
        differing = [key for key, value in now.items() if before.get(key, _ABSENT) is not value]
    removed = list(before.keys() - now.keys())
    if not (differing or removed) or _OF_THE_PROCESS.search(noted.place[1].rpartition(".")[2]):
        return None
    if issubclass(type(holder), (ModuleType, type)):
        # A flag or a patch mostly says that this process has been set up, which the next has yet to be.
        differing = [
            name
            for name in differing
            if not (
                _OF_THE_PROCESS.search(name) or _is_a_flag_or_a_patch(before.get(name), now[name])
            )
        ]
    elif not _is_in_its_place(noted):
        return None
    added = {key: now[key] for key in differing if key not in before}
    changed = {key: now[key] for key in differing if key in before}
    return Change(noted.place, added, changed, removed) if differing or removed else None


def _is_a_flag_or_a_patch(before: Any, now: Any) -> bool:
    return type(now) is bool or is_code(now) or is_code(before)


def _is_same(before: Any, now: Any) -> bool:
    if type(before) is tuple and type(now) is tuple:
        return len(before) == len(now) and all(map(_is_same, before, now))
    return before is now or (type(before) in (int, float, str, bytes, dict) and before == now)


def _saveable_part(change: Change, packer: Packer) -> Change:
    """Leave out handles, credentials and the like. A library makes those again when it lacks them."""

    def saveable(entries: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
        for key, value in entries.items():
            parts = process_bound.within(key if type(key) is str else "", value)
            is_bound = any(process_bound.kind_of(*part) for part in parts)
            if not (is_bound or packer.why_not((key, value))):
                yield key, value

    return change._replace(
        added=dict(saveable(change.added)), changed=dict(saveable(change.changed))
    )


def apply(changes: list[Any]) -> None:
    """Make these changes to the libraries of this process."""
    for place, added, changed, removed in changes:
        holder = module_global(*place)
        # What an import has added, it has added here too.
        wanted = {key: value for key, value in added.items() if key not in _entries_of(holder)}
        wanted.update(changed)
        if not issubclass(type(holder), type):
            wanted.update(dict.fromkeys(removed, _ABSENT))
        _, earlier = _displaced.setdefault(id(holder), (holder, {}))
        for key, value in _exchange(holder, wanted).items():
            earlier.setdefault(key, value)


def _exchange(holder: Any, wanted: dict[Any, Any]) -> dict[Any, Any]:
    """Give a holder these entries, and return those that it had in their place."""
    entries = _entries_of(holder)
    had = {key: entries.get(key, _ABSENT) for key in wanted}
    for key, value in wanted.items():
        if stream := rng.stream_of(holder):
            stream.set(value)
        elif type(holder) in (list, set):
            holder.clear()
            (holder.extend if type(holder) is list else holder.update)(value)
        elif issubclass(type(holder), type):
            if value is not _ABSENT:
                type.__setattr__(holder, key, value)
            elif key in entries:
                type.__delattr__(holder, key)
        elif value is _ABSENT:
            entries.pop(key, None)
        else:
            entries[key] = value
    return had


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Take back what `apply` has changed, for as long as a `with` block is entered again.

    The checkpoint has that block's effect on these entries, which must not happen to them twice.
    """

    def exchange_all() -> None:
        for holder, entries in _displaced.values():
            entries.update(_exchange(holder, entries))

    exchange_all()
    try:
        yield
    finally:
        exchange_all()
