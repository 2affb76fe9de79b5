"""Borrows a master from a host's connection daemon, and puts its questions to the user."""

from __future__ import annotations

import contextlib
import getpass
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Client, Connection
from pathlib import Path

from ..base import NoAnswerError
from ..detached import start_module
from . import ANSWER, ASK, ERRORS, FULL, LENT, MOVED, NOTE, REQUEST, PodAccess
from .sessions import CrowdedError, Loan, Sessions, in_master, private_path

_CONNECTING = 180.0  # Another process may be asking the user for a code.


def socket_path(host: str, anchor: Path, pod: PodAccess | None) -> Path:
    """Where a host's daemon listens."""
    return private_path(host, str(anchor), pod)


def _can_ask() -> bool:
    if threading.current_thread() is not threading.main_thread():
        return False
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if kernel := getattr(shell, "kernel", None):
        return bool(getattr(kernel, "_allow_stdin", False))
    return sys.stdin is not None and sys.stdin.isatty()


def _printable(text: str) -> str:
    return "".join(letter for letter in text if letter.isprintable() or letter == "\n")


def _ask(question: str, echo: bool) -> str:
    # ipykernel puts its own in the place of both, which ask in the notebook.
    return input(_printable(question)) if echo else getpass.getpass(_printable(question))


class _Reporter:
    """Tells the daemon how a session fares, from which it knows a slow link from a dead one."""

    def __init__(self, daemon: Connection) -> None:
        self._daemon = daemon
        self._next = 0.0

    def moved(self) -> None:
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + 1
            with contextlib.suppress(OSError):
                self._daemon.send_bytes(MOVED)

    def refused(self) -> bool:
        with contextlib.suppress(OSError, EOFError):
            self._daemon.send_bytes(FULL)
            self._daemon.recv_bytes()  # It hangs up when it has taken note.
        return True


class DaemonTransport(Sessions):
    """Runs scripts over the SSH connections that a daemon keeps, and starts that if needed."""

    def __init__(
        self, host: str, environment: dict[str, str], anchor: Path, pod: PodAccess | None
    ) -> None:
        super().__init__(host, environment, str(anchor), pod)
        self._pod = pod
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

    def _request(self) -> bytes:
        can_ask = _can_ask()
        environment = {**os.environ, **({} if can_ask else self._environment)}
        if os.path.exists(agent := os.environ.get("SSH_AUTH_SOCK", "")):
            environment["SSH_AUTH_SOCK"] = agent
        return REQUEST + json.dumps({"environment": environment, "can_ask": can_ask}).encode()

    def _await_master(self, daemon: Connection) -> str:
        try:
            daemon.send_bytes(self._request())
            while daemon.poll(_CONNECTING):
                message = daemon.recv_bytes()
                kind, text = message[:1], message[1:].decode(errors="replace")
                if kind == ASK:
                    daemon.send_bytes(ANSWER + os.fsencode(_ask(**json.loads(text))))
                elif kind == NOTE:
                    print(_printable(text).strip(), file=sys.stderr)
                elif kind == LENT:
                    return text
                else:
                    raise ERRORS[kind](_printable(text))
        except (EOFError, ConnectionError):
            raise self._has_no_master() from None
        raise NoAnswerError(f"{self.name} did not answer in {_CONNECTING:g} s.")

    @contextlib.contextmanager
    def _borrow(self) -> Iterator[Loan]:
        with self._connect() as daemon:
            if not (path := self._await_master(daemon)):
                raise CrowdedError
            reporter = _Reporter(daemon)
            yield Loan([*in_master(path), "--", "host"], reporter.moved, reporter.refused)

    def _has_no_master(self) -> NoAnswerError:
        return NoAnswerError(f"The connection to {self.name} was lost.")
