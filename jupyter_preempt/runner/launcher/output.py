"""An attempt's log, with the secrets taken out."""

from __future__ import annotations

import contextlib
import os
import select
import time
from pathlib import Path

from ...formats.secrets import Secrets


def times_of(log: Path) -> Path:
    """A line for each second with output: the offset in the log at which it began, and the time."""
    return log.with_suffix(".times")


class Output:
    """Copies a process's output to its log, and notes when each part came."""

    def __init__(self, log: Path, secrets: Secrets, echo: bool) -> None:
        self._descriptors = [os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)]
        if echo:
            self._descriptors.append(1)  # Standard output.
        self._times = os.open(times_of(log), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._second = 0
        self._secrets = secrets
        self._held = b""  # It may be the start of a secret.

    def pump(self, pipe: int) -> bool:
        """Copy what the pipe has. False at its end."""
        data = os.read(pipe, 1 << 16)
        text = self._secrets.hide_bytes(self._held + data)
        cut = len(text) - self._secrets.unfinished(text)
        self._held = text[cut:]
        self._write(text[:cut])
        return bool(data)

    def drain(self, pipes: list[int]) -> None:
        deadline = time.monotonic() + 1
        while (
            select.select(pipes, [], [], 0)[0]
            and time.monotonic() < deadline
            and self.pump(pipes[0])
        ):
            pass
        self._write(self._held)

    def say(self, message: str) -> None:
        self._write(self._secrets.hide(f"[preempt] {message}\n").encode(errors="replace"))

    def _write(self, data: bytes) -> None:
        if data and (now := int(time.time())) != self._second:
            self._second = now
            with contextlib.suppress(OSError):
                os.write(self._times, b"%d %d\n" % (os.fstat(self._descriptors[0]).st_size, now))
        for descriptor in self._descriptors:
            with contextlib.suppress(OSError):  # A full disk loses output; the job goes on.
                os.write(descriptor, data)
