"""Checks the tensors that a rebuild has made against the kernel's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..adapters.torch.tensors import is_dense
from .parts import ITEM, is_a, parts_of

_BLOCK = 1 << 20
# What was computed on a GPU may have been rounded otherwise. Parameters seldom are.
_CLOSE_FOR_DATA, _CLOSE_FOR_PARAMETERS = 2e-2, 1e-5
_CLOSE_IN_16_BITS = 2**-8
_ENOUGH_NUMBERS = 4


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
            # An optimizer may list parameters in the order of a set. Their model has them too.
            parts = {
                step: part
                for step, part in parts_of(other).items()
                if not (step[0] == ITEM and is_a(part, torch.nn.Parameter))
            }
            waiting += [
                (part, parts[step]) for step, part in parts_of(one).items() if step in parts
            ]
        elif is_a(other, torch.nn.DataParallel):
            waiting.append((one, other.module))


def _tolerance(old: Any, new: Any, is_a_parameter: bool) -> float:
    """By what share of their mean size two blocks may differ through rounding alone."""
    if new.dtype in (torch.uint8, torch.int8):  # As the codes of quantized numbers.
        return _CLOSE_FOR_DATA
    if not (new.is_floating_point() or new.is_complex()):
        return 0.0
    if not is_a_parameter:
        return _CLOSE_FOR_DATA
    has_few_digits = not new.is_complex() and any(map(_has_been_halved, (old, new)))
    return _CLOSE_IN_16_BITS if has_few_digits else _CLOSE_FOR_PARAMETERS


def _has_been_halved(block: Any) -> bool:
    """Whether its numbers have been rounded to 16 bits. A few that fit there do not show that."""
    block = block.float()
    fits = (torch.equal(block.to(half).float(), block) for half in (torch.bfloat16, torch.float16))
    return any(fits) and len(block.unique()) >= _ENOUGH_NUMBERS


def _unequal_blocks(saved: Any, fresh: Any) -> Iterator[tuple[Any, Any]]:
    blocks = (tensor.detach().reshape(-1).split(_BLOCK) for tensor in (saved, fresh))
    for old, new in zip(*blocks):
        if not torch.equal(old := old.to(new.device), new):
            yield old, new


def _is_close(saved: Any, fresh: Any) -> bool:
    is_a_parameter = is_a(fresh, torch.nn.Parameter)
    # Each device packs quantized weights in its own way. Their scales are compared.
    if is_a_parameter and not (fresh.is_floating_point() or fresh.is_complex()):
        return True
    for old, new in _unequal_blocks(saved, fresh):
        if not (tolerance := _tolerance(old, new, is_a_parameter)):
            return False
        if not new.is_complex():
            old, new = old.float(), new.float()
        if (old - new).nan_to_num().abs().mean() > tolerance * old.nan_to_num().abs().mean():
            return False
    return True


def take_the_kernels_numbers(saved: Any, fresh: Any) -> bool:
    """If a fresh tensor differs beyond rounding, copy the saved ones in. Says whether one did."""
    pairs = [
        (one, other)
        for one, other in _pairs(saved, fresh)
        if is_dense(one) and is_dense(other) and type(one) is type(other)
        if (one.shape, one.dtype) == (other.shape, other.dtype)
    ]
    if all(_is_close(one, other) for one, other in pairs):
        return False
    for one, other in pairs:
        if not next(_unequal_blocks(one, other), None):  # Its memory may be read-only.
            continue
        if 0 in other.stride():  # An expanded view cannot be written to.
            other.data = one.detach().to(other.device, copy=True)
        else:
            other.data.copy_(one.detach())
    return True
