"""Runs an activity's function in its tracked version, so that it can rest and be entered again."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from ..flow import frames
from ..flow.blocks import SetUpIsOver
from ..flow.frames import Frame, IntoLibrary, Loop
from ..flow.iterators import DONE
from ..rewrite import compiler, names
from ..rewrite.reach import BackgroundReach, Reach
from ..rewrite.resumable_body import BodyOutline
from ..rewrite.sources import SOURCES, Source
from ..state.packing import Packing, why_unsaveable
from ..state.registry import UnsaveableError
from . import waits
from .activities import Activity

_WAIT = "call that waits"  # The slot for one that is under way.
_CALLS_ITS_ITEMS = type(iter(int, 0))
SavedFrame = tuple[tuple[Any, ...], bool, str, dict[str, CellType], dict[str, Any]]


class BackgroundFrame(Frame):
    """The frame of a function that an activity runs. Its loops count no steps."""

    __slots__ = ("activity",)

    def __init__(
        self,
        activity: Activity,
        outline: BodyOutline,
        namespace: dict[str, Any],
        cells: dict[str, CellType],
    ) -> None:
        super().__init__(outline, namespace, cells)
        self.activity = activity

    @property
    def calls(self) -> Activity:
        return self.activity

    def drop(self, keys: tuple[str, ...]) -> None:
        self.activity.can_repeat = False
        super().drop(keys)

    def open(self, key: str, iterable: Any = DONE) -> None:
        self.slots[key] = Loop(iterable, self.activity.waits)

    def _arrives(self, key: str) -> bool:
        if self.at == key:
            self.go = 0
        return self.at == key

    def _iteration_done(self, key: str, loop: Loop) -> None:
        self.at = key
        self.activity.at_a_boundary(has_waited=self.activity.waits != loop.last_step)

    def _at_the_head(self, key: str, is_one_call: bool) -> None:
        """A loop is about to get its next item, or to make its test. One wait can be made again."""
        self.at = key
        self.activity.can_repeat = is_one_call

    def items(self, key: str, end: int) -> Iterator[Any]:
        if self.go >= end:
            return
        loop = self.slots[key]
        if self.go and not self._arrives(key):
            yield None
            self._iteration_done(key, loop)
        while True:
            self._at_the_head(key, type(loop.iterator) is _CALLS_ITS_ITEMS)
            box = [self._next(loop.iterator)]
            self.activity.can_repeat = False
            if box[0] is DONE:
                break
            loop.last_step = self.activity.waits
            yield box.pop()
            self._iteration_done(key, loop)
        loop.iterator = iter(())

    def _next(self, iterator: Any) -> Any:
        reduced: Any = iterator.__reduce__() if type(iterator) is _CALLS_ITS_ITEMS else (0, ())
        if len(reduced[1]) == 2 and (make := waits.repeatable(reduced[1][0])):
            iterator = iter(functools.partial(make, self.activity), reduced[1][1])
        else:
            self.activity.can_repeat = False
        return next(iterator, DONE)

    def turn(self, key: str) -> bool:
        if super().turn(key):
            return True
        self._at_the_head(key, _has_one_call(self.outline.points[key].node))
        return False

    def began(self, key: str) -> bool:
        self.activity.can_repeat = False
        loop = self.slots[key]
        loop.iterator, loop.last_step = True, self.activity.waits
        return True

    def ended(self, key: str) -> bool:
        self.activity.can_repeat = False
        return False

    def plan(self, key: str, function: Any, /, *args: Any, **keywords: Any) -> Any:
        self.at = key
        if waits.repeatable(function):
            return IntoLibrary(self._wait, functools.partial(function, *args, **keywords))
        return functools.partial(tracked(function, self.activity), *args, **keywords)

    def _wait(self, call: functools.partial[Any]) -> Any:
        activity, make = self.activity, waits.repeatable(call.func)
        assert make
        if activity.is_retired:
            raise SetUpIsOver
        self.slots[_WAIT] = call
        activity.can_repeat = True
        activity.waits += 1
        try:
            return make(activity, *call.args, **call.keywords)
        finally:
            activity.can_repeat = False
            del self.slots[_WAIT]

    def reenter(self, key: str) -> Any:
        if _WAIT not in self.slots:
            return super().reenter(key)
        self.go = 0
        return self._wait(self.slots[_WAIT])


@functools.cache
def _has_one_call(loop: ast.While) -> bool:
    return sum(isinstance(node, ast.Call) for node in ast.walk(loop.test)) == 1


@functools.cache
def _reach_of(leading: frozenset[str]) -> Reach:
    return BackgroundReach(leading)


@functools.lru_cache(maxsize=1)
def _reach_for(number_of_sources: int) -> Reach:
    """The reach for all definitions that are known. They are only ever added to."""
    return _reach_of(BackgroundReach.leading_in(source.node() for source in list(SOURCES)))


@functools.cache
def _can_rest(source: Source, free: frozenset[str], reach: Reach) -> bool:
    node = source.node()
    is_a_lambda = isinstance(node, ast.Lambda) and not names.is_generator(node)
    if not (is_a_lambda or reach.can_enter(node)):
        return False
    return bool(compiler.tracked_function(source, free, reach).plan.points)


def tracked(callee: Any, activity: Activity, of_a_library: bool = False) -> Callable[..., Any]:
    """Wrap `callee` so that its tracked version is called. One that has none is returned as it is."""
    found = frames.unwrap(callee)
    source = SOURCES.of(found[0].__code__) if found else None
    if not found and of_a_library:
        is_bound = type(callee) is MethodType
        function = callee.__func__ if is_bound else callee
        found = function, (callee.__self__,) if is_bound else (), {}, None
        source = _library_source(function) if type(function) is FunctionType else None
    if found and source:
        free = frozenset(found[0].__code__.co_freevars)
        if _can_rest(source, free, activity.reach):
            make_frame = functools.partial(BackgroundFrame, activity)
            return frames.tracked_call(found, source, activity.reach, make_frame)
    return callee


@functools.cache
def _library_source(function: FunctionType) -> Source | None:
    code = function.__code__
    try:
        lines, first = inspect.getsourcelines(code)
    except OSError:
        return None
    *around, name = function.__qualname__.split(".")
    owner = around[-1] if around and around[-1] != "<locals>" else ""
    source = Source(code.co_filename, first, "".join(lines).rstrip(), name, owner, 0)
    has_generators = name != code.co_name or any(
        isinstance(node, (ast.Yield, ast.YieldFrom)) for node in ast.walk(source.node())
    )
    return None if has_generators else source


def serves_a_pipe(call: Any) -> bool:
    """Whether this calls a library's function that itself takes orders from a pipe, in a loop."""
    function = getattr(call, "func", None)
    if type(function) is not FunctionType or not (source := _library_source(function)):
        return False
    loops = [node for node in names.in_scope(source.node().body) if isinstance(node, ast.While)]
    calls = [node for node in names.in_scope(loops) if isinstance(node, ast.Call)]
    return "recv" in map(names.callee_name, calls)


def run(activity: Activity, of_a_library: bool = False) -> Any:
    """Do an activity's work: from its restored frames, or else from its beginning."""
    if activity.waiting:
        return activity.waiting.pop(0).run()
    activity.reach = _reach_for(SOURCES.count())
    call = activity.call
    if of_a_library and type(call) is functools.partial:
        return tracked(call.func, activity, of_a_library)(*call.args, **call.keywords)
    return tracked(call, activity, of_a_library)()


def saved_frames(activity: Activity, packing: Packing | None = None) -> list[SavedFrame]:
    """The frames of an activity at rest, for a pack.

    With `packing`, variables that cannot be saved are left out if they will not be read again.
    """
    saved = []
    for frame in activity.stack or activity.waiting:
        source, cells = frame.outline.source, frame.cells
        if packing:
            cells = _without_spent(frame, packing)
        saved.append(
            (tuple(source), source in SOURCES.named(source.name), frame.at, cells, frame.slots)
        )
    return saved


def _without_spent(frame: Frame, packing: Packing) -> dict[str, CellType]:
    live = compiler.still_read(frame.outline, frame.outline.points[frame.at])
    kept = {}
    for name, cell in frame.cells.items():
        if not (reason := why_unsaveable(cell, packing)):
            kept[name] = cell
        elif name in live:
            raise UnsaveableError(f"has a variable `{name}`, which {reason}")
    if reason := why_unsaveable(frame.slots, packing):
        raise UnsaveableError(f"is in a loop or block that {reason}")
    return kept


def restore_frames(activity: Activity, leading: list[str], saved: list[SavedFrame]) -> None:
    """Give an activity the frames that `saved_frames` returned, each set to skip to its place."""
    activity.reach = _reach_of(frozenset(leading))
    for parts, is_own, at, cells, slots in saved:
        source = SOURCES.adopt(Source(*parts)) if is_own else Source(*parts)
        namespace: Any = vars(slots["module"]) if slots.get("module") else frames.notebook()
        outline = compiler.tracked_function(source, slots["free"], activity.reach).plan
        frame = BackgroundFrame(activity, outline, namespace, cells)
        frame.slots = slots
        frame.seek(at)
        activity.waiting.append(frame)
