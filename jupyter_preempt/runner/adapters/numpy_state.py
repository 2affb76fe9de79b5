"""Saves NumPy arrays so that they keep their layout, and go on sharing the memory that they shared."""

from __future__ import annotations

import functools
import mmap
import os
import sys
from typing import Any

import numpy
import numpy.random

from ..state.attributes import attributes_of
from ..state.memory import OWN_PART, Region, Span
from ..state.packing import UNPACKING, Packer
from ..state.reducers import by_reference
from ..state.registry import GLANCES, HOST_MEMORY, IN_PLACE, content_of, lookup, reduces, stored
from ..state.rng import Stream
from ..state.unpacking import Purpose, Unpacking

_SMALL = 1 << 20


def _bounds(array: Any) -> tuple[int, int, int]:
    """The address of the first element, and the range of addresses that the array covers."""
    start = low = high = array.__array_interface__["data"][0]
    for length, stride in zip(array.shape, array.strides):
        low += min(stride, 0) * (length - 1)
        high += max(stride, 0) * (length - 1)
    return start, low, high + array.itemsize


def _mapped(array: Any) -> Any:
    """The `memmap` of a whole file that this array looks into, if there is one."""
    while isinstance(array, numpy.ndarray):
        if isinstance(array, numpy.memmap) and isinstance(array.base, mmap.mmap):
            return array if array.filename and array.mode != "c" else None
        array = array.base
    return None


def _span(array: Any, low: int, high: int) -> Span:
    """An array's memory. A device writes unseen to what a tensor or a library has pinned."""
    base = array.base
    while isinstance(base, numpy.ndarray):
        base = base.base
    of_base = lookup(HOST_MEMORY, type(base))
    lent = of_base(base) if of_base else None
    is_watchable = lent.watchable if lent else "Pinned" not in type(base).__name__
    return Span(low, high - low, array, watchable=is_watchable)


def _host_memory(array: Any) -> Span | None:
    if array.dtype.hasobject or not array.nbytes or not _in_place(array):
        return None
    # The gaps in a strided view are not its own to write.
    is_whole = array.flags.c_contiguous or array.flags.f_contiguous
    return _span(array, *_bounds(array)[1:]) if is_whole else None


@reduces(numpy.ndarray)
def _array(packer: Packer, array: Any) -> Any:
    if type(array) is getattr(sys.modules.get("numpy.ma"), "MaskedArray", None):
        # Its own pickle copies the data and the mask, and forgets whether the mask is hard.
        return _revive_masked, (array.view(numpy.ndarray), dict(vars(array)))
    if type(array) not in (numpy.ndarray, numpy.memmap):
        return None
    if array.dtype.hasobject or not array.size or not array.itemsize:
        return None
    start, low, high = _bounds(array)
    layout = array.shape, array.dtype, array.strides, array.flags.writeable
    file = _mapped(array)
    if file is None:
        return _revive, (_span(array, low, high), start - low, *layout)
    file.flush()
    path = os.path.relpath(file.filename)
    path = os.fspath(file.filename) if path.startswith("..") else path
    packer.note("path", path)
    return _map_again, (UNPACKING, path, file.offset + start - _bounds(file)[0], *layout)


@stored("numpy.array")
def _revive(
    memory: tuple[Region, int], start: int, shape: Any, dtype: Any, strides: Any, writeable: bool
) -> Any:
    region, offset = memory
    array = numpy.ndarray(shape, dtype, region.view, offset + start, strides)
    if region.users == 1 and not region.home and array.flags.c_contiguous and array.nbytes < _SMALL:
        array = array.copy()  # Only an array that owns its memory can be resized.
    array.flags.writeable = writeable
    return array


@stored("numpy.masked")
def _revive_masked(data: Any, attributes: dict[str, Any]) -> Any:
    array = numpy.ndarray.view(data, numpy.ma.MaskedArray)
    vars(array).update(attributes)
    return array


@stored("numpy.memmap")
def _map_again(
    unpacking: Unpacking,
    path: str,
    start: int,
    shape: Any,
    dtype: Any,
    strides: Any,
    writeable: bool,
) -> Any:
    if unpacking.purpose is Purpose.PULL:
        file = numpy.memmap(path, mode="c")
    else:
        # Opened through Python, so that a link to the notebook's file is copied before a write.
        with open(path, "r+b" if writeable else "rb") as opened:
            file = numpy.memmap(opened, mode="r+" if writeable else "r")
    array: Any = numpy.ndarray.__new__(numpy.memmap, shape, dtype, file, start, strides)
    array._mmap, array.filename, array.mode = file._mmap, file.filename, file.mode
    array.offset = start
    return array


def _in_place(array: Any) -> Stream | None:
    if not array.flags.writeable or _mapped(array) is not None:
        return None
    return Stream(array.view, functools.partial(numpy.copyto, array))


def _glance(array: Any) -> Any:
    is_data = array.nbytes < OWN_PART and not array.dtype.hasobject
    return ((array.shape, array.dtype), array.tobytes()) if is_data else None


IN_PLACE[numpy.ndarray] = _in_place
GLANCES[numpy.ndarray] = _glance
HOST_MEMORY[numpy.ndarray] = _host_memory


@content_of(numpy.ndarray)
def _content(array: Any) -> Any:
    if type(array) not in (numpy.ndarray, numpy.memmap):
        return None
    if array.dtype.hasobject:
        return array.shape, array.ravel().tolist()
    data = numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8) if array.nbytes else b""
    return array.shape, str(array.dtype), memoryview(data)


@content_of(numpy.generic)
def _scalar_content(scalar: Any) -> Any:
    return str(scalar.dtype), memoryview(scalar.tobytes())


def _global_generator(packer: Packer, generator: Any) -> Any:
    if generator is numpy.random.mtrand._rand:
        return by_reference(packer, generator, "numpy.random.mtrand", "_rand")
    return None


reduces(numpy.random.RandomState)(_global_generator)


@reduces(numpy.random.Generator)
def _generator(packer: Packer, generator: Any) -> Any:
    """A subclass would come back as a plain generator, or as old Gym's does, not at all."""
    if type(generator) is numpy.random.Generator:
        return None
    return (
        _revive_generator,
        (type(generator), generator.bit_generator),
        attributes_of(generator) or None,
    )


@stored("numpy.generator")
def _revive_generator(kind: Any, bits: Any) -> Any:
    generator = kind.__new__(kind)
    numpy.random.Generator.__init__(generator, bits)
    return generator


# What an open `.npz` archive has as `f`. Its module differs between versions of NumPy.
_Bag: Any = numpy.lib.npyio.NpzFile.__init__.__globals__.get("BagObj")


@reduces(_Bag)
def _bag(packer: Packer, bag: Any) -> Any:
    proxy = object.__getattribute__(bag, "_obj")
    return _bag_of, (proxy.__getitem__.__self__,)


@stored("numpy.bag")
def _bag_of(archive: Any) -> Any:
    return _Bag(archive)
