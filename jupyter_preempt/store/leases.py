"""Elects one supervisor for each host. Many hosts may share one store."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any
from urllib.parse import quote

import psutil

from ..formats.json_files import read_json, write_json
from ..model.hosts import this_host
from .jobs import Store
from .locks import locked

TERM = 120.0  # Longer than any one call to a backend.


def process_mark(pid: int) -> str | None:
    """Identify a live process by its PID and start time, since PIDs are used again.

    None if dead.
    """
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        # Counted from boot, since the wall clock may be set meanwhile.
        return f"{pid}:{process.create_time() - psutil.boot_time():.1f}"
    except psutil.Error:
        return None


class Lease:
    """The right to supervise one host's jobs. It expires unless it is renewed."""

    def __init__(self, store: Store, host: str | None = None) -> None:
        self._host = host or this_host(store.root)
        self._is_here = self._host == this_host(store.root)
        self._path = store.root / "supervisors" / f"{quote(self._host, safe='')}.json"
        # While this file exists, somebody is waiting for the supervisor to look at every job.
        self.request = self._path.with_suffix(".request")

    def _read(self) -> dict[str, Any] | None:
        with contextlib.suppress(OSError, ValueError):
            lease = read_json(self._path)
            if {"pid", "process", "expires"} <= lease.keys():
                return lease
        return None

    def holder(self) -> int | None:
        """The PID of the live supervisor, if there is one."""
        lease = self._read()
        if lease is None or lease["expires"] < time.time():
            return None
        dead = self._is_here and process_mark(lease["pid"]) != lease["process"]
        return None if dead else int(lease["pid"])

    def take(self) -> bool:
        """Take the lease or renew it. False if another process has it."""
        with locked(self._path.with_suffix(".lock")):
            pid = os.getpid()
            if self.holder() not in (None, pid):
                return False
            write_json(
                self._path,
                {"pid": pid, "process": process_mark(pid), "expires": time.time() + TERM},
            )
            return True

    def release(self) -> None:
        """Give up the lease, if this process has it."""
        with locked(self._path.with_suffix(".lock")):
            if self.holder() == os.getpid():
                self._path.unlink()
