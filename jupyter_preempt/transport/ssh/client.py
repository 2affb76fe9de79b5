"""Runs commands through a host's connection daemon, and puts its questions to the user."""

from __future__ import annotations

import contextlib
import getpass
import hashlib
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterable
from multiprocessing.connection import Client, Connection
from pathlib import Path

from ..base import EXIT, Frames, NoAnswerError, OverSsh, RefusedError
from ..detached import start_module
from . import ANSWER, ASK, DATA, END, ERRORS, PROGRESS, REQUEST, STARTED, PodAccess

_CONNECTING = 180.0  # Long enough to confirm a login on a phone.


def socket_path(host: str, anchor: Path, pod: PodAccess | None) -> Path:
    """Where a host's daemon listens.

    It is not in the home folder: that may be on NFS, and a socket's path must be short.
    """
    folder = Path(f"/tmp/jupyter-preempt-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise RefusedError(f"{folder} is not private to you. Remove it, or have it removed.")
    return folder / hashlib.sha256(os.fsencode(f"{anchor}\0{host}\0{pod}")).hexdigest()[:20]


def _can_ask() -> bool:
    if threading.current_thread() is not threading.main_thread():
        return False
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if kernel := getattr(shell, "kernel", None):
        return bool(getattr(kernel, "_allow_stdin", False))
    return sys.stdin is not None and sys.stdin.isatty()


def _ask(question: str, echo: bool) -> str:
    question = "".join(letter for letter in question if letter.isprintable() or letter == "\n")
    # ipykernel puts its own in the place of both, which ask in the notebook.
    return input(question) if echo else getpass.getpass(question)


class DaemonTransport(OverSsh):
    """Runs scripts over the SSH connection that a daemon keeps, and starts that if needed."""

    def __init__(self, host: str, anchor: Path, pod: PodAccess | None) -> None:
        self._pod = pod
        self.name = host
        self._anchor = anchor

    def _connect(self) -> Connection:
        path, started = socket_path(self.name, self._anchor, self._pod), None
        while True:
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                return Client(str(path))
            log = path.with_suffix(".log")
            if started is None:
                started = time.monotonic()
                words = self.name, str(self._anchor), json.dumps(self._pod)
                with open(log, "wb") as output:
                    start_module(f"{__package__}.connection_daemon", *words, output=output)
            elif time.monotonic() - started > 30:
                raise NoAnswerError(f"The connection daemon did not start. See {log}.")
            time.sleep(0.02)

    def _execute(self, command: str, send: Iterable[bytes], silence: float | None) -> Frames:
        request = {"command": command, "can_ask": _can_ask(), "agent": os.getenv("SSH_AUTH_SOCK")}
        patience: float | None = _CONNECTING
        unread: list[OSError] = []
        with self._connect() as daemon_connection:
            try:
                daemon_connection.send_bytes(REQUEST + json.dumps(request).encode())
                while daemon_connection.poll(patience):
                    message = daemon_connection.recv_bytes()
                    kind, data = message[:1], message[1:]
                    if kind == ASK:
                        daemon_connection.send_bytes(ANSWER + _ask(**json.loads(data)).encode())
                    elif kind == STARTED:
                        patience = silence
                        # With a descriptor of its own, which nobody closes under it.
                        arguments = Connection(os.dup(daemon_connection.fileno())), send, unread
                        threading.Thread(target=_feed, args=arguments, daemon=True).start()
                    elif kind in ERRORS:
                        raise ERRORS[kind](data.decode())
                    elif kind == EXIT and unread:
                        raise unread[0]
                    elif kind != PROGRESS:
                        yield kind, data
                        if kind == EXIT:
                            return
            except (EOFError, ConnectionError):
                raise NoAnswerError(f"The connection to {self.name} was lost.") from None
            finally:
                with (
                    contextlib.suppress(OSError),
                    socket.socket(fileno=os.dup(daemon_connection.fileno())) as end,
                ):
                    end.shutdown(socket.SHUT_RDWR)
        raise NoAnswerError(f"{self.name} did not answer in {patience:g} s.")


def _feed(daemon_connection: Connection, send: Iterable[bytes], unread: list[OSError]) -> None:
    with daemon_connection, contextlib.suppress(ConnectionError):
        try:
            for chunk in send:
                daemon_connection.send_bytes(DATA + chunk)
        except OSError as error:
            unread += [] if isinstance(error, ConnectionError) else [error]
        daemon_connection.send_bytes(END)
