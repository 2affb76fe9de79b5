"""Transports that start a process on this machine."""

from __future__ import annotations

import contextlib
import os
import selectors
import shlex
import signal
import subprocess
import threading
from collections.abc import Iterable

from ..formats.run_settings import AUTO
from .base import ERR, EXIT, OUT, Frames, NoAnswerError, OverSsh, RefusedError, Transport


def _feed(descriptor: int, chunks: Iterable[bytes]) -> None:
    with contextlib.suppress(OSError), open(descriptor, "wb") as pipe:
        for chunk in chunks:
            pipe.write(chunk)
            pipe.flush()


def _exchange(
    command: list[str], environment: dict[str, str], send: Iterable[bytes], silence: float | None
) -> Frames:
    try:
        child = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise RefusedError(f"`{command[0]}` is not on the PATH. Install it.") from None
    assert child.stdin and child.stdout and child.stderr
    chunks, unsent = filter(None, send), memoryview(b"")
    with child, selectors.DefaultSelector() as selector:
        if silence is None:  # Then `send` may wait too, as for a user's keys.
            feeding = os.dup(child.stdin.fileno()), chunks
            threading.Thread(target=_feed, args=feeding, daemon=True).start()
            child.stdin.close()
        else:
            os.set_blocking(child.stdin.fileno(), False)
            selector.register(child.stdin, selectors.EVENT_WRITE)
        selector.register(child.stdout, selectors.EVENT_READ, OUT)
        selector.register(child.stderr, selectors.EVENT_READ, ERR)
        try:
            while selector.get_map():
                if not (ready := selector.select(silence)):
                    raise NoAnswerError(f"There was no answer in {silence:g} s.")
                for key, _ in ready:
                    if key.data and (data := os.read(key.fd, 1 << 20)):
                        yield key.data, data
                        continue
                    if not key.data and (unsent := unsent or memoryview(next(chunks, b""))):
                        with contextlib.suppress(BrokenPipeError):
                            unsent = unsent[os.write(key.fd, unsent) :]
                            continue
                    selector.unregister(key.fileobj)
                    if not key.data:
                        child.stdin.close()
            yield EXIT, b"%d" % child.wait()
        finally:
            if child.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)


class LocalTransport(Transport):
    """Runs scripts on this machine."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment

    def _frames(self, script: str, send: Iterable[bytes], silence: float | None) -> Frames:
        return _exchange(["/bin/bash", "--norc", "-c", script], self._environment, send, silence)


class ControlSocket(OverSsh):
    """Uses a connection that the user has opened with OpenSSH, and never opens another."""

    def __init__(self, host: str, path: str, environment: dict[str, str]) -> None:
        self.name = host
        self._options = [] if path == AUTO else ["-S", path]
        self._environment = environment

    def _execute(self, command: str, send: Iterable[bytes], silence: float | None) -> Frames:
        settings = ("BatchMode=yes", "ControlMaster=no", "ProxyCommand=false", "RemoteCommand=none")
        words = [
            "ssh",
            "-T",
            *self._options,
            *(f"-o{s}" for s in settings),
            "--",
            self.name,
            command,
        ]
        with contextlib.closing(_exchange(words, self._environment, send, silence)) as frames:
            for kind, data in frames:
                if (kind, data) == (EXIT, b"255"):
                    raise NoAnswerError(
                        f"There is no open control socket for {self.name}. Open one in a terminal: "
                        f"{shlex.join(['ssh', '-MNf', *self._options, self.name])}"
                    )
                yield kind, data
