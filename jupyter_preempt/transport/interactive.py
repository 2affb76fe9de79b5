"""A program that takes input while it runs, over any transport, perhaps on a terminal."""

from __future__ import annotations

import contextlib
import queue
import shlex
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..runner.remote.programs import source_of
from ..runner.remote.terminal import KEYS, SIZE, frame
from .base import Frames, Transport, after_setup


class InteractiveProcess:
    """A remote program for `shell` and `forward`."""

    @classmethod
    def starter(
        cls, transport: Transport, python: str, setup: Sequence[str], prefix: Sequence[str] = ()
    ) -> Callable[[list[str], bool], InteractiveProcess]:
        """A function that starts such programs, each under the command `prefix`, such as `srun`."""

        def start(words: list[str], terminal: bool) -> InteractiveProcess:
            if terminal:
                words = [python, "-I", "-S", "-c", source_of("runner.remote.terminal"), *words]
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
        self._waiting.put(frame(SIZE, self._size))

    def frames(self, send: Iterable[bytes], silence: float | None) -> Frames:
        return self._transport.converse(
            self._script, self._framed(send) if self._terminal else send
        )

    def _framed(self, send: Iterable[bytes]) -> Iterator[bytes]:
        def read() -> None:
            with contextlib.suppress(OSError):
                for keys in send:
                    self._waiting.put(frame(KEYS, keys))
            self._waiting.put(b"")

        threading.Thread(target=read, daemon=True).start()
        yield frame(SIZE, self._size)
        yield from iter(self._waiting.get, b"")
