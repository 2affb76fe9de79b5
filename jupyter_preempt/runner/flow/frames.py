"""The saveable state of a running cell, function or generator, and of its loops.

Python's own frames cannot be pickled, so rewritten code keeps its state in a `Frame`: the locals in
cells, the open loops and hidden temporaries in *slots*, and the key of the resume point where it
stands. A checkpoint saves the stack of these. A resume runs each rewritten body from its top, with
`go` set so that it skips to that resume point, and from there enters the next frame.

`items`, `turn`, `began` and `_iteration_done` run at every step of a job, and have to stay cheap.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, Protocol, cast

from ..rewrite import compiler
from ..rewrite.reach import Reach, may_train
from ..rewrite.resumable_body import BodyOutline
from ..rewrite.sources import SOURCES, Source
from ..state import registry
from ..state.packing import UNPACKING, Packer
from ..state.reducers import Onward
from ..state.registry import UnsaveableError, from_notebook, reduces, stored
from ..state.unpacking import Unpacking
from ..state.variables import closure_of
from .helper_calls import HelperCalls, may_be_one, name_of
from .iterators import DONE, finished, iterate
from .scalars import Scalars
from .set_up_calls import SetUpCalls


class Calls(Protocol):
    """The tracked calls that are under way in one thread."""

    reach: Reach
    stack: list[Frame]
    waiting: list[Frame]  # Restored frames that are yet to be entered, outermost first.


class Tracker(Calls, Protocol):
    """What frames need of the running cell. `CellAttempt` implements it."""

    namespace: dict[str, Any]
    step: int
    alarm: int  # `boundary` is called once `step` has reached this.
    notes_loops: bool  # Whether `loop_opened` is wanted.
    looks_at_steps: bool  # Whether `look_at_step` is wanted at the end of this one.
    step_counter: Any
    scalars: Scalars
    set_up_calls: SetUpCalls
    helpers: HelperCalls
    verifier: Any  # `sample` is called once `step` has reached its `due`.

    @property
    def in_tracked_loop(self) -> bool: ...
    def boundary(self) -> None: ...
    def sample(self, frame: Frame, key: str) -> None: ...
    def loop_opened(self) -> None: ...
    def look_at_step(self) -> None: ...
    def arrive(self) -> None: ...
    def exhausted(self, loop: Loop) -> None: ...
    def before_library(self) -> None: ...
    def after_library(self, first_step: int, began: float) -> None: ...


_LIBRARY = "call of a library"  # The slot for one that is under way.
STOPPED_AT = "stopped at"  # On a resume, the slot for the `PlainFrame` that the body goes on from.
tracker = cast(Tracker, None)  # Set while a job runs.
# Each takes a library's wrapper, and returns the function inside and a maker of its context.
UNWRAPPERS: list[Callable[[FunctionType], Any]] = []
Unwrapped = tuple[FunctionType, tuple[Any, ...], dict[str, Any], Any]  # See `unwrap`.


@stored("frame.loop")
class Loop:
    """The state of one open loop: its iterator, its length if known, and how far it has come."""

    def __init__(self, iterable: Any, first_step: int) -> None:
        self.iterator: Any = None if iterable is DONE else iterate(iterable)
        sources = _sources(iterable)
        self.length = min(filter(None, map(_length, sources)), default=None)
        self.range = sources[0] if len(sources) == 1 and type(sources[0]) is range else None
        self.begun = 0
        self.first_step = first_step
        self.last_step = first_step  # The step at which the current iteration began.
        self.opened = time.time()


def receiver_of_the_call(slots: dict[str, Any]) -> Any:
    """The object whose method a frame is calling in a library, such as a trainer. Or None."""
    method = getattr(slots.get(_LIBRARY), "func", None)
    return method.__self__ if type(method) is MethodType else None


def _sources(iterable: Any) -> list[Any]:
    """What a loop runs over, behind `enumerate`, `zip` and progress bars."""
    kind = type(iterable)
    if kind in (enumerate, zip, type(iter(range(0)))):
        inner = [part for part in iterable.__reduce__()[1] if type(part) is not int]
    elif kind is Onward:
        inner = [iterable.iterator]
    elif "tqdm" in kind.__module__ and hasattr(iterable, "iterable"):
        inner = [iterable.iterable]
    else:
        return [iterable]
    return [source for part in inner for source in _sources(part)]


def _length(iterable: Any) -> int | None:
    try:
        return int(len(iterable) if hasattr(iterable, "__len__") else iterable.__length_hint__())
    except Exception:  # Only the progress bar depends on it.
        return None


class Frame:
    """The state of one rewritten body while it runs.

    Rewritten code has it as `F`: see the templates in `rewrite.resumable_body`.
    """

    __slots__ = ("at", "cells", "go", "namespace", "outline", "slots", "ticks")

    def __init__(
        self,
        outline: BodyOutline,
        namespace: dict[str, Any],
        cells: dict[str, CellType],
        ticks: bool = True,
    ) -> None:
        self.outline = outline
        self.namespace = namespace
        self.cells = cells
        self.ticks = ticks  # A generator's loops are not places to take a checkpoint.
        self.slots: dict[str, Any] = {}
        self.at = ""  # The key of the resume point where it is, while a checkpoint could be taken.
        self.go = 0  # On a resume: the number of the resume point to skip to.

    @property
    def calls(self) -> Calls:
        """The calls that this frame is one of."""
        return tracker

    def seek(self, key: str) -> None:
        """Make the body skip to this resume point when it next runs."""
        self.at = key
        self.go = self.outline.points[key].number

    def value_of(self, name: str) -> Any:
        """The value of a local or global variable."""
        return self.cells[name].cell_contents if name in self.cells else self.namespace[name]

    def drop(self, keys: tuple[str, ...]) -> None:
        """Delete these slots."""
        for key in keys:
            self.slots.pop(key, None)

    def open(self, key: str, iterable: Any = DONE) -> None:
        """Begin a `for` loop over `iterable`, or with none, a `while` loop."""
        self.slots[key] = Loop(iterable, tracker.step)
        if self.ticks and tracker.notes_loops:
            tracker.loop_opened()

    def _arrives(self, key: str) -> bool:
        """On a resume: whether this is the resume point to skip to. If so, the skipping ends."""
        if self.at != key:
            return False
        self.go = 0
        if self.ticks and not tracker.waiting:
            tracker.arrive()
        return True

    def _iteration_done(self, key: str, loop: Loop) -> None:
        """Count a step, sample the loop's numbers, and take a checkpoint if one is due."""
        run = tracker
        innermost = run.step == loop.last_step  # No inner loop has counted steps meanwhile.
        if innermost:
            run.step_counter[0] = run.step = run.step + 1
            if run.step >= run.verifier.due:
                run.sample(self, key)
        if run.step >= run.scalars.due or not innermost:
            run.scalars.sample(self.outline.points[key].node, self.value_of, run.step, innermost)
        if run.looks_at_steps:
            self.at = key
            run.look_at_step()
        if run.step >= run.alarm:
            self.at = key
            run.boundary()

    def items(self, key: str, end: int) -> Iterator[Any]:
        """Yield the items of a `for` loop. `end` numbers the first resume point after its body."""
        if self.go >= end:  # On the way to a resume point in the `else`.
            return
        loop, ticks = self.slots[key], self.ticks
        if self.go and not self._arrives(key):
            yield None
            if ticks:
                self._iteration_done(key, loop)
        # A list, so that this generator keeps no reference to the item.
        while (box := [next(loop.iterator, DONE)])[0] is not DONE:
            loop.begun += 1
            loop.last_step = tracker.step
            yield box.pop()
            if ticks:
                self._iteration_done(key, loop)
        loop.iterator = finished()  # Some iterators start over when asked again.
        self.ended(key)

    def turn(self, key: str) -> bool:
        """Called before each test of a `while`. True when the test is to be skipped."""
        if self.go and not self._arrives(key):
            return True
        loop = self.slots[key]
        if loop.iterator and self.ticks:  # For a `while`, it says that an iteration is under way.
            loop.iterator = None
            self._iteration_done(key, loop)
        return False

    def began(self, key: str) -> bool:
        """Called when a `while`'s test is true. Returns True."""
        loop = self.slots[key]
        loop.iterator = True
        loop.begun += 1
        loop.last_step = tracker.step
        return True

    def ended(self, key: str) -> bool:
        """Called when a loop has run out. Returns False, to end a `while`."""
        if self.ticks:
            self.at = key
            tracker.exhausted(self.slots[key])
        return False

    def is_helper(self, key: str) -> bool:
        """Whether a comprehension is a known helper. If it is not, `judge` follows it."""
        if self.calls is not tracker:
            return False
        if f"{name_of(self.outline.source)} {key}" in tracker.helpers.names:
            return True
        tracker.helpers.begins()
        return False

    def judge(self, key: str) -> None:
        """Decide whether the comprehension that has just ended is a helper."""
        if self.calls is tracker:
            tracker.helpers.ends(f"{name_of(self.outline.source)} {key}")

    def pause(self, key: str, item: Any) -> Any:
        """Note the `yield` at which a generator is about to stop, and return its item."""
        self.at = key
        self.go = 0
        return item

    def plan(self, key: str, function: Any, /, *args: Any, **keywords: Any) -> Any:
        """Prepare the call at a resume point: of the tracked version of `function`, if it has one."""
        self.at = key
        tracked = resumable(function)
        call = functools.partial(tracked, *args, **keywords)
        if (
            registry.LOOP_ADAPTERS
            and tracked is function
            and may_train(self.outline.points[key].node)
        ):
            return IntoLibrary(self._call_library, key, call, tracker.before_library)
        return call

    @property
    def in_library(self) -> bool:
        """Whether this frame is inside a call that may run a library's training loop."""
        return _LIBRARY in self.slots

    def _call_library(self, key: str, call: Any, before: Callable[[], None]) -> Any:
        """Make a library's call, with a chance of a checkpoint just before it and just after it."""
        self.slots[_LIBRARY] = call
        try:
            before()
            first_step, began = tracker.step, time.time()
            result = call()
            self.at = key
            self.slots[_LIBRARY] = functools.partial(_returned, result)
            tracker.after_library(first_step, began)
            return result
        finally:
            del self.slots[_LIBRARY]

    def reenter(self, key: str) -> Any:
        """On a resume: go back into the call that was under way at this resume point."""
        self.go = 0
        if self.in_library:
            return self._call_library(key, self.slots[_LIBRARY], tracker.arrive)
        return self.calls.waiting.pop(0).run()

    def start(self) -> Any:
        """Call the tracked function with this frame's variables. A generator's returns a generator."""
        if STOPPED_AT in self.slots:
            return self.slots.pop(STOPPED_AT)()
        source = self.outline.source
        tracked = compiler.tracked_function(
            source, self.slots["free"], self.calls.reach if self.ticks else None
        )
        closure = tuple(_cell(self.cells, name) for name in tracked.code.co_freevars)
        return FunctionType(tracked.code, self.namespace, source.name, None, closure)(self)

    def run(self) -> Any:
        """Run the function with this frame on the stack, and inside its decorator's context, if any."""
        stack = self.calls.stack
        stack.append(self)
        try:
            if "context" in self.slots:
                with self.slots["context"]():
                    return self.start()
            return self.start()
        finally:
            stack.pop()

    def slots_at_a_stop(self) -> dict[str, Any]:
        """The slots to save when a library's call is not going to be made again."""
        return {key: value for key, value in self.slots.items() if key != _LIBRARY}

    def reduce_generator(self) -> Any:
        """Tell pickle how to save the generator that this frame belongs to."""
        source = tuple(self.outline.source)
        namespace = (
            self.namespace if self.namespace is tracker.namespace else _module_of(self.namespace)
        )
        cells = (*self.cells.items(),)  # A new tuple: the generator may be reached through it.
        arguments = UNPACKING, source, self.slots["free"], namespace, cells
        return _revive_generator, arguments, (UNPACKING, self.at, self.slots), None, None, _suspend


class IntoLibrary(functools.partial):  # type: ignore[type-arg]
    """A call that may train. Unlike others, it is never repeated to replace an unsaveable result."""


@reduces(IntoLibrary)
def _into_library(packer: Packer, call: IntoLibrary) -> Any:
    return _under_way, ()


@stored("frame.under-way")
def _under_way() -> IntoLibrary:
    return IntoLibrary(tuple)  # All that is left to do with it is to look at its type.


@reduces(Frame)
def _frame(packer: Packer, frame: Frame) -> Any:
    """At a stop, the rewritten code that is running holds its frame as a value."""
    if tracker and frame is tracker.stack[-1]:
        return _innermost, (UNPACKING,)
    if frame.ticks:
        raise UnsaveableError("holds a function's own frame")
    _, made, state, *_ = frame.reduce_generator()
    return _generator_frame, made, state[1:], None, None, _set_place


@stored("frame.innermost")
def _innermost(unpacking: Unpacking) -> Frame | None:
    return unpacking.revived.get(STOPPED_AT)


@stored("frame.place")
def _set_place(frame: Frame | None, saved: tuple[str, dict[str, Any]]) -> None:
    if frame:
        frame.at, frame.slots = saved


@stored("frame.arrive")
def arrive() -> None:
    """End a resume that has gone back into plain code."""
    tracker.arrive()


@stored("frame.returned")
def _returned(result: Any) -> Any:
    return result


def _module_of(namespace: dict[str, Any]) -> ModuleType | None:
    module = sys.modules.get(namespace.get("__name__", ""))
    return module if module and vars(module) is namespace else None


def notebook() -> dict[str, Any]:
    """The globals of the notebook, or of a command's main script."""
    return tracker.namespace if tracker else vars(sys.modules["__main__"])


def _is_own(function: Any) -> bool:
    """Whether it is from the notebook or from one of the user's modules."""
    return type(function) is FunctionType and (
        function.__globals__ is notebook() or function.__code__.co_filename in SOURCES.modules
    )


def _cell(cells: dict[str, CellType], name: str) -> CellType:
    if name not in cells:
        cells[name] = CellType()
    return cells[name]


def frame_for(
    source: Source,
    free: frozenset[str],
    namespace: dict[str, Any],
    cells: dict[str, CellType],
    ticks: bool,
) -> Frame:
    """Make a frame for a function, or without `ticks`, for a generator."""
    tracked = compiler.tracked_function(source, free, tracker.reach if ticks else None)
    frame = Frame(tracked.plan, namespace, cells, ticks)
    frame.slots["free"] = free
    return frame


def bind(
    function: FunctionType, tracked: compiler.TrackedFunction, args: Any, keywords: Any
) -> dict[str, Any]:
    """Match arguments to a function's parameters as a call would, with its defaults."""
    binder = FunctionType(tracked.binder, {}, function.__name__, function.__defaults__)
    binder.__kwdefaults__ = function.__kwdefaults__
    return dict(zip(tracked.parameters, binder(*args, **keywords)))


def unwrap(callee: Any) -> Unwrapped | None:
    """The notebook function behind a callable, with what it is given and the context it runs in."""
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    context = None
    while True:
        kind = type(callee)
        if kind is MethodType:
            args, callee = (callee.__self__, *args), callee.__func__
        elif kind is functools.partial:
            args, keywords = (*callee.args, *args), {**callee.keywords, **keywords}
            callee = callee.func
        elif kind is not FunctionType:
            if type(kind.__call__) is not FunctionType or not (
                from_notebook(kind) or _is_own(kind.__call__)
            ):
                return None
            callee = callee.__call__
        elif _is_own(callee):
            return callee, args, keywords, context
        else:
            inner = next(filter(None, (open_up(callee) for open_up in UNWRAPPERS)), None)
            if inner is None or context:
                return None
            callee, context = inner


@functools.cache
def _has_points(source: Source, free: frozenset[str], reach: Reach) -> bool:
    return (
        source.name in reach.leading
        and reach.can_enter(source.node())
        and bool(compiler.tracked_function(source, free, reach).plan.points)
    )


def resumable(callee: Any) -> Any:
    """Wrap `callee` so that its tracked version is called. One that has none is returned as it is."""
    found = unwrap(callee)
    source = SOURCES.of(found[0].__code__) if found else None
    if not found or not source or name_of(source) in tracker.helpers.names:
        return callee
    if not _has_points(source, frozenset(found[0].__code__.co_freevars), tracker.reach):
        return callee
    return tracked_call(found, source, tracker.reach, Frame)


def tracked_call(
    found: Unwrapped, source: Source, reach: Reach, make_frame: Callable[..., Frame]
) -> Callable[..., Any]:
    """A function that runs the tracked version of what `unwrap` has found, in a new frame."""
    function, first, defaults, context = found
    free = frozenset(function.__code__.co_freevars)

    def call(*args: Any, **keywords: Any) -> Any:
        tracked = compiler.tracked_function(source, free, reach)
        given = bind(function, tracked, (*first, *args), {**defaults, **keywords})
        cells = {**closure_of(function), **{name: CellType(v) for name, v in given.items()}}
        frame = make_frame(tracked.plan, function.__globals__, cells)
        frame.slots.update(free=free, implicit=(len(first), tuple(defaults)))
        if function.__globals__ is not tracker.namespace:
            frame.slots["module"] = _module_of(function.__globals__)
        if context:
            frame.slots["context"] = context
        if make_frame is not Frame or not may_be_one(source):
            return frame.run()
        tracker.helpers.begins()
        try:
            return frame.run()
        finally:
            tracker.helpers.ends(name_of(source))

    return call


@stored("frame.of-a-generator")
def _generator_frame(
    unpacking: Unpacking, source: Any, free: frozenset[str], owner: Any, cells: Any
) -> Frame | None:
    if unpacking.handles is None:  # Not in a job.
        return None
    adopted = SOURCES.adopt(Source(*source))
    namespace = vars(owner) if isinstance(owner, ModuleType) else owner or unpacking.namespace
    return frame_for(adopted, free, namespace, dict(cells), ticks=False)


@stored("frame.generator")
def _revive_generator(unpacking: Unpacking, *made: Any) -> Any:
    frame = _generator_frame(unpacking, *made)
    if frame is None:
        return finished()
    generator = frame.start()
    unpacking.revived["frame", id(generator)] = frame, generator
    return generator


@stored("frame.suspend")
def _suspend(generator: Any, saved: tuple[Unpacking, str, dict[str, Any]]) -> None:
    unpacking, key, slots = saved
    frame, _ = unpacking.revived.pop(("frame", id(generator)), (None, None))
    if frame:
        frame.slots = slots
        if key:
            # Running up to its `yield` enters the `with` and `try` blocks around that again.
            frame.seek(key)
            unpacking.later(functools.partial(next, generator))
