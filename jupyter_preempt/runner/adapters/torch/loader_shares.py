"""Lets a DataLoader's saved iterator go on with the share of the data that other hardware gives it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, dataloader

from ...flow import iterators
from ...flow.iterators import Samples, Tape
from ...state import temporary_state
from ..patching import replaced
from .data_loader import LENGTH, ROWS, saveable_indices, sizes_of


def is_an_iterator(value: Any) -> bool:
    """Whether this is a DataLoader's iterator."""
    is_one = issubclass(type(value), dataloader._BaseDataLoaderIter)
    return is_one and "_preempt_workers" not in vars(value)


def sources_of(iterator: Any) -> list[Any]:
    """The data set and the sampler of an iterator, also of one that has just been loaded."""
    if saved := vars(iterator).get("_preempt_saved"):
        return [saved["loader"].dataset, saved["loader"]._index_sampler]
    return [iterator._dataset, iterator._index_sampler]


def _fit(value: Any, share: float, read_ahead: int, order: list[int] | None) -> bool:
    """Returns whether the iterator had to be moved."""
    has_workers = "_preempt_saved" in vars(value)
    state = value._preempt_saved if has_workers else vars(value)
    loader = state["loader"] if has_workers else value
    sampler = loader._index_sampler
    if not has_workers:
        value._pin_memory = value._pin_memory and torch.cuda.is_available()
    given = (state["samples"].count if has_workers else value._num_yielded) - read_ahead
    old_length, sizes = state.get(LENGTH), sizes_of(sampler)
    is_a_stream = loader._dataset_kind == dataloader._DatasetKind.Iterable
    if is_a_stream and share != 1:
        done = int(given * share * state.get(ROWS, sizes[ROWS]) / sizes[ROWS])
    elif old_length and sizes[LENGTH] and (old_length != sizes[LENGTH] or share != 1):
        done = given * sizes[LENGTH] // old_length
    else:
        return False
    iterators.give_up(_indices_of(value))
    indices = _new_indices(sampler, order)
    for _ in range(0 if is_a_stream else done):
        next(indices)
    if has_workers:
        birth = temporary_state.TemporaryState.around(loader)
        state.update(sampler=indices, indices=[], samples=Samples(), birth=birth, progress=None)
        state["to_skip"] = done if is_a_stream else 0  # Only `_restart` can pass over batches.
    else:
        state.update(_sampler_iter=indices, _num_yielded=done)
        if is_a_stream:
            _read_anew(value, done)
    return True


def _indices_of(iterator: Any) -> Any:
    """The iterator of its sampler, for one that has just been loaded."""
    saved = vars(iterator).get("_preempt_saved")
    indices = saved["sampler"] if saved else iterator._sampler_iter
    return getattr(indices, "indices", indices)  # Past our own `BatchSampler`.


def shuffled_orders(loaded: list[Any]) -> dict[int, list[int]]:
    """By an iterator's id, the order that a `RandomSampler` gave its epoch. Call before a merge."""
    orders: dict[int, list[int]] = {}

    def note(key: int, real: Any, sampler: Any) -> Any:
        if sampler.replacement:  # It has no order to keep, and may be endless.
            return real(sampler)
        return iter(orders.setdefault(key, list(real(sampler))))

    for iterator in filter(is_an_iterator, loaded):
        if (tape := iterators.tape_behind(_indices_of(iterator))) and tape.samples.count:
            with replaced(RandomSampler, "__iter__", functools.partial(note, id(iterator))):
                tape.begin_again()
    return orders


def _new_indices(sampler: Any, order: list[int] | None) -> Any:
    def in_that_order(real: Any, shuffler: Any) -> Any:
        return iter(order) if order and len(shuffler) == len(order) else real(shuffler)

    if not order:
        return saveable_indices(sampler, iter(sampler))
    with replaced(RandomSampler, "__iter__", in_that_order):
        return iter(list(sampler))


def fit_iterators(loaded: list[Any], share: float, orders: Mapping[int, list[int]]) -> None:
    """Let each iterator among these objects follow its loader's new settings.

    It goes on at the same share of the epoch. `share` is how many times as much of the data a rank now
    has. Unless that is 1, this rank's batches may be others even if the epoch is as long as before.
    """
    # Accelerate's loaders have read a batch that has not been trained on.
    readers = {id(one.source): one for one in loaded if hasattr(type(one), "_read_ahead")}
    for iterator in filter(is_an_iterator, loaded):
        ahead = readers[id(iterator)].ahead if id(iterator) in readers else []
        if _fit(iterator, share, len(ahead), orders.get(id(iterator))):
            ahead.clear()


class TapedLoader:
    """A library's generator around a DataLoader, such as Fabric's, which a resume replays."""

    def __init__(self, tape: Tape, loader: Any) -> None:
        """Call before the merge, while the loader still has its saved settings."""
        self.tape = tape
        self._loader = loader
        self._length = sizes_of(loader._index_sampler)[LENGTH]
        tape.birth.forget_what_is_unchanged()

    @classmethod
    def among(cls, loaded: list[Any]) -> list[TapedLoader]:
        """One for each tape among these objects that is waiting to replay a single loader."""
        found = []
        for tape in (one for one in loaded if type(one) is Tape and one.iterator is None):
            loaders = [one for one, _, _ in tape.birth.entries if type(one) is DataLoader]
            found += [cls(tape, loaders[0])] if len(loaders) == 1 else []
        return found

    def fit(self, share: float) -> None:
        """After the merge: let the replay end at the same share of the epoch."""
        length = sizes_of(self._loader._index_sampler)[LENGTH]
        if length != self._length or share != 1:
            self.tape.fit_to_other_hardware(
                length / self._length if length and self._length else share
            )


def _read_anew(iterator: Any, batches: int) -> None:
    """Start the stream of an iterator with no workers again, and pass over so many batches."""
    old = iterator._dataset_fetcher
    iterators.give_up(old.dataset_iter)
    options = old.auto_collation, old.collate_fn, old.drop_last
    fetcher = iterator._dataset_fetcher = type(old)(iterator._dataset, *options)
    with contextlib.suppress(StopIteration):
        for _ in range(batches):
            fetcher.fetch(iterator._next_index())
