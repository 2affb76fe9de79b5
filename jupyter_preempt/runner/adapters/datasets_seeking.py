"""Lets a loop over a data set or a stream of `datasets` start in the middle. See `state.bookmarks`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import datasets

from ..state.bookmarks import SEEKERS, Seeker

# The stages of a stream whose `state_dict` is all of their state. That of a shuffle lacks its buffer,
# and interleaved streams are read ahead by threads.
_WHOLE = {
    *("ExamplesIterable", "ArrowExamplesIterable", "RebatchedArrowExamplesIterable"),
    *("MappedExamplesIterable", "FilteredExamplesIterable", "FormattedExamplesIterable"),
    *("SkipExamplesIterable", "TakeExamplesIterable", "StepExamplesIterable"),
    *("SelectColumnsIterable", "VerticallyConcatenatedMultiSourcesExamplesIterable"),
}
_OF_AN_ITERATION = "_state_dict", "_interleaved"


def _source_of(call: functools.partial[Any]) -> Any:
    """The data set or stream that the call is made on. None if something else hands on its items."""
    source = call.args[0] if call.func is iter else getattr(call.func, "__self__", None)
    return (
        source if issubclass(type(source), (datasets.Dataset, datasets.IterableDataset)) else None
    )


def _with_source(call: functools.partial[Any], source: Any) -> Iterator[Any]:
    method: Any = call.func
    if method is iter:
        return iter(source)
    return iter(method.__func__(source, *call.args, **call.keywords))


def _variables(generator: Any) -> dict[str, Any]:
    """Those of a stream's generator, which in a DataLoader's worker hands on to another."""
    while getattr(generator.gi_yieldfrom, "__name__", None) == "_iter_pytorch":
        generator = generator.gi_yieldfrom
    return generator.gi_frame.f_locals if generator.gi_frame else {}


def _stages(last: Any) -> Iterator[Any]:
    if last is not None:
        yield last
        for before in (getattr(last, "ex_iterable", None), *getattr(last, "ex_iterables", ())):
            yield from _stages(before)


def _stream_position(generator: Any, count: int) -> Any:
    stages = list(_stages(_variables(generator).get("ex_iterable")))
    if not (stages and _WHOLE.issuperset(type(stage).__name__ for stage in stages)):
        return None
    if not all(getattr(stage, "_state_dict", None) for stage in stages):
        return None
    for stage in stages:  # One that has loaded a state holds a stale copy of the stage's before it.
        state = stage._state_dict
        if state.get("type") == type(stage).__name__ and "examples_iterable" in state:
            state["examples_iterable"] = stage.ex_iterable._state_dict
    return stages[0].state_dict()


def _start_stream(call: functools.partial[Any], position: Any) -> Iterator[Any]:
    stream = _source_of(call)
    copy = object.__new__(type(stream))  # A loaded state would hold for later loops too.
    vars(copy).update(vars(stream))
    copy.load_state_dict({"examples_iterable": position, "epoch": copy.epoch})
    return _with_source(call, copy)


def _tie_stream(call: functools.partial[Any], generator: Any) -> Callable[[], None]:
    """The stages keep their position in dicts that are nested in each other and in the stream's."""
    running = _variables(generator)
    kept = [
        (stage, name, vars(stage)[name])
        for stage in _stages(running.get("ex_iterable"))
        for name in _OF_AN_ITERATION
        if name in vars(stage)
    ]
    if kept:
        stream, source = running["self"], _source_of(call)
        kept.append((stream if source is None else source, "_state_dict", stream._state_dict))

    def tie() -> None:
        for holder, name, value in kept:
            setattr(holder, name, value)

    return tie


def _row_number(generator: Any, count: int) -> int:
    return count


def _start_at_a_row(call: functools.partial[Any], count: int) -> Iterator[Any]:
    rows = _source_of(call)
    size = 1 if call.func is iter else call.keywords.get("batch_size") or call.args[0]
    return _with_source(call, rows.select(range(count * size, len(rows)), keep_in_memory=True))


for _name in ("__iter__", "iter"):
    SEEKERS[getattr(datasets.Dataset, _name).__code__] = Seeker(_row_number, _start_at_a_row)
    SEEKERS[getattr(datasets.IterableDataset, _name).__code__] = Seeker(
        _stream_position, _start_stream, _tie_stream
    )
