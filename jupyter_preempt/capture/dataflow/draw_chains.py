"""Finds the random draws that follow on from one which depends on the device.

On a GPU, some draws come from another generator, or are of another size. That changes all later ones.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..kernel.history import Statement
from .effects import Analysis


def generators_used_by(statement: Statement) -> set[str]:
    """The generators that it has drawn from or seeded. All of torch's count as one."""
    drew = statement.run.drew if statement.run else ()
    return {"torch" if name in ("cuda", "mps") else name for name in drew}


class DrawChains:
    """Is shown each statement in turn. `before` has, by index, those that have to draw first."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self.before: dict[int, list[Statement]] = {}
        self._chains: dict[str, list[Statement]] = {}  # By generator.
        self._seeded: set[str] = set()

    def wait_for_all(self, index: int) -> None:
        """The code at this index has not run in the kernel, so it may use any generator."""
        self.before[index] = self._in_the_chains_of(self._chains)

    def start_anew(self) -> None:
        """All generators have been given states that no statement makes."""
        self._chains = {}

    def follow(self, statement: Statement, depends_on_devices: bool) -> bool:
        """Note a statement's draws. Returns whether they follow on from some that may differ."""
        self._note_seeds(statement)
        used = generators_used_by(statement) & self._seeded  # With no seed, any draw will do.
        if not self._analysis.can_be_rebuilt(statement):
            self._chains.update({name: [] for name in used})  # They go on from the kernel's states.
            return False
        self.before[statement.index] = earlier = self._in_the_chains_of(used)
        for name in used if earlier or depends_on_devices else ():
            self._chains.setdefault(name, []).append(statement)
        return bool(earlier)

    def _in_the_chains_of(self, generators: Iterable[str]) -> list[Statement]:
        return [statement for name in generators for statement in self._chains.get(name, ())]

    def _note_seeds(self, statement: Statement) -> None:
        """torch is seen to be seeded. For the other generators, the name of a call has to say so."""
        if not (run := statement.run):
            return
        self._seeded.discard("torch")
        if run.seeding_after:
            self._seeded.add("torch")
        if run.seeding_after is not run.seeding:
            self._chains["torch"] = []
        if self._analysis.of(statement).seeds:
            others = generators_used_by(statement) - {"torch"}
            self._seeded |= others
            if not statement.binds:  # Otherwise it may have drawn too.
                self._chains.update({name: [] for name in others})
