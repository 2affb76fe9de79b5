"""Keeps time away from counting: moves the saved readings that the code measures time against.

The process's clocks are never changed. `rewrite.clock_flow` says which variables and attributes hold
a start or a deadline, and each is moved by as much as its clock has moved since it was saved.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import copyreg
import datetime
import functools
import inspect
import math
import re
import textwrap
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypedDict

from ..rewrite.clock_flow import FIELD, GLOBAL, WALL, Clock, ClockFlow, Place
from .registry import from_notebook

CLOCKS = "clocks"  # The pack of a bundle that has the kernel's clocks, and where it has readings.
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time")
_YEARS = 10 * 365 * 86400.0  # A number that is further than this from a clock is no reading of it.
# The classes of libraries whose source is read too. Others may keep a token's or a lease's real expiry.
_KEEPS_TIME = re.compile(r"Callback|Timer|TimeLimit|Stopwatch|Stopper")
_HISTORIES = (list, collections.deque)
# Variables by name, with the names of the functions that they may belong to.
Scope = tuple[Collection[str], Mapping[str, CellType]]


class SavedClocks(TypedDict):
    """The clocks at a checkpoint or a submit. The keys are stored."""

    now: dict[str, float]
    age: dict[str, float]  # How far each has gone while the job ran, without repeated work.


class Start(NamedTuple):
    """A place that holds a start or a deadline."""

    name: str
    value: Any
    clock: Clock
    put: Callable[[Any], object] | None  # None for an item of a history, which is to stay true.


def _now() -> dict[str, float]:
    return {name: getattr(time, name)() for name in _CLOCKS}


def at_a_submit() -> SavedClocks:
    """The kernel's clocks, from which a job's go on."""
    return {"now": _now(), "age": dict.fromkeys(_CLOCKS, 0.0)}


class JobClocks:
    """How long a job has run by each clock, and the moving of its starts when it goes on."""

    def __init__(
        self, trees: Callable[[], Sequence[ast.AST]], warn: Callable[[str], object]
    ) -> None:
        self._trees, self._warn = trees, warn
        self._origin = _now()
        self.known: list[Any] = []  # The `ClockFlow.summary` of the kernel's cells.

    @functools.cached_property
    def _flow(self) -> ClockFlow:
        return ClockFlow(self._trees(), self.known)

    def capture(self) -> SavedClocks:
        """The clocks as they stand."""
        now = _now()
        return {"now": now, "age": {name: now[name] - self._origin[name] for name in now}}

    def starts_in(
        self, objects: Iterable[Any], scopes: Iterable[Scope], saved: SavedClocks | None
    ) -> list[Start]:
        """The starts in these objects, modules and scopes, which were saved at `saved` or are new."""
        search = _Search(self._flow, saved or self.capture())
        for functions, cells in scopes:
            search.in_cells(functions, cells)
        for value in objects:
            search.in_object(value)
        return list(search.found.values())

    def go_on_from(
        self, saved: SavedClocks, starts: Iterable[Start], of_this_attempt: Iterable[Start] = ()
    ) -> None:
        """Move saved starts as if no time had passed since `saved`.

        Those `of_this_attempt` are moved back, by the work that the checkpoint spares it.
        """
        present = self.capture()
        away = {name: now - saved["now"][name] for name, now in present["now"].items()}
        spared = {name: age - saved["age"][name] for name, age in present["age"].items()}
        self._origin = {name: now - saved["age"][name] for name, now in present["now"].items()}
        own = {id(start.value) for start in of_this_attempt}
        for start in starts:
            if start.put:
                seconds = (spared if id(start.value) in own else away)[start.clock.name]
                start.put(_moved(start.value, seconds, start.clock.scale))
            else:
                self._warn(
                    f"The code compares the time with an item of `{start.name}`, which is kept as "
                    "a true record. So the time that the job was away counts in that test. Keep "
                    "the start in a variable of its own."
                )


def as_saved(starts: list[Start], saved: list[Start]) -> tuple[list[Start], list[Start]]:
    """Give back their saved values to the starts that a refit's set-up has read anew.

    Returns all of them, and those that keep the new reading because their name does not tell.
    """
    counts = collections.Counter(start.name for start in saved)
    by_name = {start.name: start.value for start in saved if counts[start.name] == 1}
    old = {id(start.value) for start in saved}
    starts = [start._replace(value=by_name.get(start.name, start.value)) for start in starts]
    return starts, [start for start in starts if id(start.value) not in old]


def _moved(value: Any, seconds: float, scale: float) -> Any:
    if isinstance(value, datetime.datetime):
        return value + datetime.timedelta(seconds=seconds)
    return value + (round(seconds * scale) if isinstance(value, int) else seconds * scale)


def _seconds(value: Any, clock: Clock) -> float | None:
    """A value as seconds on a clock. None if it is not of the kind that the clock gives."""
    if issubclass(type(value), datetime.datetime):
        with contextlib.suppress(ValueError, OverflowError, OSError):
            return value.timestamp() if clock.name == WALL else None
    elif type(value) is int or issubclass(type(value), float):
        # A small round number means "never" or "not yet".
        is_a_marker = not value or not math.isfinite(value) or (abs(value) < 2 and value % 1 == 0)
        return None if is_a_marker else value / clock.scale
    return None


@functools.cache
def _flow_of_a_library(kind: type) -> ClockFlow | None:
    if from_notebook(kind) or not any(_KEEPS_TIME.search(base.__name__) for base in kind.__mro__):
        return None
    trees = [ast.parse("from time import *")]
    for base in kind.__mro__:
        codes = (f.__code__ for f in vars(base).values() if isinstance(f, FunctionType))
        if any({*_CLOCKS, "now"}.intersection(code.co_names) for code in codes):
            with contextlib.suppress(OSError, TypeError, SyntaxError):
                trees.append(ast.parse(textwrap.dedent(inspect.getsource(base))))
    return ClockFlow(trees)


class _Search:
    """Looks for values that fit the places which a `ClockFlow` has found."""

    def __init__(self, flow: ClockFlow, saved: SavedClocks) -> None:
        self._flow, self._saved = flow, saved
        self._fields = {p.name for p in (*flow.starts, *flow.suspects) if p.scope == FIELD}
        self._libraries: dict[int, ClockFlow | None] = {}
        self.found: dict[tuple[int, Any], Start] = {}

    def in_cells(self, functions: Collection[str], cells: Mapping[str, CellType]) -> None:
        for name, cell in cells.items():
            with contextlib.suppress(ValueError):  # Not bound yet.
                value, put = cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
                for function in functions:
                    self._try(self._flow, Place(function, name), (id(cell), ""), value, put)

    def in_object(self, value: Any) -> None:
        kind: Any = type(value)
        if id(kind) not in self._libraries:
            self._libraries[id(kind)] = _flow_of_a_library(kind) if type(kind) is type else None
        if library := self._libraries[id(kind)]:
            self._in_attributes(library, value, {place.name for place in library.starts})
        if not (self._flow.starts or self._flow.suspects):
            return
        if kind is FunctionType:
            cells = dict(zip(value.__code__.co_freevars, value.__closure__ or ()))
            self.in_cells(value.__qualname__.split("."), cells)
        elif issubclass(kind, ModuleType):
            self.in_object(vars(value))
            return
        elif issubclass(kind, dict):
            self._in_dict(value)
        self._in_attributes(self._flow, value, self._fields)

    def _in_dict(self, table: dict[Any, Any]) -> None:
        is_a_module = any(dict.__contains__(table, key) for key in ("__builtins__", "__spec__"))
        for place in (*self._flow.starts, *self._flow.suspects):
            fits = place.scope == FIELD or (is_a_module and place.scope == GLOBAL)
            if fits and dict.__contains__(table, place.name):
                # An object's `__dict__` is left to the object, whose class counts.
                owners = self._flow.owners.get(place.name) if place.scope == FIELD else None
                if not owners or "" in owners:
                    put = functools.partial(table.__setitem__, place.name)
                    self._try(self._flow, place, (id(table), place.name), table[place.name], put)

    def _in_attributes(self, flow: ClockFlow, holder: Any, names: Collection[str]) -> None:
        is_a_class = issubclass(type(holder), type)
        for name, value in _attributes(holder, names):
            owners = flow.owners.get(name)
            classes = (holder if is_a_class else type(holder)).__mro__
            if not owners or not owners.isdisjoint(["", *(base.__name__ for base in classes)]):
                base: Any = type if is_a_class else object
                put = functools.partial(base.__setattr__, holder, name)
                self._try(flow, Place(FIELD, name), (id(holder), name), value, put)

    def _try(
        self,
        flow: ClockFlow,
        place: Place,
        key: tuple[int, Any],
        value: Any,
        put: Callable[[Any], object],
    ) -> None:
        if place not in flow.starts and place not in flow.suspects:
            return
        if clock := self._clock_of(flow, place, value):
            self.found[key] = Start(place.name, value, clock, put)
        elif place in flow.starts and issubclass(type(value), (dict, tuple, *_HISTORIES)):
            self._in_items(flow, place, value, put)

    def _in_items(
        self, flow: ClockFlow, place: Place, container: Any, put: Callable[[Any], object]
    ) -> None:
        items = list(container) if isinstance(container, tuple) else container

        def put_item(key: Any, value: Any) -> None:
            items[key] = value
            if items is not container:
                put(tuple.__new__(type(container), items))

        for key, item in list(items.items() if isinstance(items, dict) else enumerate(items)):
            if clock := self._clock_of(flow, place, item):
                # Only the wall clock's readings mean the same in another process.
                if clock.name != WALL or not isinstance(container, _HISTORIES):
                    own = functools.partial(put_item, key)
                    self.found[id(container), key] = Start(place.name, item, clock, own)
                elif place in flow.compared:
                    self.found[id(container), None] = Start(place.name, item, clock, None)

    def _clock_of(self, flow: ClockFlow, place: Place, value: Any) -> Clock | None:
        """The clock, among those that reach a place, of which this value is most likely a reading."""
        now, age = self._saved["now"], self._saved["age"]
        distances = {}
        for clock in flow.starts.get(place) or flow.suspects[place]:
            if (seconds := _seconds(value, clock)) is None:
                continue
            ago = now[clock.name] - seconds
            if place in flow.starts:
                fits = abs(ago) < _YEARS
            else:  # CPU time starts at zero, so any short duration would pass for a reading of it.
                fits = 0 <= ago <= age[clock.name] and not clock.name.endswith("_time")
            if fits:
                distances[clock] = abs(ago)
        return min(distances, key=distances.__getitem__, default=None)


def _attributes(holder: Any, names: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Those of these attributes that an object has itself, read without running its code."""
    kind = type(holder)
    if not names or (kind.__module__ == "builtins" and kind not in (type, FunctionType)):
        return
    own: Mapping[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        own = (
            vars(holder) if issubclass(kind, type) else object.__getattribute__(holder, "__dict__")
        )
    slots = () if issubclass(kind, type) else copyreg._slotnames(kind)  # type: ignore[attr-defined]
    for name in names:
        if name in own:
            yield name, own[name]
        elif name in slots:
            with contextlib.suppress(AttributeError):
                yield name, object.__getattribute__(holder, name)
