"""Restores a checkpoint from inside a library's loop on other hardware."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...formats.errors import PreemptError
from ...formats.pieces import Pieces
from ..adapters.torch import loader_shares
from ..adapters.torch.resharding import SavedShard, Shards, is_sharded
from ..devices import parts, placement
from ..devices.merge import Merge
from ..devices.parts import is_a, parts_of
from ..state.anchor_nodes import ATTRIBUTE, ObjectPath
from ..state.inplace_restore import KIND, Anchor
from ..state.reducers import Missing
from ..state.unpacking import Unpacker, Unpacking
from ..system.hardware import AS_BEFORE

if TYPE_CHECKING:
    from .refit import Refit

_CONTENT = "content", None


def apply_on_other_hardware(
    anchor: Anchor,
    refit: Refit,
    unpacking: Unpacking,
    pieces: Pieces,
    pack: Sequence[Sequence[str]],
) -> None:
    """Like `Anchor.apply`, but copies saved numbers into the tensors that were set up here."""

    def find(path: ObjectPath) -> Any:
        try:
            return anchor.resolve(path)
        except PreemptError:  # Such as a wrapper that only the old hardware needed.
            return Missing("part of the library's loop")

    loading = dataclasses.replace(unpacking, anchored=find, on_host=True)
    loading.instead = {"sharded.tensor": refit.loading(unpacking).instead["sharded.tensor"]}
    unpacker = Unpacker(loading, pieces, pack)
    merge = Merge(unpacking.warn, strict=True)
    merge.placement.chosen = refit.chosen
    changes = []
    for path, found, spared in unpacker.load():
        live = find(path)
        if path and is_sharded(find(path[:-1])):  # Its shard, and how that was cut.
            continue
        is_a_tensor = is_a(live, torch.Tensor) and _CONTENT in found
        kinds = {name.removeprefix("FSDP") for name in (type(live).__name__, found[KIND])}
        if len(kinds) > 1 and not is_a_tensor:
            _refuse_if_learned(path, found)
            continue
        if is_a_tensor:
            _give_numbers(live, found.pop(_CONTENT), merge.shards)
        if not (is_a(live, torch.nn.parallel.DistributedDataParallel) or is_sharded(live)):
            _follow_the_set_ups_devices(live, found, anchor, merge.placement)
            changes.append((path, found, spared))
    values = {"changes": [found for _, found, _ in changes]}
    merge.run(values, {"set up": anchor.objects()}, {})
    refit.fill_shards(merge.shards, "changes", find)
    anchor.apply(changes)
    for value in anchor.objects():
        if is_a(value, torch.optim.Optimizer) and "state" in vars(value):
            placement.follow_parameters(value, lambda tensor, device, _: tensor.to(device))
    loader_shares.fit_iterators(unpacker.objects(), refit.share, {})


def _follow_the_set_ups_devices(
    live: Any, found: dict[Any, Any], anchor: Anchor, places: placement.Placement
) -> None:
    """An attribute that has been given another tensor or device, as a metric's, is placed as here."""
    attributes = {name: value for (view, name), value in found.items() if view == ATTRIBUTE}
    for name, saved in attributes.items():
        if type(saved) not in (torch.Tensor, torch.device) or id(saved) in anchor.paths:
            continue
        own: Any = parts_of(live).get((parts.ATTRIBUTE, name))
        if type(saved) is type(own) is torch.device:
            found[ATTRIBUTE, name] = own
        is_on_a_gpu = is_a(own, torch.Tensor) and not own.is_cpu
        if is_on_a_gpu and type(saved) is torch.Tensor and not saved.requires_grad:
            found[ATTRIBUTE, name] = places.to(saved, own.device)


def _refuse_if_learned(path: ObjectPath, found: dict[Any, Any]) -> None:
    """Raise if changes that have no object to go to here hold weights or an optimizer's state."""
    has_tensor_keys = any(is_a(key, torch.Tensor) for _, key in found)  # An optimizer's state.
    if has_tensor_keys or found[KIND] in ("Parameter", "DTensor"):
        raise PreemptError(
            f"The checkpoint has `{'.'.join(str(key) for _, key in path[1:])}`, which the library "
            f"has not made here. {AS_BEFORE}"
        )


def _give_numbers(live: Any, content: Any, shards: Shards) -> None:
    data, gradient, requires_grad, *_ = content
    if is_a(data, SavedShard) or is_sharded(live):
        shards.pair(data, live, "A weight").requires_grad = requires_grad
        live.grad = None if gradient is None else shards.pair(gradient, torch.zeros_like(live), "")
        return
    live.requires_grad = requires_grad
    if data.shape != live.shape:  # It has grown, or is one rank's share of the data.
        if placement.is_trained(live):
            live.data = data.to(live.device, copy=True)
    elif 0 not in live.stride():
        live.data.copy_(data)
    live.grad = None if gradient is None else gradient.to(live.device, live.dtype, copy=True)
