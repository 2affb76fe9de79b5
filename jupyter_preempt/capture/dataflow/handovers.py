"""Plans where a rebuild takes values from the kernel, in place of the trainings that it leaves out.

A variable that the kernel has not changed since is taken as it is now. For one that later statements
use or change, the snapshot from the end of the training is taken, and those statements do the rest.

A snapshot may lack large buffers that have changed since. Such a variable is *inexact*, and so is
all that is made of it. The kernel's numbers take the place of its own after its last change.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...runner.devices import classes
from ...runner.devices.doubts import Uses, is_a_model_or_array
from ...runner.devices.handover import Handover
from ...runner.devices.outline import Outline
from ...runner.state import groups
from ...runner.state.memory import Blob, Part
from ..kernel.buffers import Buffer
from ..kernel.history import END, History, Statement
from ..kernel.snapshots import SavedGroup, Snapshot
from ..kernel.values import Values
from .dependence import Dependence
from .effects import Analysis
from .slicing import Slice


class Sending(Protocol):
    """What the planner of a rebuild knows about the bundle."""

    history: History
    analysis: Analysis
    values: Values
    dependence: Dependence
    replayed: Iterable[str]
    send: set[str]
    registries: set[str]
    room: int

    def can_send(self, name: str) -> bool: ...

    def sent_memory(self) -> set[int]: ...


@dataclass
class Step:
    """What a rebuild takes from the kernel after one statement."""

    restored: set[str] = field(default_factory=set)  # As they were then.
    kept: set[str] = field(default_factory=set)  # As they are now.
    handover: Handover = field(
        default_factory=lambda: Handover(
            worked_on=[], outlines={}, mates=[], snapshots={}, ahead=[], unknown=[]
        )
    )

    @property
    def final_values(self) -> set[str]:
        """The variables that have to be sent as they are now."""
        return self.kept | (self.restored - self.handover["snapshots"].keys())


class Handovers:
    """Follows the statements of a rebuild. `steps` has the result, by a statement's index."""

    def __init__(
        self, sending: Sending, chosen: Slice, left_out: Mapping[Statement, set[str]]
    ) -> None:
        """`left_out` has each training, with the variables that are needed as it has left them."""
        self._sending = sending
        self._analysis = sending.analysis
        self._slice = chosen
        self._left_out = left_out
        self.events = sorted({*chosen.statements, *left_out}, key=lambda s: s.index)
        self.steps: dict[int, Step] = collections.defaultdict(Step)
        self.uses: dict[Statement, Uses] = {}  # For the statements with inexact inputs.
        self.packs: dict[str, list[Part]] = {}
        self.snapshots: set[Snapshot] = set()  # Those that `packs` come from.
        involved = {*chosen.made, *chosen.from_kernel}.union(*left_out.values())
        sendable = list(filter(sending.can_send, sorted(involved)))
        self._groups = groups.groups_of(sending.values.memory(sendable, sending.replayed))
        self._last_change = {name: self._last_change_of(name) for name in sendable}
        self._inexact: set[str] = set()
        # For each variable that lacks the work of trainings so far, the first of those. None if
        # one of them has made it anew.
        self._untrained: dict[str, Statement | None] = {}
        self._outlines = functools.cache(lambda training: _snapshot_of(training).outlines())
        self._latest_training: Statement | None = None
        self._changed_since_training: set[str] = set()
        self._counted: set[Any] = set()  # The buffers that have been given room in the bundle.
        self._plan()

    def _plan(self) -> None:
        for position, statement in enumerate(self.events):
            if statement in self._left_out:
                self._follow_training(statement, self.events[position + 1 :])
            else:
                self._follow_repeat(statement)
            self._inexact |= self._analysis.changed_by(statement) & self._sending.send
            self._keep(statement.index, self._finished_at(statement.index))
        registries = self._sending.registries.difference(*(s.kept for s in self.steps.values()))
        waiting = self._waiting & self._slice.made | registries
        self._keep(END, {name for group in self._groups if waiting & {*group} for name in group})
        for step in self.steps.values():  # With no outline, each keeps all of the kernel's entries.
            step.handover["outlines"].update(dict.fromkeys(step.kept & self._sending.registries))

    @functools.cached_property
    def _sent_memory(self) -> set[int]:
        return self._sending.sent_memory()

    @property
    def _waiting(self) -> set[str]:
        return self._inexact | self._untrained.keys()

    def _made_anew_by(self, statement: Statement) -> set[str]:
        may_keep = self._sending.dependence.may_keep(statement)
        return set(statement.binds) - may_keep - self._analysis.read_when_run(statement)

    def _last_change_of(self, name: str) -> int:
        binder = self._sending.history.binder(name)
        changers = self._analysis.changers(name, binder.index if binder else 0, END)
        return changers[-1].index if changers else -1

    def _follow_repeat(self, statement: Statement) -> None:
        reads = self._inexact & self._analysis.read_when_run(statement)
        self._changed_since_training |= self._analysis.changed_by(statement)
        for name in self._made_anew_by(statement):
            self._inexact.discard(name)
            self._untrained.pop(name, None)
        changed_file = self._sending.dependence.files.changed_since_read_by(statement)
        if reads or changed_file:
            changes = self._analysis.changed_by(statement)
            decides = self._may_choose_a_setting(statement)
            self.uses[statement] = Uses(sorted(reads), sorted(changes), changed_file, decides)
            self._inexact |= changes

    def _may_choose_a_setting(self, statement: Statement) -> bool:
        """Whether it depends on the machine through more than the place of a model or a tensor."""
        variables, dependent = self._sending.values.variables, self._sending.dependence.of
        read = self._analysis.read_when_run(statement) & dependent.keys()
        others = [name for name in read if not is_a_model_or_array(variables.get(name))]
        return bool(self._analysis.of(statement).probes or others)

    def _follow_training(self, training: Statement, later: list[Statement]) -> None:
        needed = self._left_out[training]
        self._latest_training, self._changed_since_training = training, set()
        self._untrained.update(dict.fromkeys(needed & self._made_anew_by(training)))
        for name in needed:
            self._untrained.setdefault(name, training)
        snapshot = _snapshot_of(training)
        for name in sorted(needed - self._finished_at(training.index)):
            group = snapshot.group_of(name)
            mates = set(group.buffers_of if group else [name])
            mates.update(*(final for final in self._groups if name in final))
            if name in self._untrained and self._is_used_next(name, mates, later):
                self._restore(training, name, group)

    def _is_used_next(self, name: str, mates: set[str], later: list[Statement]) -> bool:
        """Whether a statement uses it, or what shares memory with it, before it is replaced."""
        for statement in later:
            if statement in self._left_out:
                if name in self._left_out[statement]:
                    return False
                continue
            anew = self._made_anew_by(statement)
            if mates & (
                self._analysis.read_when_run(statement)
                | self._analysis.changed_by(statement) - anew
            ):
                return True
            if name in anew:
                return False
        return False

    def _restore(self, training: Statement, name: str, group: SavedGroup | None) -> None:
        """Take a variable as the training has left it, with those that share its memory."""
        step = self.steps[training.index]
        # A part that cannot be saved is missing from a snapshot too.
        is_whole = name not in self._sending.values.variables or not self._problem_with(name)
        if group and is_whole and (found := self._parts_of(group)):
            key = f"snapshot {len(self.packs)}"
            self.packs[key], changed_since = found
            self.snapshots.add(_snapshot_of(training))
            restored = {one for one in group.buffers_of if self._is_there(one, training)}
            ahead = {one for one in restored if changed_since.intersection(group.buffers_of[one])}
            step.handover["snapshots"].update(dict.fromkeys(restored, key))
        else:
            restored, ahead = {name} & self._last_change.keys(), {name}
            step.handover["unknown"].append(name)
        step.restored |= restored
        step.handover["ahead"] += sorted(ahead)
        self._hand_over(step, restored | ahead)
        self._inexact |= ahead

    def _problem_with(self, name: str) -> str | None:
        return self._sending.values.inspect(name, self._sending.replayed).problem

    def _is_there(self, name: str, training: Statement) -> bool:
        """Whether the rebuild has this variable after a training."""
        binder = self._sending.history.binder(name, training.index)
        is_taken = any(
            name in names for at, names in self._slice.taken.items() if at < training.index
        )
        return name in self._left_out[training] or binder in self._slice.statements or is_taken

    def _parts_of(self, group: SavedGroup) -> tuple[list[Part], set[Buffer]] | None:
        """A snapshot's pack, and those buffers in it whose numbers of that time are lost.

        None if it lacks a buffer for which the kernel's final values cannot make up.
        """
        parts: list[Part] = []
        lost: set[Buffer] = set()
        for part in group.parts:
            if isinstance(part, Blob):
                parts.append(part)
                continue
            live, is_unchanged = part.live(), part.is_unchanged()
            is_sent = live is not None and live.address in self._sent_memory
            numbers = part.copy() or (live if is_unchanged else None)
            if numbers and ((is_sent and is_unchanged) or self._has_room_for(part)):
                parts.append(numbers)
            elif part.is_of_torch and not is_unchanged:
                parts.append(live if live and is_sent else Blob(bytes(part.size)))
                lost.add(part)
            else:
                return None
        return parts, lost

    def _has_room_for(self, buffer: Buffer) -> bool:
        if (buffer.digest or buffer) not in self._counted:
            if buffer.size > self._sending.room:
                return False
            self._sending.room -= buffer.size
            self._counted.add(buffer.digest or buffer)
        return True

    def _finished_at(self, index: int) -> set[str]:
        """The groups in which all that waits for the kernel's values has had its last change."""
        finished: set[str] = set()
        for group in self._groups:
            done = {name for name in group if self._last_change[name] <= index}
            if (waiting := self._waiting.intersection(group)) and waiting <= done:
                finished |= done
        return finished

    def _keep(self, index: int, kept: set[str]) -> None:
        if kept:
            self.steps[index].kept |= kept
            self._hand_over(self.steps[index], kept)

    def _hand_over(self, step: Step, names: set[str]) -> None:
        """Say what a merge of these variables has to know of the trainings that they bring in."""
        handover = step.handover
        brings_work = not names.isdisjoint(self._untrained)
        for name in sorted(names.difference(handover["worked_on"])):
            if name in self._untrained or name in self._sending.send:
                first = self._untrained.pop(name, None)
                handover["worked_on"].append(name)
                handover["outlines"].update(self.outlines_before(first, [name]) if first else {})
            elif name not in self._inexact and name not in handover["ahead"]:
                handover["mates"].append(name)
                # The training may have changed its settings unseen, through what holds it.
                latest = self._latest_training
                if brings_work and latest and name not in self._changed_since_training:
                    handover["outlines"].update(self.outlines_before(latest, [name]))
        self._inexact -= names

    def outlines_before(self, training: Statement, names: Collection[str]) -> dict[Any, Outline]:
        """What these variables, and their class attributes, were like before a training."""
        known = self._outlines(training)
        return {key: one for key, one in known.items() if classes.variable_of(key) in names}


def _snapshot_of(training: Statement) -> Snapshot:
    return (training.seen and training.seen.snapshot) or Snapshot()
