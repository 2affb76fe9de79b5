"""A waiting job's place in line. That takes everyone's jobs, so it is only fetched for a viewer."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence

from ...model.observations import Observation, Pending
from ...model.records import changed
from ...model.viewing import is_viewed
from ..base import Target
from .queue import QueueListing

_FRESH = 30.0


class PlacesInLine:
    """Remembers the places of the jobs that are being looked at."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[float, int]] = {}  # By launch: since when, and the place.

    def add_to(
        self, targets: Sequence[Target], seen: Sequence[Observation], own: QueueListing
    ) -> list[Observation]:
        """The observations, with the place of each waiting job that somebody looks at."""
        now = time.monotonic()
        self._known = {tag: pair for tag, pair in self._known.items() if now - pair[0] < _FRESH}
        rows = {
            target.launch.tag: row
            for target, one in zip(targets, seen, strict=True)
            if isinstance(one, Pending) and one.queue and is_viewed(target.folder)
            if (row := own.in_line(one.queue.id))
        }
        if rows.keys() - self._known.keys():
            partitions = {name for row in rows.values() for name in row.partitions.split(",")}
            everyones = QueueListing.take(targets[0].transport, waiting_in=partitions)
            self._known.update({tag: (now, everyones.place_of(row)) for tag, row in rows.items()})
        return [
            dataclasses.replace(one, queue=changed(one.queue, position=self._known[tag][1]))
            if isinstance(one, Pending) and one.queue and (tag := target.launch.tag) in rows
            else one
            for target, one in zip(targets, seen, strict=True)
        ]
