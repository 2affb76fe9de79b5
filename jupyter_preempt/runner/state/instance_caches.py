"""Recognizes the dict in which a library's class keeps its instances, as fsspec's file systems do."""

from __future__ import annotations

from typing import Any

from .registry import from_notebook


def is_one(value: Any) -> bool:
    """Whether this is such a dict. Its keys may name a process or a thread, so no path leads by it."""
    if type(value) is not dict or not value:
        return False
    kind = type(next(iter(value.values())))
    if kind.__module__ == "builtins" or from_notebook(kind):
        return False
    return any(member is value for member in vars(kind).values())
