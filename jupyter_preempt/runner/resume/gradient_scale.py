"""Rescales the gradients so far where other hardware switches AMP's scaler on or off."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch

from ..devices.parts import is_a


def is_a_scaler(kind_name: str) -> bool:
    """By the name of its class, which is all that a library's checkpoint has of it."""
    return kind_name.endswith("GradScaler")


def scalers_in(objects: Iterable[Any]) -> list[dict[str, Any]]:
    """The attributes of each scaler."""
    return [vars(value) for value in objects if is_a_scaler(type(value).__name__)]


def scales_of(scalers: Iterable[Mapping[str, Any]]) -> set[float]:
    """What those that are switched on multiply a loss by."""
    scales = set()
    for scaler in scalers:
        if scaler.get("_enabled", True):
            scale = scaler.get("_scale")
            scale = scaler.get("_init_scale") if scale is None else scale
            if scale is not None:
                scales.add(float(scale))
    return scales


def rescale(before: set[float], objects: Collection[Any], warn: Callable[[str], object]) -> None:
    """Give the gradients among `objects`, which have the scale `before`, that of their scaler here."""
    after = scales_of(scalers_in(objects))
    if bool(before) == bool(after):
        return
    leaves = (value for value in objects if is_a(value, torch.Tensor) and value.is_leaf)
    gradients = {id(leaf.grad): leaf.grad for leaf in leaves if leaf.grad is not None}
    if gradients and len(before | after) > 1:
        warn(
            "The job has several GradScalers, which this hardware switches on or off. If the "
            "checkpoint came while gradients were being added up, one step is of the wrong size."
        )
    ratio = max(after, default=1.0) / max(before, default=1.0)
    for gradient in gradients.values():
        gradient.detach().mul_(ratio)
