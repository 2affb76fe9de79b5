"""The master connections to one host. A server allows ten sessions in each, or fewer."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..base import LoginNeededError, NoAnswerError, RefusedError
from . import PodAccess, User, settings
from .master import Master
from .questions import CannotAskError, Questions

_MOST_MASTERS = 16
_FULL_FOR = 1.0
_SPARE_IDLE = 120.0
_AFTER_A_REFUSAL = 300.0
_UNTIL_THE_USER_COMES = 12 * 3600.0


@dataclass
class Lent:
    """A master, and how it is used."""

    master: Master
    sessions: int = 0
    loans: int = 0
    full_until: float = 0.0
    returned: float = field(default_factory=time.monotonic)


class Pool:
    """Lends the master with the fewest sessions, and logs in again when none has room."""

    def __init__(self, host: str, pod: PodAccess | None, path: Path) -> None:
        self._host = host
        self._pod = pod
        self._paths = (path.with_suffix(f".{os.getpid()}-{n}") for n in itertools.count())
        self._all: list[Lent] = []
        self._lock = threading.Lock()
        self._logging_in = threading.Lock()
        self._secrets: dict[str, str] = {}
        self._refusal: tuple[str, float, type[NoAnswerError]] | None = None
        self._no_more_until = 0.0
        self.has_asked = False

    @contextlib.contextmanager
    def lend(self, environment: dict[str, str], user: User | None) -> Iterator[Lent | None]:
        """A master for one session. None if all are full, and no other can be had."""
        lent = self._take()
        # While a further login takes long, a session of the masters that there are may come free.
        if not lent and self._logging_in.acquire(timeout=5 if self._all else -1):
            try:
                lent = self._take() or self._add(environment, user)
            finally:
                self._logging_in.release()
        try:
            yield lent
        finally:
            if lent:
                with self._lock:
                    lent.sessions, lent.returned = lent.sessions - 1, time.monotonic()

    def mark_full(self, lent: Lent) -> None:
        lent.full_until = time.monotonic() + _FULL_FOR
        if lent.loans == 1:  # It gives no session at all, and neither would another.
            self._no_more_until = time.monotonic() + _AFTER_A_REFUSAL

    def close_unused(self) -> None:
        """Forget the masters that have ended, and close idle ones but the first."""
        with self._lock:
            now, living = time.monotonic(), [lent for lent in self._all if lent.master.is_open]
            kept = living[:1]
            kept += [e for e in living[1:] if e.sessions or now - e.returned < _SPARE_IDLE]
            unused, self._all = [lent for lent in self._all if lent not in kept], kept
        for lent in unused:
            lent.master.close()

    def _take(self) -> Lent | None:
        with self._lock:
            now = time.monotonic()
            free = [e for e in self._all if e.master.is_open and e.full_until <= now]
            # Up to five sessions count as none, so that spare masters fall idle and are closed.
            if lent := min(free, key=lambda entry: entry.sessions // 5, default=None):
                lent.sessions, lent.loans = lent.sessions + 1, lent.loans + 1
            return lent

    def _add(self, environment: dict[str, str], user: User | None) -> Lent | None:
        self.close_unused()
        if not self._all:
            master = self._first(environment, user)
        elif len(self._all) >= _MOST_MASTERS or time.monotonic() < self._no_more_until:
            return None
        else:
            try:
                master = self._log_in(environment, None)
            except (NoAnswerError, RefusedError):
                self._no_more_until = time.monotonic() + _AFTER_A_REFUSAL
                return None
        with self._lock:
            self._all.append(lent := Lent(master, sessions=1, loans=1))
        return lent

    def _first(self, environment: dict[str, str], user: User | None) -> Master:
        # Failed logins get an address banned, so they are not repeated at each poll.
        if user is None and self._refusal and time.monotonic() < self._refusal[1]:
            raise self._refusal[2](self._refusal[0])
        try:
            master = self._log_in(environment, user)
        except (CannotAskError, RefusedError) as error:
            wait = _UNTIL_THE_USER_COMES if isinstance(error, CannotAskError) else _AFTER_A_REFUSAL
            wait = 2 if self._pod and self._pod.rented else wait  # Its key may be on its way.
            is_final = self._pod and isinstance(error, RefusedError)  # No answer would mend it.
            kind = NoAnswerError if is_final else LoginNeededError
            self._refusal = str(error), time.monotonic() + wait, kind
            raise
        self._refusal = None
        return master

    def _log_in(self, environment: dict[str, str], user: User | None) -> Master:
        host = settings.look_up(self._host, self._pod, environment)
        questions = Questions(host, user, self._secrets)
        master = Master(host, next(self._paths), environment, questions)
        self.has_asked |= questions.has_asked or questions.needs_the_user
        self._no_more_until = float("inf") if questions.needs_the_user else 0.0
        return master
