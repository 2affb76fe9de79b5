"""Reads the packs that `packing` makes."""

from __future__ import annotations

import io
import json
import os
import pickle
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ...formats.errors import PreemptError
from ...formats.pieces import Pieces
from ...formats.secrets import Secrets
from . import columns, device_names, memory, registry, sentinels, set_order
from .packing import NAMESPACE_ID, UNPACKING_ID, WORK
from .selection import Selection

# Pickle names a class or function that is not `@stored` by its module. These are the modules of
# release 0.1.0 whose objects a job's variables can hold, as after `from jupyter_preempt import log`,
# or through the job's replacement of `open`.
_MOVED = {
    f"jupyter_preempt.{old}": f"jupyter_preempt.{new}"
    for old, new in {
        "runner.injob": "runner.job_process.user_api",
        "runner.display": "runner.cell.display",
        "runner.shell": "runner.cell.shell",
        "runner.trainings": "runner.library_loops.tracking",
        "runner.disk.opened": "runner.workdir.append_tracking",
        "runner.disk.workdir": "runner.workdir.working_folder",
        "runner.disk.events": "formats.event_log",
        "runner.secrets": "formats.secrets",
        "runner.formats": "formats.run_layout",
    }.items()
}


class Purpose(Enum):
    """Why a pack is being read, which decides what its objects may do as they are loaded."""

    START = "a job takes the values that it starts from"
    RESUME = "a job goes on from its own checkpoint"
    EDIT = "a job goes on from another's checkpoint, with edited code"
    PULL = "a user looks at results: nothing is opened, started or run"


@dataclass
class Unpacking:
    """The options and the state that are shared by packs which are read together."""

    namespace: dict[str, Any]
    purpose: Purpose
    secrets: Secrets = field(default_factory=Secrets)
    handles: Any = None
    warn: Callable[[str], object] = print
    # Where a notebook function or class that is defined already may be found.
    definitions: Sequence[dict[str, Any]] = ()
    work: str | None = None  # Paths into the writer's working directory are moved to this one.
    revived: dict[Any, Any] = field(default_factory=dict)
    anchored: Any = None  # Finds a live object by its path.
    places: memory.Places = field(default_factory=memory.Places)
    selection: Selection | None = None
    on_host: bool = False  # What was on a device is left on the host, for `devices.merge` to place.
    instead: dict[str, Any] = field(default_factory=dict)  # For stored functions, by their names.
    made_here: Callable[[Any], bool] = lambda definition: False  # Those keep their own defaults.
    remade: Collection[str] = ()  # The variables that have been made again for this machine.
    # The address and the owner of the memory that `Packing.home_of` has named, or None.
    home_at: Callable[[Any], Any] = lambda home: None
    disordered: list[Any] = field(default_factory=list)  # Sets that lack the order which they had.
    reader: Callable[..., PackReading] | None = None  # Takes the place of `Unpacker` in `read`.
    _later: list[Callable[[], object]] = field(default_factory=list)

    def read(self, pieces: Pieces, pack: Sequence[Sequence[str]]) -> Any:
        """Load the first value of a pack."""
        return (self.reader or Unpacker)(self, pieces, pack).load()

    def later(self, action: Callable[[], object]) -> None:
        """Run `action` in `finish`, when the graph is whole and its variables are bound."""
        if self.purpose is not Purpose.PULL:
            self._later.append(action)

    def finish(self) -> None:
        """Run the actions that were put off with `later`."""
        while self._later:
            self._later.pop(0)()


class PackReading:
    """Makes an unpickler read one pack. Each `load` returns the next value that was added to it."""

    memo: Any

    def __init__(self, unpacking: Unpacking, pieces: Pieces, pack: Sequence[Sequence[str]]) -> None:
        pieces.expect(digest for part in pack[:3] for digest in part)
        super().__init__(io.BytesIO(pieces.read(pack[1])))  # type: ignore[call-arg]
        self._unpacking = unpacking
        self._pieces = pieces
        self._pack = pack
        self._index = json.loads(pieces.read(pack[0]))
        self._small = memoryview(pieces.read(pack[2]))
        self._regions: dict[int, memory.Region] = {}
        self._blobs: dict[int, Any] = {}
        self._members: dict[int, Any] = {}  # Of tables, by their numbers.
        self._with_layouts = iter(self._index.get("layouts", ()))
        homes = self._index.get("homes")
        self._homes = self._homes_in(self._bytes_at(*homes)) if homes else {}
        selection = unpacking.selection
        self._hollow = {
            part
            for part, _, _, _, allocator, _ in self._index["regions"]
            if selection and part > 2 and selection.leaves_out(allocator, pack[part])
        }
        wanted = (part for number, part in enumerate(pack) if number not in self._hollow)
        pieces.expect(digest for part in wanted for digest in part)

    def load(self) -> Any:
        load_next = super().load  # type: ignore[misc]
        loaded = load_next()
        for members, layout in load_next() if next(self._with_layouts, False) else ():
            is_wanted = self._unpacking.purpose is not Purpose.PULL
            if is_wanted and not set_order.lay_out(members, layout):
                self._unpacking.disordered.append(members)
        if self._unpacking.purpose is Purpose.PULL:
            device_names.replace_absent(self.objects())
        return loaded

    def objects(self) -> list[Any]:
        """All that has been loaded."""
        return list(
            {id(v): v for v in (*self.memo.copy().values(), *self._members.values())}.values()
        )

    def _load_flat(self, data: Any) -> Any:
        return pickle.loads(data)

    def _homes_in(self, data: Any) -> Any:
        return pickle.loads(data)

    def _fill(self, container: Any, parts: Any, early: Any) -> Any:
        return columns.Reader(self._members, early).fill(container, parts)

    def persistent_load(self, reference: tuple[str, Any]) -> Any:
        kind, key = reference
        unpacking = self._unpacking
        if kind == "stored":
            return unpacking.instead.get(key) or registry.resolve(key)
        if kind == "span":
            return self._span(key)
        if kind in ("table", "member", "same", "batch"):
            return self._of_a_table(kind, key)
        if kind in ("blob", "blob with rows"):
            return self._blob(key) if kind == "blob" else self._blob_with_rows(*key)
        if kind == "secret":
            text = unpacking.secrets.reveal(os.fsdecode(key))
            return text if isinstance(key, str) else os.fsencode(text)
        if kind == "path":
            return key.replace(WORK, unpacking.work or self._index["work"])
        if kind == "library":
            return registry.resolve("builtin.global")(*key)
        if kind == "variable":
            return unpacking.namespace[key]
        if kind in ("anchored", "id"):
            return unpacking.anchored(key) if kind == "anchored" else id(unpacking.anchored(key))
        if kind in ("id of", "sentinel"):
            return id(key) if kind == "id of" else sentinels.find(*key)
        if kind == "stream":
            return getattr(sys, key)
        return {UNPACKING_ID: unpacking, NAMESPACE_ID: unpacking.namespace}[kind]

    def _blob(self, number: int) -> Any:
        if number not in self._blobs:
            data = self._bytes_at(*self._index["blobs"][number])
            self._blobs[number] = self._moved(self._load_flat(data))
        return self._blobs[number]

    def _blob_with_rows(self, number: int, rows: list[tuple[int, Any]]) -> Any:
        """A list of tuples. `rows` are those that other objects refer to as well, by index."""
        flat = self._blob(number)
        for index, row in rows:
            flat[index] = row
        return flat

    def _span(self, number: int) -> tuple[memory.Region, int]:
        region, offset = self._index["spans"][number]
        return self._region(region), offset

    def _of_a_table(self, kind: str, key: Any) -> Any:
        if kind == "table":
            return self._fill(*key)
        if kind == "batch":
            place, shared = self._index["batches"][key]
            return memoryview(self._bytes_at(*place)), {n: self._span(span) for n, span in shared}
        return self._members[key] if kind == "member" else key

    def _moved(self, flat: Any) -> Any:
        """Point the paths in a string or flat sequence at this process's working directory."""
        old, new = self._index.get("work"), self._unpacking.work
        if not (old and new) or old == new:
            return flat
        if type(flat) in (list, tuple):
            return type(flat)(map(self._moved, flat))
        return flat.replace(old, new) if type(flat) is str else flat

    def _bytes_at(self, part: int, start: int, size: int) -> Any:
        return (
            self._small[start : start + size] if part == 2 else self._pieces.read(self._pack[part])
        )

    def _region(self, number: int) -> memory.Region:
        if number not in self._regions:
            part, start, size, *layout = self._index["regions"][number]
            region = self._regions[number] = memory.Region(size, *layout, self._pieces)  # type: ignore[call-arg]
            if number in self._homes:
                region.home = self._unpacking.home_at(self._homes[number])
            if (
                self._unpacking.purpose is Purpose.PULL
            ):  # A kernel has no children to share it with.
                region.allocator = region.allocator.removesuffix("-shared")
            if part == 2:
                region.small = self._small[start : start + size]
            elif self._unpacking.selection and part in self._hollow:
                self._unpacking.selection.note(region, self._pack[part])
            else:
                region.digests = self._pack[part]
        return self._regions[number]


class Unpacker(PackReading, pickle.Unpickler):
    """Reads a pack that is trusted."""

    def find_class(self, module: str, name: str) -> Any:
        """Find a class or function, also by the module that an earlier release had it in."""
        if (module, name) == ("jupyter_preempt.runner.formats", "PreemptError"):
            return PreemptError
        return super().find_class(_MOVED.get(module, module), name)
