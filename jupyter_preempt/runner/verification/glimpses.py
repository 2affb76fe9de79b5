"""Gives a few numbers that stand for a value, cheaply and without running any of the user's code."""

from __future__ import annotations

import collections
import itertools
import math
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, Union

from ..state import rng
from ..state.attributes import attributes_of, by_type

Number = Union[int, float]

_WIDEST = 12  # Of a dict's entries and an object's attributes.
_LARGEST_INT = 1 << 59
_COPIED_UP_TO = 1 << 16
_ARRAYS = ("ndarray", "ArrayImpl")


def of_an_array(array: Any, count: int = 32) -> float | None:
    """The only element of an array or tensor, or a weighted sum of about `count` of them.

    The sum is of magnitudes, so that it changes as little as the elements do. It is None if the
    elements cannot be read cheaply.
    """
    try:
        elements = _elements(array, count)
        if len(elements) == 1:
            return float(elements[0])
        return math.fsum((2 * abs(x) + x) * (count + n) for n, x in enumerate(elements)) / count
    except Exception:  # It is sparse or sharded, has been given away, or does not hold numbers.
        return None


def _elements(array: Any, count: int) -> list[Any]:
    if type(array).__module__.startswith("jax"):
        array = sys.modules["numpy"].asarray(array) if array.size <= _COPIED_UP_TO else None
    if not hasattr(array, "untyped_storage"):
        return list(array.flat[:: array.size // count | 1].tolist())
    if not array.untyped_storage().nbytes():
        raise ValueError("FSDP has freed it")
    array = array.detach()
    while not array.is_contiguous() and array.numel() > _COPIED_UP_TO:
        array = array[0]
    return list(array.reshape(-1)[:: array.numel() // count | 1].tolist())


@by_type
def is_an_array(kind: type) -> bool:
    """Whether this is NumPy's or JAX's array, a NumPy scalar, or a plain tensor or parameter."""
    library = str(kind.__module__).partition(".")[0]
    if library == "numpy":
        return kind.__name__ in _ARRAYS or issubclass(kind, sys.modules["numpy"].number)
    if library == "torch":
        return kind.__name__ in ("Tensor", "Parameter")
    return library in ("jax", "jaxlib") and kind.__name__ in _ARRAYS


def of_a_state(state: Any) -> int:
    """A checksum of a random generator's state, as `rng.Stream.get` gives it."""
    if type(state) in (dict, tuple, list):
        parts = state.values() if type(state) is dict else state
        state = [of_a_state(part) for part in parts]
    return zlib.crc32(state if type(state) is bytes else repr(state).encode())


def numbers_in(
    label: str, value: Any, is_the_users: Callable[[type], bool], depth: int = 2
) -> Iterator[tuple[str, Number]]:
    """Yield the numbers that stand for a value, each under an expression such as `losses[-1]`."""
    kind = type(value)
    if kind is float or (kind in (int, bool) and abs(value) < _LARGEST_INT):
        yield label, value + 0
    elif is_an_array(kind):
        if (number := of_an_array(value)) is not None:
            is_single = math.prod(value.shape) == 1
            yield label if is_single else f"checksum({label})", number
    elif stream := rng.stream_of(value):
        yield f"state({label})", of_a_state(stream.get())
    elif is_a_model(kind):
        sums = [of_an_array(weights) for weights in _outer_weights(value)]
        if sums and None not in sums:
            yield f"checksum({label})", math.fsum(filter(None, sums))
    elif depth:
        if kind in (list, collections.deque, set) or issubclass(kind, dict):
            yield f"len({label})", (dict if issubclass(kind, dict) else kind).__len__(value)
        for step, part in _parts(value, is_the_users):
            yield from numbers_in(label + step, part, is_the_users, depth - 1)


def _parts(value: Any, is_the_users: Callable[[type], bool]) -> list[tuple[str, Any]]:
    kind = type(value)
    if kind is tuple:
        return [(f"[{index}]", item) for index, item in enumerate(value[:_WIDEST])]
    if kind in (list, collections.deque):
        return [("[-1]", value[-1])] if value else []
    if issubclass(kind, dict):
        entries = list(itertools.islice(dict.items(value), _WIDEST))
        return [(f"[{k!r}]", part) for k, part in entries if type(k) is str and len(k) < 40]
    if is_the_users(kind):
        return [(f".{name}", part) for name, part in attributes_of(value).items()][:_WIDEST]
    return []


def is_a_model(kind: type) -> bool:
    """Whether this is one of torch's modules."""
    modules = sys.modules.get("torch.nn.modules.module")
    return bool(modules and issubclass(kind, modules.Module))


def _outer_weights(model: Any) -> list[Any]:
    """A model's first and last parameters that train. An update anywhere soon shows in those."""
    found = []
    for in_order in (list, reversed):
        waiting, seen = [model], {id(model)}
        while waiting:
            own = vars(waiting.pop())
            parameters = in_order(list(own.get("_parameters", {}).values()))
            trained = [p for p in parameters if is_an_array(type(p)) and p.requires_grad]
            if trained:
                found.append(trained[0])
                break
            inside = [m for m in own.get("_modules", {}).values() if m is not None]
            waiting += [m for m in in_order(inside[::-1]) if id(m) not in seen]
            seen.update(map(id, inside))
    return found
