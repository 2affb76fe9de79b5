"""Saves a DataLoader's iterator in the middle of an epoch.

Without workers, the iterator is its sampler's position, and nothing is loaded again on resume.
With workers, part of its state is in other processes. They are started again with the same seed,
given the same indices, and run forward: from their bookmarks, or else through the current epoch.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from torch.utils import data
from torch.utils.data import _utils, dataloader

from ...background import ownership
from ...flow import frames, iterators
from ...flow.iterators import DONE, Samples, Tape
from ...state import temporary_state
from ...state.definitions import is_constant
from ...state.packing import UNPACKING, Packer
from ...state.registry import UnsaveableError, reduces, stored
from ...state.unpacking import Purpose, Unpacking
from ..patching import wrap
from . import loader_workers, worker_bookmarks
from .worker_bookmarks import Delivery, Progress

_Base: Any = dataloader._BaseDataLoaderIter
_Single: Any = dataloader._SingleProcessDataLoaderIter
_Multi: Any = dataloader._MultiProcessingDataLoaderIter
_worker_loop = _utils.worker._worker_loop
LENGTH = "_preempt_length"  # Of the epoch, in batches, when it was saved.
ROWS = "_preempt_rows"  # In a batch, at that time.
# By their loader's id: restored iterators whose epoch was begun by a library's iterator, such as a
# WebLoader's. The replay of that will begin the epoch again, so they are started only when used.
_awaiting_a_tape: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@stored("loader.batches")
class _Batches(Iterator[list[Any]]):
    """`BatchSampler`, over a sampler that can be saved by itself."""

    def __init__(self, batch_sampler: Any) -> None:
        self.batch_sampler = batch_sampler
        self.indices: Any = None
        self.done = False

    def __next__(self) -> list[Any]:
        if self.indices is None:
            self.indices = iterators.iterate(self.batch_sampler.sampler)
        batch: list[Any] = []
        while not self.done and len(batch) < self.batch_sampler.batch_size:
            index = next(self.indices, DONE)
            self.done = index is DONE
            if not self.done:
                batch.append(index)
        if not batch or (self.done and self.batch_sampler.drop_last):
            raise StopIteration
        return batch


def saveable_indices(sampler: Any, fresh: Any) -> Any:
    """A sampler's new iterator, in a form that can be saved."""
    if not iterators.is_library_generator(fresh):
        return fresh
    batched = type(sampler) is data.BatchSampler
    if type(sampler.sampler if batched else sampler).__module__.startswith("torch."):
        # torch's samplers use the global generator for their first item only.
        return Tape(functools.partial(iter, sampler), global_draws=1).play(fresh)
    return _Batches(sampler) if batched else Tape(functools.partial(iter, sampler)).play(fresh)


@stored("loader.epochs")
class _Epochs:
    """Records a loader's seeds, indices and worker states, to bring new workers to the same batch."""

    # Older checkpoints lack these.
    constants: Mapping[str, Any] = MappingProxyType({})  # The globals that the workers read.
    tape: Callable[[], Any] = type(None)  # Gives the tape under which this epoch began, if any.
    is_taped = False
    first_taped: tuple[int, list[Any] | None] | None = None  # `worker_states` of its first epoch.
    progress: Progress | None = None  # None if this epoch cannot be skipped through.

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        namespace = frames.notebook()
        used = ownership.globals_used_around(loader).items()
        self.constants = {
            name: home[name]
            for (_, name), home in used
            if home is namespace and is_constant(home[name])
        }
        # Workers keep the data set as it was when they were started.
        self.birth = temporary_state.TemporaryState.around(loader)
        self.base_seed = 0
        self.epoch = -1
        self.worker_states: tuple[int, list[Any] | None] = 0, None  # At the start of that epoch.
        self.sampler: Any = None
        self.indices: list[Any] = []
        self.samples = Samples()
        self.replay: Iterator[Any] | None = None
        self.reports: Any = None

    def __iter__(self) -> _Epochs:
        return self

    def __next__(self) -> Any:
        index = DONE if self.replay is None else next(self.replay, DONE)
        if index is DONE:
            index = next(self.sampler)
            if self.loader._dataset_kind == dataloader._DatasetKind.Map:
                self.indices.append(index)
        return index

    def collect_worker_states(self) -> None:
        if self.worker_states[0] != self.epoch:
            self.worker_states = self.epoch, self.reports.of(self.epoch)

    def note_epoch(self) -> None:
        """Count an epoch, and note whether a library's iterator around the loader has begun it."""
        tape, _ = ownership.tape_at_work() or (None, False)
        if tape is None or tape is not self.tape():
            self.tape = weakref.ref(tape) if tape else type(None)
            self.is_taped, self.first_taped = tape is not None, None
        elif self.first_taped is None:
            with contextlib.suppress(UnsaveableError):  # The replay's check will tell.
                self.collect_worker_states()
            self.first_taped = self.worker_states
        self.epoch += 1

    @contextlib.contextmanager
    def at_the_workers_birth(self) -> Iterator[None]:
        """Put back for a while what the first workers were forked with."""
        namespace = frames.notebook()
        present = {name: namespace[name] for name in self.constants if name in namespace}
        namespace.update({name: self.constants[name] for name in present})
        try:
            with self.birth.revisited():
                yield
        finally:
            namespace.update(present)


@reduces(_Single)
def _single(packer: Packer, iterator: Any) -> Any:
    state = {**vars(iterator), **sizes_of(iterator._index_sampler)}
    return copyreg.__newobj__, (type(iterator),), state  # type: ignore[attr-defined]


@reduces(_Multi)
def _multi(packer: Packer, iterator: Any) -> Any:
    if "_preempt_saved" in vars(iterator):  # It has not been used since the resume.
        return (
            _blank,
            (UNPACKING,),
            (UNPACKING, iterator._preempt_saved),
            None,
            None,
            _restart_later,
        )
    epochs = vars(iterator).get("_preempt_epochs")
    if epochs is None and iterator._persistent_workers:  # It ran in the kernel, unwatched.
        packer.note(
            "warning",
            "A DataLoader with persistent_workers=True has been used in this kernel. The job "
            "starts new workers, whose random numbers differ from those that the running ones "
            "would give. Create the DataLoader again to get the same result here and in the job.",
        )
        return type(None), ()
    if epochs is None:
        raise UnsaveableError("is or holds a DataLoader iterator that has already been advanced")
    epochs.collect_worker_states()
    loader_workers.warn_of_losses(packer, epochs.worker_states[1])
    state = (
        UNPACKING,
        {
            **vars(epochs),
            "replay": None,
            "reports": None,
            "tape": type(None),
            **sizes_of(iterator._index_sampler),
        },
    )
    return _blank, (UNPACKING,), state, None, None, _restart_later


@stored("loader.blank")
def _blank(unpacking: Unpacking) -> Any:
    return None if unpacking.purpose is Purpose.PULL else _Multi.__new__(_Multi)


@stored("loader.restart")
def _restart_later(iterator: Any, saved: tuple[Unpacking, dict[str, Any]]) -> None:
    unpacking, state = saved
    if iterator is not None:
        iterator._shutdown = True  # There is nothing to shut down yet.
        iterator._preempt_saved = state
        iterator._preempt_warn = unpacking.warn
        if state.get("is_taped"):
            _awaiting_a_tape[id(state["loader"])] = iterator
        else:
            unpacking.later(functools.partial(_restart, iterator))


def _wake(iterator: Any) -> _Epochs:
    epochs: _Epochs = _Epochs.__new__(_Epochs)
    vars(epochs).update(vars(iterator).pop("_preempt_saved"))
    iterator._preempt_epochs = epochs
    _awaiting_a_tape.pop(id(epochs.loader), None)
    return epochs


def _restart(iterator: Any) -> None:
    """Start new workers, and bring them to the batch of the checkpoint."""
    if "_preempt_saved" not in vars(iterator):
        return
    epochs = _wake(iterator)
    if _skip_ahead(iterator, epochs):
        return
    wanted, epochs.samples = epochs.samples, Samples()
    epochs.progress = Progress(epochs.loader.num_workers)
    epochs.replay = iter(list(epochs.indices))
    with epochs.at_the_workers_birth():
        iterator.__init__(epochs.loader)
        for _ in range(wanted.count):
            next(iterator, None)
        wanted.check(epochs.samples, "A DataLoader with workers", iterator._preempt_warn)
        for _ in range(vars(epochs).pop("to_skip", 0)):
            next(iterator, None)


def _skip_ahead(iterator: Any, epochs: _Epochs) -> bool:
    """Start new workers at their bookmarks. False if there are none, or they give other batches."""
    progress, count = epochs.progress, epochs.samples.count
    if not (progress and any(own.last for own in progress.bookmarks)):
        return False
    if sum(progress.counts) != count or len(progress.counts) != epochs.loader.num_workers:
        return False
    counts, wanted = progress.counts, epochs.samples
    iterator._preempt_starts = progress.go_back(epochs.indices)
    skipped = sum(progress.counts)
    epochs.replay, epochs.samples = iter(epochs.indices[skipped:]), Samples()
    try:
        with epochs.at_the_workers_birth():
            iterator.__init__(epochs.loader)
            iterator._num_yielded = skipped
            for _ in range(count - skipped):
                next(iterator)
    except Exception:  # Also the data set's own, if a bookmark has lacked some of its state.
        epochs.progress = None
    epochs.samples = wanted
    if epochs.progress and progress.counts == counts:
        return True
    iterator._shutdown_workers()
    return False


def _process_data(real: Any, iterator: Any, delivery: Any, *arguments: Any) -> Any:
    epochs = vars(iterator).get("_preempt_epochs")
    if type(delivery) is not Delivery:
        if epochs:  # It is an error, or the workers make no bookmarks.
            epochs.progress = None
        return real(iterator, delivery, *arguments)
    if epochs and epochs.progress:
        epochs.progress.take(delivery, epochs.loader)
    return real(iterator, delivery.batch, *arguments)


def _plan_for(iterator: Any, loader: Any) -> worker_bookmarks.Plan | None:
    """A subclass may take batches in a way of its own, and a tape replays its epoch from the start."""
    starts = vars(iterator).pop("_preempt_starts", None)
    is_ordinary = type(iterator) is _Multi and getattr(loader, "in_order", True)
    if not (starts or (is_ordinary and not ownership.is_inside_a_tape())):
        return None
    return worker_bookmarks.plan_for(loader, starts)


def _restart_for_a_tape(iterator: Any) -> bool:
    """Start new workers that are about to begin the first epoch of a tape which is being replayed.

    True if that is the loader's very first epoch, which the start has then begun.
    """
    epochs = _wake(iterator)
    epochs.worker_states = epochs.first_taped or epochs.worker_states
    if epochs.worker_states[0] == 0:
        del iterator._preempt_epochs
        iterator.__init__(epochs.loader)
        return True
    iterators.give_up(epochs.sampler)
    epochs.epoch, epochs.sampler = epochs.worker_states[0] - 1, iter(())
    with epochs.at_the_workers_birth():
        iterator.__init__(epochs.loader)
    return False


def _is_replaying() -> bool:
    return (ownership.tape_at_work() or (None, False))[1]


def _length_of(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except TypeError:  # Its data set is a stream.
        return None


def sizes_of(sampler: Any) -> dict[str, Any]:
    """The entries of a saved iterator that say what its epoch was like."""
    return {LENGTH: _length_of(sampler), ROWS: getattr(sampler, "batch_size", 1)}


def _loop(*arguments: Any) -> None:
    _worker_loop(*arguments)


def _get_iterator(real: Any, loader: Any) -> Any:
    iterator = _awaiting_a_tape.get(id(loader))
    if iterator is None or not (loader.persistent_workers and _is_replaying()):
        return real(loader)
    _restart_for_a_tape(iterator)
    return iterator


def _reset(real: Any, iterator: Any, *args: Any, **keywords: Any) -> None:
    if "_preempt_saved" in vars(iterator) and _is_replaying() and _restart_for_a_tape(iterator):
        return
    _restart(iterator)
    real(iterator, *args, **keywords)


def install() -> None:
    base_init, multi_init, multi_next = _Base.__init__, _Multi.__init__, _Multi.__next__
    fetcher_init = _utils.fetch._IterableDatasetFetcher.__init__

    def set_sampler(self: Any, fresh: Any) -> None:
        epochs = vars(self).get("_preempt_epochs")
        if epochs is None:
            vars(self)["_sampler_iter"] = saveable_indices(self._index_sampler, fresh)
            return
        vars(self)["_sampler_iter"] = epochs
        if not vars(self).get("_preempt_restarting"):
            epochs.sampler = saveable_indices(self._index_sampler, fresh)
            epochs.indices, epochs.samples, epochs.replay = [], Samples(), None
            epochs.progress = Progress(self._num_workers)
            if "_base_seed" in vars(self):  # The constructor sets the sampler twice.
                epochs.note_epoch()

    def init_base(self: Any, loader: Any) -> None:
        base_init(self, loader)
        if vars(self).get("_preempt_restarting"):
            self._base_seed = self._preempt_epochs.base_seed

    def init_multi(self: Any, loader: Any) -> None:
        self._preempt_restarting = "_preempt_epochs" in vars(self)
        if not self._preempt_restarting:
            self._preempt_epochs = _Epochs(loader)
        epochs = self._preempt_epochs
        epochs.reports = loader_workers.Reports(loader.num_workers)
        options = loader.persistent_workers, max(epochs.epoch, 0), epochs.worker_states
        _utils.worker._worker_loop = functools.partial(
            loader_workers.worker_main,
            _loop,
            epochs.reports.prefix,
            *options,
            _plan_for(self, loader),
        )
        try:
            multi_init(self, loader)
        finally:
            _utils.worker._worker_loop = _worker_loop
            self._preempt_restarting = False
        epochs.base_seed = self._base_seed

    def next_multi(self: Any) -> Any:
        _restart(self)
        batch = multi_next(self)
        self._preempt_epochs.samples.add(batch)
        return batch

    def init_fetcher(self: Any, dataset: Any, *arguments: Any) -> None:
        call = functools.partial(iter, dataset)
        tape = None if data.get_worker_info() else iterators.tape_for(call)
        fetcher_init(self, dataset, *arguments)
        self.dataset_iter = iterators.taped(self.dataset_iter, call, tape, any_kind=True)

    _Base._sampler_iter = property(lambda self: vars(self)["_sampler_iter"], set_sampler)
    _Base.__init__, _Multi.__init__, _Multi.__next__ = init_base, init_multi, next_multi
    _utils.fetch._IterableDatasetFetcher.__init__ = init_fetcher
    wrap(data.DataLoader, "_get_iterator", _get_iterator)
    wrap(_Multi, "_reset", _reset)
    wrap(_Multi, "_process_data", _process_data)
