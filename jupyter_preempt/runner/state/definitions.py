"""Saves functions: the notebook's as source, and a library's by name."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import marshal
import sys
import uuid
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from ...formats.errors import PreemptError
from ..rewrite import names
from ..rewrite.sources import SOURCES, Source, nested_code
from . import library_functions
from .attributes import leaves_of
from .packing import ATOMS, UNPACKING, Packer
from .registry import from_notebook, reduces, resolve, stored
from .unpacking import Purpose, Unpacking

NOTEBOOK = "home"  # The stored `origin` of a definition whose globals are the notebook's.
_PROCESS = uuid.uuid4().hex
# Each reduces the wrappers that a library makes around functions, and returns None for all others.
FUNCTION_MAKERS: list[Callable[[Packer, FunctionType], Any]] = []


def find_in(namespace: Any, qualified_name: str) -> Any:
    """The function or class at a dotted path in a namespace, or None."""
    first, *rest = qualified_name.split(".")
    found = namespace.get(first)
    for name in rest:
        found = vars(found).get(name) if isinstance(found, type) else None
    return found.__func__ if isinstance(found, (staticmethod, classmethod)) else found


def identity_of(value: Any) -> str:
    """A key by which several packs of one process refer to the same function or class."""
    return f"{_PROCESS} {id(value)}"


def is_importable(value: Any) -> bool:
    """Whether a function or class can be found by importing its module."""
    module = sys.modules.get(value.__module__)
    if module is None or from_notebook(value):
        return False
    with contextlib.suppress(AttributeError):
        return functools.reduce(getattr, value.__qualname__.split("."), module) is value
    return False


def is_constant(value: Any) -> bool:
    """Whether this is None, a number, a string, bytes, or a tuple of such."""
    if type(value) is not tuple:
        return type(value) in ATOMS
    return ATOMS.issuperset(map(type, leaves_of(value)))


def is_code(value: Any) -> bool:
    """Whether this is a module, a function or a class."""
    return isinstance(value, (ModuleType, FunctionType, type))


@functools.cache
def global_reads(source: Source) -> tuple[names.Read, ...]:
    """The places where a definition reads names from outside itself."""
    return tuple(names.reads([source.node()]))


def _is_ipythons_open(value: Any) -> bool:
    """IPython puts a wrapper of `open` among a notebook's globals, and a worker has no IPython."""
    return type(value) is FunctionType and value.__code__.co_name == "_modified_open"


def globals_for(
    packer: Packer, namespace: dict[str, Any], source: Source, wanted: list[str]
) -> dict[str, Any]:
    """The globals to save with a definition, so that it also works without its notebook."""
    is_the_notebooks = namespace is packer.packing.namespace
    if is_the_notebooks:
        packer.note("source", source)
    present = {
        n: namespace[n] for n in wanted if n in namespace and not _is_ipythons_open(namespace[n])
    }
    return {
        n: v for n, v in present.items() if not is_the_notebooks or is_code(v) or is_constant(v)
    }


@stored("code.cell")
def _new_cell() -> CellType:
    return CellType()


@stored("code.fill")
def _fill(cell: CellType, content: tuple[Any]) -> None:
    (cell.cell_contents,) = content


@reduces(CellType)
def _cell(packer: Packer, cell: CellType) -> Any:
    try:
        return _new_cell, (), (cell.cell_contents,), None, None, _fill
    except ValueError:
        return _new_cell, ()


@reduces(FunctionType)
def _function(packer: Packer, function: FunctionType) -> Any:
    if is_importable(function):
        packer.note("module", function.__module__)
        return NotImplemented
    if made := next(filter(None, (reduce(packer, function) for reduce in FUNCTION_MAKERS)), None):
        return made
    if kept_as := library_functions.place_of(function):
        packer.note("module", kept_as[0])
        return resolve("builtin.global"), kept_as
    code, namespace = function.__code__, function.__globals__
    module = namespace.get("__name__", "")
    state = {
        name: getattr(function, name)
        for name in ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__")
    }
    state["__dict__"] = dict(vars(function))
    taken: dict[str, Any] = {}
    place = None
    if module != "__main__" and vars(sys.modules.get(module, sys)) is namespace:
        packer.note("module", module)
        origin, recipe = module, _library_code(module, code) or _bytecode(code)
    else:
        origin = origin_of(packer, namespace)
        recipe, taken, place = _notebook_code(packer, function)
    # The tuple of cells is a new one, so that a function can be reached again through its cells.
    cells = (*(function.__closure__ or ()),)
    arguments = UNPACKING, identity_of(function), origin, recipe, place, code.co_freevars, cells
    return _revive_function, arguments, (UNPACKING, state, taken), None, None, _set_function_state


def _notebook_code(
    packer: Packer, function: FunctionType
) -> tuple[tuple[Any, ...], dict[str, Any], str | None]:
    """How to make a function's code again, the globals to save with it, and its path if it has one.

    With a path, a reader that has defined the same function there uses its own.
    """
    code, namespace = function.__code__, function.__globals__
    source = SOURCES.of(code)
    if not source:
        used = {name for part in (code, *nested_code(code)) for name in part.co_names}
        return _bytecode(code), {n: namespace[n] for n in sorted(used) if n in namespace}, None
    wanted = [read.name for read in global_reads(source) if read.within]
    wanted = [name for name in wanted if name not in code.co_freevars]
    packer.note("closure", (source, code.co_freevars))
    taken = globals_for(packer, namespace, source, wanted)
    shares_nothing = set(code.co_freevars) <= {"__class__"}
    has_a_path = shares_nothing and find_in(namespace, source.path) is function
    return ("source", *source), taken, source.path if has_a_path else None


def _bytecode(code: CodeType) -> tuple[Any, ...]:
    return "bytecode", sys.implementation.cache_tag, marshal.dumps(code)


@functools.cache
def _module_code(module: str) -> list[CodeType]:
    loader = getattr(importlib.import_module(module), "__loader__", None)
    code = loader.get_code(module) if loader and hasattr(loader, "get_code") else None
    return list(nested_code(code)) if code else []


def _namesakes(module: str, name: str, arguments: tuple[str, ...]) -> list[CodeType]:
    return [
        code
        for code in _module_code(module)
        if code.co_name == name and code.co_varnames[: code.co_argcount] == arguments
    ]


def _library_code(module: str, code: CodeType) -> tuple[Any, ...] | None:
    arguments = code.co_varnames[: code.co_argcount]
    with contextlib.suppress(ValueError, ImportError, OSError):
        return (
            "library",
            code.co_name,
            arguments,
            _namesakes(module, code.co_name, arguments).index(code),
        )
    return None


@stored("code.function")
def _revive_function(
    unpacking: Unpacking,
    identity: Any,
    origin: str,
    recipe: tuple[Any, ...],
    place: str | None,
    free: tuple[str, ...],
    cells: tuple[CellType, ...],
) -> FunctionType:
    if not cells and identity in unpacking.revived:
        return unpacking.revived[identity]
    kind, *details = recipe
    if kind == "source":
        source = Source(*details)
        for namespace in (unpacking.namespace, *unpacking.definitions) if place else ():
            found = find_in(namespace, source.path)
            known = SOURCES.of(found.__code__) if isinstance(found, FunctionType) else None
            if known and same_text(known, source):
                return found
            if known and unpacking.purpose is Purpose.EDIT:
                unpacking.revived["edited", id(found)] = True
                return found
        code = SOURCES.compile(SOURCES.adopt(source), free)
    elif kind == "library":
        code = _namesakes(origin, *details[:2])[details[2]]
    elif details[0] == sys.implementation.cache_tag:
        code = marshal.loads(details[1])
    else:
        raise PreemptError(
            f"A function with no source was saved by {details[0]}, and cannot be loaded by "
            f"{sys.implementation.cache_tag}. Use the same Python version."
        )
    closure = dict(zip(free, cells))
    function = FunctionType(
        code,
        namespace_for(unpacking, origin),
        None,
        None,
        tuple(closure[n] for n in code.co_freevars),
    )
    unpacking.revived[identity] = function
    return function


def origin_of(packer: Packer, namespace: dict[str, Any]) -> str:
    """The name under which a pack refers to globals that belong to no importable module."""
    return (
        NOTEBOOK if namespace is packer.packing.namespace else f"private {identity_of(namespace)}"
    )


def namespace_for(unpacking: Unpacking, origin: str) -> dict[str, Any]:
    """The globals that a loaded definition gets: the notebook's, a private dict, or a module's."""
    if origin == NOTEBOOK:
        return unpacking.namespace
    if origin.startswith("private "):
        fresh = {"__name__": "__main__", "__builtins__": __builtins__}
        return unpacking.revived.setdefault(origin, fresh)
    return vars(importlib.import_module(origin))


def same_text(one: Source, other: Source) -> bool:
    """Whether two definitions are the same but for formatting."""
    return one.text == other.text or ast.dump(one.node()) == ast.dump(other.node())


def keeps_its_own(unpacking: Unpacking, namespace: Any) -> bool:
    """Whether this is a pull, and the function or class is one that the user has already."""
    return unpacking.purpose is Purpose.PULL and not any(
        namespace is v for v in unpacking.revived.values()
    )


@stored("code.function-state")
def _set_function_state(function: FunctionType, saved: tuple[Any, ...]) -> None:
    unpacking, state, taken = saved
    if keeps_its_own(unpacking, function):
        return
    for name, value in taken.items():
        function.__globals__.setdefault(name, value)
    vars(function).update(state["__dict__"])
    was_there = find_in(function.__globals__, function.__qualname__) is function
    is_edited = ("edited", id(function)) in unpacking.revived
    if not (is_edited or (was_there and unpacking.made_here(function))):
        for name, value in state.items():
            if name != "__dict__":
                setattr(function, name, value)
