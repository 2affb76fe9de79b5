"""Tensors whose device is not known, and which find it out when they are first used."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..state.registry import stored

_STAY = (torch.Tensor.cpu, torch.Tensor.to, torch.Tensor.pin_memory)  # Their results are placed.


@stored("unplaced.tensor")
class Unplaced(torch.Tensor):  # type: ignore[misc]
    """A tensor that was made on a machine with no GPU, so that its intended device is not known.

    It stays on the CPU until an operation fails for mixing it with a GPU's tensors. Then it moves
    there, and is an ordinary tensor from then on.
    """

    @classmethod
    def __torch_function__(cls, call: Any, kinds: Any, args: Any = (), options: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            given = [part for part in tree_leaves((args, options)) if torch.is_tensor(part)]
            try:
                result = call(*args, **(options or {}))
            except RuntimeError:
                if not _move_to_the_gpu(given):
                    raise
                return call(*args, **(options or {}))
            if call not in _STAY and all(type(t) is Unplaced or not t.dim() for t in given):
                _mark_as_unplaced(result, given)
            return result

    def _plain(self) -> Any:
        return torch.Tensor._make_subclass(torch.Tensor, self)

    def __repr__(self) -> str:
        return repr(self._plain())

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._plain(), memo).as_subclass(Unplaced)


def _move_to_the_gpu(operands: list[Any]) -> bool:
    """Move the unplaced operands to the device of the others. False if all are on the CPU."""
    device = next((tensor.device for tensor in operands if not tensor.is_cpu), None)
    if device is None:
        return False
    for tensor in operands:
        if type(tensor) is Unplaced:
            tensor.data = tensor.data.to(device)
            tensor.__class__ = torch.Tensor
    return True


def _mark_as_unplaced(result: Any, operands: list[Any]) -> None:
    """What is computed from unplaced tensors alone has no known device either."""
    for part in tree_leaves(result):
        is_new = type(part) is torch.Tensor and all(part is not tensor for tensor in operands)
        if is_new and part.is_cpu and not part.requires_grad:
            part.__class__ = Unplaced
