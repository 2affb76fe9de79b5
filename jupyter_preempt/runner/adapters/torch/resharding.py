"""Puts what the ranks of a `fully_shard` job have saved into the shards of another number of ranks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ....formats.errors import PreemptError
from ...system.hardware import AS_BEFORE


def is_sharded(tensor: Any) -> bool:
    """Whether this is a `DTensor`."""
    return hasattr(type(tensor), "to_local")


class SavedShard:
    """Is loaded in place of a `DTensor`, whose process group is gone."""

    is_leaf = True

    def __init__(self, local: Any, spec: Any, requires_grad: bool, shape: Any, corner: Any) -> None:
        self.local, self.spec, self.requires_grad = local, spec, requires_grad
        self.shape, self.corner = shape, corner
        self.grad: SavedShard | None = None


def corner_of(tensor: Any) -> list[int] | None:
    """Where this rank's shard begins in the whole tensor. None if it is not one block of that."""
    corner, left, spec = [0] * tensor.dim(), list(tensor.shape), tensor._spec
    if spec.mesh.get_coordinate() is None:
        return None
    for placement, count, own in zip(spec.placements, spec.mesh.shape, spec.mesh.get_coordinate()):
        if type(placement).__name__ == "Shard":
            size = -(-left[placement.dim] // count)
            start = min(size * own, left[placement.dim])
            corner[placement.dim] += start
            left[placement.dim] = min(size, left[placement.dim] - start)
        elif type(placement).__name__ not in ("Replicate", "Partial", "_NormPartial"):
            return None
    return corner


def _copy_overlap(target: Any, source: Any, source_corner: Sequence[int] | None) -> None:
    corner = corner_of(target) if is_sharded(target) else [0] * target.dim()
    if corner is None or source_corner is None:
        raise PreemptError(
            f"A tensor is sharded in a way that cannot be spread over other hardware. {AS_BEFORE}"
        )
    local = (target._local_tensor if is_sharded(target) else target).data
    for dimension, (here, there) in enumerate(zip(corner, source_corner)):
        start = max(here, there)
        length = min(here + local.shape[dimension], there + source.shape[dimension]) - start
        if length <= 0:
            return
        local = local.narrow(dimension, start - here, length)
        source = source.narrow(dimension, start - there, length)
    local.copy_(source)


class Shards:
    """Maps saved shards to this rank's new tensors, and fills those from every earlier rank.

    The ranks ran the same code, so each one's n-th saved shard is a part of the same tensor.
    """

    def __init__(self) -> None:
        self._targets: dict[int, Any] = {}  # By the id of one rank's shard.
        self._example: Any = None

    def pair(self, saved: Any, fresh: Any, label: str) -> Any:
        """Make `fresh` the target of a saved shard or tensor, and return it."""
        if tuple(saved.shape) != tuple(fresh.shape):
            raise PreemptError(
                f"`{label}` has the shape {tuple(fresh.shape)} here, and had {tuple(saved.shape)} at "
                "the checkpoint. Resume the job on the hardware that it had."
            )
        if is_sharded(fresh):
            self._example = fresh
        self._take(saved, fresh)
        if fresh.is_leaf:
            fresh.requires_grad, fresh.grad = saved.requires_grad, None
        if fresh.is_leaf and saved.grad is not None:
            fresh.grad = self._take(saved.grad, torch.zeros_like(fresh))
        return fresh

    def _take(self, saved: Any, target: Any) -> Any:
        if isinstance(saved, SavedShard):
            self._targets[id(saved)] = target
        else:
            _copy_overlap(target, saved.detach(), [0] * saved.dim())
        return target

    def alone(self, saved: SavedShard) -> Any:
        """Make a target for a shard that has no fresh counterpart, such as an optimizer's state."""
        if id(saved) not in self._targets:
            if saved.requires_grad:
                raise PreemptError(
                    "The job has sharded a model since its first step, which cannot be set up anew. "
                    "Resume it on the hardware that it had."
                )
            self._take(saved, self._zeros_for(saved))
        return self._targets[id(saved)]

    def _zeros_for(self, saved: SavedShard) -> Any:
        if self._example is None:
            return torch.zeros(saved.shape, dtype=saved.local.dtype)
        from torch.distributed import tensor

        mesh, placements = self._example.device_mesh, saved.spec.placements
        return tensor.zeros(
            saved.shape, dtype=saved.local.dtype, device_mesh=mesh, placements=placements
        )

    def add_to_the_gradient(self, saved: SavedShard, whole: Any) -> None:
        """Add this rank's part of a whole gradient to that of a saved shard's target."""
        target = self._targets[id(saved)]
        part = self._take(whole, torch.zeros_like(target))
        target.grad = part if target.grad is None else target.grad + part

    def fill(self, own: Sequence[SavedShard], of_each_rank: Iterable[Sequence[SavedShard]]) -> None:
        """Copy into each target what it overlaps of every earlier rank's shard."""
        for shards in of_each_rank:
            if [shard.shape for shard in shards] != [shard.shape for shard in own]:
                raise PreemptError(
                    "The ranks have saved different sharded tensors, so they cannot be spread over "
                    "other hardware. Resume the job on the hardware that it had."
                )
            for one, shard in zip(own, shards):
                if id(one) in self._targets:
                    _copy_overlap(self._targets[id(one)], shard.local.detach(), shard.corner)
