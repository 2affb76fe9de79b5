"""Runs checks in a forked copy of this process, which can change nothing outside itself."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ..tracing import syscalls

IS_POSSIBLE = sys.platform == "linux" and syscalls.ARCHITECTURE is not None
_SECONDS_EACH = 5
_MOST_DEATHS = 8
_TOKENIZERS = "TOKENIZERS_PARALLELISM"  # Unless it is set, that library prints a notice at a fork.


class Trials:
    """Starts the checks at once, on the state that the process has now."""

    def __init__(self, checks: Sequence[Callable[[], Any]]) -> None:
        """Each check returns something that JSON can hold. Raises `OSError` if none can be run."""
        self._reader, writer = os.pipe()
        was_set = _TOKENIZERS in os.environ
        os.environ.setdefault(_TOKENIZERS, "false")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python and JAX warn of a fork beside threads.
                self._pid = os.fork()
            if not self._pid:
                _supervise(checks, writer)
        finally:
            os.close(writer)
            if not was_set:
                del os.environ[_TOKENIZERS]

    def results(self) -> dict[int, Any]:
        """Wait for each check's result, by its index.

        A check has none if it has tried to change something, has crashed, or has taken too long.
        """
        with open(self._reader, "rb") as pipe:
            lines = [line for line in pipe if line.endswith(b"\n")]
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._pid, 0)
        return dict(map(json.loads, lines))


def _supervise(checks: Sequence[Callable[[], Any]], writer: int) -> NoReturn:
    """Run the checks in a further child, and after its death, the rest of them in another."""
    try:
        _isolate(writer)
        following = 0
        for _ in range(_MOST_DEATHS):
            reader, begun = os.pipe()
            if not (pid := os.fork()):
                _run(checks, following, writer, begun)
            os.close(begun)
            with open(reader, "rb") as pipe:
                following += len(pipe.read())
            os.waitpid(pid, 0)
            if following == len(checks):
                break
    finally:
        os._exit(0)


def _isolate(kept: int) -> None:
    """Let go of the parent's files: even a read would move their positions."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (kept, nothing):
            os.dup2(nothing, descriptor)
    sys.dont_write_bytecode = True
    sys.stdout = sys.stderr = open(nothing, "w")  # noqa: SIM115
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its pool of threads has not come along.


def _run(checks: Sequence[Callable[[], Any]], first: int, writer: int, begun: int) -> None:
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGSYS, libc._exit)
    syscalls.forbid_changes()
    for index in range(first, len(checks)):
        os.write(begun, b".")
        signal.alarm(_SECONDS_EACH)
        os.write(writer, json.dumps([index, checks[index]()]).encode() + b"\n")
    os._exit(0)
