"""Lets loaders, loops and schedules go on at the same share of their length on other hardware."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..adapters.torch import loader_shares
from ..cell.landmarks import extent_of
from ..devices import outline, references, schedules
from ..flow.frames import Loop
from ..flow.iterators import Tape


class EpochShares:
    """Make it before the merge, while the lengths are still the saved ones. Fit after the merge."""

    def __init__(
        self, loaded: list[Any], saved: Mapping[str, Any], fresh: dict[Any, Any], share: float
    ) -> None:
        """`loaded` lists every unpickled object. A rank has `share` times as much of the data."""
        self._loaded = loaded
        self._share = share
        self._saved_schedules = {
            id(one.scheduler): one for one in schedules.find_schedules(loaded, saved)
        }
        self._fresh_schedules = schedules.find_schedules(outline.near(fresh, 100_000), fresh)
        self._orders = loader_shares.shuffled_orders(loaded)
        self._taped = loader_shares.TapedLoader.among(loaded)

    def fit_loaders(self) -> None:
        """Move the iterator of each DataLoader."""
        loader_shares.fit_iterators(self._loaded, self._share, self._orders)
        for one in self._taped:
            one.fit(self._share)

    def fit_loops(
        self, loops: Mapping[str, Loop], set_up: Mapping[str, Loop], extents: Mapping[str, Any]
    ) -> list[float]:
        """Move each saved loop whose length differs here. Returns how many times longer each is.

        `set_up` has the loops as they are here, and `extents` as they were at the landmark.
        """
        ratios = []
        for key, loop in loops.items():
            fresh = set_up.get(key)
            if not (fresh and extents.get(key) == extent_of(loop) != extent_of(fresh)):
                continue
            if not (loop.length and fresh.length):
                continue
            begun = loop.begun * fresh.length // loop.length
            inside = references.replace_within([loop.iterator], lambda step, part: part).values()
            if not any(map(_goes_on_by_itself, inside)):
                for _ in range(begun - fresh.begun):
                    next(fresh.iterator, None)
                loop.iterator, loop.range = fresh.iterator, fresh.range
            ratios.append(fresh.length / loop.length)
            loop.begun, loop.length = begun, fresh.length
        return ratios

    def fit_schedules(self, merged: Callable[[Any], Any], of_loops: list[float]) -> None:
        """Move each scheduler. `merged` gives the object that has taken a fresh one's place."""
        ratios = [*of_loops, self._share]
        # Accelerate's takes a step for each rank.
        if any(type(value).__name__ == "AcceleratedScheduler" for value in self._loaded):
            ratios += [ratio / self._share for ratio in (1, *ratios)]
        for fresh in self._fresh_schedules:
            if old := self._saved_schedules.get(id(merged(fresh.scheduler))):
                schedules.carry_over(old, fresh, ratios)


def _goes_on_by_itself(value: Any) -> bool:
    """Whether it is an iterator that has been brought to its place on this hardware."""
    return loader_shares.is_an_iterator(value) or (type(value) is Tape and value.has_other_items)
