"""A digest of each variable that is taken from its attributes and items, and not from its pickle.

One is taken of the live state for a checkpoint, and one of the restored state. They must be equal,
so they pass over what a resume makes anew, such as files, handles and addresses. Of a long container
or a large array they take a sample: the pieces' hashes vouch for the bytes.
"""

from __future__ import annotations

import collections
import hashlib
import random
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ..state import own_pickles, process_bound, registry, rng
from ..state.attributes import SEQUENCES, attributes_of, by_type, items_of
from ..state.packing import ATOMS, Packing
from . import glimpses

_SAMPLE = 128
_LOWEST_ID = 1 << 20
_CONTAINERS = (*SEQUENCES, dict)
_KNOWN = ("torch.nn.", "torch.optim.", "numpy.random.")
_RECORDS = ("SimpleNamespace", "Namespace")


def digests_of(
    variables: Mapping[str, Any], carried: Mapping[str, Sequence[str]], packing: Packing
) -> dict[str, str]:
    """By name. `carried` is the `Carried.by_type` of the pack that holds the variables."""
    registry.load_tables()
    walk = _Walk(carried, packing)
    return {name: walk.digest(name, variables[name]) for name in sorted(variables)}


def is_conclusive(digest: str) -> bool:
    """Whether a variable holds only data, models and the user's objects, so that it must be equal.

    A library's object may renew a part of itself as it loads, with no harm.
    """
    return not digest.endswith("?")


def _global_generators() -> list[Any]:
    """A variable may refer to these, whose states a resume restores last of all."""
    numpy, torch = sys.modules.get("numpy.random.mtrand"), sys.modules.get("torch")
    return [random._inst, numpy and numpy._rand, torch and torch.default_generator]


def _sample(items: list[Any]) -> list[Any]:
    return items if len(items) <= _SAMPLE else [*items[:: len(items) // _SAMPLE], items[-1]]


class _Walk:
    def __init__(self, carried: Mapping[str, Sequence[str]], packing: Packing) -> None:
        self._carried = carried
        self._packing = packing
        self._closed = {id(packing.namespace), *map(id, _global_generators())}
        self._holders: dict[int, tuple[str, Any]] = {}  # The first variable that leads to each.
        self._is_entered: dict[type, bool] = {}

    def digest(self, name: str, root: Any) -> str:
        words: list[str] = []
        doubt = ""
        waiting = collections.deque([root])
        while waiting:
            value = waiting.popleft()
            if type(value) in ATOMS:
                words.append(self._atom(value))
            elif id(value) in self._closed or id(value) in (self._packing.handles or ()):
                continue
            elif id(value) in self._holders:
                words.append(self._holders[id(value)][0])
            elif (parts := self._parts(value)) is not None:
                if not isinstance(value, (tuple, frozenset)) and not _is_a_scalar(value):
                    self._holders[id(value)] = name, value
                words.append(f"({len(parts)}")
                doubt = doubt or "?" * _is_a_librarys(type(value))
                waiting += parts
        text = self._packing.secrets.hide(" ".join(words))
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16] + doubt

    def _atom(self, value: Any) -> str:
        if type(value) is str:
            return value.replace(self._packing.work or "\0", "")[-4096:]
        if type(value) is int:
            may_be_an_id = value > _LOWEST_ID and value % 16 == 0  # It becomes the new object's.
            return "" if may_be_an_id or process_bound.could_be_an_address(value) else hex(value)
        return repr(value[-4096:] if type(value) is bytes else value)

    def _parts(self, value: Any) -> list[Any] | None:
        """What counts of a value, or None if nothing does."""
        kind = type(value)
        if glimpses.is_an_array(kind):
            return _of_an_array(value)
        if stream := rng.stream_of(value):
            return [glimpses.of_a_state(stream.get())]
        if issubclass(kind, (set, frozenset)):
            return [len(items_of(value))]
        if kind not in self._is_entered:
            self._is_entered[kind] = self._enters(kind)
        if not self._is_entered[kind]:
            return None
        items = items_of(value)
        attributes = attributes_of(value)
        names = self._carried.get(own_pickles.name_of(kind)) if attributes else ()
        if names is None:
            names = [] if own_pickles.has_its_own(kind) and items else sorted(attributes, key=str)
        kept = [
            (name, attributes[name])
            for name in names
            if name in attributes and not _is_of_the_process(str(name), attributes[name])
        ]
        return [len(items), *_sample(items), *(part for pair in kept for part in pair)]

    def _enters(self, kind: type) -> bool:
        """Whether all that an object of this type holds is to come back as it was."""
        reducer = registry.lookup(registry.REDUCERS, kind)
        if reducer and reducer.__module__.startswith("jupyter_preempt."):
            optimizers = sys.modules.get("torch.optim.optimizer")
            return bool(optimizers and issubclass(kind, optimizers.Optimizer))
        if own_pickles.is_trusted(kind):
            return issubclass(kind, _CONTAINERS) or kind.__name__ in _RECORDS
        if reducer or not own_pickles.has_its_own(kind):
            return True
        return own_pickles.name_of(kind) in self._carried or issubclass(kind, tuple)


@by_type
def _is_a_librarys(kind: type) -> bool:
    module = str(kind.__module__)
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_known = glimpses.is_an_array(kind) or module.startswith(_KNOWN)
    return "-packages" in file and not is_known


def _is_a_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and type(value).__name__ != "ndarray"


def _is_of_the_process(name: str, part: Any) -> bool:
    return process_bound.is_named_as_a_handle(name, part) or (
        type(part) is str and bool(process_bound.kind_of(name, part))
    )


def _of_an_array(array: Any) -> list[Any]:
    try:
        parts = [str(tuple(array.shape)), str(array.dtype), glimpses.of_an_array(array, _SAMPLE)]
    except RuntimeError:  # A nested tensor has no shape.
        return []
    if getattr(array, "is_leaf", False) and array.grad is not None:
        parts.append(glimpses.of_an_array(array.grad, _SAMPLE))
    return parts
