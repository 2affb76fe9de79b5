"""Runs a command as a session of a master connection, ours or the user's."""

from __future__ import annotations

import abc
import contextlib
import hashlib
import os
import random
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from ...formats.run_settings import AUTO
from ..base import ERR, EXIT, Frames, NoAnswerError, OverSsh, RefusedError
from ..processes import exchange
from .settings import words_for

_NO_SESSION = "jupyter-preempt-has-no-session"
_WAIT_FOR_A_TURN = 600.0
_OPENING = 120.0  # The request may be queued behind other sessions' bytes, on a slow link.
_CROWDED_FOR = 10.0
# When it gets no session, `ssh` tries a connection of its own. This proxy only says that it has.
_ONLY_A_SESSION = (
    f"-oProxyCommand=/bin/sh -c 'echo {_NO_SESSION} >&2; exit'",
    *("-oControlMaster=no", "-oControlPersist=no"),
    *("-oBatchMode=yes", "-oRemoteCommand=none", "-oLogLevel=ERROR", "-T"),
)


def private_path(*key: object) -> Path:
    """A path for the sockets and marks that belong to this key.

    It is not in the home folder: that may be on NFS, and a socket's path must be short.
    """
    folder = Path(f"/tmp/jupyter-preempt-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise RefusedError(f"{folder} is not private to you. Remove it, or have it removed.")
    return folder / hashlib.sha256(os.fsencode(repr(key))).hexdigest()[:20]


def in_master(path: str) -> list[str]:
    """The options for a session of a master of ours. That has applied the user's config already."""
    return ["-F", "/dev/null", "-S", path, *_ONLY_A_SESSION]


class Loan(NamedTuple):
    """The use of a master connection, for one session."""

    words: list[str]  # Between `ssh` and the command.
    moved: Callable[[], None] = lambda: None  # Bytes have gone, either way.
    # The server has no session left in it. Returns whether another master may have one.
    refused: Callable[[], bool] = lambda: False


class NoSessionError(Exception):
    """The master gave no session, so nothing has been run and no input has been taken."""


class CrowdedError(NoSessionError):
    """The server allows no more sessions, and no other connection can be had."""


class _MasterLostError(NoSessionError):
    """The master has ended, or was never there."""


class Sessions(OverSsh):
    """Runs each script as a session, and waits for its turn if the server has none left."""

    def __init__(self, host: str, environment: dict[str, str], *key: object) -> None:
        self.name = host
        self._environment = environment
        self._key = host, *key

    @abc.abstractmethod
    def _borrow(self) -> AbstractContextManager[Loan]:
        """Raises CrowdedError if every master is known to be full."""

    @abc.abstractmethod
    def _has_no_master(self) -> NoAnswerError:
        """The error for a master that stays away."""

    @property
    def _crowd_mark(self) -> Path:
        return private_path(*self._key).with_suffix(".crowded")

    @property
    def is_crowded(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return 0 <= time.time() - self._crowd_mark.stat().st_mtime < _CROWDED_FOR
        return False

    def _execute(self, command: str, send: Iterable[bytes], silence: float | None) -> Frames:
        deadline, losses = time.monotonic() + _WAIT_FOR_A_TURN, 0
        while time.monotonic() < deadline:
            try:
                with self._borrow() as loan:
                    return (yield from self._session(loan, command, send, silence))
            except CrowdedError:
                self._crowd_mark.touch()
                time.sleep(random.uniform(0.05, 0.3))
            except _MasterLostError:
                if (losses := losses + 1) > 2:
                    raise self._has_no_master() from None
                time.sleep(0.1)
            except NoSessionError:
                continue
        raise NoAnswerError(
            f"{self.name} had no session free for {_WAIT_FOR_A_TURN:g} s. Close some shells and "
            "forwards there, or ask its administrator to raise MaxSessions."
        )

    def _session(
        self, loan: Loan, command: str, send: Iterable[bytes], silence: float | None
    ) -> Frames:
        # The `echo` shows that the session is open. Until then `send` is left whole, for another try.
        frames = exchange(
            ["ssh", *loan.words, f"echo; {command}"],
            {**os.environ, **self._environment, "SHELL": "/bin/sh"},
            send,
            silence,
            opening=_OPENING,
            moved=loan.moved,
        )
        early = b""
        with contextlib.closing(frames):
            for kind, data in frames:
                if kind == ERR:
                    early += data
                    continue
                if kind == EXIT and _NO_SESSION.encode() in early:
                    if b"Session open refused" not in early:
                        raise _MasterLostError
                    raise NoSessionError if loan.refused() else CrowdedError
                yield ERR, early
                yield kind, data
                yield from frames


class ControlSocket(Sessions):
    """Uses a connection that the user has opened with OpenSSH, and never opens another."""

    def __init__(self, host: str, path: str, environment: dict[str, str]) -> None:
        super().__init__(host, environment, path)
        self._options = [] if path == AUTO else ["-S", path]

    @contextlib.contextmanager
    def _borrow(self) -> Iterator[Loan]:
        yield Loan([*self._options, *_ONLY_A_SESSION, *words_for(self.name)])

    def _has_no_master(self) -> NoAnswerError:
        words = [word for word in words_for(self.name) if word != "--"]
        return NoAnswerError(
            f"There is no open control socket for {self.name}. Open one in a terminal: "
            f"{shlex.join(['ssh', '-MNf', *self._options, *words])}"
        )
