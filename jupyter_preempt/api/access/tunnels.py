"""Forwards TCP connections to a port on whichever worker a job has."""

from __future__ import annotations

import contextlib
import itertools
import queue
import socket
import threading
from collections.abc import Callable, Iterator, Sequence

from ...backends.base import no_worker
from ...formats.errors import PreemptError
from ...model.records import changed
from ...runner.remote.port_relay import DATA, END, HEAD, OPEN, REFUSED
from ...runner.remote.programs import program_source
from ...store.jobs import Store
from ...store.reports import Reports
from ...transport.base import ERR, OUT, source_from_input
from .loopback import LoginMask, is_from_this_user
from .remote_exec import exec_target, start_in

_LONGEST_FRAME = 1 << 20
_RELAY = (
    *("formats.run_variables", "runner.system.proc", "runner.remote.port_owners"),
    *("runner.remote.job_server", "runner.remote.port_relay"),
)


def allow(store: Store, job_id: str, port: int, command: Sequence[str]) -> str:
    """Let the Jupyter server lead to this port. Returns the path, under the server's base URL."""
    with store.holding(job_id) as job:
        if not job.active:
            raise no_worker(job)
        store.write(changed(job, forwards={**job.forwards, str(port): list(command)}))
    return f"preempt/forward/{job_id}/{port}/"


def _is_tcp(connection: socket.socket) -> bool:
    """Or else it has come through the Jupyter server, on a socket in a private folder."""
    return connection.family != socket.AF_UNIX


class _Relay:
    """A relay program on one worker. On Slurm each is a job step, so all connections share one."""

    def __init__(self, tunnel: Tunnel, attempt: object) -> None:
        self.attempt = attempt
        self.over = False
        self._tunnel = tunnel
        self._connections: dict[int, socket.socket] = {}
        self._numbers = itertools.count()
        self._outgoing: queue.Queue[bytes] = queue.Queue(256)
        self._errors = ""
        threading.Thread(target=self._run, name="tunnel", daemon=True).start()

    def _send(self, number: int, kind: bytes, data: bytes = b"") -> None:
        while not self.over:
            with contextlib.suppress(queue.Full):
                return self._outgoing.put(HEAD.pack(number, kind, len(data)) + data, timeout=1)

    def carry(self, connection: socket.socket) -> None:
        number = next(self._numbers)
        mask = LoginMask(connection.getsockname()[1]) if _is_tcp(connection) else bytes
        self._connections[number] = connection
        self._send(number, OPEN)
        with contextlib.suppress(OSError):
            while not self.over and (data := connection.recv(1 << 16)):
                self._send(number, DATA, mask(data))
        self._send(number, END)
        if self.over:
            self._drop(number)

    def close(self) -> None:
        self.over = True
        for number in list(self._connections):
            self._drop(number)

    def _drop(self, number: int) -> None:
        if connection := self._connections.pop(number, None):
            with connection, contextlib.suppress(OSError):
                # A close alone would wait for the thread that reads.
                connection.shutdown(socket.SHUT_RDWR)

    def _frames(self, source: bytes) -> Iterator[bytes]:
        yield source
        while not self.over:
            with contextlib.suppress(queue.Empty):
                yield self._outgoing.get(timeout=0.5)

    def _run(self) -> None:
        tunnel = self._tunnel
        source = program_source(*_RELAY).encode()
        received = bytearray()
        try:
            with exec_target(tunnel.store, tunnel.job_id, or_a_copy=False) as target:
                words = [target.python, "-I", "-S", "-c", source_from_input(source)]
                words += [str(tunnel.port), *tunnel.command]
                process = start_in(target, tunnel.store, tunnel.job_id, words, None)
                for kind, data in process.frames(self._frames(source), None):
                    if kind == ERR:
                        self._errors = (self._errors + data.decode(errors="replace"))[-600:]
                    elif kind == OUT:
                        received += data
                        self._deliver(received)
            if self._connections:
                tunnel.tell(f"The way to the worker has closed. {self._errors}".strip())
        except (PreemptError, OSError) as error:
            tunnel.tell(str(error))
        finally:
            self.close()

    def _deliver(self, received: bytearray) -> None:
        while len(received) >= HEAD.size:
            number, kind, size = HEAD.unpack_from(received)
            if size > _LONGEST_FRAME:
                raise PreemptError("The worker has sent something else than the port's data.")
            if len(received) < HEAD.size + size:
                return
            data = bytes(received[HEAD.size : HEAD.size + size])
            del received[: HEAD.size + size]
            if kind == REFUSED:
                why = f"{data.decode(errors='replace')}. {self._errors}".strip()
                self._tunnel.tell(
                    f"Nothing listens on port {self._tunnel.port} for this job: {why}"
                )
            try:
                if kind == DATA:
                    self._connections[number].sendall(data)
                else:
                    self._drop(number)
            except (OSError, KeyError):
                self._drop(number)


class Tunnel:
    """Forwards connections to a job's port, across its attempts.

    `command` is started on each worker where the job has no server there. It ends with the tunnel.
    """

    def __init__(
        self,
        store: Store,
        job_id: str,
        port: int,
        command: Sequence[str],
        tell: Callable[[str], object],
    ) -> None:
        self.store = store
        self.job_id = job_id
        self.port = port
        self.command = command
        self.tell = tell
        self._relay: _Relay | None = None

    def serve(self, server: socket.socket, until: Callable[[], bool] = lambda: False) -> None:
        """Accept and forward connections until the job ends or `until` returns true."""
        reports = Reports(self.store.folder(self.job_id))
        server.settimeout(0.5)
        try:
            while not until():
                connection = None
                with contextlib.suppress(TimeoutError):
                    connection = server.accept()[0]
                if not self.store.read(self.job_id).active:
                    return
                relay = self._relay
                attempt = [(a.number, a.running) for a in reports.attempts()[-1:]]
                # Its machine may never answer again, or its working directory has been laid out anew.
                if relay and relay.attempt != attempt:
                    relay.close()
                if connection and _is_tcp(connection) and not is_from_this_user(connection):
                    connection.close()
                    self.tell("A connection that was not yours has been refused.")
                elif connection:
                    if not relay or relay.over:
                        relay = self._relay = _Relay(self, attempt)
                    threading.Thread(target=relay.carry, args=(connection,), daemon=True).start()
        finally:
            if self._relay:
                self._relay.close()
