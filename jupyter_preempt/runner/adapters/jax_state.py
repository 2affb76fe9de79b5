"""Saves JAX arrays with their sharding, which their own pickle drops."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy
from jax._src.array import ArrayImpl

from ...formats.pieces import PIECE_BYTES
from ..state.memory import OWN_PART, OnDevice, Region, Span
from ..state.packing import UNPACKING, Packer
from ..state.registry import content_of, reduces, stored
from ..state.unpacking import Purpose, Unpacking

Bounds = tuple[tuple[int, int], ...]
_tokens: dict[int, bytes] = {}  # By an array's id, for as long as it lives.


class _Shard(OnDevice):
    _last: tuple[Any, Any] = None, None  # The one shard that is on the host, while it is read.
    _reading = threading.Lock()

    def __init__(self, array: Any, number: int, data: Any) -> None:
        self.owner, self._number, self._data = array, number, data
        self.address, self.size = data.unsafe_buffer_pointer(), data.nbytes

    def read(self, start: int, target: memoryview) -> None:
        with self._reading:
            if _Shard._last[0] is not self:
                # An array keeps its copy on the host, so that is taken of a duplicate.
                duplicate = jax.device_put(self._data, self._data.device, may_alias=False)
                _Shard._last = (
                    self,
                    numpy.ascontiguousarray(duplicate).reshape(-1).view(numpy.uint8),
                )
            host = _Shard._last[1]
            if start + len(target) == self.size:
                _Shard._last = None, None
        numpy.copyto(numpy.frombuffer(target, numpy.uint8), host[start : start + len(target)])

    @classmethod
    def sums(cls, parts: Sequence[_Shard]) -> list[list[bytes]]:
        """An array never changes, so its identity stands for its content."""
        for part in parts:
            if id(part.owner) not in _tokens:
                _tokens[id(part.owner)] = os.urandom(16)
                weakref.finalize(part.owner, _tokens.pop, id(part.owner))
        return [
            [
                b"%s %d %d" % (_tokens[id(part.owner)], part._number, start)
                for start in range(0, part.size, PIECE_BYTES)
            ]
            for part in parts
        ]


def _bounds(index: Any, shape: Any) -> Bounds:
    return tuple(part.indices(length)[:2] for part, length in zip(index, shape))


@reduces(ArrayImpl)
def _array(packer: Packer, array: Any) -> Any:
    is_simple = array.nbytes < OWN_PART and not array.committed
    if array.is_deleted() or is_simple or array.weak_type or not array.is_fully_addressable:
        return None
    shards: dict[Bounds, Any] = {}
    for number, shard in enumerate(array.addressable_shards):
        if not shard.replica_id:
            on_host = shard.device.platform == "cpu" or not shard.data.nbytes
            shards[_bounds(shard.index, array.shape)] = (
                numpy.asarray(shard.data) if on_host else Span.of(_Shard(array, number, shard.data))
            )
            if not on_host:
                packer.note("on a device", array)
    sharding = array.sharding if array.committed else None
    return _array_again, (array.shape, array.dtype, sharding, shards)


@stored("jax.array")
def _array_again(shape: Any, dtype: Any, sharding: Any, saved: dict[Bounds, Any]) -> Any:
    def read(bounds: Bounds) -> Any:
        if isinstance(saved[bounds], numpy.ndarray):
            return saved[bounds]
        region: Region = saved[bounds][0]
        return numpy.frombuffer(region.mapped(), dtype).reshape([b - a for a, b in bounds])

    def part(index: Any) -> Any:
        if _bounds(index, shape) in saved:
            return read(_bounds(index, shape))
        whole = numpy.empty(shape, dtype)
        for bounds in saved:
            whole[tuple(slice(*pair) for pair in bounds)] = read(bounds)
        return whole[index]

    if sharding is None:
        return jax.device_put(part((slice(None),) * len(shape)))
    return jax.make_array_from_callback(shape, sharding, part)


@content_of(ArrayImpl)
def _content(array: Any) -> Any:
    return None if array.is_deleted() else array.__reduce__()


def _place_of(device: Any) -> tuple[str | None, int]:
    """A device's platform (None for the default one, which may differ on a worker) and number."""
    platform = None if device.platform == jax.default_backend() else device.platform
    return platform, jax.devices(platform).index(device)


@reduces(jax.Device)
def _device(packer: Packer, device: Any) -> Any:
    return _device_again, _place_of(device)


@stored("jax.device")
def _device_again(platform: str | None, number: int) -> Any:
    devices = jax.devices(platform)
    return devices[number % len(devices)]


@reduces(jax.sharding.Mesh)
def _mesh(packer: Packer, mesh: Any) -> Any:
    places = [_place_of(device) for device in mesh.devices.flat]
    options = {"axis_types": mesh.axis_types} if hasattr(mesh, "axis_types") else {}
    return _mesh_again, (UNPACKING, places, mesh.devices.shape, mesh.axis_names, options)


@stored("jax.mesh")
def _mesh_again(unpacking: Unpacking, places: Any, shape: Any, names: Any, options: Any) -> Any:
    devices = [_device_again(*place) for place in places]
    if len(set(devices)) < len(devices):
        if unpacking.purpose is not Purpose.PULL:
            unpacking.warn(
                f"A JAX mesh of {len(devices)} devices does not fit this machine, so what was "
                "sharded over it is on one device now. The result will differ in its last bits."
            )
        devices, shape = devices[:1], [1] * len(shape)
    return jax.sharding.Mesh(numpy.array(devices).reshape(shape), names, **options)
