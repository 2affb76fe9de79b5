"""`--from`: finds the settings that differ between the kernel's objects and the earlier job's."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from ..formats.errors import PreemptError
from ..runner.devices import parts
from ..runner.resume.kernel_edits import Edit
from ..runner.state.definitions import is_constant
from ..runner.state.selection import Selection
from ..runner.state.unpacking import Purpose, Unpacker, Unpacking
from .dataflow.effects import is_trainable
from .lineage import EarlierJob

_COUNTS = ("state", "training", "last_epoch", "_step_count", "_opt_called")


def as_submitted(
    parent: EarlierJob, wanted: list[str], namespace: dict[str, Any]
) -> dict[str, Any]:
    """These variables as the earlier job was given them, without their tensors' content."""
    manifest, found = parent.manifest, {}
    unpacking = Unpacking({"__name__": "__main__"}, Purpose.PULL, selection=Selection())
    unpacking.definitions = [namespace]
    for key in {manifest.pack_of[name] for name in wanted if name in manifest.pack_of}:
        try:
            found.update(Unpacker(unpacking, parent.bundle.pieces, manifest.packs[key]).load())
        except (
            Exception
        ):  # The classes' own code can raise anything. The caller says what it lacks.
            continue
    return {name: found[name] for name in wanted if name in found}


def edits_between(
    old: Mapping[str, Any], new: Mapping[str, Any], job: EarlierJob
) -> Iterator[Edit]:
    """Each number, text or flag that has another value at the same place in `new`."""
    waiting: collections.deque[Any] = collections.deque((n, (), old[n], new[n]) for n in old)
    seen = {id(new[name]) for name in old}
    while waiting:
        name, path, before, after = waiting.popleft()
        if type(before).__name__ != type(after).__name__:
            if not path and is_trainable(after):
                raise PreemptError(
                    f"`{name}` has the type {type(after).__name__} now, but --from goes on with the "
                    f"{type(before).__name__} of job {job.name}. Undo that edit. Or run `%preempt pull "
                    f"{job.record.id}`, make the new `{name}`, and submit without --from."
                )
            continue
        earlier = parts.parts_of(before)
        for step, part in parts.parts_of(after).items():
            if step not in earlier or type(step[1]) not in (str, int) or step[1] in _COUNTS:
                continue
            if _is_a_setting(part) and _is_a_setting(earlier[step]):
                if repr(part) != repr(earlier[step]):
                    yield name, (*path, step), earlier[step], part
            elif id(part) not in seen and not isinstance(part, tuple):
                seen.add(id(part))
                waiting.append((name, (*path, step), earlier[step], part))


def _is_a_setting(value: Any) -> bool:
    """Whether it is a constant that JSON can hold."""
    items = value if type(value) is tuple else (value,)
    return is_constant(value) and all(type(i) not in (bytes, complex, tuple) for i in items)
