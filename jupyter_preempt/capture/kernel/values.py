"""Looks into the kernel's variables without changing them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ...runner.rewrite import names
from ...runner.rewrite.sources import Source
from ...runner.state import groups
from ...runner.state.definitions import global_reads
from ...runner.state.packing import Packer, Packing
from ...runner.state.registry import UnsaveableError
from .. import progress


@dataclass
class Inspection:
    """What a trial serialization of one variable has found."""

    packer: Packer
    problem: str | None  # Why it cannot be sent, completing "it ...".

    def noted(self, kind: str) -> list[Any]:
        """What the serializer met of one kind, such as "module" or "source"."""
        return self.packer.found.get(kind, [])

    @functools.cached_property
    def size(self) -> int:
        return self.packer.size()

    @property
    def sources(self) -> list[Source]:
        """The source code of the notebook's functions and classes in the value."""
        return list(dict.fromkeys(self.noted("source")))

    @property
    def reads(self) -> list[tuple[Source, names.Read]]:
        """The globals that the notebook's functions and classes in it read when they are used."""
        closures = dict(self.noted("closure"))
        return [
            (source, read)
            for source in self.sources
            for read in global_reads(source)
            if read.within and read.name not in closures.get(source, ())
        ]


class Values:
    """Inspects the kernel's variables by serializing them on trial, each only once."""

    def __init__(self, variables: Mapping[str, Any], packing: Packing) -> None:
        self.variables = variables
        self.packing = packing
        self._inspected: dict[tuple[str, frozenset[str]], Inspection] = {}

    def named(self, replayed: Iterable[str]) -> dict[int, str]:
        """The replayed variables, which a sent value refers to instead of holding a copy."""
        present = [name for name in sorted(replayed) if name in self.variables]
        return {id(self.variables[n]): n for n in present if groups.can_change(self.variables[n])}

    def inspect(self, name: str, replayed: Iterable[str] = ()) -> Inspection:
        """Serialize a variable on trial, with references in place of the `replayed` ones."""
        key = name, frozenset(replayed) - {name}
        if key not in self._inspected:
            packing = dataclasses.replace(self.packing, named=self.named(key[1]), trial=True)
            with progress.doing(f"looking through {name}"):
                self._inspected[key] = _inspect(self.variables[name], packing)
        return self._inspected[key]

    def size_of(self, wanted: Iterable[str], replayed: Iterable[str]) -> int:
        """Estimate the bytes of these variables, with what they share counted once."""
        packers = [self.inspect(name, replayed).packer for name in wanted]
        sizes = {span.address: span.size for packer in packers for span in packer.spans}
        for batch in (batch for packer in packers for batch in packer.batches):
            sizes.update(dict.fromkeys(batch.addresses.tolist(), batch.size))
        return sum(sizes.values())

    def memory(self, wanted: Iterable[str], replayed: Iterable[str] = ()) -> dict[str, set[Any]]:
        """For each of these variables, the identities of the objects and buffers in it."""
        replayed = frozenset(replayed)
        present = [name for name in wanted if name in self.variables]
        return groups.memory_of({name: self.inspect(name, replayed).packer for name in present})


def _inspect(value: Any, packing: Packing) -> Inspection:
    try:
        return Inspection(Packer(packing).add(value), None)
    except UnsaveableError as error:
        packer = Packer(dataclasses.replace(packing, lenient=True))
        try:
            packer.add(value)
        except UnsaveableError:
            packer = Packer(packing)
        return Inspection(packer, str(error))
