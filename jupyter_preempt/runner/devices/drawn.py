"""Watches what a rebuild's statements do with tensors after a training that it leaves out.

The kernel's numbers take the place of the worker's at the end. But where such a statement fills a
parameter with numbers that were drawn on the worker, the kernel had drawn others. Those parameters
keep the worker's.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .outline import MOST_PARTS, near
from .parts import is_a

_COPIES = ("aten::copy_", "aten::clone", "aten::_to_copy")


def _storages_in(values: Iterable[Any]) -> set[Any]:
    tensors = (part for part in near(list(values), MOST_PARTS) if _is_plain(part))
    return {tensor.untyped_storage() for tensor in tensors}


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided


def _masks(call: Any, args: Any) -> bool:
    """Whether the size of a result follows from numbers. For indexing, that takes a mask."""
    masks = (part for part in tree_leaves(args[1:]) if _is_plain(part) and part.dtype is torch.bool)
    return call.name() != "aten::index.Tensor" or next(masks, None) is not None


class Drawn(TorchDispatchMode):  # type: ignore[misc]
    """A context manager that notes the storages which are filled with the worker's random numbers."""

    def __init__(self, drawn_here: Iterable[Any], from_the_kernel: Iterable[Any]) -> None:
        """`drawn_here` are values with such numbers, except in what they share with the others."""
        super().__init__()
        self._sources = weakref.WeakSet(_storages_in(drawn_here) - _storages_in(from_the_kernel))
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._mixed: weakref.WeakSet[Any] = weakref.WeakSet()  # These have any of the GPU's draws.
        self.has_read_numbers = False  # Whether any have been taken out of a tensor.

    def __torch_dispatch__(self, call: Any, kinds: Any, args: Any = (), options: Any = None) -> Any:
        result = call(*args, **(options or {}))
        self._follow_draws(call, args, result)
        self.has_read_numbers |= torch.Tag.dynamic_output_shape in call.tags and _masks(call, args)
        if not _is_plain(result):
            self.has_read_numbers |= type(result) in (bool, int, float)
            return result
        is_a_copy = call.name() in _COPIES
        source: Any = args[call.name() == "aten::copy_"] if is_a_copy else None
        if _is_plain(source):
            self.has_read_numbers |= result.is_cpu and not source.is_cpu
            is_drawn = any(source.untyped_storage() in s for s in (self._sources, self._storages))
        else:
            is_drawn = result.is_cuda and torch.Tag.nondeterministic_seeded in call.tags
        if result.nbytes == result.untyped_storage().nbytes() and (is_drawn or is_a_copy):
            (self._storages.add if is_drawn else self._storages.discard)(result.untyped_storage())
        return result

    def _follow_draws(self, call: Any, args: Any, result: Any) -> None:
        # Attention has this tag whether or not it has dropout.
        draws = torch.Tag.nondeterministic_seeded in call.tags and "attention" not in call.name()
        given = filter(_is_plain, tree_leaves(args)) if self._mixed else ()
        follows = any(tensor.untyped_storage() in self._mixed for tensor in given)
        for tensor in filter(_is_plain, tree_leaves(result)) if draws or follows else ():
            if follows or tensor.is_cuda:
                self._mixed.add(tensor.untyped_storage())

    def loses_draws(self, value: Any) -> bool:
        """Whether a value has numbers from the GPU's draws that `preserving` does not keep."""
        tensors = filter(_is_plain, near(value, MOST_PARTS)) if self._mixed else ()
        return any(t.untyped_storage() in self._mixed and not self._keeps(t) for t in tensors)

    def _keeps(self, tensor: Any) -> bool:
        return tensor.untyped_storage() in self._storages and is_a(tensor, torch.nn.Parameter)

    @contextlib.contextmanager
    def preserving(self, values: Iterable[Any]) -> Iterator[None]:
        """Keep the drawn parameters in these values as they are, through a merge inside the block."""
        parts = near(list(values), MOST_PARTS) if self._storages else ()
        own = [
            (p, p.detach().to("cpu", copy=True)) for p in filter(_is_plain, parts) if self._keeps(p)
        ]
        yield
        for parameter, numbers in own:
            if parameter.shape == numbers.shape:
                parameter.data.copy_(numbers)
