"""Completes the pickle that an object makes of itself.

A class's `__getstate__` or `__reduce__` is written for sending a fresh copy to another process, and
often leaves out what training has changed. So the attributes are saved beside that pickle, and are
put back after it has been loaded. Only credentials, handles and what cannot be saved stay out, for
the class to make again. An object that refuses to be pickled is saved by its attributes alone.
"""

from __future__ import annotations

import copyreg
import enum
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple, Protocol

from ..system.own_code import is_of_the_standard_library
from . import process_bound
from .attributes import (
    attributes_of,
    by_type,
    is_only_attributes,
    items_of,
    set_attributes,
    slots_of,
)
from .process_bound import Kind
from .registry import UnsaveableError, stored, type_name
from .spare_counters import counters_set_aside

_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
# Their pickles leave out only caches, windows and mapped files, or stand for shared constants.
_TRUSTED = (
    *("jupyter_preempt.", "numpy.", "pandas.", "polars.", "pyarrow.", "datasets.table."),
    *("matplotlib.", "mpl_toolkits.", "jax.", "jaxlib.", "sympy.", "mpmath.", "pytz.", "dateutil."),
    "numba.core.",
)
_DATA = {"int", "float", "bool", "str", "bytes", "NoneType", "list", "tuple", "dict", "set"}
_DATA |= {"OrderedDict", "deque", "ndarray", "float32", "float64", "int64"}
_NOTHING = object()
_LARGE_GRAPH = 200
# The types whose own pickle has been seen not to load. They are saved by their attributes alone.
BROKEN: set[type] = set()
# Those whose left-out attributes have been seen not to load. Their own pickle is used as it is.
BEYOND_HELP: set[type] = set()
_spies: list[Any] = []  # Copies that are kept, since their `__del__` could close what they share.
_is_read: dict[tuple[type, str], bool] = {}
_refused: dict[type, str] = {}


class LeftOut(NamedTuple):
    """An attribute that may hold state, and that neither its object's pickle nor ours has."""

    holder: Any
    attribute: str
    reason: str  # Completes "it ...".


class Carried:
    """For each type with a pickle of its own, which attributes a pack has brought along."""

    def __init__(self) -> None:
        self._present: dict[type, set[str]] = {}
        self._dropped: dict[type, set[str]] = {}

    def add(self, kind: type, present: Any, dropped: Any) -> None:
        """Note one object's attributes, and those of them that are not saved."""
        self._present.setdefault(kind, set()).update(present)
        self._dropped.setdefault(kind, set()).update(dropped)

    def by_type(self) -> dict[str, list[str]]:
        """The attributes that every object which has them gets back, by `name_of` its type."""
        return {
            name_of(kind): sorted(map(str, present - self._dropped[kind]))
            for kind, present in self._present.items()
        }


@dataclass
class Graph:
    """All that one object's left-out attribute leads to, by id, and what that was taken for."""

    objects: dict[int, Any]
    taken_for: Kind | None = None


@dataclass
class _PassedOver:
    """The ids of what a look into an attribute need not enter."""

    pickled: set[int]
    graph: dict[int, Any]
    has_met_the_graph: bool = False

    def __contains__(self, key: object) -> bool:
        self.has_met_the_graph |= key in self.graph and key not in self.pickled
        return key in self.pickled or key in self.graph


class _Packer(Protocol):
    packing: Any
    carried: Carried
    graphs: dict[tuple[str, str], Graph]

    def note(self, kind: str, value: Any) -> None: ...
    def why_not(self, value: Any) -> str | None: ...


def name_of(kind: type) -> str:
    """A name for a type that is the same in every process."""
    return f"{kind.__module__}.{kind.__qualname__}"


def way_to_pickle(kind: type) -> tuple[Any, ...]:
    """What decides a type's pickle. It is the same where each object has been given its own class."""
    return name_of(kind), *(id(getattr(kind, name, None)) for name in _METHODS)


@by_type
def is_trusted(kind: type) -> bool:
    """Whether this type's pickle is known to be complete, and so is used as it is."""
    module = str(kind.__module__)
    is_known = f"{module}.".startswith(_TRUSTED) or is_of_the_standard_library(module)
    return is_known or issubclass(kind, enum.Enum)


@by_type
def has_its_own(kind: type) -> bool:
    """Whether a class decides by itself what its pickle holds."""
    is_custom = any(getattr(kind, n, None) is not getattr(object, n, None) for n in _METHODS)
    return is_custom or kind in copyreg.dispatch_table


@by_type
def _needs_completing(kind: type) -> bool:
    has_attributes = bool(kind.__dictoffset__ or slots_of(kind))
    return has_attributes and has_its_own(kind) and not is_trusted(kind)


@by_type
def _is_a_proxy(kind: type) -> bool:
    """Whether pickle's questions to such an object may be answered by the one that it stands for."""
    answers_all = isinstance(kind.__getattribute__, FunctionType)
    return answers_all and is_only_attributes(kind) and not (has_its_own(kind) or is_trusted(kind))


def reduce(packer: _Packer, value: Any, reduce_plainly: Callable[[Any], Any]) -> Any:
    """Reduce an object that has no adapter: by its own pickle, and by what that leaves out."""
    kind = type(value)
    if _is_a_proxy(kind):
        return _by_attributes(packer, value)
    if not _needs_completing(kind):
        return reduce_plainly(value)
    if kind in BROKEN:
        return _by_attributes(packer, value)
    try:
        with counters_set_aside(value):
            reduced = reduce_plainly(value)
    except UnsaveableError:
        if not can_go_by_attributes(value):
            raise
        return _by_attributes(packer, value)
    if isinstance(reduced, str) or packer.packing.trusts_pickles or kind in BEYOND_HELP:
        return reduced
    return _completed(packer, value, reduced)


def can_go_by_attributes(value: Any) -> bool:
    """Whether an object is nothing but attributes, of which none is a handle or a credential."""
    kinds = {process_bound.kind_of(*pair) for pair in attributes_of(value).items()}
    return is_only_attributes(type(value)) and kinds <= {None, Kind.FILE}


def _by_attributes(packer: _Packer, value: Any) -> Any:
    attributes = attributes_of(value)
    packer.carried.add(type(value), attributes, ())
    return _blank, (type(value),), attributes, None, None, _set


def _completed(packer: _Packer, value: Any, reduced: Any) -> Any:
    kind = type(value)
    padded: list[Any] = [*reduced, None, None, None, None]
    make, arguments, state, items, entries, setter = padded[:6]
    attributes = attributes_of(value)
    named = _by_name(state)
    others = {n: part for n, part in attributes.items() if named.get(n, _NOTHING) is not part}
    if not others and not hasattr(kind, "__setstate__"):
        packer.carried.add(kind, attributes, ())
        return reduced
    extra, files = {}, {}
    if others:
        pickled = {id(value), *map(id, (*arguments, *named.values(), *items_of(state)))}
        for name, part in others.items():
            found = _sort(packer, value, name, part, pickled)
            if found is Kind.FILE:
                files[name] = part
            elif found is None:
                extra[name] = part
                packer.note("added", part)
    if files and len(files) + len(extra) == len(others) and is_only_attributes(kind):
        return _by_attributes(packer, value)  # Its own pickle would open, or empty, them again.
    packer.carried.add(kind, attributes, others.keys() - extra.keys())
    for name in others.keys() - extra.keys() - _set_on_loading(kind):
        packer.note("made when needed", name)
    unlike = tuple(n for n, part in named.items() if attributes.get(n, _NOTHING) is not part)
    return make, arguments, (state, setter, extra, unlike), items, entries, _restore


@by_type
def _set_on_loading(kind: type) -> set[str]:
    """The attributes that a class's `__setstate__` names, also through the properties that it sets."""

    def named_by(functions: list[Any]) -> set[str]:
        return {n for one in functions if hasattr(one, "__code__") for n in one.__code__.co_names}

    named = named_by([vars(base).get("__setstate__") for base in kind.__mro__])
    members = [vars(base).get(name) for base in kind.__mro__ for name in named]
    return named | named_by([member.fset for member in members if type(member) is property])


def _by_name(state: Any) -> dict[Any, Any]:
    """The attributes in a pickle's state, if it has the usual form."""
    if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:
        return {**_by_name(state[0]), **state[1]}
    return state if type(state) is dict else {}


def _sort(packer: _Packer, holder: Any, name: str, part: Any, pickled: set[int]) -> Kind | None:
    """None if an attribute that the pickle lacks is to be saved. Otherwise what it is taken for."""
    own = process_bound.kind_of(str(name), part)
    if own is Kind.FILE:
        return Kind.HANDLE if packer.why_not(part) else own
    if own or id(part) in pickled:
        return own
    # Where an attribute leads into a large graph, each holder would have all of that tried again.
    place = name_of(type(holder)), name  # A pickle may have given each holder a class of its own.
    graph = packer.graphs.get(place)
    passed_over = _PassedOver(pickled, graph.objects if graph else {})
    is_data, inner, met = True, set(), {}
    for label, inside in process_bound.within(str(name), part, passed_over):
        is_data = is_data and type(inside).__name__ in _DATA
        inner.add(process_bound.kind_of(str(label), inside))
        met[id(inside)] = inside
    if graph and passed_over.has_met_the_graph and inner <= {None}:
        return graph.taken_for
    if is_data or len(met) < _LARGE_GRAPH:
        return _sort_by_content(packer, holder, name, part, pickled, is_data, inner)
    graph = packer.graphs[place] = Graph(met)
    graph.taken_for = _sort_by_content(packer, holder, name, part, pickled, is_data, inner)
    return graph.taken_for


def _sort_by_content(
    packer: _Packer,
    holder: Any,
    name: str,
    part: Any,
    pickled: set[int],
    is_data: bool,
    inner: set[Kind | None],
) -> Kind | None:
    """`inner` has what the parts of the attribute are taken for."""
    if Kind.MAPPED in inner:
        return Kind.MAPPED
    if found := next((kind for kind in (Kind.CREDENTIAL, Kind.HANDLE) if kind in inner), None):
        reason: str | None = f"holds {found.value}"
    else:
        reason = None if is_data else _why_not(packer, part)
    if reason is None:
        return Kind.FILE if Kind.FILE in inner else None
    is_reconnected = Kind.HANDLE in inner and name in _set_on_loading(type(holder))
    if (
        not is_reconnected
        and _may_have_state(part, pickled)
        and not _is_read_by_the_pickle(holder, name)
    ):
        packer.note("left out", LeftOut(holder, name, reason))
    return Kind.HANDLE


def _why_not(packer: _Packer, part: Any) -> str | None:
    """Like `why_not`, but quick for the thousands of images that each hold one object of C code."""
    if type(part) in _refused:
        return _refused[type(part)]
    reason = packer.why_not(part)
    is_opaque = not (is_only_attributes(type(part)) or is_trusted(type(part)))
    if reason and is_opaque and f"holds a {type_name(part)}," in reason:
        _refused[type(part)] = reason
    return reason


def _may_have_state(part: Any, pickled: set[int]) -> bool:
    """False for a compiled function or tokenizer, and for a container of handles and credentials."""
    if type(part).__name__.endswith(("BPE", "Tokenizer")):
        return False
    if callable(part) and not is_only_attributes(type(part)):
        return False
    if type(part) not in (list, tuple, dict, set):
        return True
    named = part.items() if type(part) is dict else (("", item) for item in part)
    return any(
        not (type(item) is str or process_bound.kind_of(str(name), item) or id(item) in pickled)
        for name, item in named
    )


class _Spy:
    """Takes the place of an attribute, and makes any use of that fail."""

    def __getattribute__(self, name: str) -> Any:
        raise LookupError(name)


def _is_read_by_the_pickle(holder: Any, name: str) -> bool:
    """Whether an object's pickle turns this attribute into data, as a model's does with its handle."""
    kind = type(holder)
    if not is_only_attributes(kind):
        return False
    if (kind, name) not in _is_read:
        copy = _blank(kind)
        set_attributes(copy, {**attributes_of(holder), name: _Spy()})
        if hasattr(kind, "__del__"):
            _spies.append(copy)
        try:
            with counters_set_aside(copy):
                copyreg.dispatch_table.get(kind, lambda value: value.__reduce_ex__(4))(copy)
            _is_read[kind, name] = False
        except Exception:  # The class's code has tried to use the spy.
            _is_read[kind, name] = True
        getattr(copy, "__dict__", {}).clear()
    return _is_read[kind, name]


@stored("pickle.blank")
def _blank(kind: type) -> Any:
    return object.__new__(kind)


@stored("pickle.attributes")
def _set(value: Any, attributes: dict[str, Any]) -> None:
    set_attributes(value, attributes)


def set_state(value: Any, state: Any, setter: Any) -> None:
    """Give an object the state from its reduction, as pickle does."""
    if state is not None:
        setter = setter or getattr(type(value), "__setstate__", None)
        if setter:
            setter(value, state)
        else:
            set_attributes(value, _by_name(state))


@stored("pickle.complete")
def _restore(value: Any, saved: tuple[Any, Any, dict[str, Any], tuple[Any, ...]]) -> None:
    """Load an object's own state, then give it back the attributes that it had."""
    state, setter, extra, unlike = saved
    wanted = {name: part for name, part in _by_name(state).items() if name not in unlike}
    set_state(value, state, setter)
    made = attributes_of(value)
    changed = {name: part for name, part in wanted.items() if made.get(name, _NOTHING) is not part}
    set_attributes(value, {n: p for n, p in changed.items() if n not in made or not is_stale(n, p)})
    set_attributes(value, extra)


def is_stale(name: str, part: Any) -> bool:
    """Whether a saved attribute belongs to the old process, so that its class is right to renew it."""
    if process_bound.kind_of(name, part) or process_bound.is_named_as_a_handle(name, part):
        return True
    return any(process_bound.could_be_an_address(v) for _, v in process_bound.within(name, part))
