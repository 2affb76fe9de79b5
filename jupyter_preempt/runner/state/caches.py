"""Saves what a `functools.lru_cache` of the user's holds, in its order and with its counts.

A cached value is state if it was drawn at random or is changed later. Python has no call that reads
or fills a cache. The garbage collector lists its entries, and it is filled by calling it while a
stand-in takes the place of its function. A probe finds where this Python keeps each part.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import hashlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..rewrite.sources import nested_code, signature
from .definitions import is_constant, is_importable
from .packing import UNPACKING, Packer, Packing, why_unsaveable
from .reducers import cache_again
from .registry import IN_PLACE, content_of, from_notebook, reduces, stored
from .rng import Stream
from .sentinels import is_installed
from .unpacking import Purpose, Unpacking

CACHED = type(functools.lru_cache(len))
Entry = tuple[tuple[Any, ...], dict[str, Any], Any]  # A call's arguments, keywords and result.
# What a function that names one of these has cached in the kernel may not hold on the worker.
_OF_THE_MACHINE = {"cuda", "mps", "devices", "device_count", "cpu_count", "environ", "getenv"}
_tried: set[int] = set()  # The caches whose entries are being pickled on trial.


class _Offsets(NamedTuple):
    """Where a cache keeps its parts: among its words of memory, and among its referents."""

    function: int
    hits: int
    misses: int
    table: int
    first_key: int
    stride: int
    keywords_follow: object


def _words(cache: Any) -> Any:
    return (
        ctypes.c_size_t * (CACHED.__basicsize__ // ctypes.sizeof(ctypes.c_size_t))
    ).from_address(id(cache))


@functools.cache
def _offsets() -> _Offsets | None:
    def function(*args: Any, **keywords: Any) -> None:
        return None

    bounded, unbounded = functools.lru_cache(99)(function), functools.lru_cache(None)(function)
    for key in "abcde" + "abcde" * 2 + "abcde":
        bounded(key)
    unbounded(key=0)
    try:
        words, parts = list(_words(bounded)), gc.get_referents(bounded)
        tables = [type(p) is dict and len(p) == 1 for p in gc.get_referents(unbounded)]
        (key,) = gc.get_referents(unbounded)[tables.index(True)]
        counts = words.index(15, 2), words.index(5, 2)
        first, stride = parts.index("a"), parts.index("b") - parts.index("a")
        return _Offsets(
            words.index(id(function)), *counts, tables.index(True), first, stride, key[0]
        )
    except ValueError:
        return None


def is_the_users(cache: Any) -> bool:
    """Whether the cached function is from the notebook or from one of the user's modules."""
    module = sys.modules.get(cache.__module__)
    if str(cache.__module__).startswith("jupyter_preempt"):
        return False
    return from_notebook(cache) or not is_installed(getattr(module, "__file__", None))


def _call_of(key: Any, is_typed: bool, mark: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments from which a cache has made this key."""
    if type(key) is not tuple:
        return (key,), {}
    count = next((n for n, part in enumerate(key) if part is mark), None)
    if count is None:
        return key[: len(key) // 2] if is_typed else key, {}
    rest = key[count + 1 :]
    if is_typed:  # The type of each argument follows.
        rest = rest[: (len(rest) - count) // 3 * 2]
    return key[:count], dict(zip(rest[::2], rest[1::2]))


def _entries(cache: Any, at: _Offsets) -> list[Entry]:
    """A cache's entries, the least recently used first."""
    parts, info = gc.get_referents(cache), cache.cache_info()
    if info.maxsize is None:
        pairs = list(parts[at.table].items())
    else:
        starts = range(at.first_key, at.first_key + info.currsize * at.stride, at.stride)
        pairs = [(parts[start], parts[start + 1]) for start in starts]
    is_typed = cache.cache_parameters()["typed"]
    return [(*_call_of(key, is_typed, at.keywords_follow), result) for key, result in pairs]


@stored("cache.content")
class Content:
    """The entries and counts of a cache. `entries` is None if they cannot be read on this Python."""

    def __init__(self, cache: Any) -> None:
        at, info = _offsets(), cache.cache_info()
        self.name, self.identity = getattr(cache, "__qualname__", "a function"), id(cache)
        self.hits, self.misses = info.hits, info.misses
        self.code = _digest_of_code(cache)
        self.entries = _entries(cache, at) if at else None if info.currsize else []
        # Gives what has loaded it. It is a function, so that a search of the state stops here.
        self.loaded_by: Callable[[], Unpacking | None] = lambda: None

    def put_into(self, cache: Any) -> None:
        """Make a cache hold just this."""
        at, entries, unpacking = _offsets(), self.entries or [], self.loaded_by()
        if unpacking and unpacking.purpose is Purpose.EDIT and self.code != _digest_of_code(cache):
            return
        if unpacking and not _holds_here(cache, entries, unpacking):
            return
        cache.cache_clear()
        if at:
            _fill(cache, entries, at)
            words = _words(cache)
            words[at.hits], words[at.misses] = self.hits, self.misses
        if unpacking and cache.cache_info().currsize != len(entries):
            unpacking.warn(_lost(self.name, "cannot be put back"))


def _digest_of_code(cache: Any) -> str:
    code = getattr(inspect.unwrap(cache), "__code__", None)
    return hashlib.sha256(repr(signature(code)).encode()).hexdigest() if code else ""


def _holds_here(cache: Any, entries: list[Entry], unpacking: Unpacking) -> bool:
    """Whether saved entries are still right. On other hardware, the function works them out again."""
    if unpacking.purpose is Purpose.START or unpacking.on_host:
        code = getattr(inspect.unwrap(cache), "__code__", None)
        parts = (code, *nested_code(code)) if code else ()
        read = {name for part in parts for name in part.co_names}
        if not read.isdisjoint([*_OF_THE_MACHINE, *unpacking.remade]):
            return False
    if unpacking.on_host:
        packer = Packer(Packing(unpacking.namespace, lenient=True, trial=True)).add(entries)
        if any(span.allocator.startswith("torch") for span in packer.every_span()):
            unpacking.warn(
                _lost(getattr(cache, "__qualname__", "a function"), "is not moved to this hardware")
            )
            return False
    return unpacking.purpose is not Purpose.PULL


def _fill(cache: Any, entries: list[Entry], at: _Offsets) -> None:
    results = (result for _, _, result in entries)

    def stand_in(*args: Any, **keywords: Any) -> Any:
        return next(results)

    words = _words(cache)
    function = words[at.function]
    words[at.function] = id(stand_in)
    try:
        for args, keywords, _ in entries:
            cache(*args, **keywords)
    finally:
        words[at.function] = function


def _lost(name: str, why: str) -> str:
    return (
        f"What `{name}` has cached {why}, so the job computes it again. If the function draws "
        "random numbers, or its results are changed later, the result will differ."
    )


def _is_plain(entry: Entry) -> bool:
    return is_constant((entry[0], *entry[1].values(), entry[2]))


@reduces(Content)
def _content(packer: Packer, content: Content) -> Any:
    entries = content.entries
    if entries is None:
        packer.note("warning", _lost(content.name, "cannot be read on this version of Python"))
    elif content.identity in _tried:  # An entry leads back to its own cache.
        entries = []
    else:
        _tried.add(content.identity)
        try:
            if reason := why_unsaveable([e for e in entries if not _is_plain(e)], packer.packing):
                entries = [entry for entry in entries if not why_unsaveable(entry, packer.packing)]
                packer.note("warning", _lost(content.name, f"is not all saved (it {reason})"))
        finally:
            _tried.discard(content.identity)
    kept = {name: getattr(content, name) for name in ("name", "hits", "misses", "code")}
    return _content_again, (UNPACKING, {**kept, "entries": entries})


@stored("cache.content-again")
def _content_again(unpacking: Unpacking, attributes: dict[str, Any]) -> Any:
    content = object.__new__(Content)
    vars(content).update(attributes)
    content.identity, content.loaded_by = id(content), lambda: unpacking
    return content


@reduces(CACHED)
def _cache(packer: Packer, cache: Any) -> Any:
    if hasattr(cache, "__qualname__") and is_importable(cache):
        return None  # If it is the user's, its content is among its module's state.
    own = {name: value for name, value in vars(cache).items() if name != "cache_parameters"}
    content = Content(cache) if is_the_users(cache) else None
    state = UNPACKING, content, {n: v for n, v in own.items() if not n.startswith("__")}
    return cache_again, (cache.__wrapped__, cache.cache_parameters()), state, None, None, _refill


@content_of(CACHED)
def _function_in(cache: Any) -> Any:
    """Calling a function does not change it, so `pull` leaves the kernel's in place."""
    return (cache.__wrapped__,) if from_notebook(cache) else None


@stored("cache.refill")
def _refill(cache: Any, state: tuple[Unpacking, Content | None, dict[str, Any]]) -> None:
    unpacking, content, attributes = state
    vars(cache).update(attributes)
    if content:  # Later, since a key may not be whole yet.
        unpacking.later(functools.partial(content.put_into, cache))


def _in_place(cache: Any) -> Stream | None:
    if not is_the_users(cache):
        return None
    return Stream(functools.partial(Content, cache), lambda content: content.put_into(cache))


IN_PLACE[CACHED] = _in_place
