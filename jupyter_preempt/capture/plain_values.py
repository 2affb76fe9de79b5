"""Tells settings from other values."""

from __future__ import annotations

import sys
from typing import Any

from ..runner.state.packing import ATOMS
from ..runner.state.registry import from_notebook


def is_plain(value: Any, depth: int = 4) -> bool:
    """Whether this is a setting: numbers and text, perhaps in a container or a config object."""
    kind = type(value)
    if kind in ATOMS or kind is range or kind.__module__.startswith("pathlib"):
        return True
    torch = sys.modules.get("torch")
    if torch and kind in (torch.device, torch.dtype):
        return True
    if not depth:
        return False
    if kind in (list, tuple, set, dict):
        items = value.values() if kind is dict else value
        return len(value) <= 1000 and all(is_plain(item, depth - 1) for item in items)
    is_record = from_notebook(kind) or kind.__name__ in ("Namespace", "SimpleNamespace")
    return is_record and hasattr(value, "__dict__") and is_plain(vars(value), depth - 1)
