"""Runs in a pool's worker, which has to import this, so it needs nothing else."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def numbered(
    number: int, function: Callable[..., Any], args: Any, keywords: Any
) -> tuple[int, Any]:
    """Make a call, and return its result under this number."""
    return number, function(*args, **keywords)
