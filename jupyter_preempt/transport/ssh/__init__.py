"""Runs commands through OpenSSH, over master connections that a process of ours keeps open.

Kernels, terminals and the supervisor all borrow a master from that daemon, so a one-time code is
asked for once. They talk to it in messages of one byte, which gives the kind, and a payload. A
command's own bytes do not pass through it.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..base import LoginNeededError, NoAnswerError, RefusedError

REQUEST, ANSWER, MOVED, FULL = b"r", b"a", b"m", b"f"  # To the daemon.
ASK, NOTE, LENT = b"?", b"i", b"s"  # From it.
ERRORS = {b"l": LoginNeededError, b"n": NoAnswerError, b"!": RefusedError}


class PodAccess(NamedTuple):
    """How to reach a machine that nobody has logged in to. Its key is pinned at the first contact."""

    pins: str  # A known-hosts file.
    rented: bool  # Its address may have been another's, so no other file counts.
    identity: str | None = None


class User(NamedTuple):
    """Somebody in a notebook or at a terminal, while a login is under way."""

    ask: Callable[[str, bool], str]  # The question, and whether the answer may be shown.
    tell: Callable[[str], None]
