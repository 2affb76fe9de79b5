"""A digest of a value that is the same in every process which holds an equal value."""

from __future__ import annotations

import hashlib
import os
import re
import time
from types import FunctionType, ModuleType
from typing import Any

from ..rewrite.sources import SOURCES
from . import registry
from .classes import class_source
from .packing import ATOMS, UNPACKING, Packer, Packing, is_flat
from .process_bound import could_be_an_address
from .registry import UnsaveableError

_UNIQUE_ID = re.compile(r"[0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}")
_YEAR = 365 * 86400
_MOST_WORDS = 1024
_IN_ONE_WORD = ATOMS | {tuple}


class Fingerprint:
    """Computes a value's `digest`, which ignores memory layout, devices and the order of sets."""

    def __init__(self, value: Any, packing: Packing, quick: bool = False) -> None:
        """A `quick` one compares only with another such.

        It copies nothing large off a device, and ignores what an object's own pickle leaves out.
        """
        self._tables = (registry.SUMMARIES, registry.CONTENTS) if quick else (registry.CONTENTS,)
        self.partial = False  # Some part could be told only by its type.
        self._packer = Packer(Packing(packing.namespace, trial=True, trusts_pickles=quick))
        self._secrets = packing.secrets
        self._seen: dict[int, int] = {}  # Each object's number, by its id.
        self._kept: list[Any] = []  # Those objects, so that no other gets the same id.
        self._contents: dict[type, list[Any]] = {}
        self.digest = self._of(value)

    def _of(self, root: Any) -> str:
        """This runs for every object, so it makes few calls. Jobs store the digests that it gives."""
        digest, words, seen = hashlib.sha256(), list[Any](), self._seen
        write, word_for, small = words.append, self._word_for, registry.SMALL_CONTENTS
        is_literal = not self._secrets and type(self) is Fingerprint
        frames: dict[Any, tuple[bytes, bytes]] = {}
        stack = [iter((root,))]
        while stack:
            for value in stack[-1]:
                kind = type(value)
                if kind in ATOMS:
                    write(b"%a;" % (value,) if is_literal else word_for(value))
                elif id(value) in seen:
                    write(b"again %d;" % seen[id(value)])
                elif kind in small and (found := small[kind](value)):
                    self._kept.append(value)
                    seen[id(value)], (form, data) = len(seen), found
                    if form not in frames:
                        frames[form] = self._frame_for(value)
                    words += frames[form][0], data, frames[form][1]
                elif kind is memoryview:
                    digest.update(b"".join(words))
                    digest.update(value)
                    words.clear()
                elif (kind is tuple or kind is list) and _is_one_word(value):
                    write(word_for(value))
                elif kind is tuple:
                    write(b"tuple(")
                    stack.append(iter((*value, len(value))))
                    break
                else:
                    if kind is not frozenset and kind.__name__ not in ("dtype", "device"):
                        self._kept.append(value)
                        seen[id(value)] = len(seen)
                    write(kind.__name__.encode() + b"(")
                    parts = self._parts(value)
                    stack.append(iter((*parts, len(parts))))
                    break
                if len(words) > _MOST_WORDS:
                    digest.update(b"".join(words))
                    words.clear()
            else:
                stack.pop()
        digest.update(b"".join(words))
        return digest.hexdigest()[:32]

    def _frame_for(self, array: Any) -> tuple[bytes, bytes]:
        """What stands before and after the bytes of a small array."""
        parts = self._parts_of_object(array)
        before = type(array).__name__.encode(), b"(", *map(self._word_for, parts[:-1])
        return b"".join(before), self._word_for(len(parts))

    def _word_for(self, flat: Any) -> bytes:
        return self._secrets.hide(self._text_of(flat)).encode() + b";"

    def _text_of(self, flat: Any) -> str:
        return ascii(flat)

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if value is UNPACKING or value is self._packer.packing.namespace:
            return []
        if kind in (list, tuple):
            return list(value)
        if kind is dict:
            return [list(value), list(value.values())]
        if kind is bytearray:
            return [bytes(value)]
        if isinstance(value, (set, frozenset)):
            each = (
                ascii(i) if type(i) in ATOMS else Fingerprint(i, self._packer.packing).digest
                for i in value
            )
            return [sorted(each)]
        if isinstance(value, (ModuleType, type, FunctionType)):
            return _parts_of_code(value)
        return self._parts_of_object(value)

    def _parts_of_object(self, value: Any) -> list[Any]:
        """What its adapter says that it holds, or else what pickle would save of it."""
        kind = type(value)
        if kind not in self._contents:
            self._contents[kind] = [of for t in self._tables if (of := registry.lookup(t, kind))]
        contents = self._contents[kind]
        try:
            found = (of(value) for of in contents)
            content = next(filter(None, found), None) if contents else None
            reduced = content or self._packer.reduce(value)
        except UnsaveableError:
            self.partial = True
            return []
        if isinstance(reduced, str):
            return [reduced]
        return [
            list(part) if n in (3, 4) and hasattr(part, "__next__") else part
            for n, part in enumerate(reduced)
        ]


def _is_one_word(items: Any) -> bool:
    return not items or (type(items[0]) in _IN_ONE_WORD and is_flat(items))


class _Loose(Fingerprint):
    def _text_of(self, flat: Any) -> str:
        if type(flat) in (int, float):
            is_an_instant = abs(flat - time.time()) < _YEAR
            if is_an_instant or could_be_an_address(flat) or flat == os.getpid():
                return ""
        return _UNIQUE_ID.sub("", ascii(flat)) if type(flat) is str else ascii(flat)


def loose_fingerprint(value: Any, packing: Packing) -> str:
    """A quick digest without what differs each time that an object is made, such as a UUID."""
    return _Loose(value, packing, quick=True).digest


def _parts_of_code(value: Any) -> list[Any]:
    """A module, class or function counts by its name, and the notebook's also by its source."""
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        source = class_source(value) if registry.from_notebook(value) else None
        return [value.__name__, source.text if source else None]
    source = SOURCES.of(value.__code__) if registry.from_notebook(value) else None
    own = [source.text, value.__defaults__, value.__closure__] if source else []
    return [value.__name__, *own]


def fingerprint(value: Any, packing: Packing, quick: bool = False) -> str:
    """The digest of a value: see `Fingerprint`."""
    return Fingerprint(value, packing, quick).digest
