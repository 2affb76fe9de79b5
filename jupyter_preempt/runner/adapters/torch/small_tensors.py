"""Saves a column of small tensors at once, if they are only data on the host. See `state.tables`."""

from __future__ import annotations

import ctypes
import operator
import sys
from typing import Any

import torch

from ...state import array_batches
from ...state.array_batches import ArrayBatch
from ...state.columns import Column, Reader
from ...state.memory import OWN_PART
from ...state.registry import COLUMNS, SMALL_CONTENTS, stored
from ...state.tables import Table, common
from .tensors import CAME_FROM, HOOKS, on_the_host, span_on_the_host

_Tensor, _Storage = torch.Tensor, torch.UntypedStorage
_SORT = operator.attrgetter("is_cpu", "layout", "is_quantized", "is_nested", "requires_grad")
_ONLY_DATA = True, torch.strided, False, False, False
_HOOKS = operator.attrgetter(*(name for name in HOOKS if hasattr(_Tensor, name)), "grad_fn")
_FORM = operator.attrgetter("dtype", "shape")


def _has_more_than_data(tensor: Any) -> bool:
    has_state = tensor.grad is not None or vars(tensor) or any(_HOOKS(tensor))
    return bool(has_state or tensor.is_conj() or tensor.is_neg())


def _bytes_of(storage: Any) -> bytes:
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


def _tensors(table: Table, tensors: list[Any]) -> Column | None:
    numpy, places = sys.modules.get("numpy"), table.packing.places
    if not numpy or common(tensors, _SORT) != _ONLY_DATA or common(tensors, _has_more_than_data):
        return None
    dtype, shape = common(tensors, _FORM)
    layout = common(tensors, _Tensor.storage_offset), tuple(shape), common(tensors, _Tensor.stride)
    storages = list(map(_Tensor.untyped_storage, tensors))
    size = common(storages, _Storage.nbytes)
    if not 0 < size < OWN_PART or common(storages, _Storage.is_shared):
        return None
    if (CAME_FROM or places) and common(
        storages, lambda storage: storage in CAME_FROM or places.name_of(storage) is not None
    ):
        return None
    addresses = numpy.fromiter(map(_Storage.data_ptr, storages), "int64", len(storages))
    batch = ArrayBatch(storages, addresses, size, _bytes_of, span_on_the_host)
    return _revive_tensors, batch, len(tensors), size, dtype, layout


@stored("tensors.tensors")
def _revive_tensors(
    reader: Reader, batch: array_batches.Loaded, count: int, size: int, dtype: Any, layout: Any
) -> list[Any]:
    def alone(data: memoryview) -> Any:
        storage = _Storage(size, device="cpu")
        ctypes.memmove(storage.data_ptr(), bytes(data), size)
        return storage

    storages = array_batches.each_of(
        batch, count, size, alone, lambda memory: on_the_host(memory, size, briefly=False)
    )
    return [torch.empty(0, dtype=dtype, device="cpu").set_(one, *layout) for one in storages]


def _content(tensor: Any) -> Any:
    if _SORT(tensor) != _ONLY_DATA or tensor.is_conj() or tensor.is_neg():
        return None
    if not (0 < tensor.nbytes < OWN_PART and tensor.is_contiguous() and tensor.data_ptr()):
        return None
    return _FORM(tensor), ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


COLUMNS[_Tensor] = _tensors
SMALL_CONTENTS[_Tensor] = _content
