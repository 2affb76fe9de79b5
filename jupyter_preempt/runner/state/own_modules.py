"""Finds the state in the user's own modules: what importing them again would not give.

A mutable value is always state. Any other is left for the import to work out, since it may depend on
the machine, unless code assigns it later, it has been seen to change, or it is a reading of a clock.
"""

from __future__ import annotations

import ast
import collections
import functools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..rewrite import clock_flow, names
from . import definition_state
from .caches import CACHED
from .definition_state import is_mutable, is_special
from .definitions import is_code, is_constant, is_importable

_ANY = "*"
_CHANGED = object()
# The value that each attribute had when it was first seen, by its owner's id and its name.
_first_seen: dict[tuple[int, str], Any] = {}
_owners: dict[int, Any] = {}  # Keeps those ids from being used again.


class _Writes(NamedTuple):
    """What the source of a module assigns while it runs, after its import."""

    variables: frozenset[str]  # Those that are declared `global`.
    cells: frozenset[str]  # Those that are declared `nonlocal`.
    attributes: frozenset[tuple[str, str]]  # The text of each owner, and the name.
    readings: frozenset[str]  # The variables and attributes that are given a reading of a clock.
    # What the import sets to a literal and to nothing else, by its class's name and its own.
    literals: dict[tuple[str, str], Any]


@functools.cache
def _writes(file: str | None, imported: int = 0) -> _Writes:
    """`imported` tells apart the imports of one file, which may be edited and reloaded."""
    try:
        tree = ast.parse(Path(file or "").read_bytes())
    except (OSError, SyntaxError, ValueError):
        tree = ast.Module([], [])
    nodes = list(ast.walk(tree))
    functions = (node for node in nodes if isinstance(node, names.FUNCTIONS))
    return _Writes(
        frozenset(n for node in nodes if isinstance(node, ast.Global) for n in node.names),
        frozenset(n for node in nodes if isinstance(node, ast.Nonlocal) for n in node.names),
        frozenset(pair for function in functions for pair in attributes_set_in(function)),
        frozenset(place.name for place in clock_flow.ClockFlow([tree]).readings),
        dict(_literals_in(tree)),
    )


def _literals_in(tree: ast.Module) -> Iterator[tuple[tuple[str, str], Any]]:
    at_the_top = list(names.in_scope(tree.body))
    attributes = [node for node in at_the_top if isinstance(node, ast.Attribute)]
    patched = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    scopes: list[Any] = [tree, *(node for node in at_the_top if isinstance(node, ast.ClassDef))]
    for scope in scopes:
        stores = (n for n in names.in_scope(scope.body) if isinstance(n, (ast.Name, ast.alias)))
        counts = collections.Counter(name for node in stores for name in names.bindings([node]))
        for node in scope.body:
            for name, value in _constants_set_by(node):
                if counts[name] == 1 and name not in patched:
                    yield (getattr(scope, "name", ""), name), value


def _constants_set_by(node: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, (ast.Assign, ast.AnnAssign)):
        for target in getattr(node, "targets", None) or [node.target]:  # type: ignore[union-attr]
            are_several = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
            pairs = zip(target.elts, node.value.elts) if are_several else [(target, node.value)]  # type: ignore[union-attr]
            for part, value in pairs:
                if isinstance(part, ast.Name) and isinstance(value, ast.Constant):
                    yield part.id, value.value


def attributes_set_in(
    code: ast.AST, uses: tuple[type, ...] = (ast.Store,), unknown: str = _ANY
) -> Iterator[tuple[str, str]]:
    """The text of each owner, and the name. A name that `setattr` computes is given as `unknown`."""
    for node in ast.walk(code):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, uses):
            yield ast.unparse(node.value), node.attr
        elif isinstance(node, ast.Call) and names.callee_name(node) == "setattr" and node.args[1:]:
            yield ast.unparse(node.args[0]), getattr(node.args[1], "value", unknown)


def _import_of(owner: Any) -> int:
    """A number for an owner, which for a module is another after a reload."""
    token = vars(owner).get("__spec__") or owner if isinstance(owner, ModuleType) else owner
    _owners[id(token)] = token
    return id(token)


def note_as_changed(owner: Any, name: str) -> None:
    """Note that an attribute has been restored, so that later checkpoints hold it too."""
    _first_seen[_import_of(owner), name] = _CHANGED


def _has_changed(owner: Any, name: str, value: Any) -> bool:
    if _first_seen.setdefault((_import_of(owner), name), value) is value:
        return False
    note_as_changed(owner, name)
    return True


class _Modules:
    """The user's loaded modules, and what their code and the notebook's assigns."""

    def __init__(self, modules: list[ModuleType], assigned: Iterable[tuple[Any, str]]) -> None:
        self._spaces = {id(vars(module)) for module in modules}
        self._names = {module.__name__ for module in modules}
        self._writes = {
            m.__name__: _writes(vars(m).get("__file__"), _import_of(m)) for m in modules
        }
        self._cells = {name for writes in self._writes.values() for name in writes.cells}
        self._assigned = {(id(owner), name) for owner, name in assigned}
        self._on_a_class: set[str] = set()
        for module in modules:
            for owner, name in self._writes[module.__name__].attributes:
                if owner == "cls" or owner.startswith("type(") or owner.endswith(".__class__"):
                    self._on_a_class.add(name)
                else:
                    self._assigned.add((id(named(vars(module), owner)), name))

    def is_own(self, value: Any) -> bool:
        if type(value) is FunctionType:
            return id(value.__globals__) in self._spaces
        return value.__module__ in self._names

    def is_set(self, owner: Any, name: str, value: Any) -> bool:
        if owner is None or isinstance(owner, CodeType):
            return owner is not None and name in self._cells
        module = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
        writes = self._writes.get(module) or _writes(None)
        if (id(owner), name) in self._assigned or (
            isinstance(owner, ModuleType) and name in writes.variables
        ):
            return True
        if is_code(value) or type(value) is CACHED:
            return False
        if isinstance(owner, type) and not self._on_a_class.isdisjoint((name, _ANY)):
            return True
        literal = writes.literals.get((getattr(owner, "__qualname__", ""), name), value)
        return (
            (literal is not value and is_constant(value) and literal != value)
            or type(owner) in (FunctionType, CACHED)
            or name in writes.readings
            or (id(owner), _ANY) in self._assigned
            or _has_changed(owner, name, value)
        )


def named(namespace: Any, text: str) -> Any:
    """The module, class or function that `a.b.c` stands for, found without running code, or None."""
    first, *rest = text.split(".")
    found = namespace.get(first)
    for name in rest:
        found = vars(found).get(name) if is_code(found) else None
    return found if is_code(found) else None


def state_of(local_modules: Iterable[str], assigned: Iterable[tuple[Any, str]]) -> dict[str, Any]:
    """The state in these modules, by `module:path`. `assigned` has what the notebook sets on what."""
    found = {name: module for name in local_modules if (module := sys.modules.get(name))}
    modules = _Modules(list(found.values()), assigned)
    search = definition_state.Search(modules.is_own, modules.is_set)
    state = {}
    for name, module in found.items():
        for attribute, value in list(vars(module).items()):
            if is_special(attribute):
                continue
            if _is_a_variable(module, attribute, value, modules):
                parts = {attribute: value}
            else:
                parts = dict(search.within(value, attribute))
            state.update({f"{name}:{path}": part for path, part in parts.items()})
    return state


def _is_a_variable(module: ModuleType, name: str, value: Any, modules: _Modules) -> bool:
    if type(value) is CACHED and hasattr(value, "__qualname__") and is_importable(value):
        return False
    if is_mutable(value) or modules.is_set(module, name, value):
        return True
    # Any other variable that holds this closure gets a copy, and the module has to share that.
    is_a_closure = type(value) is FunctionType and not is_importable(value)
    return is_a_closure and any(
        definition_state.Search(modules.is_own, modules.is_set).within(value, name)
    )
