"""The job's variables: the notebook's globals, and `module:attribute` for state kept in modules."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any

from ..rewrite.sources import nested_code
from .groups import can_change
from .registry import from_notebook

# Ours, and what torch's compiler puts into the module of a function that it compiles.
_NOT_THE_USERS = (
    *("_preempt_", "__compiled_fn", "__resume_at", "__import_", "__builtins_dict"),
    *("___unnamed_scope", "__gen_rand_values"),
)


def globals_of(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The user's variables in a namespace, without Python's, IPython's, torch's and ours."""
    return {
        name: value
        for name, value in namespace.items()
        if not name.startswith(_NOT_THE_USERS) and name != "get_ipython" and not _is_special(name)
    }


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def assigned_attributes(trees: Iterable[ast.AST]) -> set[str]:
    """Every `a.b.c` that this code assigns to."""
    targets = (
        ast.unparse(node)
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    )
    return {target for target in targets if all(map(str.isidentifier, target.split(".")))}


def module_state(
    namespace: Mapping[str, Any],
    assigned: Iterable[str],
    local_modules: Iterable[str],
    warn: Callable[[str], object] = lambda text: None,
) -> dict[str, Any]:
    """The state that lives in modules, by names of the form `module:attribute`.

    That is what the code assigns on modules and library classes, and what can change in the user's
    own modules. `warn` is told of an assigned attribute that cannot be read.
    """
    state = {}
    for target in sorted(assigned):
        first, _, path = target.partition(".")
        root = namespace.get(first)
        if isinstance(root, type) and not from_notebook(root) and "<" not in root.__qualname__:
            path = f"{root.__qualname__}.{path}"
            root = sys.modules.get(root.__module__)
        if isinstance(root, ModuleType) and root.__name__ != "sys":
            try:
                state[f"{root.__name__}:{path}"] = _attribute_at(root, path)
            except Exception as error:  # A library's property may raise anything.
                if not _is_not_set_yet(root, path, error):
                    warn(
                        f"The job sets `{target}`, which cannot be read back ({error!r}), so "
                        "checkpoints leave it out. After an eviction it may have its default "
                        "again. Set it inside the loop, or in a %%preempt_setup cell."
                    )
    return {**state, **_local_module_state(local_modules)}


def _attribute_at(root: Any, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), root)


def _is_not_set_yet(root: ModuleType, path: str, error: Exception) -> bool:
    """Whether reading `path` failed only because the statement that creates it has not run."""
    if not isinstance(error, AttributeError):
        return False
    parents, _, attribute = path.rpartition(".")
    try:
        owner = _attribute_at(root, parents) if parents else root
    except AttributeError:
        return True
    return not isinstance(getattr(type(owner), attribute, None), property)


def _local_module_state(local_modules: Iterable[str]) -> dict[str, Any]:
    """The globals of the user's own modules that are mutable, or that their functions rebind."""
    state = {}
    for name in local_modules:
        module = sys.modules.get(name)
        rebound = _rebound_in(module) if module else set()
        for attribute, value in vars(module).items() if module else ():
            changes = can_change(value) and type(value).__module__ not in ("typing", "__future__")
            if not _is_special(attribute) and (attribute in rebound or changes):
                state[f"{name}:{attribute}"] = value
    return state


def _rebound_in(module: ModuleType) -> set[str]:
    own = [v for v in vars(module).values() if getattr(v, "__module__", None) == module.__name__]
    own += [member for cls in own if isinstance(cls, type) for member in vars(cls).values()]
    return {name for f in own if isinstance(f, FunctionType) for name in _stores(f.__code__)}


@functools.cache
def _stores(code: Any) -> set[str]:
    steps = (step for part in (code, *nested_code(code)) for step in dis.get_instructions(part))
    return {step.argval for step in steps if step.opname == "STORE_GLOBAL"}


def modules_under(folder: str) -> list[str]:
    """The names of the loaded modules whose files are in this folder: the user's own."""
    prefix = os.path.join(folder, "")
    files = {
        n: vars(m).get("__file__") for n, m in list(sys.modules.items()) if type(m) is ModuleType
    }
    return [
        name
        for name, file in files.items()
        if isinstance(file, str)
        and file.startswith(prefix)
        and "-packages" not in file
        and name != "__main__"
    ]


def of_modules(wanted: Iterable[str]) -> dict[str, Any]:
    """The present values of those among these names that are a module's attributes."""
    found = {}
    for name in wanted:
        module, _, path = name.rpartition(":")
        if module:
            with contextlib.suppress(AttributeError):
                found[name] = _attribute_at(importlib.import_module(module), path)
    return found


def bind(namespace: dict[str, Any], name: str, value: Any) -> None:
    """Set a variable, or a module's attribute if `name` is `module:attribute`."""
    module, _, path = name.rpartition(":")
    if not module:
        namespace[name] = value
        return
    *parents, attribute = path.split(".")
    setattr(functools.reduce(getattr, parents, importlib.import_module(module)), attribute, value)


def values_in(cells: Mapping[str, CellType]) -> dict[str, Any]:
    """The values in those of these cells that have one."""
    found = {}
    for name, cell in cells.items():
        with contextlib.suppress(ValueError):  # Not bound yet.
            found[name] = cell.cell_contents
    return found
