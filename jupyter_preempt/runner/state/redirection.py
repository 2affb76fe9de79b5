"""Tells the job's own `sys.stdout` or `sys.stderr`, which is saved, from that of the process."""

from __future__ import annotations

import io
import sys
from typing import Any


def is_own(stream: Any, work: str | None) -> bool:
    """Whether it is a file that the job has opened, a `StringIO`, or of a class of the user's."""
    if not work:  # A kernel's streams never travel.
        return False
    if type(stream) is io.TextIOWrapper:
        return not (stream.closed or _is_standard(stream))
    module = type(stream).__module__
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_the_users = module == "__main__" or (file.startswith(work) and "-packages" not in file)
    return is_the_users or type(stream) is io.StringIO


def _is_standard(stream: io.TextIOWrapper) -> bool:
    try:
        return stream.fileno() <= 2
    except (OSError, ValueError):
        return True


def own_streams(work: str | None) -> dict[str, Any]:
    """The job's own streams, by their names in `sys`."""
    streams = {name: getattr(sys, name) for name in ("stdout", "stderr")}
    return {name: stream for name, stream in streams.items() if is_own(stream, work)}
