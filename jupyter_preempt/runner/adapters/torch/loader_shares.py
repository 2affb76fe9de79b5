"""Lets a DataLoader's saved iterator go on with the share of the data that other hardware gives it."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils.data import dataloader

from ...flow import iterators
from ...flow.iterators import Samples
from ...state import temporary_state
from .data_loader import LENGTH, ROWS, saveable_indices, sizes_of


def is_an_iterator(value: Any) -> bool:
    """Whether this is a DataLoader's iterator."""
    return issubclass(
        type(value), dataloader._BaseDataLoaderIter
    ) and "_preempt_workers" not in vars(value)


def sources_of(iterator: Any) -> list[Any]:
    """The data set and the sampler of an iterator, also of one that has just been loaded."""
    if saved := vars(iterator).get("_preempt_saved"):
        return [saved["loader"].dataset, saved["loader"]._index_sampler]
    return [iterator._dataset, iterator._index_sampler]


def fit_to_the_hardware(value: Any, share: float) -> None:
    """If this is an iterator that has just been loaded, let it follow its loader's new settings.

    It goes on at the same share of the epoch. `share` is how many times as much of the data a rank now
    has. Unless that is 1, this rank's batches may be others even if the epoch is as long as before.
    """
    if not is_an_iterator(value):
        return
    has_workers = "_preempt_saved" in vars(value)
    state = value._preempt_saved if has_workers else vars(value)
    loader = state["loader"] if has_workers else value
    sampler = loader._index_sampler
    if not has_workers:
        value._pin_memory = value._pin_memory and torch.cuda.is_available()
    given = state["samples"].count if has_workers else value._num_yielded
    old_length, sizes = state.get(LENGTH), sizes_of(sampler)
    is_a_stream = loader._dataset_kind == dataloader._DatasetKind.Iterable
    if is_a_stream and share != 1:
        done = int(given * share * state.get(ROWS, sizes[ROWS]) / sizes[ROWS])
    elif old_length and sizes[LENGTH] and (old_length != sizes[LENGTH] or share != 1):
        done = given * sizes[LENGTH] // old_length
    else:
        return
    iterators.give_up(state["sampler" if has_workers else "_sampler_iter"])
    indices = saveable_indices(sampler, iter(sampler))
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


def _read_anew(iterator: Any, batches: int) -> None:
    """Start the stream of an iterator with no workers again, and pass over so many batches."""
    old = iterator._dataset_fetcher
    iterators.give_up(old.dataset_iter)
    options = old.auto_collation, old.collate_fn, old.drop_last
    fetcher = iterator._dataset_fetcher = type(old)(iterator._dataset, *options)
    with contextlib.suppress(StopIteration):
        for _ in range(batches):
            fetcher.fetch(iterator._next_index())
