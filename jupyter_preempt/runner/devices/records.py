"""Keeps a rebuild from adding to the kernel's records a second time.

Files and lists come from the kernel with all that its statements have added. A statement that runs
again would add its part again, also unseen, as through a hook or a logger.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from typing import Any


def _no_line(record: logging.LogRecord) -> bool:
    return False


class Records:
    """Notes how long each record is, and cuts it back to that at the end."""

    def __init__(self) -> None:
        self._files: dict[str, int] = {}
        self._lists: list[tuple[list[Any], int]] = []
        self._handlers: list[logging.Handler] = []

    def note_files(self, paths: Iterable[str]) -> None:
        """These files may be appended to."""
        self._files = {os.path.abspath(p): os.path.getsize(p) for p in paths if os.path.isfile(p)}

    def note_variable(self, value: Any) -> None:
        """A variable has come from the kernel, as it is at the submit."""
        if type(value) is list:
            self._lists.append((value, len(value)))

    def pause_log_files(self) -> None:
        """Let no logger write to its file until the end."""
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        handlers = (handler for logger in loggers for handler in getattr(logger, "handlers", ()))
        self._handlers = [one for one in handlers if isinstance(one, logging.FileHandler)]
        for handler in self._handlers:
            handler.addFilter(_no_line)

    def cut_back(self) -> None:
        """Remove what has been added."""
        for handler in self._handlers:
            handler.removeFilter(_no_line)
        for path, length in self._files.items():
            if os.path.isfile(path) and os.path.getsize(path) > length:
                os.truncate(path, length)
        for items, length in self._lists:
            del items[length:]
        self._lists = []
