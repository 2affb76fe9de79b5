"""Objects that cannot be saved, such as connections and pools, and how each is made again."""

from __future__ import annotations

import functools
import io
import re
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from . import temporary_state, unsaved_files
from .groups import can_change
from .packing import UNPACKING, Packer, Packing, why_unsaveable
from .reducers import Missing
from .registry import REDUCERS, from_notebook, lookup, stored, type_name
from .unpacking import Purpose, Unpacking

# These hold nothing that a result depends on, so making them again is not worth a warning.
_STATELESS = re.compile(
    r"(concurrent|multiprocessing|requests|httpx|urllib3|tensorboardX|joblib)\..*|.*SummaryWriter"
)


class Handles:
    """Remembers how each unsaveable object was made, so that a pack can hold that instead."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._packing = Packing(namespace, handles=self)
        self._entries: dict[int, tuple[Callable[[], Any], Any]] = {}
        self._rebuilt: dict[temporary_state.AccessPath, Any] = {}
        self.ordinary: set[type] = set()

    def __contains__(self, key: int) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[int]:
        return iter(list(self._entries))

    def _add(self, value: Any, how: Any) -> None:
        key, entries = id(value), self._entries
        reference: Callable[[], Any]
        try:
            reference = weakref.ref(value, lambda _: entries.pop(key, None))
        except TypeError:
            reference = functools.partial(lambda kept: kept, value)
        entries[key] = reference, how

    def is_foreign(self, value: Any) -> bool:
        """Whether this is a library's object that cannot be saved."""
        kind = type(value)
        if kind in self.ordinary or id(value) in self:
            return False
        own = from_notebook(kind) or kind.__module__.startswith(("builtins", "jupyter_preempt"))
        has_reducer = lookup(REDUCERS, kind) is not None
        if own or has_reducer or not why_unsaveable(value, self._packing):
            self.ordinary.add(kind)
            return False
        return True

    def made(self, value: Any, call: functools.partial[Any]) -> None:
        """Note that `call` gave `value`, if it cannot be saved and the call may be repeated."""
        if self.is_foreign(value) and _can_be_remade(value) and not _writes_a_file(value, call):
            self._add(value, (call.func, call.args, call.keywords))

    def adopt(self, variables: Iterable[str]) -> None:
        """Note the handles inside these variables, which the prelude makes again in every attempt."""
        for name in variables:
            if name in self._packing.namespace:
                self._adopt(self._packing.namespace[name], ((False, name),), set())

    def _adopt(self, value: Any, path: temporary_state.AccessPath, seen: set[int]) -> None:
        if id(value) in seen or not why_unsaveable(value, self._packing):
            return
        seen.add(id(value))
        # Whatever may hold training state is saved, and only the handle inside it is rebuilt.
        holds_state = from_notebook(type(value)) or hasattr(type(value), "state_dict")
        if holds_state or isinstance(value, (list, tuple, dict)):
            for step, child in temporary_state.children(value):
                self._adopt(child, (*path, step), seen)
        elif _can_be_remade(value):
            self._rebuilt[path] = value
            self._add(value, path)

    def reduce(self, packer: Packer, value: Any) -> Any:
        """Tell pickle how to get a known handle again."""
        how = self._entries[id(value)][1]
        packer.note("handle", value)
        if callable(how[0]):
            return _make_again, (UNPACKING, type_name(value), *how)
        return _find_rebuilt, (UNPACKING, type_name(value), how)

    @staticmethod
    def worth_a_warning(value: Any) -> bool:
        """Whether making this handle again could change the job's result."""
        return not _STATELESS.fullmatch(type_name(value))

    @staticmethod
    def links(packer: Packer) -> list[tuple[Any, temporary_state.AccessPath, Any]]:
        """Find the places where a handle refers to an object in the pack, for `relink`."""
        found = []
        saved = packer.objects() if "handle" in packer.found else {}
        for handle in packer.found.get("handle", ()):
            skipped: list[temporary_state.AccessPath] = []
            for path, holder in temporary_state.reachable(handle):
                if any(path[: len(inside)] == inside for inside in skipped):
                    continue
                for step, child in temporary_state.children(holder):
                    if id(child) in saved and can_change(child) and not isinstance(holder, tuple):
                        skipped.append((*path, step))
                        found.append((handle, (*path, step), child))
        return found

    @staticmethod
    def relink(links: list[tuple[Any, temporary_state.AccessPath, Any]]) -> None:
        """Make the new handles refer to the restored objects, as the old ones did."""
        for handle, path, value in links:
            temporary_state.replace(temporary_state.follow(handle, path[:-1]), path[-1], value)


def _can_be_remade(value: Any) -> bool:
    # A new iterator would start over, and a new stream or folder would be empty.
    lost = (io.IOBase, tempfile.TemporaryDirectory)
    return not (
        hasattr(type(value), "__next__")
        or isinstance(value, lost)
        or "tempfile" in type_name(value)
    )


def _writes_a_file(value: Any, call: functools.partial[Any]) -> bool:
    # Making it again would empty that file, also long after the job has closed it.
    if isinstance(value, subprocess.Popen):
        return bool(value.stdin and not value.stdout)  # What it is sent can only go elsewhere.
    given = [*call.args, *call.keywords.values()]
    return Handles.worth_a_warning(value) and unsaved_files.is_new_holder(value, given)


@stored("handle.make")
def _make_again(unpacking: Unpacking, kind: str, function: Any, args: Any, keywords: Any) -> Any:
    if unpacking.purpose is Purpose.PULL:
        return Missing(kind)
    value = function(*args, **keywords)
    unpacking.handles._add(value, (function, args, keywords))
    return value


@stored("handle.rebuilt")
def _find_rebuilt(unpacking: Unpacking, kind: str, path: temporary_state.AccessPath) -> Any:
    rebuilt = unpacking.handles._rebuilt if unpacking.handles else {}
    return rebuilt[path] if path in rebuilt else Missing(kind)
