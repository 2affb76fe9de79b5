"""Finds the parameters that a statement fills with random numbers on a GPU.

In the kernel the same statement drew from the CPU's generator. So where a model takes the kernel's
trained numbers, these parameters keep the worker's.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .outline import near
from .parts import is_a

_MOST_PARTS = 100_000


class Drawn(TorchDispatchMode):  # type: ignore[misc]
    """A context manager that notes the GPU storages which are filled with random numbers in it."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, call: Any, kinds: Any, args: Any = (), options: Any = None) -> Any:
        result = call(*args, **(options or {}))
        is_a_draw = torch.Tag.nondeterministic_seeded in call.tags and is_a(result, torch.Tensor)
        if is_a_draw and result.is_cuda and result.nbytes == result.untyped_storage().nbytes():
            self._storages.add(result.untyped_storage())
        return result

    @contextlib.contextmanager
    def preserving(self, values: Iterable[Any]) -> Iterator[None]:
        """Keep the drawn parameters in these values as they are, through a merge inside the block."""
        parts = near(list(values), _MOST_PARTS) if self._storages else ()
        own = [
            (part, part.detach().to("cpu"))
            for part in parts
            if is_a(part, torch.nn.Parameter) and part.is_cuda
            if part.untyped_storage() in self._storages
        ]
        yield
        for parameter, numbers in own:
            if parameter.shape == numbers.shape:
                parameter.data.copy_(numbers)
