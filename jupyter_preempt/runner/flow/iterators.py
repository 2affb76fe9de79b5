"""Makes iterators that can be saved out of those that cannot.

Common ones, such as those of `itertools`, are replaced by classes that can be pickled. Any other
iterator of a library's is put behind a `Tape`, which records enough to make it again on resume and
run it forward to the same item: from a bookmark if the library can skip, or else from its start.
"""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import functools
import hashlib
import inspect
import io
import itertools
from collections.abc import Callable, Generator, ItemsView, Iterator, Sequence, ValuesView
from types import GeneratorType
from typing import Any

from ..rewrite.syntax import FRAME
from ..state import bookmarks, rng
from ..state.bookmarks import Bookmark, Bookmarks
from ..state.handles import Handles
from ..state.packing import ATOMS, UNPACKING, Packer, Packing
from ..state.reducers import Onward
from ..state.registry import (
    CONTENTS,
    ITERATORS,
    UnsaveableError,
    content_of,
    load_tables,
    lookup,
    reduces,
    stored,
    type_name,
)
from ..state.spare_counters import COUNTERS
from ..state.temporary_state import TemporaryState
from ..state.unpacking import Unpacking
from . import new_generators, plain_frames

DONE = object()
_MOST_DRAWS = 8192
_BOOKMARK_EVERY = 64  # Items.
_PLAIN = frozenset({list, tuple, range, dict, str, bytes, set, enumerate, zip, type({}.items())})

handles: Handles | None = None  # Set while a job runs.
# While a job runs: `module_generators.rewritten`, whose imports lead back here.
rewritten: Callable[[Any], Any] = lambda generator: None  # noqa: E731
_transparent: set[Any] = set()  # The functions and types that gave an iterator which needs no tape.


def glimpse(item: Any, depth: int = 3) -> Any:
    """A small summary of an item, enough to notice that a replay gives another one."""
    if type(item) in ATOMS:
        return repr(item)[:80]
    if isinstance(item, (list, tuple, dict)) and depth:
        parts = item.values() if isinstance(item, dict) else item
        return [glimpse(part, depth - 1) for part in itertools.islice(parts, 8)]
    content = lookup(CONTENTS, type(item))
    if (
        content
        and not getattr(item, "requires_grad", False)
        and getattr(item, "nbytes", 0) < 1 << 26
    ):
        data = [part for part in content(item) or () if isinstance(part, memoryview)]
        return [hashlib.sha256(part[: 1 << 16]).hexdigest()[:16] for part in data]
    return None


@stored("iterator.samples")
class Samples:
    """Counts an iterator's items and remembers the 1st, 2nd, 4th and so on, to check a replay."""

    def __init__(self) -> None:
        self.count = 0
        self.seen: dict[int, Any] = {}

    def add(self, item: Any) -> None:
        """Count an item."""
        self.count += 1
        if self.count & (self.count - 1) == 0:  # A power of two.
            load_tables()
            self.seen[self.count] = glimpse(item)

    def check(self, replayed: Samples, what: str, warn: Callable[[str], object]) -> None:
        """Warn if a replay has given other items than these. `what` names the iterator."""
        if (replayed.count, replayed.seen) != (self.count, self.seen):
            warn(
                f"{what} gave other items when it was run forward to the checkpoint, so the result "
                "may differ from that of an uninterrupted run. It depends on something that is not "
                "saved, such as an unseeded generator, the clock, or a file that has changed."
            )


@stored("iterator.tape")
class Tape:
    """Records a library's iterator, so that a resume can make it again and run it to the same item.

    The loop's body draws from the same random generators between items. So the tape notes the state
    that a generator had whenever an item drew from it, and a replay sets that state first.
    """

    bookmarks: Bookmarks | None = None  # Only if the iterator can skip.
    has_other_items = False  # Until its replay on other hardware, which so cannot be checked.
    is_saved_whole: bool | None = None  # Whether its iterator is, which then needs no replay.

    def __init__(self, call: functools.partial[Any], global_draws: float = float("inf")) -> None:
        self.call = call
        self.birth = TemporaryState.around(
            [call.args, call.keywords, getattr(call.func, "__self__", None)]
        )
        self.birth_random = rng.capture()
        self.global_draws = global_draws  # Items after this many leave the global generators alone.
        self.draws: dict[int, dict[Any, Any]] = {}
        self.samples = Samples()
        self.spoiled = ""
        self.iterator: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "iterator": self.iterator if self.is_saved_whole else None}

    def choose_how_to_save(self, packing: Packing) -> None:
        """A generator from one of the user's modules is saved as it is, unless that would lose a part.

        A replay would run it without the loop's body, whose work it may need.
        """
        own = self.iterator
        if self.is_saved_whole is None and type(own) is GeneratorType:
            self.is_saved_whole = False  # It may lead back to this tape.
            if not is_library_generator(own):
                trial = Packer(dataclasses.replace(packing, trial=True, blobs={}))
                with contextlib.suppress(UnsaveableError):
                    found = trial.add(own).found
                    self.is_saved_whole = not (found.get("handle") or found.get("left out"))

    def fit_to_other_hardware(self, share: float) -> None:
        """Let the replay go to so many times as many items, which are others than before."""
        self.samples.count = int(self.samples.count * share)
        self.draws = {0: self.draws[0]} if 0 in self.draws else {}
        self.bookmarks, self.has_other_items = None, True

    def _streams(self, number: int) -> dict[Any, Any]:
        own = dict(enumerate(map(rng.stream_of, self.birth.generators())))
        return {**own, **rng.global_streams()} if number < self.global_draws else own

    def items(self) -> Generator[Any, Any, Any]:
        """Yield the iterator's items, and note the random states that each was drawn with."""
        last: dict[Any, Any] = {}
        sent = None
        streams = self._streams(self.samples.count)
        while True:
            number = self.samples.count
            if number == self.global_draws:
                streams = self._streams(number)
            if number and not number % _BOOKMARK_EVERY:
                self._begin_a_bookmark(number, last)
            before = {name: stream.get() for name, stream in streams.items()}
            try:
                item = next(self.iterator) if sent is None else self.iterator.send(sent)
            except StopIteration as stop:
                return stop.value
            for name, state in before.items():
                after = streams[name].get()
                if after != state:
                    if last.get(name) != state and not self.spoiled:
                        self.draws.setdefault(number, {})[name] = state
                    last[name] = after
            if len(self.draws) > _MOST_DRAWS:
                self.spoil(
                    f"has shared a random generator with the loop for over {_MOST_DRAWS} items"
                )
            if self.bookmarks and self.bookmarks.next:
                self.bookmarks.add(self._digest_of(item, number))
            self.samples.add(item)
            sent = yield item
            if sent is not None:
                self.spoil("has been sent values")

    def _begin_a_bookmark(self, number: int, last_drawn: dict[Any, Any]) -> None:
        seeker = bookmarks.seeker_of(self.iterator)
        if seeker and (position := seeker.position(self.iterator, number)) is not None:
            self.bookmarks = self.bookmarks or Bookmarks()
            self.bookmarks.next = Bookmark(number, (position, dict(last_drawn)))

    def _digest_of(self, item: Any, number: int) -> str | None:
        seeker = bookmarks.seeker_of(self.iterator)
        return seeker and bookmarks.digest_of((item, seeker.position(self.iterator, number + 1)))

    def spoil(self, reason: str) -> None:
        """Note why a replay would not give the same items, so that the tape is not saved."""
        self.spoiled = f"holds a library's iterator that {reason}"
        self.draws = {}

    def seek(self, warn: Callable[[str], object]) -> None:
        """On a resume: make the iterator again, and discard the items that it had given."""
        load_tables()
        if self.bookmarks and self.bookmarks.last:
            with contextlib.suppress(Exception), self._made_again():  # The replay will raise it.
                if self._skip_to(self.bookmarks.last):
                    return
        replayed = Samples()
        with self._made_again():
            for number in range(self.samples.count):
                if (item := self._again(number)) is DONE:
                    break
                replayed.add(item)
        if self.has_other_items:
            self.samples, self.has_other_items = replayed, False
        name = getattr(self.call.func, "__qualname__", "")
        name = type_name(self.call.args[0]) if self.call.func is iter else f"{name}()"
        self.samples.check(replayed, f"The iterator of {name}", warn)

    @contextlib.contextmanager
    def _made_again(self) -> Iterator[None]:
        """Make the iterator anew, with its source as it was then until the block ends."""
        with self.birth.revisited():
            rng.restore(self.birth_random)
            self.iterator = self.call()
            yield
            seeker = bookmarks.seeker_of(self.iterator)
            tie = seeker and seeker.tie(self.call, self.iterator)
        if tie:
            tie()

    def begin_again(self) -> None:
        """Before the replay: make the iterator as it was, take its first item, and drop it."""
        with self._made_again():
            self._again(0)
        self.iterator = None

    def _again(self, number: int) -> Any:
        for name, state in self.draws.get(number, {}).items():
            self._streams(0)[name].set(state)
        return next(self.iterator, DONE)

    def _skip_to(self, bookmark: Bookmark) -> bool:
        """Run the iterator forward from a bookmark. False if it gives other items from there."""
        (position, last_drawn), seeker = bookmark.position, bookmarks.seeker_of(self.iterator)
        if not seeker:
            return False
        self.iterator = seeker.start(self.call, position)
        for name, state in last_drawn.items():
            self._streams(0)[name].set(state)
        for number in range(bookmark.number, self.samples.count):
            if (item := self._again(number)) is DONE:
                return False
            if bookmark.checks(number) and not bookmark.fits(number, self._digest_of(item, number)):
                return False
        return True

    def play(self, iterator: Any) -> Iterator[Any]:
        """Start recording `iterator`, which the tape's call has just made. Use the result instead."""
        self.iterator = iterator
        return self.items()


@reduces(Tape)
def _tape(packer: Packer, tape: Tape) -> None:
    tape.choose_how_to_save(packer.packing)
    if tape.spoiled and not tape.is_saved_whole:
        raise UnsaveableError(tape.spoiled)


def is_library_generator(value: Any) -> bool:
    """Whether this is a generator that was not rewritten, and so cannot be saved as it is."""
    if type(value) is not GeneratorType:
        return False
    code = value.gi_code
    return code is not Tape.items.__code__ and code.co_varnames[:1] != (FRAME,)


@stored("iterator.replay")
def _replay(unpacking: Unpacking, tape: Tape) -> Iterator[Any]:
    unpacking.later(lambda: tape.seek(unpacking.warn) if tape.iterator is None else None)
    return tape.items()


def tape_behind(iterator: Any) -> Tape | None:
    """The tape whose items this iterator gives, if any."""
    is_taped = type(iterator) is GeneratorType and iterator.gi_code is Tape.items.__code__
    return inspect.getgeneratorlocals(iterator).get("self") if is_taped else None


def give_up(iterator: Any) -> None:
    """Keep a restored iterator from being replayed, because it is not going to be used."""
    if tape := tape_behind(iterator):
        tape.iterator = iter(())


@stored("iterator.finished")
def finished() -> Iterator[Any]:
    """A generator that has no items left."""
    generator = (item for item in range(0))
    generator.close()
    return generator


@reduces(GeneratorType)
def _generator(packer: Packer, generator: Any) -> Any:
    if generator.gi_frame is None:
        return finished, ()
    if plain_frames.stopped and (generator.gi_running or is_library_generator(generator)):
        return plain_frames.reduce_generator(packer, generator)
    if is_library_generator(generator):
        if not is_fresh(generator):
            raise UnsaveableError("is or holds a generator that has already been advanced")
        return new_generators.reduce(packer, generator)
    variables = generator.gi_frame.f_locals
    if FRAME in variables:
        return variables[FRAME].reduce_generator()
    return _replay, (UNPACKING, variables["self"])


@content_of(GeneratorType)
def _generator_content(generator: Any) -> Any:
    return ("generator",)  # One that was rewritten has nothing else in common with its original.


def is_fresh(generator: Any) -> bool:
    """Whether a generator has not been started."""
    return inspect.getgeneratorstate(generator) == inspect.GEN_CREATED


def tape_for(call: functools.partial[Any]) -> Tape | None:
    """A tape for the iterator that `call` may make. None if it cannot or need not be replayed."""
    given = (*call.args, *call.keywords.values(), getattr(call.func, "__self__", None))
    # An iterator among the arguments will have moved on by the time of a replay.
    if _maker(call) in _transparent or any(hasattr(type(part), "__next__") for part in given):
        return None
    return Tape(call)


def _maker(call: functools.partial[Any]) -> Any:
    if call.func is iter:
        return type(call.args[0])
    function = getattr(call.func, "__func__", call.func)
    return getattr(function, "__code__", None) or getattr(function, "__qualname__", type(function))


def _has_made(call: functools.partial[Any], generator: Any) -> bool:
    """Whether the call has made this generator, so that nothing else can hold it."""
    function = getattr(type(call.args[0]), "__iter__", None) if call.func is iter else call.func
    return getattr(function, "__code__", None) is generator.gi_code


def taped(result: Any, call: functools.partial[Any], tape: Tape | None, any_kind: bool) -> Any:
    """Put `result` behind its tape if it needs one.

    The tape is a generator, so other kinds of iterator are wrapped only with `any_kind`.
    """
    if is_library_generator(result) and is_fresh(result):
        result = (_has_made(call, result) and rewritten(result)) or result
        return tape.play(result) if tape else result
    if tape is None or is_library_generator(result):
        return result
    if hasattr(type(result), "__next__") and handles and handles.is_foreign(result):
        return tape.play(result) if any_kind else result
    _transparent.add(_maker(call))
    return result


def iterate(iterable: Any) -> Iterator[Any]:
    """`iter(iterable)`, in a form that can be saved wherever that is possible."""
    if type(iterable) in _PLAIN:
        return iter(iterable)
    if type(iterable) is io.TextIOWrapper:
        return iter(iterable.readline, "")  # Iterating a text file disables its `tell()`.
    if make := ITERATORS.get(type(iterable)):
        iterator: Iterator[Any] = make(iterable)
        return iterator
    if getattr(type(iterable), "__iter__", None) is Sequence.__iter__:
        return _ByIndex(iterable)
    if type(iterable) in (ItemsView, ValuesView):
        return _ByKey(iterable._mapping, with_keys=type(iterable) is ItemsView)
    call = functools.partial(iter, iterable)
    tape = tape_for(call)
    return taped(call(), call, tape, any_kind=True)


def onward(iterable: Any) -> Iterator[Any]:
    """`iterate`, for a consumer that calls `iter()` again, which must not rewind the iterator."""
    iterator = iterate(iterable)
    return Onward(iterator) if hasattr(iterator, "__dict__") else iterator


@stored("iterator.by-index")
class _ByIndex(Iterator[Any]):
    """What `Sequence.__iter__` does, without being a generator."""

    def __init__(self, sequence: Any) -> None:
        self.sequence, self.index = sequence, 0

    def __next__(self) -> Any:
        sequence, self.sequence = self.sequence, ()  # Any exception ends it.
        try:
            item = sequence[self.index]
        except IndexError:
            raise StopIteration from None
        self.sequence, self.index = sequence, self.index + 1
        return item


@stored("iterator.by-key")
class _ByKey(Iterator[Any]):
    """The same for a `Mapping`'s items or values. A replay would find those that the loop has set."""

    def __init__(self, mapping: Any, with_keys: bool) -> None:
        self.mapping, self.keys, self.with_keys = mapping, iterate(mapping), with_keys

    def __next__(self) -> Any:
        key = next(self.keys)
        return (key, self.mapping[key]) if self.with_keys else self.mapping[key]


# Python 3.14 cannot pickle the iterators of itertools, so the common ones are stood in for.
@stored("iterator.count")
class _Count(Iterator[Any]):
    def __init__(self, start: Any = 0, step: Any = 1) -> None:
        self.value, self.step = start, step

    def __next__(self) -> Any:
        value, self.value = self.value, self.value + self.step
        return value


COUNTERS.add(_Count)


@stored("iterator.cycle")
class _Cycle(Iterator[Any]):
    def __init__(self, iterable: Any, /) -> None:
        self.iterator: Any = iterate(iterable)
        self.saved: list[Any] = []
        self.index = -1

    def __next__(self) -> Any:
        item = DONE if self.iterator is None else next(self.iterator, DONE)
        if item is not DONE:
            self.saved.append(item)
            return item
        self.iterator = None
        if not self.saved:
            raise StopIteration
        self.index = (self.index + 1) % len(self.saved)
        return self.saved[self.index]


@stored("iterator.chain")
class _Chain(Iterator[Any]):
    def __init__(self, *iterables: Any) -> None:
        self.waiting = list(iterables)
        self.iterator: Iterator[Any] = iter(())

    def __next__(self) -> Any:
        while (item := next(self.iterator, DONE)) is DONE:
            if not self.waiting:
                raise StopIteration
            self.iterator = iterate(self.waiting.pop(0))
        return item


@stored("iterator.slice")
class _Slice(Iterator[Any]):
    def __init__(self, iterable: Any, /, *bounds: Any) -> None:
        itertools.islice((), *bounds)  # Raises what the real one would.
        wanted = slice(*bounds)
        self.iterator = iterate(iterable)
        self.wanted, self.stop, self.step = wanted.start or 0, wanted.stop, wanted.step or 1
        self.taken = 0

    def __next__(self) -> Any:
        while self.taken < self.wanted:
            next(self.iterator)
            self.taken += 1
        if self.stop is not None and self.taken >= self.stop:
            raise StopIteration
        item = next(self.iterator)
        self.taken += 1
        self.wanted += self.step
        if self.stop is not None:
            self.wanted = min(self.wanted, self.stop)
        return item


def _consumer(function: Any, which: slice) -> Callable[..., Any]:
    def call(*args: Any, **keywords: Any) -> Any:
        given = list(args)
        given[which] = map(onward, given[which])
        return function(*given, **keywords)

    return call


# What is called in place of each of these, by id since a callee need not be hashable.
STAND_INS: dict[int, Callable[..., Any]] = {
    id(iter): lambda *args: iterate(*args) if len(args) == 1 else iter(*args),
    id(itertools.count): _Count,
    id(itertools.cycle): _Cycle,
    id(itertools.chain): _Chain,
    id(itertools.islice): _Slice,
    **{id(f): _consumer(f, slice(None)) for f in (zip, itertools.zip_longest)},
    **{id(f): _consumer(f, slice(0, 1)) for f in (enumerate, csv.reader, csv.DictReader)},
    **{id(f): _consumer(f, slice(1, None)) for f in (map, filter)},
}
