"""The process that holds one host's connection, and makes it anew when it is lost."""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import paramiko

from ..base import ERR, EXIT, OUT, LoginNeededError, NoAnswerError, RefusedError
from . import ANSWER, ASK, DATA, ERRORS, PROGRESS, STARTED, PodAccess
from .client import socket_path
from .dial import dial
from .signin import Ask, CannotAskError, Credentials

_IDLE = 600.0
_IDLE_AFTER_QUESTIONS = 12 * 3600.0
_OPENING = 8.0
_SENT_PACKET = (32 << 10) - 64
_TROUBLE = (OSError, EOFError, paramiko.SSHException)
_Tell = Callable[[bytes, bytes], None]  # Sends the client a message of some kind.


class ConnectionDaemon:
    """Holds one SSH connection, and runs the commands of all our processes over it."""

    def __init__(self, host: str, pod: PodAccess | None) -> None:
        self._host = host
        self._pod = pod
        self._moved = 0.0  # When bytes last went either way.
        self._credentials = Credentials()
        self._hops: list[paramiko.Transport] = []
        self._lock = threading.Lock()
        self._sessions = threading.Semaphore(8)  # sshd allows ten.
        self._refusal: tuple[str, float, type[NoAnswerError]] | None = None
        self.idle_limit = _IDLE
        self.last_used = time.monotonic()

    def _transport(self, ask: Ask | None, lost: paramiko.Transport | None) -> paramiko.Transport:
        with self._lock:
            if self._hops and self._hops[-1] is not lost and self._hops[-1].is_active():
                return self._hops[-1]
            for hop in reversed(self._hops):
                hop.close()
            self._hops = []
            # Failed logins get an address banned, so they are not repeated at each poll.
            if ask is None and self._refusal and time.monotonic() < self._refusal[1]:
                raise self._refusal[2](self._refusal[0])
            try:
                self._hops = dial(self._host, self._credentials, ask, self._pod)
            except (CannotAskError, RefusedError) as error:
                wait = _IDLE_AFTER_QUESTIONS if isinstance(error, CannotAskError) else 300
                wait = 2 if self._pod and self._pod.rented else wait  # Its key may be on its way.
                is_final = self._pod and isinstance(error, RefusedError)  # No answer would mend it.
                kind = NoAnswerError if is_final else LoginNeededError
                self._refusal = str(error), time.monotonic() + wait, kind
                raise
            self._refusal = None
            return self._hops[-1]

    def _channel(self, ask: Ask | None) -> paramiko.Channel:
        transport = self._transport(ask, lost=None)
        try:
            busy = time.monotonic() - self._moved < 1  # A slow link may be full.
            return transport.open_session(timeout=120 if busy else _OPENING)
        except paramiko.ChannelException:  # The server is there, and busy.
            raise
        except _TROUBLE:  # It died in silence, as when a laptop sleeps. Nothing has been run yet.
            return self._transport(ask, lost=transport).open_session(timeout=_OPENING)

    def serve(self, client: Connection) -> None:
        """Run the one command that a client asks for, and relay its input and output."""
        sending = threading.Lock()

        def tell(kind: bytes, data: bytes) -> None:
            self.last_used = time.monotonic()
            with sending:
                client.send_bytes(kind + data)

        def ask(question: str, echo: bool) -> str:
            self.idle_limit = _IDLE_AFTER_QUESTIONS
            tell(ASK, json.dumps({"question": question, "echo": echo}).encode())
            return client.recv_bytes().removeprefix(ANSWER).decode()

        with client, self._sessions, contextlib.suppress(OSError, EOFError):
            request = json.loads(client.recv_bytes()[1:])
            if request["agent"] and os.path.exists(request["agent"]):
                os.environ["SSH_AUTH_SOCK"] = request["agent"]
            feeder = None
            try:
                with self._channel(ask if request["can_ask"] else None) as channel:
                    channel.exec_command(request["command"])
                    feeder = threading.Thread(
                        target=self._relay_input, args=(client, channel, tell), daemon=True
                    )
                    feeder.start()
                    tell(STARTED, b"")
                    self._relay_output(channel, tell)
            except (RefusedError, NoAnswerError) as error:
                tell(*_message_of(error))
            except _TROUBLE as error:
                why = getattr(error, "strerror", None) or str(error) or "it was closed"
                text = f"Cannot reach {self._host}: {why}. Check that `ssh {self._host}` works."
                tell(*_message_of(NoAnswerError(text)))
            finally:
                if feeder:
                    feeder.join()

    def _relay_input(self, client: Connection, channel: paramiko.Channel, tell: _Tell) -> None:
        with contextlib.suppress(*_TROUBLE):
            while (message := client.recv_bytes()).startswith(DATA):
                with contextlib.suppress(OSError):  # The command has stopped reading.
                    # In packets: `sendall` copies all that is left after each one.
                    for start in range(1, len(message), _SENT_PACKET):
                        channel.sendall(message[start : start + _SENT_PACKET])
                self._moved = time.monotonic()
                tell(PROGRESS, b"")
            channel.shutdown_write()
            client.recv_bytes()  # Until the client goes.
        channel.close()

    def _relay_output(self, channel: paramiko.Channel, tell: _Tell) -> None:
        while True:
            over = channel.eof_received or channel.closed
            if channel.recv_stderr_ready():
                tell(ERR, channel.recv_stderr(1 << 16))
            elif channel.recv_ready():
                tell(OUT, data := channel.recv(1 << 20))
                if len(data) > 8192:
                    self._moved = time.monotonic()
                    # Let packets gather: a turn of this thread for each costs more.
                    time.sleep(0.002 if len(data) < 1 << 19 else 0)
            elif over:
                break
            else:
                select.select([channel], [], [], 1)
        if (status := channel.recv_exit_status()) < 0:
            raise EOFError("it was cut off")
        tell(EXIT, b"%d" % status)


def _message_of(error: Exception) -> tuple[bytes, bytes]:
    kind = next(code for code, known in ERRORS.items() if isinstance(error, known))
    return kind, str(error).encode()


def main(host: str, anchor: Path, pod: PodAccess | None) -> None:
    logging.getLogger("paramiko").addHandler(logging.NullHandler())
    path, daemon = socket_path(host, anchor, pod), ConnectionDaemon(host, pod)
    anchors = [anchor, *([Path(pod.pins)] if pod and pod.rented else [])]
    with open(path.with_suffix(".lock"), "w") as lock, socket.socket(socket.AF_UNIX) as listener:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        listener.listen(64)
        serving: list[threading.Thread] = []
        while all(map(Path.exists, anchors)) and (
            serving or time.monotonic() - daemon.last_used < daemon.idle_limit
        ):
            serving = [thread for thread in serving if thread.is_alive()]
            if select.select([listener], [], [], 1)[0]:
                client = Connection(listener.accept()[0].detach())
                serving.append(threading.Thread(target=daemon.serve, args=(client,), daemon=True))
                serving[-1].start()
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    access = json.loads(sys.argv[3])
    main(sys.argv[1], Path(sys.argv[2]), access and PodAccess(*access))
