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
        self._seen: dict[int, tuple[int, Any]] = {}
        self.digest = self._of(value)

    def _of(self, root: Any) -> str:
        digest = hashlib.sha256()
        stack = [root]
        while stack:
            value = stack.pop()
            kind = type(value)
            if kind is memoryview:
                digest.update(value)
            elif kind in ATOMS or (kind in (list, tuple) and is_flat(value)):
                digest.update(self._secrets.hide(self._text_of(value)).encode() + b";")
            elif id(value) in self._seen:
                digest.update(b"again %d;" % self._seen[id(value)][0])
            else:
                if kind not in (tuple, frozenset) and kind.__name__ not in ("dtype", "device"):
                    self._seen[id(value)] = len(self._seen), value
                digest.update(kind.__name__.encode() + b"(")
                parts = self._parts(value)
                stack += [len(parts), *reversed(parts)]
        return digest.hexdigest()[:32]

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
        contents = filter(None, (registry.lookup(table, kind) for table in self._tables))
        try:
            content = next(filter(None, (of(value) for of in contents)), None)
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
