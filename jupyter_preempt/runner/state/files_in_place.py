"""The files that are open when a library's loop or `preempt.loop` begins.

A resume runs the code before such a loop again, and cannot replace the objects that it makes. So a
checkpoint holds the state of each open one, and a resume gives that to its counterpart.
"""

from __future__ import annotations

import collections
import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ...formats.errors import PreemptError
from ..system import proc
from . import log_handlers, open_files, unknown_writers
from .open_files import adapter_of, depth, is_open, path_of, portable, writes
from .packing import Packer
from .registry import UnsaveableError
from .unpacking import Unpacker, Unpacking
from .written_files import by_this_process, is_of_concern, is_the_runners

PACK = "open files"
_VIEW = "open file"  # Begins a key, among the paths of an anchor.

Key = tuple[tuple[str, Any], ...]
Kind = tuple[str, str]  # The name of an object's type, and its role.


class FilesInPlace:
    """The writers that this process has open, and the other open objects among some."""

    def __init__(self, named: Iterable[tuple[Any, Any]], others: Iterable[Any] = ()) -> None:
        """`named` has objects with the paths that lead to them, which tell apart those in memory."""
        # The search for writers goes through all objects, and a grid search comes here for each fit.
        writers = open_files.writers() if by_this_process() else []
        found = {id(value): ("", value) for value in (*others, *writers)}
        for place, value in named:
            while is_open(value):
                found[id(value)] = place, value
                value = None if path_of(value) else adapter_of(value).inner(value)
        counts: collections.Counter[Any] = collections.Counter()
        # Weak, since a file that the loop drops is closed by that.
        self._live: weakref.WeakValueDictionary[Key, Any] = weakref.WeakValueDictionary()
        self._keys: list[Key] = []
        self._held: list[Any] = []
        for place, value in sorted(found.values(), key=lambda entry: depth(entry[1])):
            if _has_to_be_saved(value, is_named=place != ""):
                path, role = path_of(value), adapter_of(value).role(value)
                name = type(value).__name__, role if path else repr(place), path and portable(path)
                counts[name] += 1
                key = ((_VIEW, (*name, counts[name])),)
                self._live[key] = value
                self._keys.append(key)

    def among(self, paths: Mapping[int, Any]) -> dict[int, Any]:
        """For `Packing.anchored`: an anchor's paths, with a key for each of these objects."""
        return {**{id(value): key for key, value in self._live.items()}, **paths}

    def pack(self, packer: Packer) -> Packer:
        """Add the objects' states to a packer whose `anchored` is from `among`."""
        states = {}
        for key in reversed(self._keys):  # Outermost first, as those flush into the others.
            if is_open(value := self._live.get(key)):
                states[key] = _state_of(value, packer), adapter_of(value).is_at_rest(value)
                packer.note("open file", value)
        packer.add(self._keys)
        for key in self._keys:  # One by one, since a state may need an inner object to be restored.
            packer.add(states.get(key))
        return packer.add(log_handlers.Attached())

    def refuse_unknown_writers(self, is_saved: Callable[[Any], bool]) -> None:
        """Raise `UnsaveableError` if something writes through one of them, unless it `is_saved`."""
        unknown_writers.refuse(list(filter(is_open, self._live.values())), is_saved)

    def resolve_in(self, unpacking: Unpacking) -> None:
        """Let packs that are read with these options refer to the objects."""
        others: Callable[[Any], Any] = unpacking.anchored

        def resolve(path: Key) -> Any:
            if not path or path[0][0] != _VIEW:
                return others(path)
            if path not in self._live:
                raise _not_opened(path)
            return self._live[path]

        unpacking.anchored = resolve

    @contextlib.contextmanager
    def letting_go(self) -> Iterator[None]:
        """`open_files.letting_go`, which keeps the files under the writers open for `restore`."""
        self._held = list(self._live.values())
        with open_files.letting_go():
            yield

    def restore(self, unpacker: Unpacker) -> None:
        """Give the objects their saved states, once their files have been put back."""
        keys = unpacker.load()
        self._match(keys)
        closed = []
        for key in keys:
            saved, value = unpacker.load(), self._live.get(key)
            if saved is None:
                closed.append(value)
            elif value is not None:
                adapter_of(value).restore(value, saved[0])
            elif not saved[1] and not any(_file(key) == _file(other) for other in self._live):
                raise _not_opened(key)
        for value in filter(is_open, reversed(closed)):
            adapter_of(value).let_go(value)
            if is_open(value):
                value.close()
        unpacker.load()  # Gives the loggers their handlers.
        self._held = []

    def _match(self, keys: list[Key]) -> None:
        """Pair the keys and objects that are left over, as a file's name may hold the time."""
        spare = [key for key in self._keys if key not in keys and key in self._live]
        for key in keys:
            alike = [other for other in spare if _kind(other) == _kind(key)]
            if key not in self._live and alike:
                spare.remove(alike[0])
                self._live[key] = self._live.pop(alike[0])
        self._keys = [*keys, *spare]


def _has_to_be_saved(value: Any, is_named: bool) -> bool:
    """One that cannot be is among them too, so that it refuses the checkpoints."""
    adapter, path = adapter_of(value), path_of(value)
    if not path:
        return bool(adapter.is_in_memory(value) or (writes(value) and not adapter.is_plain))
    if path in (proc.path_of(1), proc.path_of(2)) or is_the_runners(path):
        return False
    if path.endswith(" (deleted)"):
        return writes(value) and is_of_concern(path)
    return path.startswith("/") and (is_of_concern(path) or (is_named and os.path.isfile(path)))


def _state_of(value: Any, packer: Packer) -> Any:
    try:
        return adapter_of(value).state(packer, value)
    except UnsaveableError as error:
        raise UnsaveableError(f"the job {error}", error.ready) from None


def _kind(key: Key) -> Kind:
    name, role, _path, _number = key[0][1]
    return name, role


def _file(key: Key) -> str:
    return str(key[0][1][2])


def _not_opened(key: Key) -> PreemptError:
    return PreemptError(
        f"At the checkpoint {_file(key)} was open, but this time the job has not opened it before "
        "its loop. What it runs depends on something that is not saved."
    )
