"""Tells the runner's own frames from those of the user's code and its libraries."""

import re

_OWN_FILE = re.compile(r"/jupyter_preempt/(runner|formats)/")


def is_runner_code(filename: str) -> bool:
    """Whether a code object's `co_filename` names a file of the runner."""
    return _OWN_FILE.search(filename) is not None
