"""Saves the casts of weights that autocast keeps until its outermost block ends.

In a block around a whole loop, each forward pass uses the cast from the first one, whatever the
optimizer has done since. torch has no way to read or fill that cache, so both are done by starting a
product under autocast, and stepping in where it casts.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .. import autocast_state

Cast = tuple[Any, Any]  # Its dtype, and its numbers unless a new cast would have the same.


class _StoppedError(Exception):
    pass


class _Product(TorchDispatchMode):  # type: ignore[misc]
    """Stops a product before it is computed, and notes its operand."""

    def __init__(self, cast: Any) -> None:
        """`cast` goes into the cache if that has none. With None, nothing does."""
        super().__init__()
        self._cast = cast
        self.operand: Any = None

    def __torch_dispatch__(self, call: Any, kinds: Any, args: Any = (), options: Any = None) -> Any:
        if call.name() == "aten::mm":
            self.operand = args[0]
        elif self._cast is not None:
            return self._cast
        raise _StoppedError


def _look_up(tensor: Any, dtype: Any, cast: Any = None) -> Any:
    product = _Product(cast)
    torch.autocast_increment_nesting()  # So that the end of our own block clears nothing.
    try:
        casting = torch.autocast(tensor.device.type, dtype, cache_enabled=True)
        with contextlib.suppress(_StoppedError), torch.enable_grad(), casting, product:
            torch.mm(tensor, tensor)
    finally:
        torch.autocast_decrement_nesting()
    return product.operand


def cast_of(tensor: Any) -> Cast | None:
    """What the cache has for a tensor, if anything."""
    if not (tensor.requires_grad and tensor.dtype is torch.float32 and tensor.is_leaf):
        return None
    if not autocast_state.depth(torch) or not (tensor.is_cuda or tensor.is_cpu):
        return None
    cast = _look_up(tensor, torch.float16 if tensor.is_cuda else torch.bfloat16)
    if cast is None or cast is tensor:
        return None
    cast = cast.detach()
    return cast.dtype, None if torch.equal(cast, tensor.detach().to(cast.dtype)) else cast


def put_back(tensor: Any, saved: Cast) -> None:
    """Give the cache this cast of a tensor."""
    dtype, numbers = saved
    cast = (tensor if numbers is None else numbers).detach().to(tensor.device, dtype)
    _look_up(tensor, dtype, cast)
