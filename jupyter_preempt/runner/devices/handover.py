"""What a kernel tells a rebuild about the values that it hands over at one point."""

from __future__ import annotations

from typing import Any, TypedDict

from .outline import Outline

PLACED = "<placed>"  # In a pack: pairs of a parameter and where the kernel has seen it being put.


class Handover(TypedDict):
    """The values are merged into those that the rebuild has made so far."""

    # The variables that bring in the work of a training, or whose numbers `--send` has asked for.
    # In the others, the worker has had the last word on every setting.
    worked_on: list[str]
    outlines: dict[Any, Outline | None]  # What they were like before that work, where known.
    mates: list[str]  # These come along only because they share memory with the others.
    snapshots: dict[str, str]  # The packs of the variables that come from a snapshot.
    ahead: list[str]  # These have tensors whose numbers the kernel has changed since.
    unknown: list[str]  # These have no snapshot. At best, their final values stand in.
