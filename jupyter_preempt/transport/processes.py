"""Starts a process on this machine, and exchanges bytes with it."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable
from typing import IO

from .base import ERR, EXIT, OUT, Frames, NoAnswerError, RefusedError, Transport


def _feed(descriptor: int, chunks: Iterable[bytes]) -> None:
    with contextlib.suppress(OSError), open(descriptor, "wb") as pipe:
        for chunk in chunks:
            pipe.write(chunk)
            pipe.flush()


def _begin_input(
    stdin: IO[bytes], chunks: Iterable[bytes], selector: selectors.BaseSelector, may_wait: bool
) -> None:
    if may_wait:  # As for a user's keys.
        threading.Thread(target=_feed, args=(os.dup(stdin.fileno()), chunks), daemon=True).start()
        stdin.close()
    else:
        os.set_blocking(stdin.fileno(), False)
        selector.register(stdin, selectors.EVENT_WRITE)


def exchange(
    command: list[str],
    environment: dict[str, str],
    send: Iterable[bytes],
    silence: float | None,
    opening: float | None = None,
    moved: Callable[[], None] = lambda: None,
) -> Frames:
    """Run a program, feed it `send`, and yield its output and then its status.

    With `opening`, it has so many seconds for its first output, and nothing is taken from `send`
    before that. `moved` is called whenever it has taken input or given output.
    """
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
    chunks, unsent, stdin = filter(None, send), memoryview(b""), child.stdin
    with child, selectors.DefaultSelector() as selector:
        if not opening:
            _begin_input(stdin, chunks, selector, may_wait=silence is None)
        selector.register(child.stdout, selectors.EVENT_READ, OUT)
        selector.register(child.stderr, selectors.EVENT_READ, ERR)
        try:
            while selector.get_map():
                if not (ready := selector.select(opening or silence)):
                    raise NoAnswerError(f"There was no answer in {opening or silence:g} s.")
                for key, _ in ready:
                    if key.data and (data := os.read(key.fd, 1 << 20)):
                        if opening and key.data == OUT:
                            opening = None
                            _begin_input(stdin, chunks, selector, may_wait=silence is None)
                        moved()
                        yield key.data, data
                        continue
                    if not key.data and (unsent := unsent or memoryview(next(chunks, b""))):
                        with contextlib.suppress(BrokenPipeError):
                            unsent = unsent[os.write(key.fd, unsent) :]
                            moved()
                            continue
                    selector.unregister(key.fileobj)
                    if not key.data:
                        stdin.close()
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
        return exchange(["/bin/bash", "--norc", "-c", script], self._environment, send, silence)
