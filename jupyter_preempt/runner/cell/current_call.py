"""Tells, from another thread, which call out of the user's code the job is in."""

from __future__ import annotations

import re
import sys
import threading
from types import FrameType

from ..rewrite.sources import SOURCES
from ..system.own_code import is_runner_code

# The files of such a call are its result, and are of no use until it has ended.
_ONLY_WRITES = re.compile(
    r"save|dump|export|write|copy|to_\w+|extract|download|push", re.IGNORECASE
)


def under_way() -> tuple[tuple[int, int], ...] | None:
    """A key for the library call that the main thread is in, equal until that call ends, or None."""
    frame: FrameType | None = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = []
    while frame:
        stack.append(frame)
        frame = frame.f_back
    own: list[tuple[int, int]] = []
    for frame in reversed(stack):
        code = frame.f_code
        if frame.f_globals.get("__name__") == "__main__" or code.co_filename in SOURCES.modules:
            own.append((id(frame), frame.f_lasti))
        elif is_runner_code(code.co_filename):
            if code.co_name in ("save", "finish"):
                return None
        elif len(own) > 1:  # The first is the line that has started the runner.
            return None if _ONLY_WRITES.search(code.co_name) else tuple(own)
    return tuple(own) if len(own) > 1 else None
