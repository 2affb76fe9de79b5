"""Keeps a rebuild from adding to the kernel's records a second time.

Files and lists come from the kernel with all that its statements have added. A statement that runs
again would add its part again, also unseen, as through a hook or a logger.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any


def _no_line(record: logging.LogRecord) -> bool:
    return False


def _log_files() -> list[logging.Handler]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = (handler for logger in loggers for handler in getattr(logger, "handlers", ()))
    return [handler for handler in handlers if isinstance(handler, logging.FileHandler)]


def _open_figures() -> set[int]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return set(pyplot.get_fignums()) if pyplot else set()


class Records:
    """The files that the statements may append to, and the lists that have come from the kernel."""

    def __init__(self) -> None:
        self.files: list[str] = []
        self.lists: list[list[Any]] = []

    @contextlib.contextmanager
    def unchanged(self, but_for: Iterable[str]) -> Iterator[None]:
        """Cut off what the block adds to them. It logs to no file, and leaves no figure open."""
        files = set(self.files).difference(map(os.path.abspath, but_for))
        sizes = {path: os.path.getsize(path) for path in files if os.path.isfile(path)}
        lengths, handlers = list(map(len, self.lists)), _log_files()
        figures = _open_figures()
        for handler in handlers:
            handler.addFilter(_no_line)
        try:
            yield
        finally:
            for handler in handlers:
                handler.removeFilter(_no_line)
            for path, size in sizes.items():
                if os.path.isfile(path) and os.path.getsize(path) > size:
                    os.truncate(path, size)
            for number in _open_figures() - figures:
                sys.modules["matplotlib.pyplot"].close(number)
            for items, length in zip(self.lists, lengths):
                del items[length:]
