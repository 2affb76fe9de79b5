"""Recognises what has a meaning only in one process, or must not leave it: handles and credentials."""

from __future__ import annotations

import ctypes
import enum
import io
import mmap
import os
import re
from collections.abc import Container, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from ...formats.secrets import is_credential
from ..rewrite.sources import SOURCES
from ..system import proc
from .attributes import attributes_of, by_type, items_of
from .registry import FILE_ADAPTERS, lookup

_HANDLE_NAME = re.compile(r"(?:^|_)(fd|fileno|pid|handle|ptr|pointer|port)(?:_|$)", re.I)
_SECRET_NAME = re.compile(r"(^|_)(auth|authkey|authorization|cookies?|passphrase|pwd|pass)$", re.I)
# What a class that lets go of one makes again. None of them has state that a result depends on.
_HANDLES = re.compile(
    r"(concurrent|multiprocessing|subprocess|_?socket|_?ssl|asyncio|selectors|http|requests|httpx"
    r"|urllib3|aiohttp|grpc|botocore|paramiko|zmq|sqlalchemy|tqdm|wandb|mlflow|tensorboardX?)\..*"
    r"|threading\.Thread|_?ctypes\.(CDLL|CFuncPtr)|mmap\.mmap|torch\.cuda\.streams\..*"
    r"|.*\.(SummaryWriter|ProcessGroup|Trainer|Fabric)|.*(Client|Session|Connection|Credentials)"
)
_LOWEST_ADDRESS, _HIGHEST_ADDRESS = 1 << 44, 1 << 48
_MOST_ATOMS = 64  # Of a container's numbers and strings, these are looked at.


class Kind(enum.Enum):
    """Why a value is not simply data."""

    CREDENTIAL = "a credential"
    HANDLE = "a handle"
    FILE = "an open file"
    MAPPED = "data that cannot change, and is mapped from a file again"


def could_be_an_address(value: Any) -> bool:
    """Whether this is a number such as `id()` gives, in this process or in another."""
    return type(value) is int and _LOWEST_ADDRESS < value < _HIGHEST_ADDRESS and value % 8 == 0


def is_named_as_a_handle(name: str, value: Any) -> bool:
    """Whether this is a number with a name such as `pid` or `_fd`."""
    return type(value) is int and bool(_HANDLE_NAME.search(name))


def _is_an_address(value: int, lowest: int) -> bool:
    if not lowest < value < _HIGHEST_ADDRESS or value % 8:
        return False
    page = ctypes.c_void_p(value - value % mmap.PAGESIZE)
    # It fails for memory that is not mapped, and with this flag does nothing else.
    return bool(ctypes.CDLL(None).msync(page, ctypes.c_size_t(1), 1) == 0)


def _is_a_handle(name: str, value: int) -> bool:
    """Whether a number is an address in this process, or is what its name suggests."""
    named = _HANDLE_NAME.search(name)
    if not named:
        return _is_an_address(value, lowest=1 << 32)
    word = named[1].lower()
    if word == "pid":
        return value in proc.family(os.getpid())
    if word == "port":
        return value >= 1024
    is_open = value > 2 and os.path.lexists(f"/dev/fd/{value}")
    return (is_open and word in ("fd", "fileno", "handle")) or _is_an_address(value, mmap.PAGESIZE)


@by_type
def _kind_of_type(kind: type) -> Kind | None:
    names = [f"{base.__module__}.{base.__name__}" for base in kind.__mro__]
    if issubclass(kind, (io.BytesIO, io.StringIO)):
        return None
    if issubclass(kind, io.IOBase) or lookup(FILE_ADAPTERS, kind) or "sqlite3.Connection" in names:
        return Kind.FILE
    if any(name.startswith("pyarrow.") for name in names):
        return Kind.MAPPED
    of_libraries = (name for name in names if not name.startswith("__main__."))
    return Kind.HANDLE if any(map(_HANDLES.fullmatch, of_libraries)) else None


def kind_of(name: str, value: Any) -> Kind | None:
    """What this value of an attribute or entry is by itself, or None for ordinary data."""
    kind = type(value)
    if kind is int:
        return Kind.HANDLE if _is_a_handle(name, value) else None
    if kind in (str, bytes, tuple) and value and _SECRET_NAME.search(name):
        return Kind.CREDENTIAL
    if kind in (str, bytes):
        text = value[:4096].decode("latin-1") if kind is bytes else value[:4096]
        is_a_word = name.lower().endswith("token") and text.isalpha() and len(text) < 16
        return Kind.CREDENTIAL if is_credential(name, text, shortest=2) and not is_a_word else None
    if kind is MethodType:
        return kind_of(name, value.__func__)
    if kind is FunctionType:  # Code that was generated has no source, and suits one Python only.
        code = value.__code__
        return Kind.HANDLE if code.co_filename.startswith("<") and not SOURCES.of(code) else None
    return _kind_of_type(kind)


def within(name: str, root: Any, passed_over: Container[int] = ()) -> Iterator[tuple[str, Any]]:
    """`root` and all that it holds, each with the name of its attribute or its key.

    Code is not entered, and nor are the objects whose ids are `passed_over`.
    """
    waiting, seen = [(name, root)], {id(root)}
    while waiting:
        name, value = waiting.pop()
        yield name, value
        kind = type(value)
        if issubclass(kind, (type, ModuleType, FunctionType, CellType)) or _kind_of_type(kind):
            continue
        atoms = 0
        for label, part in _parts(value):
            if type(part) in (int, float, str, bytes, bool, type(None)):
                atoms += 1
                if atoms <= _MOST_ATOMS:
                    yield label, part
            elif id(part) not in seen and id(part) not in passed_over:
                seen.add(id(part))
                waiting.append((label, part))


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    yield from attributes_of(value).items()
    items = items_of(value)
    if issubclass(type(value), dict):
        keys, values = items[: len(items) // 2], items[len(items) // 2 :]
        for key, part in zip(keys, values):
            yield "", key
            # A vocabulary may have "port" or "token" among its keys.
            yield key if type(key) is str and type(part) is not int else "", part
    else:
        yield from (("", item) for item in items)
