"""The server's tunnels to forwarded ports, each on a Unix socket."""

from __future__ import annotations

import contextlib
import os
import socket
import tempfile
import threading
import time

from ..api.access.tunnels import Tunnel
from ..backends.base import no_worker
from ..formats.errors import PreemptError
from ..store.jobs import Store
from ..views.feed import checked_id

_UNUSED_FOR = 900.0


class SocketTunnel:
    """A tunnel on a socket in a private folder, which the machine's other users cannot reach."""

    def __init__(self, store: Store, job_id: str, port: int, command: list[str]) -> None:
        self.command = command
        self.used = time.monotonic()
        self.trouble = ""
        self.closed = False
        self._folder = tempfile.TemporaryDirectory(prefix="preempt-", dir="/tmp")
        self.path = os.path.join(self._folder.name, "socket")
        server = socket.socket(socket.AF_UNIX)
        server.bind(self.path)
        server.listen(64)
        tunnel = Tunnel(store, job_id, port, command, lambda text: setattr(self, "trouble", text))
        threading.Thread(
            target=self._serve, args=(tunnel, server), name="preempt", daemon=True
        ).start()

    def _serve(self, tunnel: Tunnel, server: socket.socket) -> None:
        with self._folder, server, contextlib.suppress(PreemptError):  # The job has been removed.
            try:
                tunnel.serve(
                    server, lambda: self.closed or time.monotonic() - self.used > _UNUSED_FOR
                )
            finally:
                self.closed = True


_tunnels: dict[tuple[str, int], SocketTunnel] = {}
_lock = threading.Lock()


def tunnel_to(store: Store, job_id: str, port: int) -> SocketTunnel:
    """The tunnel to a port that the user has forwarded. It is opened if needed."""
    job = store.read(checked_id(job_id))
    if (command := job.forwards.get(str(port))) is None:
        raise PreemptError(f"That port is not forwarded. Run `%preempt forward {job.id} {port}`.")
    if not job.active:
        raise no_worker(job)
    with _lock:
        found = _tunnels.get((job_id, port))
        if found and found.command != command:
            found.closed = True
        if not found or found.closed:
            found = _tunnels[job_id, port] = SocketTunnel(store, job_id, port, command)
        found.used = time.monotonic()
        return found
