"""Saves the iterator of torchdata's `StatefulDataLoader` when it has workers.

Its own `state_dict` lacks the workers' random state, so a tape replays the epoch with new workers.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import weakref
from collections.abc import Iterator
from typing import Any

from ...flow.iterators import Tape
from ...state import rng
from ...state.packing import UNPACKING, Packer
from ...state.registry import UnsaveableError, reduces, stored
from ...state.temporary_state import TemporaryState
from ...state.unpacking import Purpose, Unpacking
from ..patching import wrap
from . import loader_workers

_module: Any = importlib.import_module("torchdata.stateful_dataloader.stateful_dataloader")
_Multi: Any = _module._StatefulMultiProcessingDataLoaderIter
_init, _reset, _next, _worker_loop = (
    _Multi.__init__,
    _Multi._reset,
    _Multi.__next__,
    _module._worker_loop,
)


@stored("stateful-loader.workers")
class _Workers:
    """How an iterator's workers were started, and where its present epoch stands."""

    def __init__(self, iterator: Any, loader: Any, given_state: Any) -> None:
        self.iterator, self.loader, self.given_state = weakref.ref(iterator), loader, given_state
        with _without_its_iterator(loader):
            self.birth, self.birth_random = TemporaryState.around(loader), rng.capture()
        self.epoch = 0
        self.states: tuple[int, list[bytes] | None] = 0, None  # At the start of that epoch.
        self.reports: loader_workers.Reports | None = None
        self.is_starting = False
        self.tape: Tape
        self.items: Iterator[Any]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "reports": None}

    def start(self, first_epoch: int) -> None:
        """Start the workers."""
        self.reports = loader_workers.Reports(self.loader.num_workers)
        options = self.reports.prefix, self.loader.persistent_workers, first_epoch, self.states
        _module._worker_loop = functools.partial(loader_workers.worker_main, _loop, *options, None)
        self.is_starting = True
        try:
            _init(self.iterator(), self.loader, self.given_state)
        finally:
            _module._worker_loop, self.is_starting = _worker_loop, False

    def begin_epoch(self, begin: Any) -> None:
        """Call `begin`, and record the epoch from there."""
        with _without_its_iterator(self.loader):
            self.tape = Tape(functools.partial(_replay_epoch, self.iterator, self.loader))
        begin()
        self.items = self.tape.play(_Batches(self.iterator()))


@contextlib.contextmanager
def _without_its_iterator(loader: Any) -> Iterator[None]:
    """A record of the loader would keep the last epoch's iterator, and that the one before."""
    earlier, loader._iterator = loader._iterator, None
    try:
        yield
    finally:
        loader._iterator = earlier


def _loop(*arguments: Any) -> None:
    _worker_loop(*arguments)


class _Batches(Iterator[Any]):
    """An iterator's batches, taken past its tape."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = weakref.ref(iterator)

    def __next__(self) -> Any:
        return _next(self._iterator())


@stored("stateful-loader.epoch")
def _replay_epoch(reference: Any, loader: Any) -> Iterator[Any]:
    iterator = reference()
    workers = iterator._preempt_workers
    with workers.birth.revisited() if workers.epoch else contextlib.nullcontext():
        rng.restore(workers.birth_random)
        workers.start(max(workers.epoch - 1, 0))
    if workers.epoch:
        _reset(iterator, loader)
    return _Batches(iterator)


@reduces(_Multi)
def _iterator(packer: Packer, iterator: Any) -> Any:
    workers = vars(iterator).get("_preempt_workers")
    if workers is None:
        if iterator._finished and not iterator._persistent_workers:
            return type(None), ()  # Its loader makes a new one for the next epoch.
        raise UnsaveableError("is or holds a DataLoader iterator that has already been advanced")
    if workers.states[0] != workers.epoch:
        workers.states = workers.epoch, workers.reports.of(workers.epoch)
    loader_workers.warn_of_losses(packer, workers.states[1])
    return _blank, (UNPACKING,), (UNPACKING, workers, iterator._finished), None, None, _set_state


@stored("stateful-loader.blank")
def _blank(unpacking: Unpacking) -> Any:
    return None if unpacking.purpose is Purpose.PULL else _Multi.__new__(_Multi)


@stored("stateful-loader.state")
def _set_state(iterator: Any, saved: tuple[Unpacking, _Workers, bool]) -> None:
    unpacking, workers, is_finished = saved
    if iterator is not None:
        iterator._shutdown, iterator._preempt_workers = True, workers
        if is_finished:  # After the tape's replay, which stops short of that.
            unpacking.later(functools.partial(next, iterator, None))


def install() -> None:
    def init(real: Any, iterator: Any, loader: Any, next_iter_state: Any) -> None:
        workers = iterator._preempt_workers = _Workers(iterator, loader, next_iter_state)
        workers.begin_epoch(functools.partial(workers.start, 0))

    def reset(real: Any, iterator: Any, *args: Any, **keywords: Any) -> None:
        workers, begin = (
            iterator._preempt_workers,
            functools.partial(real, iterator, *args, **keywords),
        )
        if workers.is_starting:
            return begin()
        workers.epoch += 1
        return workers.begin_epoch(begin)

    def next_(real: Any, iterator: Any) -> Any:
        workers = iterator._preempt_workers
        if workers.is_starting:
            return real(iterator)
        try:
            return next(workers.items)
        except BaseException:  # That has ended the generator.
            workers.items = workers.tape.items()
            raise

    for name, around in (("__init__", init), ("_reset", reset), ("__next__", next_)):
        wrap(_Multi, name, around)
