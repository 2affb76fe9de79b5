"""Spreads copying, hashing and writing over the cores. Those release the interpreter's lock."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
_FEWEST, _MOST = 2, 16  # Even on one core, a second thread hashes while the first waits for a disk.


def ranks_on_this_node() -> int:
    """How many of the job's processes share this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def thread_count() -> int:
    """This rank's share of the job's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) // ranks_on_this_node(), _FEWEST), _MOST)


def in_parallel(work: Callable[[T], object], items: Sequence[T], most: int = _MOST) -> None:
    """Call `work` on each item, in `most` threads at most. The first error stops it and is raised.

    A `ThreadPoolExecutor` would not do: it refuses work once the interpreter has begun to exit.
    """
    waiting = iter(items)
    errors: list[BaseException] = []

    def run() -> None:
        try:
            for item in waiting:
                if errors:
                    return
                work(item)
        except BaseException as error:
            errors.append(error)

    count = min(thread_count(), most, len(items))
    others = [threading.Thread(target=run, daemon=True) for _ in range(count - 1)]
    for thread in others:
        thread.start()
    run()
    for thread in others:
        thread.join()
    if errors:
        raise errors[0]
