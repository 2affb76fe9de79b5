"""How a job's process speaks to its file tracer: by opening a path that does not exist.

The tracer sees the call, acts before it returns, and answers through its error number.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

from ...formats.run_variables import TRACER

PREFIX = "/proc/jupyter-preempt/"
DONE = errno.EALREADY
PING, LOOK_AWAY, LOOK_AGAIN = "ping", "look-away", "look-again"
BEGIN = (
    "begin"  # The job's own code is about to run. With 1, what it writes elsewhere is journalled.
)
HIDE = "hide"  # With 1, hide the folders in the attempt's list. With 0, stop hiding them.
MARK = "mark"  # Begin the journal's segment of that number.


def ask(request: str, number: int = 0) -> bool:
    """Make a request. False if this process has no tracer."""
    if TRACER not in os.environ and request != PING:
        return False
    try:
        os.open(f"{PREFIX}{request}/{number}", os.O_RDONLY)
    except OSError as error:
        return error.errno == DONE
    return False


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Inside this block the calling thread sees files as they are, and nothing is redirected."""
    ask(LOOK_AWAY)
    try:
        yield
    finally:
        ask(LOOK_AGAIN)
