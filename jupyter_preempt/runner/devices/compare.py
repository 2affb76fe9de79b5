"""Checks the tensors that a rebuild has made against the kernel's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..adapters.torch.tensors import is_dense
from .parts import is_a, parts_of

_BLOCK = 1 << 20
# What was computed on a GPU may have been rounded otherwise. Parameters seldom are.
_CLOSE_FOR_DATA, _CLOSE_FOR_PARAMETERS = 2e-2, 1e-5


def _pairs(saved: Any, fresh: Any) -> Iterator[tuple[Any, Any]]:
    waiting, seen = [(saved, fresh)], set()
    while waiting:
        one, other = waiting.pop()
        if one is other or id(other) in seen:
            continue
        seen.add(id(other))
        if is_a(one, torch.Tensor) and is_a(other, torch.Tensor):
            yield one, other
        elif type(one).__name__ == type(other).__name__:
            parts = parts_of(other)
            waiting += [
                (part, parts[step]) for step, part in parts_of(one).items() if step in parts
            ]
        elif is_a(other, torch.nn.DataParallel):
            waiting.append((one, other.module))


def _is_close(saved: Any, fresh: Any) -> bool:
    tolerance = _CLOSE_FOR_PARAMETERS if is_a(fresh, torch.nn.Parameter) else _CLOSE_FOR_DATA
    blocks = (tensor.detach().reshape(-1).split(_BLOCK) for tensor in (saved, fresh))
    for old, new in zip(*blocks):
        old = old.to(new.device)
        if torch.equal(old, new):
            continue
        if not (new.is_floating_point() or new.is_complex()):
            return False
        if (old - new).nan_to_num().abs().mean() > tolerance * old.nan_to_num().abs().mean():
            return False
    return True


def take_the_kernels_numbers(saved: Any, fresh: Any) -> bool:
    """Copy saved tensors into the fresh ones that differ beyond rounding. Says whether any did."""
    differing = [
        (one, other)
        for one, other in _pairs(saved, fresh)
        if is_dense(one) and is_dense(other) and type(one) is type(other)
        if (one.shape, one.dtype) == (other.shape, other.dtype) and not _is_close(one, other)
    ]
    for one, other in differing:
        if 0 in other.stride():  # An expanded view cannot be written to.
            other.data = one.detach().to(other.device, copy=True)
        else:
            other.data.copy_(one.detach())
    return bool(differing)
