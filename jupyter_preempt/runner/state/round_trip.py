"""Checks that what comes back from saving equals the live object, attribute by attribute.

One object of each type that is saved in a way of its own is packed and loaded again, in a process
that can change nothing. What it holds is passed by reference, since that is checked by its own type.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from ...formats.pieces import Pieces
from . import own_pickles, process_bound, registry, rng, trial_process
from .attributes import attributes_of, is_only_attributes, items_of
from .memory import data_of
from .packing import ATOMS, Packer, Packing
from .unpacking import Purpose, Unpacker, Unpacking

# The other adapters open files, start workers or speak to other ranks as they load.
_HARMLESS_ADAPTERS = ("numpy_state", "torch.tensors")
_LARGEST = 16 << 20
_DEEPEST = 6
NOT_LOADED = "can be saved but not loaded"
_ITS_PICKLE, _THE_ADDED = "its pickle", "what we add"


class Flaw(NamedTuple):
    """How an object differs after it has been saved and loaded."""

    value: Any
    problem: str  # Completes "it ...".


class RoundTrips:
    """Checks the types in a process's packs, each once."""

    def __init__(self) -> None:
        self._checked: set[Any] = set()

    def forget(self) -> None:
        """Let each type be checked again, now that its objects may hold more."""
        self._checked = set()

    def start(self, examples: Iterable[Any], packing: Packing) -> Callable[[], list[Flaw]] | None:
        """Begin to check the types of these objects. Returns a function that waits for the flaws.

        An object that does not load, and can do without its own pickle, is saved without from then
        on, and its `Flaw` has no `problem`.
        """
        ways = {own_pickles.way_to_pickle(type(value)): value for value in examples}
        new = {way: v for way, v in ways.items() if way not in self._checked and _is_worth_it(v)}
        if not (new and trial_process.IS_POSSIBLE):
            return None
        self._checked.update(new)
        values = list(new.values())
        try:
            trials = trial_process.Trials([functools.partial(_try, v, packing) for v in values])
        except OSError:  # There is no room for another process.
            return None
        return lambda: [_flaw(values[n], *found) for n, found in trials.results().items() if found]


def _flaw(value: Any, culprit: str, problem: str) -> Flaw:
    kind = type(value)
    has_no_adapter = not registry.lookup(registry.REDUCERS, kind)
    if culprit == _ITS_PICKLE and has_no_adapter and own_pickles.can_go_by_attributes(value):
        own_pickles.BROKEN.add(kind)
        return Flaw(value, "")
    if culprit == _THE_ADDED:
        own_pickles.BEYOND_HELP.add(kind)
    return Flaw(value, problem)


def _is_worth_it(value: Any) -> bool:
    kind = type(value)
    if reducer := registry.lookup(registry.REDUCERS, kind):
        is_ours = reducer.__module__.startswith("jupyter_preempt.")
        is_data = _has_content(kind) or rng.stream_of(value) is not None
        return (is_data and reducer.__module__.endswith(_HARMLESS_ADAPTERS)) or not is_ours
    return own_pickles.has_its_own(kind) and not own_pickles.is_trusted(kind)


def _has_content(kind: type) -> bool:
    """Whether an adapter says what counts of this type, as for arrays."""
    return registry.lookup(registry.CONTENTS, kind) is not None


def _is_out_of_reach(value: Any) -> bool:
    """Whether it is an array that is large, or is not in the host's memory."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, (torch.Tensor, torch.UntypedStorage, torch.Generator)):
        if value.device.type != "cpu":
            return True
        value = value.untyped_storage() if type(value) is torch.Tensor else value
    size = getattr(value, "nbytes", 0) if _has_content(type(value)) else 0
    return bool((size() if callable(size) else size) > _LARGEST)


class _InMemory:
    """Stands in for `Pieces`, with the index of each part as its digest."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts

    def expect(self, digests: Iterable[int]) -> None:
        """All is at hand already."""

    def read(self, digests: Sequence[int]) -> bytes:
        return bytes(data_of(self._parts[digests[0]]))

    def read_into(self, digests: Sequence[int], target: memoryview) -> None:
        data = data_of(self._parts[digests[0]])
        target[: len(data)] = data


def _held_by(value: Any) -> dict[int, Any]:
    near = [*attributes_of(value).values(), *items_of(value)]
    near += [item for part in near if type(part) is not tuple for item in items_of(part)]
    return {id(p): p for p in near if type(p) not in (*ATOMS, tuple) and p is not value}


class _LoadError(Exception):
    """A pack has been made, and cannot be loaded."""


def _round_trip(value: Any, held: dict[int, Any], packing: Packing) -> tuple[Packer, Any] | None:
    """Pack a value with references to the `held` objects, and load it. None if that cannot be tried."""
    trial = dataclasses.replace(packing, anchored={k: hex(k) for k in held}, named={}, blobs={})
    try:
        packer = Packer(trial).add(value)
    except Exception:  # It has been saved, so only this process's limits stand in the way.
        return None
    if packer.size() > _LARGEST or any(span.device for span in packer.spans):
        return None
    parts = packer.parts()
    unpacking = Unpacking(packing.namespace, Purpose.START, packing.secrets, packing.handles)
    unpacking.anchored, unpacking.work = lambda key: held[int(key, 16)], packing.work
    pack: Any = [[index] for index in range(len(parts))]
    try:
        _kept.append(Unpacker(unpacking, cast(Pieces, _InMemory(parts)), pack).load())
    except Exception as error:  # The class's own code can raise anything.
        if "fork" in str(error).lower() or "cuda" in str(error).lower():
            return None
        raise _LoadError(f"{error!r:.200}") from None
    return packer, _kept[-1]


def _try(value: Any, packing: Packing) -> tuple[str, str] | None:
    """In the trial process: what is at fault and what is wrong, or None if nothing is."""
    registry.DEVICE_WAITS.clear()
    held = _held_by(value)
    try:
        found = None if _is_out_of_reach(value) else _round_trip(value, held, packing)
    except _LoadError as error:
        return _ITS_PICKLE, f"{NOT_LOADED} ({error})"
    if not found:
        return None
    packer, loaded = found
    # What we add to its pickle was never meant to be saved, so that is tried by value too.
    added = {id(part) for part in packer.found.get("added", ())} & held.keys()
    try:
        if added:
            _round_trip(value, {key: held[key] for key in held.keys() - added}, packing)
    except _LoadError as error:
        return _THE_ADDED, f"leaves parts out when it is saved, which cannot be loaded ({error})"
    with contextlib.suppress(Exception):  # So can its properties and its `==`.
        for name in _differences(value, loaded, packer.carried.by_type()):
            what = f"another `{name}`" if name else "other content"
            return "", f"comes back from saving with {what}"
    return None


_kept: list[Any] = []  # A copy's `__del__` could close what it shares with the next one.


def _differences(live: Any, loaded: Any, carried: dict[str, list[str]]) -> Iterator[str]:
    """The names of the attributes that differ, and "" if the content does."""
    if loaded is live:
        return
    if not _same_content(live, loaded, _DEEPEST):
        yield ""
    theirs = attributes_of(loaded)
    mine = attributes_of(live)
    if own_pickles.is_trusted(type(live)):  # What such a one leaves unset, it works out when asked.
        mine = {name: part for name, part in mine.items() if part is not None}
    for name in carried.get(own_pickles.name_of(type(live)), mine):
        is_equal = name in theirs and _same(mine.get(name), theirs[name], _DEEPEST)
        if name in mine and not (is_equal or own_pickles.is_stale(name, mine[name])):
            yield name
    for name in _properties_of_c_code(type(live)):
        with contextlib.suppress(Exception):  # Not all of them can be read at all times.
            part = getattr(live, name)
            # Whole numbers there are mostly sizes and statistics, which a copy works out anew.
            is_data = type(part) is float or "float" in str(getattr(part, "dtype", ""))
            counts = is_data and not own_pickles.is_stale(name, part)
            if (
                counts
                and _same(part, getattr(live, name))
                and not _same(part, getattr(loaded, name))
            ):
                yield name


def _properties_of_c_code(kind: type) -> list[str]:
    """The public attributes that compiled code shows of its state, unless an adapter knows that."""
    if is_only_attributes(kind) or _has_content(kind):
        return []
    return [
        name
        for base in kind.__mro__
        if not own_pickles.is_trusted(base)
        for name, member in vars(base).items()
        if not name.startswith("_")
        and inspect.isdatadescriptor(member)
        and not inspect.isfunction(getattr(member, "fget", None))
    ]


def _same_content(one: Any, other: Any, depth: int) -> bool:
    if type(one) is not type(other):
        return type(one).__qualname__ == type(other).__qualname__  # A class with no name is remade.
    if stream := rng.stream_of(one):
        return bool(stream.get() == cast(rng.Stream, rng.stream_of(other)).get())
    if content := registry.lookup(registry.CONTENTS, type(one)):
        return _same(content(one), content(other), depth)
    mine, theirs = items_of(one), items_of(other)
    if isinstance(one, (set, frozenset)):
        return len(mine) == len(theirs)
    return len(mine) == len(theirs) and all(_same(a, b, depth - 1) for a, b in zip(mine, theirs))


def _same(one: Any, other: Any, depth: int = 1) -> bool:
    """Whether two parts are equal, as far as can be told without the types' own checks."""
    if one is other or depth < 0:
        return True
    if type(one) in ATOMS or type(other) in ATOMS:
        return repr(one) == repr(other) or process_bound.could_be_an_address(one)
    if type(one) is memoryview:
        return bool(one.tobytes() == other.tobytes())
    is_data = isinstance(one, (list, tuple, dict, set, collections.deque)) or rng.stream_of(one)
    if is_data or _has_content(type(one)):
        return _is_out_of_reach(one) or _same_content(one, other, depth)
    return True
