"""Saves the logging handlers that write to files, and the loggers that they are attached to."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from . import files, written_files
from .open_files import FileAdapter, adapts, path_of, portable
from .packing import UNPACKING, Packer, why_unsaveable
from .reducers import Missing
from .registry import UnsaveableError, content_of, reduces, stored, type_name
from .unpacking import Purpose, Unpacking


class Attached:
    """Stands for the loggers' file handlers in a pack. Unpickling it attaches them."""

    def __init__(self, is_lenient: bool = False) -> None:
        self.is_lenient = is_lenient  # One that cannot be saved gives a warning, and no error.


def file_of(handler: Any) -> str:
    """The absolute path of the file in which a handler's records end up, or ""."""
    if isinstance(handler, logging.FileHandler):
        return "" if handler.baseFilename == os.devnull else handler.baseFilename
    if isinstance(target := getattr(handler, "target", None), logging.Handler):
        return file_of(target)
    stream = getattr(handler, "stream", None)
    path = path_of(stream)
    return path if os.path.isfile(path) and not _is_standard(stream) else ""


def _is_standard(stream: Any) -> bool:
    """Whether this is a standard stream, or a copy of its descriptor, such as a kernel logs to."""
    standard = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    if isinstance(descriptor := getattr(stream, "name", None), int):
        for one in filter(None, standard):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                if os.path.sameopenfile(descriptor, one.fileno()):
                    return True
    return stream in standard


def _loggers() -> Iterator[tuple[str, logging.Logger]]:
    for name, logger in {"": logging.root, **logging.root.manager.loggerDict}.items():
        if isinstance(logger, logging.Logger):
            yield name, logger


def _own_handlers(name: str, logger: logging.Logger) -> list[logging.Handler]:
    """Without those that a library gives its own logger for a file of its own."""
    is_a_librarys = name.partition(".")[0] in {*sys.modules, "IPKernelApp"} - {"__main__"}
    return [
        handler
        for handler in logger.handlers
        if (path := file_of(handler))
        and not (is_a_librarys and (_is_hidden(path) or not written_files.is_of_concern(path)))
    ]


def _is_hidden(path: str) -> bool:
    return any(part.startswith(".") for part in portable(path).split(os.sep))


@reduces(Attached)
def _attached(packer: Packer, attached: Attached) -> Any:
    found: dict[str, list[Any]] = {}
    left_out = []
    for name, logger in _loggers():
        for handler in _own_handlers(name, logger):
            if reason := why_unsaveable(handler, packer.packing):
                left_out.append(f"the log handler for {portable(file_of(handler))} {reason}")
            else:
                found.setdefault(name, []).append(handler)
    if left_out and not attached.is_lenient:
        raise UnsaveableError(left_out[0])
    return _attach, (UNPACKING, found, left_out)


@stored("logging.attached")
def _attach(unpacking: Unpacking, found: dict[str, list[Any]], left_out: list[str]) -> None:
    if unpacking.purpose is Purpose.PULL:
        return
    for text in left_out:
        unpacking.warn(f"The job leaves a log out, because {text}. Add that handler in the cell.")
    for name, logger in _loggers():
        for old in _own_handlers(name, logger):
            logger.removeHandler(old)
    for name, handlers in found.items():
        for handler in handlers:
            logging.getLogger(name).addHandler(handler)


@adapts(logging.FileHandler, pickles=False)
class _Handler(FileAdapter):
    is_plain = True

    def is_open(self, handler: Any) -> bool:
        return hasattr(handler, "stream")  # One that has no stream opens it when it is needed.

    def writes(self, handler: Any) -> bool:
        return True

    def inner(self, handler: Any) -> Any:
        return handler.stream

    def path(self, handler: Any) -> str:
        return os.path.realpath(path) if (path := file_of(handler)) else ""

    def is_at_rest(self, handler: Any) -> bool:
        return any(handler in logger.handlers for _, logger in _loggers())

    def state(self, packer: Packer, handler: Any) -> Any:
        return _state(handler)

    def restore(self, handler: Any, state: Any) -> None:
        _restore(handler, state)

    def finish(self, handler: Any) -> None:
        handler.flush()


@reduces(logging.Handler)
def _handler(packer: Packer, handler: logging.Handler) -> Any:
    if not (path := file_of(handler)):
        return None
    if isinstance(handler, logging.FileHandler):
        packer.note("open file", handler)
    arguments = UNPACKING, type(handler), type_name(handler), (hex(id(handler)), portable(path))
    return _blank, arguments, _state(handler), None, None, _restore


@content_of(logging.FileHandler)
def _content(handler: logging.FileHandler) -> Any:
    return (handler.level,)


def _state(handler: Any) -> dict[str, Any]:
    state = {name: value for name, value in vars(handler).items() if name != "lock"}
    if isinstance(handler, logging.FileHandler):
        state.pop("_builtin_open", None)
        state["baseFilename"] = portable(handler.baseFilename)
        if handler.stream and files.is_plain(handler.stream) and "b" not in handler.mode:
            handler.flush()
            state["stream"] = files.text_options(handler.stream)
    return state


@stored("logging.blank")
def _blank(unpacking: Unpacking, kind: Any, name: str, identity: tuple[Any, str]) -> Any:
    """A logger's handler and a variable's may come in two packs, and are still one object."""
    if unpacking.purpose is Purpose.PULL:
        return Missing(name)
    made = unpacking.revived.setdefault("handlers", weakref.WeakValueDictionary())
    if (handler := made.get(identity)) is None:
        handler = made[identity] = kind.__new__(kind)
        logging.Handler.__init__(handler)
    return handler


@stored("logging.restore")
def _restore(handler: Any, state: dict[str, Any]) -> None:
    if isinstance(handler, Missing):
        return
    vars(handler).update(state)
    if not isinstance(handler, logging.FileHandler):
        return
    path = os.path.abspath(handler.baseFilename)
    # Python 3.10 added these, and the handler may come from an older one.
    vars(handler).update(baseFilename=path, _builtin_open=open, _closed=state.get("_closed", False))
    if isinstance(options := state["stream"], dict):
        with contextlib.suppress(OSError):  # A kernel's log may be in a folder that was not sent.
            os.makedirs(os.path.dirname(path), exist_ok=True)
        # Not in the handler's own mode, which may be "w".
        vars(handler)["stream"] = open(path, "a", **options)  # noqa: SIM115
        if hasattr(handler, "_statstream"):  # A WatchedFileHandler, which knows the old inode.
            handler._statstream()
