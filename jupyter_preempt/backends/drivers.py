"""Keeps one driver for each launch, for the backends that follow a launch in a thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from .base import Target

_FIRST_LOOK = 12.0  # Seconds for which a driver that takes a launch over may find out its state.


class Driver(Protocol):
    """Follows one launch. `informed` is set once it knows the state."""

    informed: threading.Event

    def update(self, target: Target) -> None: ...


D = TypeVar("D", bound=Driver)


class Drivers(Generic[D]):
    """`make(target, is_new)` starts a driver."""

    def __init__(self, make: Callable[[Target, bool], D]) -> None:
        self._make = make
        self._by_tag: dict[str, D] = {}

    def start(self, target: Target) -> None:
        """Drive a new launch, and forget the job's earlier ones."""
        for earlier in target.job.launches[:-1]:
            self._by_tag.pop(earlier.tag, None)
        self.of(target, is_new=True)

    def of(self, target: Target, is_new: bool = False) -> D:
        tag = target.launch.tag
        if tag not in self._by_tag:
            self._by_tag[tag] = self._make(target, is_new)
            self._by_tag[tag].informed.wait(0 if is_new else _FIRST_LOOK)
        self._by_tag[tag].update(target)
        return self._by_tag[tag]

    def forget(self, target: Target) -> None:
        self._by_tag.pop(target.launch.tag, None)
