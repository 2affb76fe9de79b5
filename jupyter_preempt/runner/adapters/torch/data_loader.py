"""Saves a DataLoader's iterator in the middle of an epoch.

Without workers, the iterator is its sampler's position, and nothing is loaded again on resume.
With workers, part of its state is in other processes. They are started again with the same seed,
given the same indices, and run forward through the current epoch.
"""

from __future__ import annotations

import copyreg
import functools
import os
import pickle
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import _utils, dataloader

from ....formats.atomic_files import replacing
from ....formats.run_variables import SCRATCH
from ...flow import iterators
from ...flow.iterators import DONE, Samples, Tape
from ...state import rng, temporary_state
from ...state.packing import UNPACKING, Packer
from ...state.registry import UnsaveableError, reduces, stored
from ...state.unpacking import Purpose, Unpacking

_Base: Any = dataloader._BaseDataLoaderIter
_Single: Any = dataloader._SingleProcessDataLoaderIter
_Multi: Any = dataloader._MultiProcessingDataLoaderIter
_worker_loop = _utils.worker._worker_loop
_LENGTH = "_preempt_length"  # Of the epoch, in batches, when it was saved.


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


def _saveable_indices(sampler: Any, fresh: Any) -> Any:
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

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        # Workers keep the data set as it was when they were started.
        self.birth = temporary_state.TemporaryState.around(loader)
        self.base_seed = 0
        self.epoch = -1
        self.worker_states: tuple[int, list[Any] | None] = 0, None  # At the start of that epoch.
        self.sampler: Any = None
        self.indices: list[Any] = []
        self.samples = Samples()
        self.replay: Iterator[Any] | None = None
        self.reports = ""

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
            paths = [
                Path(f"{self.reports}-{n}-{self.epoch}") for n in range(self.loader.num_workers)
            ]
            deadline = time.monotonic() + 10
            while not all(path.exists() for path in paths):
                if time.monotonic() > deadline:
                    raise UnsaveableError(
                        "holds a DataLoader whose workers do not report their state"
                    )
                time.sleep(0.002)
            self.worker_states = self.epoch, [path.read_bytes() for path in paths]


@reduces(_Single)
def _single(packer: Packer, iterator: Any) -> Any:
    state = {**vars(iterator), _LENGTH: _length_of(iterator._index_sampler)}
    return copyreg.__newobj__, (type(iterator),), state  # type: ignore[attr-defined]


@reduces(_Multi)
def _multi(packer: Packer, iterator: Any) -> Any:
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
    state = (
        UNPACKING,
        {
            **vars(epochs),
            "replay": None,
            "reports": "",
            _LENGTH: _length_of(iterator._index_sampler),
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
        unpacking.later(functools.partial(_restart, iterator, unpacking))


def _restart(iterator: Any, unpacking: Unpacking) -> None:
    epochs = iterator._preempt_epochs = _Epochs.__new__(_Epochs)
    vars(epochs).update(vars(iterator).pop("_preempt_saved"))
    wanted, epochs.samples = epochs.samples, Samples()
    epochs.replay = iter(list(epochs.indices))
    with epochs.birth.revisited():
        iterator.__init__(epochs.loader)
        for _ in range(wanted.count):
            next(iterator, None)
    wanted.check(epochs.samples, "A DataLoader with workers", unpacking.warn)


def _length_of(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except TypeError:  # Its data set is a stream.
        return None


def is_an_iterator(value: Any) -> bool:
    """Whether this is a DataLoader's iterator."""
    return issubclass(type(value), _Base)


def fit_to_the_hardware(value: Any, has_other_ranks: bool) -> None:
    """If this is an iterator that has just been loaded, let it follow its loader's new settings.

    It goes on at the same share of the epoch. With `has_other_ranks` it does so even if the epoch is as
    long as before, since this rank's batches may be others.
    """
    if not is_an_iterator(value):
        return
    has_workers = "_preempt_saved" in vars(value)
    state = value._preempt_saved if has_workers else vars(value)
    sampler = state["loader"]._index_sampler if has_workers else value._index_sampler
    if not has_workers:
        value._pin_memory = value._pin_memory and torch.cuda.is_available()
    old_length, new_length = state.get(_LENGTH), _length_of(sampler)
    if not (old_length and new_length) or (old_length == new_length and not has_other_ranks):
        return
    done = (
        (state["samples"].count if has_workers else value._num_yielded) * new_length // old_length
    )
    iterators.give_up(state["sampler" if has_workers else "_sampler_iter"])
    indices = _saveable_indices(sampler, iter(sampler))
    for _ in range(done):
        next(indices)
    if has_workers:
        birth = temporary_state.TemporaryState.around(state["loader"])
        state.update(sampler=indices, indices=[], samples=Samples(), birth=birth)
    else:
        state.update(_sampler_iter=indices, _num_yielded=done)


def _worker_main(reports: str, epoch: int, states: list[bytes] | None, *arguments: Any) -> None:
    _obey_only_parent()
    create_fetcher = dataloader._DatasetKind.create_fetcher
    started = False

    def at_epoch_start(kind: Any, dataset: Any, collates: bool, collate: Any, drop: bool) -> Any:
        nonlocal epoch, started
        number = data.get_worker_info().id
        if started:
            Path(f"{reports}-{number}-{epoch}").unlink(missing_ok=True)
            epoch += 1
            try:
                with replacing(Path(f"{reports}-{number}-{epoch}")) as file:
                    pickle.dump((rng.capture(), temporary_state.portable((dataset, collate))), file)
            except OSError:
                pass  # A full disk puts checkpoints off; it must not end the job.
        elif states:
            streams, attributes = pickle.loads(states[number])
            rng.restore({name: state for name, state in streams.items() if name != "cuda"})
            temporary_state.apply_portable((dataset, collate), attributes)
        started = True
        return create_fetcher(kind, dataset, collates, collate, drop)

    dataloader._DatasetKind.create_fetcher = staticmethod(at_epoch_start)
    _worker_loop(*arguments)


def _obey_only_parent() -> None:
    """In a worker: ignore SIGTERM from all but the parent, whose current step still needs it."""
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def listen() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()


def install() -> None:
    base_init, multi_init, multi_next = _Base.__init__, _Multi.__init__, _Multi.__next__
    fetcher_init = _utils.fetch._IterableDatasetFetcher.__init__

    def set_sampler(self: Any, fresh: Any) -> None:
        epochs = vars(self).get("_preempt_epochs")
        if epochs is None:
            vars(self)["_sampler_iter"] = _saveable_indices(self._index_sampler, fresh)
            return
        vars(self)["_sampler_iter"] = epochs
        if not vars(self).get("_preempt_restarting"):
            epochs.sampler = _saveable_indices(self._index_sampler, fresh)
            epochs.indices, epochs.samples, epochs.replay = [], Samples(), None
            if "_base_seed" in vars(self):  # The constructor sets the sampler twice.
                epochs.epoch += 1

    def init_base(self: Any, loader: Any) -> None:
        base_init(self, loader)
        if vars(self).get("_preempt_restarting"):
            self._base_seed = self._preempt_epochs.base_seed

    def init_multi(self: Any, loader: Any) -> None:
        self._preempt_restarting = "_preempt_epochs" in vars(self)
        if not self._preempt_restarting:
            self._preempt_epochs = _Epochs(loader)
        epochs = self._preempt_epochs
        epochs.reports = os.path.join(os.environ[SCRATCH], uuid.uuid4().hex)
        _utils.worker._worker_loop = functools.partial(
            _worker_main, epochs.reports, *epochs.worker_states
        )
        try:
            multi_init(self, loader)
        finally:
            _utils.worker._worker_loop = _worker_loop
            self._preempt_restarting = False
        epochs.base_seed = self._base_seed

    def next_multi(self: Any) -> Any:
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
