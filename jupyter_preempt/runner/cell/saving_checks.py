"""Looks over a cell's checkpoints for what would not come back from them, and warns of it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

from ..state.packing import Packing
from ..state.round_trip import Flaw, RoundTrips
from ..state.unsaved_parts import UnsavedParts

_AGAIN_AFTER = 16  # Each type is checked again after so many times as many checkpoints.


class SavingChecks:
    """Checks each type at the first checkpoint that has it, and ever more rarely after that."""

    def __init__(
        self,
        packing: Packing,
        place_of: Callable[[str], str | None],
        warn: Callable[[str], object],
        request_checkpoint: Callable[[], None],
    ) -> None:
        self._packing = packing
        self._parts = UnsavedParts(packing, place_of)
        self._warn = warn
        self._request_checkpoint = request_checkpoint
        self._round_trips = RoundTrips()
        self._count = 0
        self._again_at = _AGAIN_AFTER
        self._flaws: list[Flaw] = []
        self._thread: threading.Thread | None = None

    def look_over(
        self, noted: Mapping[str, list[Any]], variables: Mapping[str, Any], is_in_a_hurry: bool
    ) -> None:
        """Call with what a checkpoint's packer has noted. The round trips run in the background."""
        self._tell(variables, noted.get("left out", []))
        self._count += 1
        if is_in_a_hurry or (self._thread and self._thread.is_alive()):
            return
        if self._count >= self._again_at:
            self._again_at *= _AGAIN_AFTER
            self._round_trips.forget()
        if wait := self._round_trips.start(noted.get("example", ()), self._packing):
            self._thread = threading.Thread(
                target=self._collect, args=(wait,), name="preempt", daemon=True
            )
            self._thread.start()

    def _collect(self, wait: Callable[[], list[Flaw]]) -> None:
        if flaws := wait():
            self._flaws += flaws
            self._request_checkpoint()  # It tells of them, or does without the broken pickles.

    def conclude(self, variables: Mapping[str, Any]) -> None:
        """Wait for the round trips that are under way, since the results are saved the same way."""
        if self._thread:
            self._thread.join()
        self._tell(variables, [])

    def _tell(self, variables: Mapping[str, Any], left_out: list[Any]) -> None:
        flaws = [self._flaws.pop(0) for _ in list(self._flaws)]
        for message in self._parts.messages(left_out, flaws, variables):
            self._warn(message)
