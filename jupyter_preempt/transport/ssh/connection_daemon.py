"""The process that keeps one host's master connections, and lends them to all our processes."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
import socket
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

from ..base import NoAnswerError, RefusedError
from . import ANSWER, ASK, ERRORS, FULL, LENT, NOTE, PodAccess, User
from .client import socket_path
from .pool import Lent, Pool

_IDLE = 600.0
_IDLE_AFTER_QUESTIONS = 12 * 3600.0
_SLOW_TO_OPEN = 3.0
_PROBE = 7.0
_AGENT = "SSH_AUTH_SOCK"


class ConnectionDaemon:
    """Serves the processes that want a session on one host."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._users_own: dict[str, str] = {}
        self._agent = ""
        self._last_used = time.monotonic()

    @property
    def is_idle(self) -> bool:
        limit = _IDLE_AFTER_QUESTIONS if self._pool.has_asked else _IDLE
        return time.monotonic() - self._last_used > limit

    def serve(self, client: Connection) -> None:
        """Lend a client a master, until it hangs up."""

        def ask(question: str, echo: bool) -> str:
            client.send_bytes(ASK + json.dumps({"question": question, "echo": echo}).encode())
            return os.fsdecode(client.recv_bytes().removeprefix(ANSWER))

        with client, contextlib.suppress(OSError, EOFError):
            request = json.loads(client.recv_bytes()[1:])
            user = User(ask, lambda text: client.send_bytes(NOTE + text.encode(errors="replace")))
            environment = self._environment(request["environment"], request["can_ask"])
            try:
                with self._pool.lend(environment, user if request["can_ask"] else None) as lent:
                    client.send_bytes(LENT + (bytes(lent.master.path) if lent else b""))
                    if lent:
                        self._watch(client, lent)
            except (RefusedError, NoAnswerError) as error:
                kind = next(code for code, known in ERRORS.items() if isinstance(error, known))
                client.send_bytes(kind + str(error).encode(errors="replace"))
            finally:
                self._last_used = time.monotonic()

    def _environment(self, given: dict[str, str], is_the_users: bool) -> dict[str, str]:
        """What to log in with. The supervisor's agent and tickets may be those of a closed terminal."""
        if is_the_users:
            self._users_own = given
        if os.path.exists(given.get(_AGENT, "")):
            self._agent = given[_AGENT]
        return (self._users_own or given) | ({_AGENT: self._agent} if self._agent else {})

    def _watch(self, client: Connection, lent: Lent) -> None:
        master = lent.master
        while not client.poll(_SLOW_TO_OPEN) and master.is_open:
            began = time.monotonic()
            if master.answers(_PROBE):
                break
            if master.moved < began:  # It died in silence, as when a laptop sleeps.
                master.close()
        while client.recv_bytes() != FULL:
            master.moved = time.monotonic()
        self._pool.mark_full(lent)


def main(host: str, anchor: Path, pod: PodAccess | None) -> None:
    path = socket_path(host, anchor, pod)
    daemon = ConnectionDaemon(pool := Pool(host, pod, path))
    anchors = [anchor, *([Path(pod.pins)] if pod and pod.rented else [])]
    with open(path.with_suffix(".lock"), "w") as lock, socket.socket(socket.AF_UNIX) as listener:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        for stale in (path, *path.parent.glob(f"{path.name}.[0-9]*")):
            stale.unlink(missing_ok=True)
        listener.bind(str(path))
        listener.listen(64)
        serving: list[threading.Thread] = []
        while all(map(Path.exists, anchors)) and (serving or not daemon.is_idle):
            serving = [thread for thread in serving if thread.is_alive()]
            pool.close_unused()
            if select.select([listener], [], [], 1)[0]:
                client = Connection(listener.accept()[0].detach())
                serving.append(threading.Thread(target=daemon.serve, args=(client,), daemon=True))
                serving[-1].start()
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    access = json.loads(sys.argv[3])
    main(sys.argv[1], Path(sys.argv[2]), access and PodAccess(*access))
