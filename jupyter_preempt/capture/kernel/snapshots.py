"""Snapshots of the kernel's variables as a training has left them.

A rebuild leaves a training out, and repeats the statements after it. Those need the variables as they
were at that point, which the kernel may have changed by the time of the submit.
"""

from __future__ import annotations

import collections
import contextlib
import math
import pickle
import sys
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from ...formats.secrets import Secrets
from ...runner.devices import outline
from ...runner.devices.handover import PLACED
from ...runner.devices.outline import Outline
from ...runner.devices.parts import length_of
from ...runner.state import groups, memory, rng
from ...runner.state.definitions import is_code
from ...runner.state.memory import Blob
from ...runner.state.packing import Packer, Packing
from ...runner.state.registry import UnsaveableError, from_notebook
from ...runner.system.collector import no_collections
from ..credentials import Credentials
from .buffers import Buffer, Copies

_COPIED_AT_ONCE = 64 << 20  # The bytes of large buffers that one snapshot copies.
_MOST_PICKLED = 64 << 20  # The other bytes of all snapshots together.
_MOST_ITEMS = 200_000  # A variable with more would hold the cell up.
_LARGEST_IF_ONLY_USED = 1 << 20  # Bytes. A larger variable that was not seen to change is data.


@dataclass(eq=False)
class SavedGroup:
    """A pack of variables that share memory."""

    parts: list[Blob | Buffer]
    buffers_of: dict[str, list[Buffer]]  # By variable.

    @property
    def blobs(self) -> list[Blob]:
        """All that is not in a large buffer."""
        return [part for part in self.parts if isinstance(part, Blob)]


@dataclass(eq=False)
class Snapshot:
    """What is known of the variables around one training."""

    groups: list[SavedGroup] = field(default_factory=list)  # As they were after it.
    _outlines: bytes = b""

    def note_outlines(self, outlines: Mapping[Any, Outline]) -> None:
        """Keep the outlines from before the training, compressed: these are never dropped."""
        with contextlib.suppress(RecursionError):
            self._outlines = zlib.compress(pickle.dumps(outlines), 1)

    def outlines(self) -> dict[Any, Outline]:
        """The outlines from before the training, by variable or class attribute."""
        return pickle.loads(zlib.decompress(self._outlines)) if self._outlines else {}

    def group_of(self, name: str) -> SavedGroup | None:
        """The pack that has this variable, if any."""
        return next((group for group in self.groups if name in group.buffers_of), None)

    def drop_groups_with(self, secrets: Secrets) -> bool:
        """A secret cannot be taken out of a finished pack. True if one was in any."""
        count = len(self.groups)
        self.groups = [
            group
            for group in self.groups
            if not any(secret in blob.data for blob in group.blobs for secret in secrets.encoded)
        ]
        return len(self.groups) < count


class Snapshots:
    """Takes the kernel's snapshots, and drops the oldest when they have grown too large."""

    def __init__(self, placed_in_training: Callable[[Any], str | None]) -> None:
        """`placed_in_training` says where a tensor was put, if no repeated statement will say so."""
        self._placed_in_training = placed_in_training
        self.prepare: Callable[[], None] = lambda: None  # Called before each snapshot.
        self._copies = Copies()
        self._kept: collections.deque[Snapshot] = collections.deque()

    def take(
        self,
        namespace: dict[str, Any],
        variables: Mapping[str, Any],
        changed: Collection[str],
        used: Collection[str] = (),
    ) -> Snapshot:
        """Pack the changed variables, the small ones that were used, and all that those hold."""
        snapshot = Snapshot()
        states = rng.capture()  # A `__getstate__` may draw numbers.
        # The user's cell must go on whatever happens, as on a device that is full or has failed.
        with contextlib.suppress(Exception), no_collections():
            self.prepare()
            snapshot.groups = self._groups(namespace, variables, changed, used)
        rng.restore(states)
        self._kept.append(snapshot)
        while sum(map(_pickled_size, self._kept)) > _MOST_PICKLED:
            self._kept.popleft().groups = []
        return snapshot

    def _groups(
        self,
        namespace: dict[str, Any],
        variables: Mapping[str, Any],
        changed: Collection[str],
        used: Collection[str],
    ) -> list[SavedGroup]:
        packing = Packing(namespace, lenient=True)
        small = (
            name for name in used if name in variables and not _is_a_large_table(variables[name])
        )
        trials = _trials(variables, {*changed, *small}, packing)
        for name in trials.keys() - set(changed):
            if trials[name].size() > _LARGEST_IF_ONLY_USED:
                del trials[name]
        inside = set().union(*(trial.objects() for trial in trials.values()))
        held = {n for n, value in variables.items() if id(value) in inside and _is_data(value)}
        trials.update(_trials(variables, held - trials.keys(), packing))
        saved = []
        large: list[tuple[Buffer, Any]] = []
        for names in groups.groups_of(groups.memory_of(trials)):
            values = {name: variables[name] for name in names}
            if not _has_credentials(values):
                with contextlib.suppress(UnsaveableError):
                    saved.append(self._pack(values, trials, packing, large))
        self._copy_the_smallest(large)
        return saved

    def _pack(
        self,
        values: dict[str, Any],
        trials: Mapping[str, Packer],
        packing: Packing,
        large: list[tuple[Buffer, Any]],
    ) -> SavedGroup:
        """Pack one group. Its large parts are added to `large`, each with its live memory."""
        tensors = {id(t): t for name in values for t in _tensors_in(trials[name])}.values()
        placed = [(t, where) for t in tensors if (where := self._placed_in_training(t))]
        viewers = collections.defaultdict(list)
        for tensor in tensors:
            viewers[tensor.untyped_storage().data_ptr()].append(tensor)
        parts: list[Blob | Buffer] = []
        by_address = {}
        for part in Packer(packing).add({**values, PLACED: placed}).parts():
            if isinstance(part, Blob):
                parts.append(part)
                continue
            buffer = by_address[part.address] = Buffer(part, viewers[part.address], self._copies)
            parts.append(buffer)
            large.append((buffer, part))
        addresses = {name: {span.address for span in trials[name].spans} for name in values}
        buffers = {
            n: [by_address[a] for a in at & by_address.keys()] for n, at in addresses.items()
        }
        return SavedGroup(parts, buffers)

    def _copy_the_smallest(self, large: list[tuple[Buffer, Any]]) -> None:
        room = _COPIED_AT_ONCE
        for buffer, part in sorted(large, key=lambda pair: (pair[0].is_of_torch, pair[0].size)):
            if buffer.size <= room:
                room -= buffer.size
                buffer.digest = self._copies.add(part)


def _pickled_size(snapshot: Snapshot) -> int:
    return sum(memory.size_of(group.blobs) for group in snapshot.groups)


def _is_a_large_table(value: Any) -> bool:
    """True for a large array, data frame or dataset, which would be slow even to pack on trial."""
    shape = value.shape if hasattr(type(value), "shape") and not is_code(value) else ()
    return isinstance(shape, tuple) and math.prod(shape) > _MOST_ITEMS


def _is_data(value: Any) -> bool:
    return groups.can_change(value) and not is_code(value)


def _trials(
    variables: Mapping[str, Any], wanted: Collection[str], packing: Packing
) -> dict[str, Packer]:
    """A trial pack of each of these variables, but for a library's code and what is too long."""
    found = {}
    for name in sorted(variables.keys() & wanted):
        value = variables[name]
        is_a_librarys = type(value) is ModuleType or (is_code(value) and not from_notebook(value))
        lengths = map(length_of, outline.near(value, outline.MOST_PARTS))
        if not is_a_librarys and sum(filter(None, lengths)) <= _MOST_ITEMS:
            with contextlib.suppress(UnsaveableError):
                found[name] = Packer(Packing(packing.namespace, lenient=True, trial=True)).add(
                    value
                )
    return found


def _tensors_in(trial: Packer) -> list[Any]:
    from ...runner.adapters.torch.tensors import is_dense

    tensors = trial.objects_of(lambda kind: issubclass(kind, sys.modules["torch"].Tensor))
    return list(filter(is_dense, tensors))


def _has_credentials(values: Mapping[str, Any]) -> bool:
    credentials = Credentials(())
    for name, value in values.items():
        credentials.scan_variable(name, value)
    return bool(credentials.values)
