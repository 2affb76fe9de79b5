"""Sets the random generators for each statement of a rebuild.

A statement may draw more, fewer or elsewhere than it did in the kernel. The generator has then left
the kernel's states, and the next statement goes on from where it is.
"""

from __future__ import annotations

import sys
from typing import Any, TypedDict

from ..state import rng
from ..system.import_hooks import when_imported


class Draws(TypedDict):
    """What the kernel has seen of the generators around one statement. States go by generator."""

    before: dict[str, Any]
    after: dict[str, Any]
    follows_on: list[str]  # The generators whose last use in the kernel is in the rebuild too.
    gpu: int | list[bytes] | None  # A seed or states that the GPUs have got since that use.
    on_a_device: bool
    only_draws: bool  # The statement matters only for the states that it leaves.


class RandomStates:
    """Knows which of the host's generators have left the kernel's states."""

    def __init__(self) -> None:
        self.diverged: set[str] = set()

    def prepare(self, draws: Draws) -> None:
        """Give the generators the kernel's states, but for those that go on from here."""
        if isinstance(gpu := draws["gpu"], int):
            when_imported("torch", lambda: sys.modules["torch"].cuda.manual_seed_all(gpu))
        elif gpu:
            rng.restore({"cuda": gpu})
        self.diverged -= draws["before"].keys() - set(draws["follows_on"])
        rng.restore({n: state for n, state in draws["before"].items() if n not in self.diverged})

    def differ_for(self, draws: Draws) -> bool:
        """Whether one of this statement's generators has left the kernel's states."""
        return not self.diverged.isdisjoint(draws["before"])

    def compare(self, draws: Draws) -> None:
        """After the statement: find which generators it has left elsewhere than in the kernel."""
        now = rng.capture()
        self.forget(draws)
        self.diverged.update(n for n in draws["before"] if now.get(n) != draws["after"].get(n))

    def forget(self, draws: Draws) -> None:
        """Let the next statement have the kernel's states for this one's generators."""
        self.diverged -= draws["before"].keys()
