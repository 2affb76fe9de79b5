"""Notes the *landmark*: where a job's set-up ends, and what its values look like there.

A resume on other hardware runs the set-up again, up to the same place: see `refit`. That place is the
end of the first step in which an optimizer has stepped, or the call of a library that trains. Until
there is one of those, it is the end of the first step of the latest outermost loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...formats.checkpoint_details import LANDMARK, LandmarkDetails
from ...formats.checkpoints import Checkpoint
from ...formats.pieces import Pieces
from ..devices import classes, outline
from ..flow.frames import Frame, Loop, receiver_of_the_call
from ..state.memory import Blob, Part, data_of
from ..state.packing import Packer, Packing
from ..state.variables import values_in
from . import open_generators


def position_of(stack: Sequence[Frame]) -> list[list[str]]:
    """For each frame: its function's path, and the key of the resume point where it stands."""
    return [[frame.outline.source.path, frame.at] for frame in stack]


def values_of(found: Mapping[str, Any], frames: Sequence[tuple[str, Any]]) -> dict[Any, Any]:
    """Collect the variables, the classes' attributes and the functions' locals in one dict.

    Each of `frames` is a function's path and its cells.
    """
    values: dict[Any, Any] = {**found, **classes.attributes_in(found)}
    for path, cells in frames[1:]:
        values.update({("local", path, name): value for name, value in values_in(cells).items()})
    return values


def loops_in(frames: Sequence[tuple[str, dict[str, Any]]]) -> dict[str, Loop]:
    """The open loops by a key of their own. Each of `frames` is a function's path and its slots."""
    slots = ((path, key, slot) for path, own in frames for key, slot in own.items())
    return {f"{path} {key}": slot for path, key, slot in slots if type(slot) is Loop}


def _loaders_in(loops: Mapping[str, Loop]) -> dict[Any, Any]:
    """The data sets and samplers that these loops read from, which may be in no variable."""
    from ..adapters.torch import loader_shares

    found: dict[Any, Any] = {}
    for key, loop in loops.items():
        iterators = filter(loader_shares.is_an_iterator, open_generators.behind([loop.iterator]))
        for number, iterator in enumerate(iterators):
            found["loop", key, f"loader {number}"] = loader_shares.sources_of(iterator)
    return found


def add_unnamed(values: dict[Any, Any], frames: Sequence[tuple[str, dict[str, Any]]]) -> None:
    """Add what only the frames' slots may hold: loaders, and a trainer as in `Trainer().fit(model)`."""
    values.update(_loaders_in(loops_in(frames)))
    known = {id(None), *map(id, values.values())}
    for path, slots in frames:
        if id(trainer := receiver_of_the_call(slots)) not in known:
            values["call", path, "trainer"] = trainer


def extent_of(loop: Loop) -> list[Any]:
    """A loop's length and range, to tell whether it runs over the same on other hardware."""
    return [loop.length, repr(loop.range)]


class Landmark:
    """The place where the set-up ends, and a pack with outlines of the values there."""

    def __init__(self, details: LandmarkDetails, pack: list[Part]) -> None:
        self.details, self.pack = details, pack

    @classmethod
    def of(cls, checkpoint: Checkpoint, pieces: Pieces) -> Landmark | None:
        """Read a checkpoint's landmark, if it has one."""
        if LANDMARK not in checkpoint.packs:
            return None
        pack: list[Part] = [Blob(pieces.read(part)) for part in checkpoint.packs[LANDMARK]]
        return cls(checkpoint.details[LANDMARK], pack)

    @classmethod
    def here(cls, found: Mapping[str, Any], stack: Sequence[Frame], packing: Packing) -> Landmark:
        """Make a landmark of the present position and variables."""
        slots = [(frame.outline.source.path, frame.slots) for frame in stack]
        values = values_of(found, [(frame.outline.source.path, frame.cells) for frame in stack])
        add_unnamed(values, slots)
        parts = outline.outline_of(values).get("parts", {})
        pack = Packer(packing).add({step[1]: part for step, part in parts.items()}).parts()
        loops = {key: extent_of(loop) for key, loop in loops_in(slots).items()}
        loops.update(open_generators.under([*loops_in(slots).values(), *values.values()]))
        details: LandmarkDetails = {"at": position_of(stack), "loops": loops, "trains": False}
        return cls(details, [Blob(bytes(data_of(part))) for part in pack])
