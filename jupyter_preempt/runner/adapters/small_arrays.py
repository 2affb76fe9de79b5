"""Saves a column of small NumPy arrays or scalars at once. See `state.tables`."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy

from ..state import array_batches
from ..state.array_batches import ArrayBatch
from ..state.columns import Column, Reader
from ..state.memory import OWN_PART, Span, view_of
from ..state.registry import COLUMNS, SCALARS, SMALL_CONTENTS, stored
from ..state.tables import Table, common

_WORD, _INT = 8, 0xFFFFFFFF
_FIELDS = "data", "ndim", "shape", "strides", "base", "dtype", "flags"


def _is_in_ordinary_memory(array: Any) -> bool:
    """False if it may look into a file, or into memory that other processes have."""
    base = array.base
    if type(base) is numpy.ndarray:
        base = base.base
    is_a_tensor = type(base).__name__ == "Tensor" and type(base).__module__ == "torch"
    return base is None or type(base) is bytes or (is_a_tensor and not base.is_shared())


def _number_type(array: Any) -> Any:
    """What tells its type of number from every other, which `==` does not. None for other data."""
    dtype = array.dtype
    return (dtype.num, dtype.str) if dtype.kind in "biufc" and dtype.metadata is None else None


def _words_at(addresses: Any, count: int) -> list[Any]:
    """The word at each address, then the next after each, and so on."""
    low, high = int(addresses.min()), int(addresses.max()) + count * _WORD
    words = numpy.frombuffer(view_of(low, high - low, None), "int64")
    indexes = (addresses - low) // _WORD
    return [words[start:][indexes] for start in range(count)]


def _structures(arrays: list[Any]) -> dict[str, Any] | None:
    """The fields of each array in NumPy's C interface. None if they are not as expected.

    Asking an array for its address takes as long as pickling it.
    """
    if numpy.dtype("uintp").itemsize != _WORD or not numpy.little_endian:
        return None
    ids = numpy.fromiter(map(id, arrays), "int64", len(arrays))
    fields = dict(zip(_FIELDS, _words_at(ids + object.__basicsize__, len(_FIELDS))))
    for name in ("ndim", "flags"):
        fields[name] &= _INT
    first = arrays[0]
    expected = [_address_of(first), first.ndim, id(first.dtype), first.flags.num]
    return (
        fields if [fields[n][0] for n in ("data", "ndim", "dtype", "flags")] == expected else None
    )


def _are_equal(values: Any) -> bool:
    return bool((values == values[0]).all())


def _address_of(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _span(array: Any) -> Span:
    return Span(_address_of(array), array.nbytes, array, watchable=False)


def _arrays(table: Table, arrays: list[Any]) -> Column | None:
    first, fields = arrays[0], _structures(arrays)
    if fields is None or (fields["base"].any() and not common(arrays, _is_in_ordinary_memory)):
        return None
    if not (_number_type(first) if _are_equal(fields["dtype"]) else common(arrays, _number_type)):
        return None
    if not (_are_equal(fields["flags"]) and _are_equal(fields["ndim"])):
        common(arrays, operator.attrgetter("flags.num", "ndim"))
    if not all(map(_are_equal, _words_at(fields["shape"], first.ndim))):
        common(arrays, operator.attrgetter("shape"))
    if not (first.flags.c_contiguous and 0 < first.nbytes < OWN_PART):
        return None
    batch = ArrayBatch(arrays, fields["data"], first.nbytes, numpy.ndarray.tobytes, _span)
    return _revive_arrays, batch, len(arrays), first.shape, first.dtype, first.flags.writeable


@stored("arrays.arrays")
def _revive_arrays(
    reader: Reader, batch: array_batches.Loaded, count: int, shape: Any, dtype: Any, writeable: bool
) -> list[Any]:
    arrays = array_batches.each_of(
        batch,
        count,
        numpy.empty(shape, dtype).nbytes,
        lambda data: numpy.ndarray(shape, dtype, data).copy(),
        lambda memory: numpy.ndarray(shape, dtype, memory[0].view, memory[1]),
    )
    for array in () if writeable else arrays:
        array.flags.writeable = False
    return arrays


def _scalars(table: Table, scalars: list[Any]) -> Column:
    dtype = scalars[0].dtype
    return _revive_scalars, dtype.char, numpy.array(scalars, dtype).tobytes()


@stored("arrays.scalars")
def _revive_scalars(reader: Reader, code: str, data: bytes) -> Iterable[Any]:
    return list(numpy.frombuffer(data, code))


def _content(array: Any) -> Any:
    dtype = array.dtype
    is_small = 0 < array.nbytes < OWN_PART and dtype.kind in "biufc"
    return ((array.shape, dtype), array.tobytes()) if is_small else None


SCALARS.update(numpy.dtype(code).type for code in "?bhilqBHILQefdFD")
COLUMNS.update({numpy.ndarray: _arrays, **dict.fromkeys(SCALARS, _scalars)})
SMALL_CONTENTS[numpy.ndarray] = _content
SMALL_CONTENTS.update(dict.fromkeys(SCALARS, lambda scalar: (type(scalar), scalar.tobytes())))
