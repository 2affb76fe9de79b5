"""Rescales the gradients so far where other hardware switches AMP's scaler on or off."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

from .parts import is_a


def scalers_in(objects: Iterable[Any]) -> list[Any]:
    """Those that are a `GradScaler`."""
    kind = getattr(sys.modules.get("torch.amp"), "GradScaler", ())
    return [value for value in objects if is_a(value, kind)]


def scales_of(scalers: Iterable[Any], about_to_be_used: Collection[Any] = ()) -> list[float]:
    """What the scalers that are in use multiply a loss by. One that has no scale yet is not in use."""
    in_use = (
        scaler
        for scaler in scalers
        if scaler.is_enabled() and (scaler._scale is not None or scaler in about_to_be_used)
    )
    return sorted({scaler.get_scale() for scaler in in_use})


def rescale(
    objects: Iterable[Any], before: list[float], after: list[float], warn: Callable[[str], object]
) -> None:
    """Bring the gradients of the tensors among `objects` from one scale to the other."""
    if bool(before) == bool(after):
        return
    tensors = (value for value in objects if is_a(value, sys.modules["torch"].Tensor))
    gradients = {id(t.grad): t.grad for t in tensors if t.is_leaf and t.grad is not None}
    if gradients and len(before or after) > 1:
        warn(
            "The job has several GradScalers, which this hardware switches on or off. If the "
            "checkpoint came while gradients were being added up, one step is of the wrong size."
        )
    ratio = max(after, default=1.0) / max(before, default=1.0)
    for gradient in gradients.values():
        gradient.detach().mul_(ratio)
