"""One kept SSH connection for each host, held by a process of its own.

Kernels, terminals and the supervisor all run their commands through it, so a one-time code is asked
for once. They talk to it in messages of one byte, which gives the kind, and a payload.
"""

from typing import NamedTuple

from ..base import LoginNeededError, NoAnswerError, RefusedError

REQUEST, DATA, END, ANSWER = b"r", b"d", b"z", b"a"  # To the daemon.
ASK, STARTED, PROGRESS = b"?", b"s", b"p"  # From it, beside a transport's frames.
ERRORS = {b"l": LoginNeededError, b"n": NoAnswerError, b"!": RefusedError}


class PodAccess(NamedTuple):
    """How to reach a machine that nobody has logged in to. Its key is pinned at the first contact."""

    pins: str  # A known-hosts file.
    rented: bool  # Its address may have been another's, so no other file counts.
    identity: str | None = None
