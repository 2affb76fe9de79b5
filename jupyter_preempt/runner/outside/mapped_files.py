"""Who can have changed a file that is mapped into memory. Such writes leave no trace of their own."""

from __future__ import annotations

import os

from ...formats.run_layout import RunLayout
from .segments import state_of

_BETWEEN_HEARTBEATS = 12_000_000_000


def note(layout: RunLayout, path: str) -> None:
    """Say that this job maps a file to write into it."""
    with open(layout.mapped, "ab") as listing:
        listing.write(os.fsencode(path) + b"\0")


def is_shared(layout: RunLayout, path: str, since: int) -> bool:
    """Whether a job beside this one maps the file, and has run since that time in nanoseconds."""
    for listing in layout.root.parent.glob(f"*/{layout.mapped.name}"):
        other = RunLayout(listing.parent)
        maps_it = other != layout and os.fsencode(path) in listing.read_bytes().split(b"\0")
        if maps_it and any(end_of(other, attempt) > since for attempt in other.attempt_numbers()):
            return True
    return False


def end_of(layout: RunLayout, attempt: int) -> int:
    """The latest time at which an attempt can have been running."""
    return state_of(str(layout.events(attempt))).time + _BETWEEN_HEARTBEATS
