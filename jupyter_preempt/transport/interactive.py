"""A program that is talked with while it runs, over any transport, perhaps on a terminal."""

from __future__ import annotations

import contextlib
import queue
import shlex
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

from .base import Frames, Transport, after_setup

_KEYS, _SIZE = b"k", b"s"
# Gives the program a terminal. Its input comes in frames, so that a new size can come among the keys.
_TERMINAL = """import fcntl, os, pty, signal, struct, sys, termios, threading
def frame():
    head = sys.stdin.buffer.read(5)
    return head[:1], sys.stdin.buffer.read(struct.unpack("!I", head[1:])[0]) if head[4:] else b""
def resize(terminal, size):
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *struct.unpack("!2H", size), 0, 0))
size = frame()[1]
pid, terminal = pty.fork()
if not pid:
    resize(0, size)
    os.execvp(sys.argv[1], sys.argv[1:])
def inward():
    while (given := frame())[0]:
        kind, data = given
        if kind == b"s": resize(terminal, data)
        while kind == b"k" and data: data = data[os.write(terminal, data):]
    os.kill(pid, signal.SIGHUP)
threading.Thread(target=inward, daemon=True).start()
try:
    while data := os.read(terminal, 1 << 16): sys.stdout.buffer.write(data); sys.stdout.buffer.flush()
except OSError: pass
code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
os._exit(code if code >= 0 else 128 - code)
"""


def _frame(kind: bytes, data: bytes) -> bytes:
    return kind + struct.pack("!I", len(data)) + data


class InteractiveProcess:
    @classmethod
    def starter(
        cls, transport: Transport, python: str, setup: Sequence[str], prefix: Sequence[str] = ()
    ) -> Callable[[list[str], bool], InteractiveProcess]:
        """`prefix` is a program that runs the rest of its words elsewhere."""

        def start(words: list[str], terminal: bool) -> InteractiveProcess:
            words = [python, "-I", "-S", "-c", _TERMINAL, *words] if terminal else words
            if setup:
                words = ["bash", "-lc", f"{after_setup(setup)}exec {shlex.join(words)}"]
            return cls(transport, f"exec {shlex.join([*prefix, *words])}", terminal)

        return start

    def __init__(self, transport: Transport, script: str, terminal: bool) -> None:
        self._transport = transport
        self._script = script
        self._terminal = terminal
        self._waiting: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._size = struct.pack("!2H", 24, 80)

    def resize(self, columns: int, lines: int) -> None:
        self._size = struct.pack("!2H", lines, columns)
        self._waiting.put(_frame(_SIZE, self._size))

    def frames(self, send: Iterable[bytes], silence: float | None) -> Frames:
        return self._transport.converse(
            self._script, self._framed(send) if self._terminal else send
        )

    def _framed(self, send: Iterable[bytes]) -> Iterator[bytes]:
        def read() -> None:
            with contextlib.suppress(OSError):
                for keys in send:
                    self._waiting.put(_frame(_KEYS, keys))
            self._waiting.put(b"")

        threading.Thread(target=read, daemon=True).start()
        yield _frame(_SIZE, self._size)
        yield from iter(self._waiting.get, b"")
