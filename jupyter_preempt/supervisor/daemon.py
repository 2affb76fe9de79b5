"""Starts the supervisor on demand, and runs its loop until it has been idle for a minute."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from ..store.jobs import Store
from ..store.leases import TERM, Lease
from ..transport.detached import start_module
from .reconcile import Reconciler

IDLE_EXIT = 60.0
_SHORTEST_PAUSE = 0.2
_LONGEST_PAUSE = 10.0
_SHARE_OF_A_CORE = 0.01  # For passes that nobody has asked for.
_WAKE_CHECK = 0.03
_started: dict[Path, float] = {}


def ensure_running(store: Store) -> None:
    """Start a supervisor if a job needs one and none is alive."""
    if not store.active_ids() or Lease(store).holder():
        return
    if time.monotonic() - _started.get(store.root, float("-inf")) < 2:  # It is still starting.
        return
    _started[store.root] = time.monotonic()
    if store.trouble():  # It could not take its lease.
        return
    with open(store.root / "supervisors" / "log", "ab") as output:
        start_module(__package__, str(store.root), output=output)


def supervise(store: Store) -> None:
    """Reconcile the store's jobs again and again.

    Returns when idle, or if another supervisor runs.
    """
    lease = Lease(store)
    reconciler = Reconciler(store, threads=True)
    if not lease.take():
        return
    busy = renewed = time.monotonic()
    while store.active_folder.exists():
        stamp = _stamp(store)
        asked = lease.request.exists()
        cpu = time.process_time()
        if asked:
            _let_finish(reconciler, 10)
        if reconciler.run_once(urgent=asked):
            busy = time.monotonic()
        _let_finish(reconciler, 10 if asked else 1)
        if asked:
            with contextlib.suppress(OSError):
                lease.request.unlink()
        now = time.monotonic()
        if now - busy > IDLE_EXIT:
            lease.release()
            # A job that arrived just now saw the lease, and has started no other supervisor.
            if not store.active_ids() or not lease.take():
                return
            if not reconciler.run_once():  # They are another host's.
                lease.release()
                return
        if now - renewed > TERM / 12:
            with contextlib.suppress(OSError):  # On a full disk, go on: no other could take it.
                if not lease.take():
                    return
            renewed = now
        pause = min(
            _LONGEST_PAUSE, max(_SHORTEST_PAUSE, (time.process_time() - cpu) / _SHARE_OF_A_CORE)
        )
        while time.monotonic() - now < pause and _stamp(store) == stamp:
            time.sleep(_WAKE_CHECK)


def _let_finish(reconciler: Reconciler, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while reconciler.busy and time.monotonic() < deadline:
        time.sleep(0.005)


def _stamp(store: Store) -> int:
    with contextlib.suppress(OSError):
        return os.stat(store.active_folder).st_mtime_ns
    return 0
