"""Objects that keep a file open, such as a gzip writer, and what their adapters have in common.

Such an object writes when it is closed or freed. So the ones that a process has made on its way to
a resume must let go of their files before those are put back.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .packing import UNPACKING, Packer
from .registry import (
    COLLECTORS,
    CONTENTS,
    FILE_ADAPTERS,
    FLUSHES,
    REDUCERS,
    load_tables,
    lookup,
    stored,
)
from .unpacking import Purpose, Unpacking

A = TypeVar("A", bound="type[FileAdapter]")


@stored("file.closed")
class ClosedFile(io.IOBase):
    """Is loaded in place of a file that was closed, or that a pull does not open."""

    def __init__(self, name: Any) -> None:
        self.name = name
        self.close()

    def __reduce__(self) -> Any:
        return ClosedFile, (self.name,)


class FileAdapter:
    """How the objects of one type that keeps a file open are saved. It holds no state itself."""

    layer = 1  # An object's is higher than those of the objects that it writes through.
    is_plain = False  # Once it is flushed, its file lacks nothing.
    is_opaque = False  # Its attributes say nothing of its state.

    def is_open(self, value: Any) -> bool:
        """Whether it can still be used."""
        return not value.closed

    def writes(self, value: Any) -> bool:
        """Whether it is open for writing."""
        return bool(value.writable())

    def inner(self, value: Any) -> Any:
        """The file object that it reads or writes through, if any."""
        return None

    def path(self, value: Any) -> str:
        """The absolute path of its file or folder, or "" if that is not on a disk."""
        return path_of(self.inner(value))

    def role(self, value: Any) -> str:
        """What tells it from other objects of its type that have the same file."""
        return ""

    def is_at_rest(self, value: Any) -> bool:
        """Whether its file loses nothing if a resume makes it anew, or does without it."""
        return not self.writes(value)

    def is_in_memory(self, value: Any) -> bool:
        """Whether all its data is in this process."""
        inner = self.inner(value)
        return is_open(inner) and bool(adapter_of(inner).is_in_memory(inner))

    def state(self, packer: Packer, value: Any) -> Any:
        """What `restore` needs, given the file as it is when this returns."""
        raise NotImplementedError

    def blank(self, kind: Any) -> Any:
        """A new object for `restore`."""
        return kind.__new__(kind)

    def restore(self, value: Any, state: Any) -> None:
        """Give a state to an object that is blank, or open, or has let go of its file."""
        raise NotImplementedError

    def reduce_closed(self, value: Any) -> Any:
        """How it is pickled once it is closed. None stands for its own pickling."""
        return ClosedFile, (str(getattr(value, "name", type(value).__name__)),)

    def let_go(self, value: Any) -> Callable[[], object] | None:
        """See that it writes nothing more. May return what to do once its file has been put back."""
        return None

    def finish(self, value: Any) -> None:
        """Make its file complete, because the job has ended."""
        value.close()


def adapts(*kinds: type, pickles: bool = True) -> Callable[[A], A]:
    """Register a `FileAdapter` for these types. If it `pickles` them, it has to be `@stored`."""

    def register(adapter: A) -> A:
        for kind in kinds:
            FILE_ADAPTERS[kind] = adapter()
            if pickles:
                REDUCERS[kind], CONTENTS[kind] = _reduce, _content
        return adapter

    return register


def adapter_of(value: Any) -> Any:
    """The `FileAdapter` of a value, or None."""
    return lookup(FILE_ADAPTERS, type(value))


def is_open(value: Any) -> bool:
    """Whether this is an object with an adapter, and is open."""
    try:
        return bool((adapter := adapter_of(value)) and adapter.is_open(value))
    except (AttributeError, ValueError):  # Its constructor has failed, or it has been detached.
        return False


def path_of(value: Any) -> str:
    """The absolute path of the file that an object has open, or ""."""
    try:
        return str(adapter_of(value).path(value)) if is_open(value) else ""
    except ValueError:  # Another thread has just closed it.
        return ""


def writes(value: Any) -> bool:
    """Whether this is an object with an adapter, and is open for writing."""
    try:
        return is_open(value) and bool(adapter_of(value).writes(value))
    except ValueError:  # Another thread has just closed it.
        return False


def portable(path: str) -> str:
    """A path as it is saved: relative, if it is in the current folder."""
    relative = os.path.relpath(path)
    return path if relative.startswith("..") else relative


def _reduce(packer: Packer, value: Any) -> Any:
    adapter = adapter_of(value)
    if not is_open(value):
        return adapter.reduce_closed(value)
    state = adapter.state(packer, value)
    packer.note("open file", value)
    path = adapter.path(value)
    arguments = UNPACKING, type(adapter), type(value), path and portable(path)
    return _blank, arguments, (type(adapter), state), None, None, _restore


def _content(value: Any) -> Any:
    if not is_open(value):
        return None
    inner = adapter_of(value).inner(value)
    return ("open",) if inner is None or path_of(value) else ("open", inner)


@stored("open.blank")
def _blank(unpacking: Unpacking, adapter: type[FileAdapter], kind: type, path: str) -> Any:
    return ClosedFile(path) if path and unpacking.purpose is Purpose.PULL else adapter().blank(kind)


@stored("open.restore")
def _restore(value: Any, saved: tuple[type[FileAdapter], Any]) -> None:
    adapter, state = saved
    if adapter_of(value):  # Else it is a pull's placeholder.
        adapter().restore(value, state)


def in_this_process(generation: int | None = None) -> list[Any]:
    """The objects that have a file on a disk open, outermost first."""
    load_tables()
    objects = gc.get_objects(generation)
    kinds = {kind for kind in set(map(type, objects)) if lookup(FILE_ADAPTERS, kind)}
    found = [value for value in objects if type(value) in kinds and path_of(value)]
    return sorted(found, key=depth, reverse=True)


def writers(generation: int | None = None) -> list[Any]:
    """Those of `in_this_process` that are open for writing."""
    return list(filter(writes, in_this_process(generation)))


def depth(value: Any) -> int:
    """Orders objects: it is higher than that of any object which this one works through."""
    return adapter_of(value).layer + depth(adapter_of(value).inner(value)) if is_open(value) else 0


@contextlib.contextmanager
def letting_go() -> Iterator[weakref.WeakSet[io.FileIO]]:
    """Wrap the putting back of files, so that no writer from before that spoils one later.

    Gives the plain files that stay open for writing, for `muted`.
    """
    afterwards = []
    held = writers()
    for value in held:
        if is_open(value) and (action := adapter_of(value).let_go(value)):
            afterwards.append(action)
    _flush_c_streams()
    yield weakref.WeakSet(value for value in held if type(value) is io.FileIO)
    for action in afterwards:
        action()


@contextlib.contextmanager
def muted(files: weakref.WeakSet[io.FileIO]) -> Iterator[None]:
    """Wrap the dropping of objects that may write to these files as they go, as a WAV writer does."""
    numbers = {file.fileno(): weakref.ref(file) for file in files if is_open(file)}
    # The process's own output stays, and subprocesses inherit it.
    kept = [(reference, os.dup(number)) for number, reference in numbers.items() if number > 2]
    inherited = {number for number in numbers if os.get_inheritable(number)}
    with io.FileIO(os.devnull, "r+") as nowhere:
        for number in (number for number in numbers if number > 2):
            os.dup2(nowhere.fileno(), number, inheritable=False)
    try:
        yield
        if kept:
            gc.collect()
    finally:
        for reference, descriptor in kept:
            if (file := reference()) and is_open(file):
                os.dup2(descriptor, file.fileno(), inheritable=file.fileno() in inherited)
            os.close(descriptor)


def _finish_writers(variables: dict[str, Any]) -> None:
    """A pull gives no open writer, so nobody could close one that the cell has left open."""
    found = writers()
    unfinished = {path_of(value) for value in found if not adapter_of(value).is_plain}
    for value in found:
        if path_of(value) in unfinished:
            adapter_of(value).finish(value)
    _flush_c_streams()


def _flush_c_streams() -> None:
    with contextlib.suppress(OSError, AttributeError):  # A static build of Python has no `dlopen`.
        ctypes.CDLL(None).fflush(None)


FLUSHES.append(_flush_c_streams)
COLLECTORS.append(_finish_writers)
