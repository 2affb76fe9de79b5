"""Saves classes. One from the notebook is saved as source, and its statement is run on loading."""

from __future__ import annotations

import abc
import ast
import collections
import copyreg
import enum
import functools
import weakref
from collections.abc import Collection
from types import FunctionType, new_class
from typing import Any

from ..rewrite import names
from ..rewrite.sources import SOURCES, Source
from ..rewrite.syntax import expression
from . import definition_state
from .definitions import (
    NOTEBOOK,
    find_in,
    global_reads,
    globals_for,
    identity_of,
    is_code,
    is_constant,
    is_importable,
    keeps_its_own,
    namespace_for,
    origin_of,
    same_text,
)
from .packing import UNPACKING, Packer
from .registry import UnsaveableError, from_notebook, reduces, resolve, stored
from .unpacking import Purpose, Unpacking

_EMPTY = object()
_CLASS_SOURCES: weakref.WeakKeyDictionary[type, Source] = weakref.WeakKeyDictionary()


def _functions_in(value: Any, depth: int = 4) -> list[FunctionType]:
    """The notebook functions that a class attribute is or wraps."""
    inner = [getattr(value, part, None) for part in ("__func__", "fget", "func", "__wrapped__")]
    own = [value] if isinstance(value, FunctionType) and from_notebook(value) else []
    if depth and isinstance(value, (FunctionType, property, staticmethod, classmethod)):
        return own + [f for part in inner if part for f in _functions_in(part, depth - 1)]
    return own


def _methods_of(cls: type) -> list[FunctionType]:
    return [function for value in vars(cls).values() for function in _functions_in(value)]


def class_source(cls: type) -> Source | None:
    """Find the statement that made a notebook class, among all known versions of it."""
    if cls not in _CLASS_SOURCES:
        candidates = [s for s in SOURCES.named(cls.__name__) if s.path == cls.__qualname__]
        fitting = [source for source in candidates if source.is_class and _made(source, cls)]
        if not fitting:
            return None
        _CLASS_SOURCES[cls] = max(fitting, key=lambda source: _literals_match(source, cls))
    return _CLASS_SOURCES[cls]


def _made(source: Source, cls: type) -> bool:
    """Whether the class statement `source` can be the one that made `cls`."""
    node = source.node()
    defined = {ast.dump(part) for part in ast.walk(node) if isinstance(part, names.FUNCTIONS)}
    for function in _methods_of(cls):
        own = SOURCES.of(function.__code__)
        if own and own.path.startswith(f"{source.path}.") and ast.dump(own.node()) not in defined:
            return False
    if type(cls) not in (type, abc.ABCMeta, enum.EnumMeta):  # A metaclass can hide anything.
        return True
    return _has_the_members_of(node, cls)


def _has_the_members_of(node: ast.ClassDef, cls: type) -> bool:
    """Whether `cls` has all that the statement binds, and no other fields or enum members."""
    bound = set(names.bindings(node.body))
    unconditional = [part for part in node.body if not isinstance(part, (ast.If, ast.For, ast.Try))]
    required = {
        n for n in names.bindings(unconditional) if not n.startswith("_") or n.endswith("__")
    }
    annotated = set(getattr(cls, "__annotations__", ()))
    enum_members = set(getattr(cls, "__members__", ()))
    fields = annotated if "__dataclass_fields__" in vars(cls) else set()
    return required <= {*vars(cls), *annotated, *enum_members} and fields | enum_members <= bound


def _assignments(source: Source) -> dict[str, ast.expr]:
    return {
        name: part.value
        for part in source.node().body
        if isinstance(part, (ast.Assign, ast.AnnAssign)) and part.value
        for name in names.bindings([part])
    }


def _literals_match(source: Source, cls: type) -> bool:
    for name, value in _assignments(source).items():
        live = getattr(cls, name, None)
        live = live.value if isinstance(live, enum.Enum) else live
        if isinstance(value, ast.Constant) and is_constant(live) and live != value.value:
            return False
    return True


def _class_state(cls: type) -> dict[str, Any]:
    """What running the class statement again would not give: its data, and later patches."""
    state: dict[str, Any] = {}
    plain = type(cls) in (type, abc.ABCMeta) or from_notebook(type(cls))
    for name, value in vars(cls).items():
        if isinstance(value, FunctionType):
            if _method_has_state(cls, name, value):
                state[name] = value
        elif plain and definition_state.is_class_data(cls, name, value):
            state[name] = value
    if "__dataclass_fields__" in vars(cls):
        defaults = getattr(cls.__init__, "__defaults__", None) or ()  # type: ignore[misc]
        state["__init__.defaults"] = {i: v for i, v in enumerate(defaults) if is_constant(v)}
    return {**state, **_state_in_methods(cls, state)}


def _method_has_state(cls: type, name: str, method: FunctionType) -> bool:
    """Whether it was patched in from outside the class, or has defaults or attributes."""
    source = SOURCES.of(method.__code__)
    if not source:
        return False
    if not method.__qualname__.startswith(f"{cls.__qualname__}."):
        return True
    is_own = source.path == f"{cls.__qualname__}.{name}"
    return is_own and bool(method.__defaults__ or method.__kwdefaults__ or vars(method))


def _state_in_methods(cls: type, known: Collection[str]) -> dict[str, Any]:
    """What is hidden in the methods that are not among `known`, such as a cache, by its path."""

    def is_own(value: Any) -> bool:
        return type(value) is FunctionType and value.__globals__.get("__name__") == "__main__"

    def is_set(owner: Any, name: str, value: Any) -> bool:
        return owner is not None and not is_code(value)

    search = definition_state.Search(is_own, is_set)
    return {
        path: part
        for name, value in vars(cls).items()
        if name not in known and hasattr(type(value), "__get__")
        for path, part in search.within(value, name)
    }


@reduces(type)
def _class(packer: Packer, cls: type) -> Any:
    if not from_notebook(cls) and "<locals>" not in cls.__qualname__:
        module = str(cls.__module__)
        packer.note("module", module)
        if type(cls.__module__) is not str and is_importable(cls):  # Pickle could not read it back.
            return resolve("builtin.global"), (module, cls.__qualname__)
        if cls in (type(None), type(...), type(NotImplemented)) or is_importable(cls):
            return NotImplemented
    if reduce := copyreg.dispatch_table.get(type(cls)):  # Its metaclass knows how to make it.
        return reduce(cls)
    source = class_source(cls) if from_notebook(cls) else None
    if source is None:
        return _class_by_value(packer, cls)
    return _class_by_source(packer, cls, source)


def _class_by_source(packer: Packer, cls: type, source: Source) -> Any:
    """Reduce a notebook class to its statement, the values that this reads, and its later state."""
    with_source = (f for f in _methods_of(cls) if SOURCES.of(f.__code__))
    namespace = next((f.__globals__ for f in with_source), packer.packing.namespace)
    origin = origin_of(packer, namespace)
    wanted = global_reads(source)
    hooks = [vars(base).get("__init_subclass__") for base in cls.__mro__[1:]]
    hooks += vars(type(cls)).values() if from_notebook(type(cls)) else ()
    inputs = _inputs([read.name for read in wanted if not read.within], hooks, namespace)
    inputs.pop(cls.__name__, None)
    taken = globals_for(packer, namespace, source, [r.name for r in wanted if r.within])
    bases = vars(cls).get("__orig_bases__", cls.__bases__)
    bound = find_in(namespace, source.path) is cls
    return (
        _revive_class,
        (UNPACKING, identity_of(cls), origin, tuple(source), bound, bases, inputs),
        (UNPACKING, _class_state(cls), taken, origin),
        None,
        None,
        _set_class_state,
    )


def _inputs(wanted: list[str], hooks: list[Any], namespace: dict[str, Any]) -> dict[str, Any]:
    """What a class statement reads, itself or through the notebook functions that it may call."""
    inputs: dict[str, Any] = {}
    while wanted or hooks:
        if hooks:
            sources = [SOURCES.of(function.__code__) for function in _functions_in(hooks.pop())]
            wanted += [read.name for source in sources if source for read in global_reads(source)]
        elif (name := wanted.pop()) in namespace and name not in inputs:
            inputs[name] = namespace[name]
            hooks.append(namespace[name])
    return inputs


@stored("class.source")
def _revive_class(
    unpacking: Unpacking,
    identity: Any,
    origin: str,
    details: tuple[Any, ...],
    bound: bool,
    bases: tuple[Any, ...],
    inputs: dict[str, Any],
) -> Any:
    if identity in unpacking.revived:
        return unpacking.revived[identity]
    source = Source(*details)
    existing = _existing_class(unpacking, source) if bound else None
    if existing is not None:
        return existing
    source = SOURCES.adopt(source)
    node = SOURCES.prepare(source.node(), source)
    # A decorator that lists the class somewhere has done so already, and is given a copy.
    scope = {n: v.copy() if type(v) in (list, dict, set) else v for n, v in inputs.items()}
    scope["_preempt_bases_"] = tuple(base for base in bases if base is not object)
    node.bases = [expression("*_preempt_bases_,", node).elts[0]]
    module = ast.fix_missing_locations(ast.Module([node], []))
    namespace = namespace_for(unpacking, origin)
    # The statement runs among the values that it read, and leaves the namespace as it was.
    before = {name: namespace[name] for name in (*scope, node.name) if name in namespace}
    namespace.update(scope)
    try:
        exec(compile(module, source.label, "exec", source.flags, dont_inherit=True), namespace)
        cls = namespace[node.name]
    finally:
        for name in (*scope, node.name):
            namespace.pop(name, None)
        namespace.update(before)
    cls.__qualname__ = source.path
    _CLASS_SOURCES[cls] = source
    unpacking.revived[identity] = cls
    return cls


def _existing_class(unpacking: Unpacking, source: Source) -> type | None:
    """The reader's own class of that name, if it has the same text or is the edited version."""
    for namespace in (unpacking.namespace, *unpacking.definitions):
        found = find_in(namespace, source.path)
        known = class_source(found) if isinstance(found, type) and from_notebook(found) else None
        if known and unpacking.purpose is Purpose.EDIT:
            old, new = _assignments(source), _assignments(known)
            edited = {n for n in new if n not in old or ast.dump(old[n]) != ast.dump(new[n])}
            unpacking.revived["edited", id(found)] = edited | {"__init__.defaults"}
            return found
        if known and same_text(known, source):
            return found
    return None


@stored("class.state")
def _set_class_state(cls: type, saved: tuple[Any, ...]) -> None:
    unpacking, state, taken, origin = saved
    if keeps_its_own(unpacking, cls):
        return
    for name, value in taken.items():
        namespace_for(unpacking, origin).setdefault(name, value)
    for name, value in state.items():
        if name in unpacking.revived.get(("edited", id(cls)), ()):
            continue
        if name == "__init__.defaults":
            init: Any = cls.__init__  # type: ignore[misc]
            if value and not unpacking.made_here(cls):
                init.__defaults__ = tuple(value.get(*pair) for pair in enumerate(init.__defaults__))
        elif "." in name:
            if ("edited", id(cls)) not in unpacking.revived and not unpacking.made_here(cls):
                unpacking.later(functools.partial(definition_state.put_at, cls, name, value))
        elif vars(cls).get(name, _EMPTY) is not value:
            setattr(cls, name, value)


def _class_by_value(packer: Packer, cls: type) -> Any:
    """Reduce a class that has no source, as one that was made by a call, to its attributes."""
    shape: Any = cls
    if cls.__bases__ == (tuple,) and hasattr(cls, "_fields"):
        kind, body = "namedtuple", (shape._fields, shape.__new__.__defaults__)
    elif isinstance(cls, enum.EnumMeta) and not any(map(_functions_in, vars(cls).values())):
        kind, body = "enum", [(name, member.value) for name, member in shape.__members__.items()]  # type: ignore[assignment]
    elif type(cls) in (type, abc.ABCMeta) and cls.__flags__ & 1 << 9:  # Py_TPFLAGS_HEAPTYPE
        kind, body = "class", (type(cls), vars(cls).get("__slots__"))
    else:
        raise UnsaveableError(f"holds the class {cls.__qualname__}, whose source cannot be found")
    generated = (
        "__dict__",
        "__weakref__",
        "__slots__",
        "_abc_impl",
        *(body[1] or () if kind == "class" else ()),
    )
    state = {n: v for n, v in vars(cls).items() if kind == "class" and n not in generated}
    arguments = (
        UNPACKING,
        identity_of(cls),
        kind,
        cls.__module__,
        cls.__qualname__,
        cls.__bases__,
        body,
    )
    return _new_class, arguments, (UNPACKING, state, {}, NOTEBOOK), None, None, _set_class_state


@stored("class.new")
def _new_class(
    unpacking: Unpacking, identity: Any, kind: str, module: str, path: str, bases: Any, body: Any
) -> Any:
    if identity not in unpacking.revived:
        name = path.rpartition(".")[2]
        if kind == "namedtuple":
            make: Any = collections.namedtuple
            cls = make(name, body[0], defaults=body[1], rename=True)
        elif kind == "enum":
            cls = bases[-1](name, body, type=bases[0] if len(bases) > 1 else None)
        else:
            slots = {} if body[1] is None else {"__slots__": body[1]}
            cls = new_class(name, bases, {"metaclass": body[0]}, lambda scope: scope.update(slots))
        cls.__module__, cls.__qualname__ = module, path
        unpacking.revived[identity] = cls
    return unpacking.revived[identity]
