"""Holds a sweep's members back until all are queued, so that they can start as one array."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from .jobs import Store

_STALE_AFTER = 60.0  # Seconds. The marker of a process that was killed stops counting then.


def _marker(store: Store, sweep_id: str) -> Path:
    return store.root / "staging" / f"sweep-{sweep_id}"


@contextlib.contextmanager
def holding_back(store: Store, sweep_id: str) -> Iterator[None]:
    """Keep the supervisor from starting any member of the sweep during the block."""
    marker = _marker(store, sweep_id)
    marker.touch()
    over = threading.Event()

    def renew() -> None:
        while not over.wait(_STALE_AFTER / 4):
            with contextlib.suppress(OSError):
                os.utime(marker)

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        over.set()
        marker.unlink(missing_ok=True)
        store.wake()


def is_held_back(store: Store, sweep_id: str) -> bool:
    """Whether some process is still queueing members of this sweep."""
    with contextlib.suppress(OSError):
        return time.time() - _marker(store, sweep_id).stat().st_mtime < _STALE_AFTER
    return False
