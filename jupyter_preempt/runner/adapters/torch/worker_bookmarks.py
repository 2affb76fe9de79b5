"""Lets new DataLoader workers start in the middle of an epoch. See `state.bookmarks`.

Now and then a worker sends a bookmark along with a batch: its random state, what has changed in its
copy of the data set, and where its stream stands. A new worker goes on from its last bookmark.
"""

from __future__ import annotations

import functools
import threading
import time
import weakref
from multiprocessing import resource_sharer
from typing import Any, NamedTuple, Protocol

from ...state import bookmarks, rng
from ...state.bookmarks import CHECKED, Bookmark, Bookmarks
from ...state.registry import stored
from ...system.host_memory import room_for_a_copy

SHARE = 0.02  # Of a worker's time, that bookmarks may take.
_ALLOWANCE = 3.0  # Seconds beyond that share, for workers to record their data set as they start.
_MOST_OBJECTS, _BYTES_EACH = 200_000, 4000  # In that record. Those bytes are four times its size.
_LARGEST = 16 << 20
_FEWEST_ROUNDS = 4 * CHECKED  # A round is one batch from each worker.
_HARMLESS_THREADS = "MainThread", "QueueFeederThread", "preempt", "fsspecIO", "tqdm_monitor"
# For each loader: when it was first used, and the seconds that its workers' records have taken.
_spent: weakref.WeakKeyDictionary[Any, list[float]] = weakref.WeakKeyDictionary()


class Delivery(NamedTuple):
    """What a worker sends in place of a batch."""

    batch: Any
    worker: int
    position: bytes | None  # Of a bookmark before this batch.
    digest: str | None
    seconds: float  # That the worker's record has taken, with its first batch.


class Start(NamedTuple):
    """Where a new worker starts."""

    bookmark: Bookmark | None
    indices: list[Any]  # Of the batches from there on, which it makes and discards.


class Plan(NamedTuple):
    """What a set of workers is to do about bookmarks."""

    most_objects: int  # In the record of a data set. A larger one gets no bookmarks.
    starts: list[Start] | None


def plan_for(loader: Any, starts: list[Start] | None) -> Plan | None:
    """The plan for a loader's new workers. None if bookmarks are not worth their cost."""
    if starts:
        return Plan(_MOST_OBJECTS, starts)
    try:
        is_short = len(loader._index_sampler) < _FEWEST_ROUNDS * loader.num_workers
    except TypeError:  # Its data set is a stream.
        is_short = False
    began, spent = _spent.setdefault(loader, [time.monotonic(), 0.0])
    if is_short or spent > _ALLOWANCE + SHARE * (time.monotonic() - began):
        return None
    room = room_for_a_copy() / loader.num_workers / _BYTES_EACH
    return Plan(int(min(_MOST_OBJECTS, room)), None)


@stored("loader.progress")
class Progress:
    """In the job's process: how many batches have been taken from each worker, and its bookmarks."""

    def __init__(self, workers: int) -> None:
        self.counts = [0] * workers
        self.bookmarks = [Bookmarks() for _ in range(workers)]

    def take(self, delivery: Delivery, loader: Any) -> None:
        """Note a batch that the loop is about to get."""
        own = self.bookmarks[delivery.worker]
        if delivery.position:
            own.next = Bookmark(self.counts[delivery.worker], delivery.position)
        own.add(delivery.digest)
        self.counts[delivery.worker] += 1
        if delivery.seconds and not delivery.worker and loader in _spent:
            _spent[loader][1] += delivery.seconds

    def go_back(self, indices: list[Any]) -> list[Start]:
        """Go back to the start of the last round but one, and say how the workers get there.

        Each worker that has batches left then gives one, or its failure, before the loop goes on.
        `indices` are those of all the epoch's batches so far, or none for a stream.
        """
        workers, rounds = len(self.counts), max(self.counts) - 2
        self.counts = [min(count, rounds) for count in self.counts]
        starts = []
        for worker, (count, own) in enumerate(zip(self.counts, self.bookmarks)):
            own.next = None
            numbers = range(own.last.number if own.last else 0, count)
            wanted = [indices[n * workers + worker] if indices else None for n in numbers]
            starts.append(Start(own.last, wanted))
        return starts


class _OwnCopy(Protocol):
    seconds: float

    def bookmark(self, stream: Any, is_strict: bool, largest: int) -> bytes | None: ...
    def take_over(self, report: bytes) -> Any: ...


class OtherBatchError(Exception):
    """A batch after a bookmark is not what it was."""


def _has_other_threads() -> bool:
    """Whether the data set may have work under way, which no bookmark would have."""
    sharer = getattr(resource_sharer._resource_sharer, "_thread", None)  # type: ignore[attr-defined]
    return any(t.name not in _HARMLESS_THREADS and t is not sharer for t in threading.enumerate())


class Fetcher:
    """In a worker: stands around torch's fetcher for one epoch."""

    def __init__(self, fetcher: Any, own: _OwnCopy, worker: int, start: Start | None) -> None:
        self._fetcher, self._own, self._worker, self._start = fetcher, own, worker, start
        self._is_a_stream = hasattr(fetcher, "dataset_iter")
        self._seeker = bookmarks.seeker_of(getattr(fetcher, "dataset_iter", None))
        self._checked = start.bookmark if start else None
        self._number = 0  # Of the next batch.
        self._digests_wanted = 0
        self._due = time.monotonic()

    def fetch(self, index: Any) -> Delivery:
        """The next batch, with a bookmark before it if one is due."""
        if self._start:
            start, self._start = self._start, None
            self._catch_up(start, index)
        began, position, digest = time.monotonic(), None, None
        if began >= self._due and self._number >= CHECKED and not self._digests_wanted:
            position = self._position()
            self._digests_wanted = CHECKED if position else 0
            self._due = began + (time.monotonic() - began) / SHARE
        batch = self._next(index)
        if self._digests_wanted:
            began, digest = time.monotonic(), self._digest_of(batch)
            self._digests_wanted -= 1
            self._due += (time.monotonic() - began) / SHARE
        seconds, self._own.seconds = self._own.seconds, 0.0
        return Delivery(batch, self._worker, position, digest, seconds)

    def _next(self, index: Any) -> Any:
        batch, checked = self._fetcher.fetch(index), self._checked
        number, self._number = self._number, self._number + 1
        if checked and checked.checks(number) and not checked.fits(number, self._digest_of(batch)):
            raise OtherBatchError
        return batch

    def _place_in_the_stream(self) -> Any:
        iterator = self._fetcher.dataset_iter
        return self._seeker.position(iterator, self._number) if self._seeker else iterator

    def _digest_of(self, batch: Any) -> str | None:
        place = self._place_in_the_stream() if self._seeker else None
        return bookmarks.digest_of((batch, rng.capture(), place))

    def _position(self) -> bytes | None:
        if not self._seeker and _has_other_threads():
            return None
        stream = self._place_in_the_stream() if self._is_a_stream else None
        if self._is_a_stream and (stream is None or self._fetcher.ended):
            return None
        # What cannot be saved is taken for a connection, but a stream may be reading from that.
        return self._own.bookmark(stream, self._is_a_stream and not self._seeker, _LARGEST)

    def _catch_up(self, start: Start, example: Any) -> None:
        """`example` is an index. Those of a stream are all alike."""
        fetcher = self._fetcher
        if start.bookmark:
            stream = self._own.take_over(start.bookmark.position)
            if self._seeker:
                stream = self._seeker.start(functools.partial(iter, fetcher.dataset), stream)
            if self._is_a_stream:
                fetcher.dataset_iter = stream
            self._number = start.bookmark.number
        try:
            for index in start.indices:
                self._next(example if self._is_a_stream else index)
        except StopIteration:
            raise OtherBatchError from None
