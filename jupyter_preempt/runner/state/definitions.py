"""Functions and classes in a pack. The notebook's travel as source, a library's by name."""

from __future__ import annotations

import abc
import ast
import collections
import contextlib
import enum
import functools
import importlib
import marshal
import sys
import uuid
import weakref
from types import CellType, CodeType, FunctionType, ModuleType, new_class
from typing import Any

from ..code import names
from ..code.sources import SOURCES, Source, nested_code
from ..code.syntax import expression
from ..formats import PreemptError
from .packing import ATOMS, SESSION, Packer
from .registry import UnsaveableError, from_notebook, reduces, stored
from .unpacking import Purpose, Unpacking

_EMPTY = object()
_PROCESS = uuid.uuid4().hex
_CLASS_SOURCES: weakref.WeakKeyDictionary[type, Source] = weakref.WeakKeyDictionary()


def _find(namespace: Any, qualified_name: str) -> Any:
    first, *rest = qualified_name.split(".")
    found = namespace.get(first)
    for name in rest:
        found = vars(found).get(name) if isinstance(found, type) else None
    return found.__func__ if isinstance(found, (staticmethod, classmethod)) else found


def _identity(value: Any) -> str:
    """Lets the packs of one process agree on a function or class that each of them holds."""
    return f"{_PROCESS} {id(value)}"


def _importable(value: Any) -> bool:
    module = sys.modules.get(value.__module__)
    if module is None or from_notebook(value):
        return False
    with contextlib.suppress(AttributeError):
        return functools.reduce(getattr, value.__qualname__.split("."), module) is value
    return False


def is_constant(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and all(map(is_constant, value)))


def is_code(value: Any) -> bool:
    return isinstance(value, (ModuleType, FunctionType, type))


@functools.cache
def global_reads(source: Source) -> tuple[names.Read, ...]:
    return tuple(names.reads([source.node()]))


def _globals_for(
    packer: Packer, namespace: dict[str, Any], source: Source, wanted: list[str]
) -> dict[str, Any]:
    """What a definition takes along, so that it also works where its notebook is not loaded."""
    home = namespace is packer.packing.home
    if home:
        packer.note("source", source)
    present = {name: namespace[name] for name in wanted if name in namespace}
    return {n: v for n, v in present.items() if not home or is_code(v) or is_constant(v)}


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
    if _importable(function):
        packer.note("module", function.__module__)
        return NotImplemented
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
        origin = "home" if namespace is packer.packing.home else f"private {_identity(namespace)}"
        source = SOURCES.of(code)
        if source:
            wanted = [read.name for read in global_reads(source) if read.within]
            wanted = [name for name in wanted if name not in code.co_freevars]
            recipe, taken = ("source", *source), _globals_for(packer, namespace, source, wanted)
            shares_nothing = set(code.co_freevars) <= {"__class__"}
            if shares_nothing and _find(namespace, source.path) is function:
                place = source.path
        else:
            used = {name for part in (code, *nested_code(code)) for name in part.co_names}
            recipe, taken = (
                _bytecode(code),
                {n: namespace[n] for n in sorted(used) if n in namespace},
            )
    # The tuple of cells is a new one, so that a function can be reached again through its cells.
    cells = (*(function.__closure__ or ()),)
    arguments = SESSION, _identity(function), origin, recipe, place, code.co_freevars, cells
    return _revive_function, arguments, (SESSION, state, taken), None, None, _set_function_state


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
    session: Unpacking,
    identity: Any,
    origin: str,
    recipe: tuple[Any, ...],
    place: str | None,
    free: tuple[str, ...],
    cells: tuple[CellType, ...],
) -> FunctionType:
    if not cells and identity in session.revived:
        return session.revived[identity]
    kind, *details = recipe
    if kind == "source":
        source = Source(*details)
        for namespace in (session.home, *session.definitions) if place else ():
            found = _find(namespace, source.path)
            known = SOURCES.of(found.__code__) if isinstance(found, FunctionType) else None
            if known and _same_text(known, source):
                return found
            if known and session.purpose is Purpose.EDIT:
                session.revived["edited", id(found)] = True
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
        code, _namespace(session, origin), None, None, tuple(closure[n] for n in code.co_freevars)
    )
    session.revived[identity] = function
    return function


def _namespace(session: Unpacking, origin: str) -> dict[str, Any]:
    if origin == "home":
        return session.home
    if origin.startswith("private "):
        fresh = {"__name__": "__main__", "__builtins__": __builtins__}
        return session.revived.setdefault(origin, fresh)
    return vars(importlib.import_module(origin))


def _same_text(one: Source, other: Source) -> bool:
    return one.text == other.text or ast.dump(one.node()) == ast.dump(other.node())


def _keeps_its_own(session: Unpacking, namespace: Any) -> bool:
    """A pull changes no function or class that the user has already."""
    return session.purpose is Purpose.PULL and not any(
        namespace is v for v in session.revived.values()
    )


@stored("code.function-state")
def _set_function_state(function: FunctionType, saved: tuple[Any, ...]) -> None:
    session, state, taken = saved
    if _keeps_its_own(session, function):
        return
    for name, value in taken.items():
        function.__globals__.setdefault(name, value)
    vars(function).update(state["__dict__"])
    if ("edited", id(function)) not in session.revived:
        for name, value in state.items():
            if name != "__dict__":
                setattr(function, name, value)


def _functions_in(value: Any, depth: int = 4) -> list[FunctionType]:
    """The notebook functions that a class attribute is or wraps."""
    inner = [getattr(value, part, None) for part in ("__func__", "fget", "func", "__wrapped__")]
    own = [value] if isinstance(value, FunctionType) and from_notebook(value) else []
    if depth and isinstance(value, (FunctionType, property, staticmethod, classmethod)):
        return own + [f for part in inner if part for f in _functions_in(part, depth - 1)]
    return own


def class_source(cls: type) -> Source | None:
    """The statement that made a notebook class, which may since have been run again, edited."""
    if cls not in _CLASS_SOURCES:
        candidates = [s for s in SOURCES.named(cls.__name__) if s.path == cls.__qualname__]
        fitting = [source for source in candidates if source.is_class and _made(source, cls)]
        if not fitting:
            return None
        _CLASS_SOURCES[cls] = max(fitting, key=lambda source: _literals_match(source, cls))
    return _CLASS_SOURCES[cls]


def _made(source: Source, cls: type) -> bool:
    node = source.node()
    defined = {ast.dump(part) for part in ast.walk(node) if isinstance(part, names.FUNCTIONS)}
    for function in (f for value in vars(cls).values() for f in _functions_in(value)):
        own = SOURCES.of(function.__code__)
        if own and own.path.startswith(f"{source.path}.") and ast.dump(own.node()) not in defined:
            return False
    fields = set(getattr(cls, "__annotations__", ()) if "__dataclass_fields__" in vars(cls) else ())
    written = {n for n in names.bindings(node.body) if not n.startswith("_") or n.endswith("__")}
    members = {*vars(cls), *getattr(cls, "__annotations__", ()), *getattr(cls, "__members__", ())}
    if type(cls) not in (type, abc.ABCMeta, enum.EnumMeta):  # A metaclass can hide anything.
        return True
    direct = [part for part in node.body if not isinstance(part, (ast.If, ast.For, ast.Try))]
    required = written.intersection(names.bindings(direct))
    return required <= members and fields | set(getattr(cls, "__members__", ())) <= {
        *written,
        *names.bindings(node.body),
    }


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
    plain = type(cls) in (type, abc.ABCMeta)
    for name, value in vars(cls).items():
        if isinstance(value, FunctionType):
            source = SOURCES.of(value.__code__)
            own = source and source.path == f"{cls.__qualname__}.{name}"
            patched = source and not value.__qualname__.startswith(f"{cls.__qualname__}.")
            if patched or (own and (value.__defaults__ or value.__kwdefaults__ or vars(value))):
                state[name] = value
        elif plain and not (
            (name.startswith("__") and name.endswith("__"))
            or name in ("_abc_impl", "_is_protocol", "_field_defaults")
            or hasattr(type(value), "__get__")
            or (isinstance(value, type) and value.__qualname__ == f"{cls.__qualname__}.{name}")
        ):
            state[name] = value
    if "__dataclass_fields__" in vars(cls):
        defaults = getattr(cls.__init__, "__defaults__", None) or ()  # type: ignore[misc]
        state["__init__.defaults"] = {i: v for i, v in enumerate(defaults) if is_constant(v)}
    return state


@reduces(type)
def _class(packer: Packer, cls: type) -> Any:
    if not from_notebook(cls) and "<locals>" not in cls.__qualname__:
        packer.note("module", cls.__module__)
        if cls in (type(None), type(...), type(NotImplemented)) or _importable(cls):
            return NotImplemented
    home = packer.packing.home
    source = class_source(cls) if from_notebook(cls) else None
    if source is None:
        return _class_by_value(packer, cls)
    methods = [f for value in vars(cls).values() for f in _functions_in(value)]
    namespace = next((f.__globals__ for f in methods if SOURCES.of(f.__code__)), home)
    origin = "home" if namespace is home else f"private {_identity(namespace)}"
    wanted = global_reads(source)
    hooks = [vars(base).get("__init_subclass__") for base in cls.__mro__[1:]]
    hooks += vars(type(cls)).values() if from_notebook(type(cls)) else ()
    inputs = _inputs([read.name for read in wanted if not read.within], hooks, namespace)
    inputs.pop(cls.__name__, None)
    taken = _globals_for(packer, namespace, source, [r.name for r in wanted if r.within])
    bases = vars(cls).get("__orig_bases__", cls.__bases__)
    bound = _find(namespace, source.path) is cls
    return (
        _revive_class,
        (SESSION, _identity(cls), origin, tuple(source), bound, bases, inputs),
        (SESSION, _class_state(cls), taken, origin),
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


@stored("code.class")
def _revive_class(
    session: Unpacking,
    identity: Any,
    origin: str,
    details: tuple[Any, ...],
    bound: bool,
    bases: tuple[Any, ...],
    inputs: dict[str, Any],
) -> Any:
    if identity in session.revived:
        return session.revived[identity]
    source = Source(*details)
    for namespace in (session.home, *session.definitions) if bound else ():
        found = _find(namespace, source.path)
        known = class_source(found) if isinstance(found, type) and from_notebook(found) else None
        if known and session.purpose is Purpose.EDIT:
            old, new = _assignments(source), _assignments(known)
            edited = {n for n in new if n not in old or ast.dump(old[n]) != ast.dump(new[n])}
            session.revived["edited", id(found)] = edited | {"__init__.defaults"}
            return found
        if known and _same_text(known, source):
            return found
    source = SOURCES.adopt(source)
    node = SOURCES.prepare(source.node(), source)
    # A decorator that lists the class somewhere has done so already, and is given a copy.
    scope = {n: v.copy() if type(v) in (list, dict, set) else v for n, v in inputs.items()}
    scope["_preempt_bases_"] = tuple(base for base in bases if base is not object)
    node.bases = [expression("*_preempt_bases_,", node).elts[0]]
    module = ast.fix_missing_locations(ast.Module([node], []))
    namespace = _namespace(session, origin)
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
    session.revived[identity] = cls
    return cls


@stored("code.class-state")
def _set_class_state(cls: type, saved: tuple[Any, ...]) -> None:
    session, state, taken, origin = saved
    if _keeps_its_own(session, cls):
        return
    for name, value in taken.items():
        _namespace(session, origin).setdefault(name, value)
    for name, value in state.items():
        if name in session.revived.get(("edited", id(cls)), ()):
            continue
        if name == "__init__.defaults":
            init: Any = cls.__init__  # type: ignore[misc]
            if value:
                init.__defaults__ = tuple(value.get(*pair) for pair in enumerate(init.__defaults__))
        elif vars(cls).get(name, _EMPTY) is not value:
            setattr(cls, name, value)


def _class_by_value(packer: Packer, cls: type) -> Any:
    """A class that was made inside a function, or by a call."""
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
    arguments = SESSION, _identity(cls), kind, cls.__module__, cls.__qualname__, cls.__bases__, body
    return _new_class, arguments, (SESSION, state, {}, "home"), None, None, _set_class_state


@stored("code.new-class")
def _new_class(
    session: Unpacking, identity: Any, kind: str, module: str, path: str, bases: Any, body: Any
) -> Any:
    if identity not in session.revived:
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
        session.revived[identity] = cls
    return session.revived[identity]
