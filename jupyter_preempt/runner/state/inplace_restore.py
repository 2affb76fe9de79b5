"""Saves what has changed in a graph of live objects, and makes the same changes in place.

A library's loop holds its objects in local variables, which a resume cannot rebind. So an `Anchor`
records the graph once the library has set its loop up, and a checkpoint holds only the changes
since. A resume starts the loop again, anchors the new objects at the same point, matches them with
the old ones by their paths from the roots, and applies the changes.
"""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Callable, Collection
from types import (
    FunctionType,
    ModuleType,
)
from typing import Any

from ...formats.errors import PreemptError
from ..system.collector import no_collections
from . import instance_caches
from .anchor_nodes import (
    ATTRIBUTE,
    CHANGING,
    KEY,
    Node,
    ObjectPath,
    Row,
    is_of_the_process,
    is_really,
    is_saved_whole,
    node_for,
)
from .anchored_memory import Homes, glance_at, span_of
from .definitions import is_importable
from .memory import Places
from .packing import ATOMS
from .registry import (
    MEMORY,
    OF_THE_JOB,
    load_tables,
    lookup,
)

KIND = "kind", None  # Among an object's changes: the name of its type.
_UNCHANGED = "unchanged", None  # Among the root's changes: a digest of the data that is left out.
# The small arrays under a container with so many parts are saved only once they have changed.
_MANY = 1000
_WRAPPERS = ("DistributedDataParallel", "DataParallel")
Changes = list[tuple[ObjectPath, dict[tuple[str, Any], Any], list[tuple[str, Any]]]]


class Anchor:
    """A record of a graph of objects, from which to find their changes or to apply saved ones."""

    def __init__(
        self,
        roots: dict[str, Any],
        own: Callable[[FunctionType], bool],
        leave: Collection[str],
        most: float = math.inf,
    ) -> None:
        """Record what `roots` lead to. Attributes that are named in `leave` will not be saved.

        `own` says whether a function is the user's, so that its closure may hold state. Raises
        `OverflowError` if there are more objects than `most`.
        """
        load_tables()
        self._leave = leave
        self._data: dict[
            int, tuple[Any, int]
        ] = {}  # A glance at each of those that has not changed.
        self._nodes = {id(roots): Node(roots, (), own)}
        self._root = self._nodes[id(roots)]
        with no_collections():
            self._walk(own, most)
        self.paths = {
            key: n.path
            for key, n in self._nodes.items()
            if type(n) is Row or _has_identity(n.value)
        }
        others = [node for node in self._nodes.values() if type(node) is not Row]
        memory = ((n.path, lookup(MEMORY, type(n.value)), n.value) for n in others)
        owners = ((path, owner_of(value)) for path, owner_of, value in memory if owner_of)
        self.places = Places((path, owner) for path, owner in owners if owner is not None)
        self.homes = Homes((node.path, node.value) for node in others)

    def home_at(self, home: tuple[ObjectPath, int, int]) -> tuple[int, Any] | None:
        """On a resume: the address and the owner of the memory that `homes` had found for a region."""
        path, size, offset = home
        node = self._find(path)
        span = span_of(node.value) if node else None
        return (span.address + offset, span.owner) if span and span.size == size else None

    def _walk(self, own: Callable[[FunctionType], bool], most: float) -> None:
        """Make a node for each object under the roots, breadth first."""
        # Other hardware may lack a wrapper or a private name, so other paths go first.
        waiting, wrappers = collections.deque([self._root]), collections.deque[Node]()
        in_data: set[int] = set()
        while waiting or wrappers:
            parent = (waiting or wrappers).popleft()
            if instance_caches.is_one(parent.value):
                continue
            children = parent.children()
            if len(self._nodes) + len(children) > most:
                raise OverflowError("there are too many objects to record")
            is_data = len(children) >= _MANY or id(parent) in in_data
            for step, child in children:
                kind = type(child)
                if child is CHANGING or id(child) in self._nodes or _leads_back(parent, step):
                    continue
                if not is_saved_whole(kind):
                    node = self._nodes[id(child)] = node_for(child, (*parent.path, step), own)
                    (wrappers if kind.__name__ in _WRAPPERS else waiting).append(node)
                    if is_data and node.content and (glance := glance_at(child)):
                        self._data[id(child)] = glance
                    elif is_data and (node.items or node.fixed or node.maps):
                        in_data.add(id(node))

    def objects(self) -> list[Any]:
        """All the objects that were recorded."""
        return [node.value for node in self._nodes.values()]

    def disordered(self) -> list[Any]:
        """The sets that `apply` could not give their saved order."""
        return [node.value for node in self._nodes.values() if node.is_disordered]

    def look_at_data(self) -> None:
        """Note which small arrays of a data set have changed. Those are saved from here on."""
        self._data = {k: v for k, v in self._data.items() if glance_at(self._nodes[k].value) == v}

    def _digest_of_data(self) -> int:
        return sum(digest for _, digest in self._data.values())

    def has_the_data_of(self, changes: Changes) -> bool:
        """After `apply`: whether the arrays that those changes leave out have the same content here."""
        saved = next((found for path, found, _ in changes if not path), {})
        return bool(saved.get(_UNCHANGED, self._digest_of_data()) == self._digest_of_data())

    def changes(self, spare: Callable[[Any, str], bool]) -> Changes:
        """The changes since the record was made, with the path of each changed object.

        `spare(value, name)` says whether a new value is left out, for the resuming process to make.
        """

        def is_spared(node: Node, step: tuple[str, Any], value: Any) -> bool:
            if step[0] == ATTRIBUTE and step[1] in self._leave:
                return True
            is_new = type(value) not in ATOMS and id(value) not in self.paths
            if not is_new or step[0] not in (ATTRIBUTE, KEY, "items"):
                return False
            if is_of_the_process(type(value)) and not any(is_ours(value) for is_ours in OF_THE_JOB):
                return True
            return spare(value, _name(node, step))

        self.look_at_data()
        found: Changes = []
        if self._data:
            found.append(((), {_UNCHANGED: self._digest_of_data(), KIND: "dict"}, []))
        for key, node in self._nodes.items():
            if changes := node.changes(key not in self._data):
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

    def _find(self, path: ObjectPath) -> Node | None:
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
        given = {id(self._find(path)): (found, spared) for path, found, spared in changes}
        for key, node in self._nodes.items():
            found, spared = given.get(id(node), ({}, []))
            node.apply(found, spared)
            if ("content", None) in found:
                self._data.pop(key, None)
        return [_spelled(path) for path, _, _ in changes if self._find(path) is None]


def _spelled(path: ObjectPath) -> str:
    return ".".join(str(key) for _, key in path)


def _leads_back(parent: Node, step: tuple[str, Any]) -> bool:
    """Lightning saves a model without its trainer, so a resume would not find an earlier one there."""
    bases = type(parent.value).__mro__ if step == (ATTRIBUTE, "_trainer") else ()
    return any(base.__name__ == "LightningModule" for base in bases)


def _has_identity(value: Any) -> bool:
    """Whether a checkpoint must refer to this very object, and cannot hold an equal one."""
    if is_really(value, (type, FunctionType)):
        return not is_importable(value)
    plain = type(value).__name__ in (
        "dtype",
        "device",
        "method",
        "builtin_function_or_method",
        "method-wrapper",
    )
    return not (plain or is_really(value, (tuple, frozenset, ModuleType, enum.Enum)))


def _name(node: Node, step: tuple[str, Any]) -> str:
    owner = type(node.value).__name__ if step[0] == ATTRIBUTE else str(node.path[-1:][0][1])
    return f"{owner}.{step[1]}" if type(step[1]) is str else owner
