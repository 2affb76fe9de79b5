"""A LightGBM data set is saved as it was before it was binned, and is binned again when used."""

from __future__ import annotations

from typing import Any

import lightgbm

from ..state.packing import Packer
from ..state.reducers import by_attributes
from ..state.registry import reduces
from .patching import wrap

_RAW = "_preempt_raw"


def _raw(data: Any) -> dict[str, Any]:
    fields = ("label", "weight", "group", "position")  # These can be set after the binning.
    return {**vars(data)[_RAW], **{name: vars(data).get(name) for name in fields}}


@reduces(lightgbm.Dataset)
def _dataset(packer: Packer, data: Any) -> Any:
    return by_attributes(data, _raw(data)) if _RAW in vars(data) else None


def take_apart(data: Any) -> None:
    """Return a data set to its state before binning, so that its next use bins it again."""
    if _RAW in vars(data):
        raw = _raw(data)
        data._free_handle()
        vars(data).clear()
        vars(data).update(raw, _predictor=None)


def _construct(real: Any, data: Any) -> Any:
    if data._handle is None:
        vars(data)[_RAW] = {name: value for name, value in vars(data).items() if name != _RAW}
    return real(data)


def install() -> None:
    wrap(lightgbm.Dataset, "construct", _construct)
