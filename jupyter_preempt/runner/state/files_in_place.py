"""The files that are open when a library's loop or `preempt.loop` begins.

A resume runs the code before such a loop again, and cannot replace the objects that it makes. So a
checkpoint holds the state of each open one, and a resume gives that to its counterpart.
"""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ...formats.errors import PreemptError
from . import log_handlers, open_files, unsaved_files
from .open_files import adapter_of, depth, is_open, path_of
from .packing import Packer
from .unpacking import Unpacker, Unpacking

PACK = "open files"
_VIEW = "open file"  # Begins a key, among the paths of an anchor.

Key = tuple[tuple[str, Any], ...]
Kind = tuple[str, str]  # The name of an object's type, and its role.


class FilesInPlace:
    """The writers that this process has open, and the readers among some objects."""

    def __init__(self, objects: Iterable[Any]) -> None:
        found = {id(value): value for value in objects if is_open(value) and path_of(value)}
        found.update({id(value): value for value in open_files.writers()})
        counts: collections.Counter[Any] = collections.Counter()
        # Weak, since a file that the loop drops is closed by that.
        self._live: weakref.WeakValueDictionary[Key, Any] = weakref.WeakValueDictionary()
        self._keys: list[Key] = []
        self._held: list[Any] = []
        for value in sorted(found.values(), key=depth):
            path = path_of(value)
            if unsaved_files.is_of_concern(path) and _can_be_in_place(value):
                name = (
                    type(value).__name__,
                    adapter_of(value).role(value),
                    open_files.portable(path),
                )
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
                adapter = adapter_of(value)
                states[key] = adapter.state(packer, value), adapter.is_at_rest(value)
                packer.note("open file", value)
        packer.add(self._keys)
        for key in self._keys:  # One by one, since a state may need an inner object to be restored.
            packer.add(states.get(key))
        return packer.add(log_handlers.Attached())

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


def _can_be_in_place(value: Any) -> bool:
    # A file that has no name, or has lost it, is a temporary one.
    return not path_of(value).endswith(" (deleted)") and path_of(value).startswith("/")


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
