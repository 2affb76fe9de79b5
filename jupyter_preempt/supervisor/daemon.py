"""The supervisor's life: started on demand, detached, gone when idle."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from ..store.jobs import Store
from ..store.leases import TERM, Lease
from .reconcile import Reconciler

IDLE_EXIT = 60.0
_PASS = 0.2
_GLANCE = 0.02
_started: dict[Path, float] = {}


def ensure_running(store: Store) -> None:
    """Start a supervisor if a job needs one and none is alive."""
    if not store.active_ids() or Lease(store).holder():
        return
    if time.monotonic() - _started.get(store.home, float("-inf")) < 2:  # It is still starting.
        return
    _started[store.home] = time.monotonic()
    # The shell exits at once, so the supervisor is not a child that a kernel's shutdown would end.
    detach = ["/bin/sh", "-c", '"$@" &', "sh"]
    with open(store.home / "supervisors" / "log", "ab") as output:
        subprocess.run(
            [*detach, sys.executable, "-m", __package__, str(store.home)],
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            check=True,
        )


def supervise(store: Store) -> None:
    lease, reconciler = Lease(store), Reconciler(store)
    if not lease.take():
        return
    busy = renewed = time.monotonic()
    while store.active_folder.exists():
        stamp = _stamp(store)
        if reconciler.run_once():
            busy = time.monotonic()
        now = time.monotonic()
        if now - busy > IDLE_EXIT:
            lease.release()
            # A job that arrived just now saw the lease, and has started no other supervisor.
            if not reconciler.run_once() or not lease.take():
                return
        if now - renewed > TERM / 12:
            with contextlib.suppress(OSError):  # On a full disk, go on: no other could take it.
                if not lease.take():
                    return
            renewed = now
        while time.monotonic() - now < _PASS and _stamp(store) == stamp:
            time.sleep(_GLANCE)


def _stamp(store: Store) -> int:
    with contextlib.suppress(OSError):
        return os.stat(store.active_folder).st_mtime_ns
    return 0
