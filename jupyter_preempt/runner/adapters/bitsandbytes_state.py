"""Saves the paged state of bitsandbytes' optimizers, and the settings that they keep by `id()`."""

from __future__ import annotations

from typing import Any

import torch
from bitsandbytes import functional
from bitsandbytes.optim import GlobalOptimManager

from ..state import device_names
from ..state.memory import Region, Span
from ..state.packing import UNPACKING, Packer
from ..state.reducers import by_attributes, by_the_objects
from ..state.registry import reduces, stored
from ..state.unpacking import Purpose, Unpacking


@stored("bitsandbytes.reduce-paged")
def _paged(tensor: Any) -> Any:
    """Reduce a paged tensor. Its memory passes for the host's, but the GPU writes to it unseen."""
    memory = Span(tensor.data_ptr(), tensor.nbytes, tensor, watchable=False)
    return _page_again, (UNPACKING, memory, tuple(tensor.shape), tensor.dtype, tensor.page_deviceid)


@stored("bitsandbytes.paged")
def _page_again(
    unpacking: Unpacking, memory: tuple[Region, int], shape: Any, dtype: Any, index: int
) -> Any:
    device = device_names.present(f"cuda:{index or 0}")
    is_paged = device.type == "cuda" and unpacking.purpose is not Purpose.PULL
    region, offset = memory
    view = (region.mapped() if is_paged else region.view)[offset:]
    saved = torch.frombuffer(view, dtype=dtype, count=torch.Size(shape).numel()).view(shape)
    if not is_paged:
        return saved
    return functional.get_paged(*shape, dtype=dtype, device=device).copy_(saved)


@reduces(GlobalOptimManager)
def _manager(packer: Packer, manager: Any) -> Any:
    saved = dict(vars(manager)), by_the_objects(manager.pid2config)
    return *by_attributes(manager)[:2], saved, None, None, _set_manager


@stored("bitsandbytes.manager")
def _set_manager(manager: Any, saved: tuple[dict[str, Any], list[tuple[Any, Any]]]) -> None:
    attributes, settings = saved
    vars(manager).update(attributes, pid2config={id(part): own for part, own in settings})
