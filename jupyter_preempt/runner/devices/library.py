"""Makes the changes that were saved inside a library's loop, where that is set up for other hardware."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..disk.pieces import Pieces
from ..formats import PreemptError
from ..state.anchor import Anchor, Path
from ..state.reducers import Missing
from ..state.unpacking import Unpacker, Unpacking
from . import tensors
from .merge import Merge
from .parts import is_a

if TYPE_CHECKING:
    from ..refit import Refit

_CONTENT = "content", None


def apply_on_other_hardware(
    anchor: Anchor,
    refit: Refit,
    unpacking: Unpacking,
    pieces: Pieces,
    pack: Sequence[Sequence[str]],
) -> None:
    def find(path: Path) -> Any:
        try:
            return anchor.resolve(path)
        except PreemptError:  # Such as a wrapper that only the old hardware needed.
            return Missing("part of the library's loop")

    unpacker = Unpacker(dataclasses.replace(unpacking, anchored=find, on_host=True), pieces, pack)
    changes = []
    for path, found, spared in unpacker.load():
        live = find(path)
        if is_a(live, torch.Tensor) and _CONTENT in found:
            _give_numbers(live, found.pop(_CONTENT))
        if not is_a(live, torch.nn.parallel.DistributedDataParallel):
            changes.append((path, found, spared))
    merge = Merge(unpacking.warn, strict=True)
    merge.placement.chosen = refit.chosen
    values = {"changes": [found for _, found, _ in changes]}
    merge.run(values, {"set up": anchor.objects()}, {})
    anchor.apply(changes)
    for value in anchor.objects():
        if is_a(value, torch.optim.Optimizer) and "state" in vars(value):
            tensors.follow_parameters(value, lambda tensor, device, _: tensor.to(device))
    refit.fit_loaders(unpacker.objects())


def _give_numbers(live: Any, content: Any) -> None:
    data, gradient, live.requires_grad, _hooks = content
    if data.shape != live.shape:  # It has grown, or is one rank's share of the data.
        if tensors.is_trained(live):
            live.data = data.to(live.device, copy=True)
    elif 0 not in live.stride():
        live.data.copy_(data)
    live.grad = None if gradient is None else gradient.to(live.device, live.dtype, copy=True)
