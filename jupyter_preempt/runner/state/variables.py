"""The job's variables: the notebook's globals, and `module:attribute` for state kept in modules."""

from __future__ import annotations

import ast
import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any

from . import library_functions, library_stores, own_modules
from .definition_state import is_special, put_at, value_at
from .registry import from_notebook
from .sentinels import is_installed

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
        if not name.startswith(_NOT_THE_USERS) and name != "get_ipython" and not is_special(name)
    }


def assigned_attributes(trees: Iterable[ast.AST]) -> set[str]:
    """Every `a.b.c` that this code assigns to, also with `setattr`."""
    pairs = (pair for tree in trees for pair in own_modules.attributes_set_in(tree))
    targets = (f"{owner}.{name}" for owner, name in pairs)
    return {target for target in targets if all(map(str.isidentifier, target.split(".")))}


def module_state(
    namespace: Mapping[str, Any],
    assigned: Collection[str],
    local_modules: Iterable[str],
    warn: Callable[[str], object] = lambda text: None,
) -> dict[str, Any]:
    """The state that lives in modules, by names of the form `module:attribute`.

    That is what the code assigns on modules and library classes, what can change in the user's
    own modules, and the parameters and layers that libraries keep. `warn` is told of an assigned
    attribute that cannot be read.
    """
    state = library_stores.state()
    library_functions.ASSIGNED.update(target.rpartition(".")[2] for target in assigned)
    for target in sorted(assigned):
        first, _, path = target.partition(".")
        root = namespace.get(first)
        if isinstance(root, type) and not from_notebook(root) and "<" not in root.__qualname__:
            path = f"{root.__qualname__}.{path}"
            root = sys.modules.get(root.__module__)
        if isinstance(root, ModuleType) and root.__name__ != "sys":
            try:
                state[f"{root.__name__}:{path}"] = value_at(root, path)
            except Exception as error:  # A library's property may raise anything.
                if not _is_not_set_yet(root, path, error):
                    warn(
                        f"The job sets `{target}`, which cannot be read back ({error!r}), so "
                        "checkpoints leave it out. After an eviction it may have its default "
                        "again. Set it inside the loop, or in a %%preempt_setup cell."
                    )
    targets = (target.rpartition(".") for target in assigned)
    owners = [(own_modules.named(namespace, owner), name) for owner, _, name in targets]
    own = own_modules.state_of(local_modules, owners)
    return {
        **state,
        **{n: v for n, v in own.items() if not n.partition(":")[2].startswith(_NOT_THE_USERS)},
    }


def _is_not_set_yet(root: ModuleType, path: str, error: Exception) -> bool:
    """Whether reading `path` failed only because the statement that creates it has not run."""
    if not isinstance(error, AttributeError):
        return False
    parents, _, attribute = path.rpartition(".")
    try:
        owner = value_at(root, parents) if parents else root
    except AttributeError:
        return True
    return not isinstance(getattr(type(owner), attribute, None), property)


def modules_under(folder: str, imported: Collection[str] = ()) -> list[str]:
    """The names of the loaded modules that are the user's own: those whose files are in this folder.

    So are the `imported` packages that lie elsewhere and are no library, as after `pip install -e`.
    """
    prefix, tops = os.path.join(folder, ""), set(imported) - {"jupyter_preempt"}
    files = {
        n: vars(m).get("__file__") for n, m in list(sys.modules.items()) if type(m) is ModuleType
    }
    return [
        name
        for name, file in files.items()
        if isinstance(file, str)
        and (file.startswith(prefix) or (name.partition(".")[0] in tops and not is_installed(file)))
        and "-packages" not in file
        and name not in ("__main__", "__mp_main__")  # multiprocessing gives a script both names.
    ]


def of_modules(wanted: Iterable[str]) -> dict[str, Any]:
    """The present values of those among these names that are a module's attributes."""
    found = {}
    for name in wanted:
        module, _, path = name.rpartition(":")
        if module:
            with contextlib.suppress(AttributeError):
                found[name] = value_at(importlib.import_module(module), path)
    return found


def bind(namespace: dict[str, Any], name: str, value: Any) -> None:
    """Set a variable, or a module's attribute if `name` is `module:attribute`."""
    module, _, path = name.rpartition(":")
    if not module:
        namespace[name] = value
        return
    root = importlib.import_module(module)
    library_stores.before_setting(name, value)
    put_at(root, path, value)
    parents, _, attribute = path.rpartition(".")
    own_modules.note_as_changed(
        own_modules.named(vars(root), parents) if parents else root, attribute
    )


def holders_of(variables: Iterable[str]) -> list[Any]:
    """The modules, classes and functions that hold those among these names which are a module's."""
    found = []
    for name in variables:
        module, _, path = name.rpartition(":")
        if root := sys.modules.get(module):
            owner = path.rpartition(".")[0].removesuffix(".__closure__")
            with contextlib.suppress(AttributeError):
                found.append(value_at(root, owner) if owner else root)
    return found


def closure_of(function: FunctionType) -> dict[str, CellType]:
    """The cells of a function's closure, by name."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def values_in(cells: Mapping[str, CellType]) -> dict[str, Any]:
    """The values in those of these cells that have one."""
    found = {}
    for name, cell in cells.items():
        with contextlib.suppress(ValueError):  # Not bound yet.
            found[name] = cell.cell_contents
    return found
