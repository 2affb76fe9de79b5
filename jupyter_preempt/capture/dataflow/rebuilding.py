"""Plans a rebuild: the statements that a worker runs again if its hardware is not the kernel's."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...runner.devices.earlier_folder import NewerEntries
from ...runner.devices.parts import is_a
from ...runner.devices.repeated_writes import Writes
from ...runner.rewrite import names
from ...runner.state.variables import assigned_attributes
from ..kernel.history import END, History, Statement
from ..kernel.quick_look import is_the_users
from ..kernel.values import Values
from . import training_sizes
from .dependence import Dependence, Probes
from .effects import Analysis
from .handovers import Handovers
from .slicing import Slice


class _RebuildSlice(Slice):
    """A slice that leaves out the statements which cannot be repeated."""

    def __init__(self, planner: RebuildPlanner) -> None:
        super().__init__(
            planner.history, planner.analysis, planner.values, frozenset(planner.replayed)
        )
        self._planner = planner
        # With the variables that they change.
        self.left_out: dict[Statement, set[str]] = collections.defaultdict(set)

    def _is_sent(self, name: str) -> bool:
        return name not in self._planner.again and self._planner.can_send(name)

    def _binds_only_there(self, binder: Statement, name: str) -> bool:
        depends = binder.is_a_branch and self._planner.dependence.of_statements.get(binder)
        return binder.cell.setup or bool(depends and name in binder.did_not_bind)

    def _may_keep(self, binder: Statement) -> set[str]:
        return self._planner.dependence.may_keep(binder)

    def _include_for(self, name: str, statement: Statement) -> None:
        if self._analysis.can_be_rebuilt(statement):
            self._include(statement)
            return
        self.left_out[statement].add(name)
        sizes = self._planner.sizes_for(statement)
        self._waiting += [(size, statement.index, False) for size in sizes]
        if name in statement.binds and name in names.read_names(statement.nodes):
            self._waiting.append((name, statement.index, False))
        if name in self._values.variables and self._planner.can_send(name):
            self._follow(name, statement.index)

    def _include(self, statement: Statement) -> None:
        if statement not in self.statements and self._analysis.can_be_rebuilt(statement):
            self._add(statement)

    def _has_no_history(self, name: str, at: int) -> None:
        """Take the kernel's value. If there is none, what needs it fails on the worker."""
        if self._planner.can_send(name):
            self.taken[at].add(name)


@dataclass
class RebuildPlan:
    """The statements of a rebuild, and the variables that it takes from the kernel in between."""

    slice: _RebuildSlice
    only_draw: set[Statement]  # These matter only for the state that they leave the generator in.
    handovers: Handovers
    made_by: dict[str, set[Statement]]
    depends_on: dict[str, Probes]
    sets: set[str]  # The libraries' settings that it makes anew.
    appended: set[str] = field(default_factory=set)  # The files that it may append to.
    # For each training, the variables that it has used and that depend on the machine.
    inputs_of: dict[Statement, list[str]] = field(default_factory=dict)
    newer_entries: dict[int, NewerEntries] = field(default_factory=dict)  # By a statement's index.
    writes: dict[int, Writes] = field(default_factory=dict)  # The same.

    @property
    def events(self) -> list[Statement]:
        """The statements that are replayed or left out, in order."""
        return self.handovers.events

    @property
    def with_the_kernels_numbers(self) -> set[str]:
        """The variables that are made from a training's results, or are taken from the kernel."""
        return set().union(*(step.kept | step.restored for step in self.handovers.steps.values()))

    @property
    def from_kernel(self) -> set[str]:
        """All variables that have to be sent for the rebuild."""
        steps = self.handovers.steps.values()
        return self.slice.from_kernel.union(*(step.final_values for step in steps))


@dataclass
class RebuildPlanner:
    """Decides which variables a rebuild makes again, and which statements that takes."""

    history: History
    analysis: Analysis
    values: Values
    dependence: Dependence
    main: Slice
    replayed: Iterable[str]
    send: set[str]
    named: Collection[str]  # The strings in the submitted cell, which may be paths.
    room: int  # The bytes that inputs may take which only a rebuild needs.
    again: set[str] = field(default_factory=set)
    # The modules' variables that hold parts of a model which is made again, as a list of all layers.
    registries: set[str] = field(default_factory=set)
    _admitted: set[str] = field(default_factory=set)

    def plan(self, wanted: Iterable[str], setups: Sequence[Statement]) -> RebuildPlan | None:
        """Plan the rebuild of the wanted variables. None if none of them depends on the machine."""
        depends_on = dict(self.dependence.of)
        # What is made from the kernel's numbers follows the device too, even with --send.
        as_they_are = {name for name in self.send if not self._tensors_in(name)}
        self.again = (depends_on.keys() - as_they_are) | set(self.replayed)
        sets = set().union(*(self.analysis.of(s).sets for s in self.dependence.settings))
        in_the_environment = {
            f"${key}" for s in self.dependence.settings for key in self.analysis.of(s).environment
        }
        settings = [*self.dependence.settings, *self._that_always_set(sets | in_the_environment)]
        while True:
            rebuilt = _RebuildSlice(self)
            for statement in (*self.history.drawn_before(END), *setups, *settings):
                rebuilt.include(statement)
            for name in wanted:
                rebuilt.need(name)
            self._add_writers(rebuilt)
            self._add_environment(rebuilt)
            self._add_changes_to_modules(rebuilt)
            only_draw = self._add_draws(rebuilt)
            if not self._close_over_sharing(rebuilt, depends_on):
                break
        involved = [self.dependence.of_statements.get(s) for s in rebuilt.statements]
        if not any(involved) and depends_on.keys().isdisjoint(rebuilt.made):
            return None
        handovers = Handovers(self, rebuilt, rebuilt.left_out)
        plan = RebuildPlan(rebuilt, only_draw, handovers, self._made_by(rebuilt), depends_on, sets)
        for training in rebuilt.left_out:
            read = self.analysis.read_when_run(training) - self.analysis.changed_by(training)
            plan.inputs_of[training] = sorted((read & depends_on.keys()) | self.sizes_for(training))
        wanted_files = self._wanted_files(rebuilt)
        for statement in rebuilt.statements:
            if writes := self.dependence.files.writes_of(statement, wanted_files):
                plan.writes[statement.index] = writes
            if newer := self.dependence.files.newer_entries(statement):
                plan.newer_entries[statement.index] = newer
        plan.appended.update(*map(self.dependence.files.appended_by, rebuilt.statements))
        return plan

    def sizes_for(self, training: Statement) -> set[str]:
        """The variables that the worker compares with those that a training has had."""
        dependent, variables = self.dependence.of, self.values.variables
        return training_sizes.used_by(training, self.history, self.analysis, dependent, variables)

    def _that_always_set(self, sets: set[str]) -> list[Statement]:
        """The statements that make the same settings, and so may undo one. Seeds are left out."""
        wanted = {name for name in sets if "seed" not in name}
        return [
            statement
            for statement in (self.history.statements if wanted else ())
            if wanted & (self.analysis.of(statement).sets | self.analysis.of(statement).sets_always)
            if not (statement.is_definition or statement.cell.setup)
        ]

    def can_send(self, name: str) -> bool:
        """Whether a variable can be sent. If so, room is reserved for it in the bundle."""
        if name in self.main.from_kernel or name in self._admitted:
            return True
        if name in self.replayed or name not in self.values.variables:
            return False
        inspection = self.values.inspect(name, self.replayed)
        if inspection.problem or inspection.size > self.room:
            return False
        self.room -= inspection.size
        self._admitted.add(name)
        return True

    def sent_memory(self) -> set[int]:
        """The addresses of the buffers that have room in the bundle."""
        found = (
            self.values.inspect(n, self.replayed) for n in self.main.from_kernel | self._admitted
        )
        return {span.address for inspection in found for span in inspection.packer.spans}

    def _add_writers(self, rebuilt: _RebuildSlice) -> None:
        """Include the statements that wrote the job's files from what depends on the machine."""
        may_differ = self.dependence.files.may_differ
        while more := {
            writer for path in self._wanted_files(rebuilt) for writer in may_differ[path]
        }.difference(rebuilt.statements):
            for statement in more:
                rebuilt.include(statement)

    def _wanted_files(self, rebuilt: _RebuildSlice) -> set[str]:
        return self.dependence.files.wanted_by(self.named, rebuilt.statements, rebuilt.from_kernel)

    def _add_environment(self, rebuilt: _RebuildSlice) -> None:
        """If a statement has read an environment variable that is set later, include its setters."""
        for reader in list(rebuilt.statements):
            asked = " ".join(self.analysis.of(reader).probes)
            later = self.history.statements[reader.index + 1 :] if "env" in asked else []
            keys = {key for s in later for key in self.analysis.of(s).sets_always if key[0] == "$"}
            for statement in self._that_always_set({key for key in keys if repr(key[1:]) in asked}):
                rebuilt.include(statement)

    def _add_changes_to_modules(self, rebuilt: _RebuildSlice) -> None:
        """Include what sets something in the user's modules, or patches an imported class."""
        last = max((statement.index for statement in rebuilt.statements), default=0)
        for statement in self.history.statements[:last]:
            targets = () if statement.is_definition else assigned_attributes(statement.nodes)
            for root in {target.partition(".")[0] for target in targets}:
                binder = self.history.binder(root, statement.index)
                value = self.values.variables.get(root)
                if binder and binder.is_import and (is_the_users(value) or is_a(value, type)):
                    rebuilt.include(statement)

    def _add_draws(self, rebuilt: _RebuildSlice) -> set[Statement]:
        """Include the statements whose random draws later ones follow on from.

        Returns those that need not run while the CPU's generator is as it was in the kernel.
        """
        draws_before = self.dependence.draws.before
        added: set[Statement] = set()
        while more := {
            earlier
            for index in (END, *(statement.index for statement in rebuilt.statements))
            for earlier in draws_before.get(index, ())
        }.difference(rebuilt.statements, added):
            added |= more
            for statement in sorted(more, key=lambda s: s.index):
                if self._may_draw_on_a_device(statement):
                    rebuilt.include(statement)
        only_draw = added - rebuilt.statements
        for statement in sorted(only_draw, key=lambda s: s.index):
            rebuilt.include(statement)
        return only_draw

    def _may_draw_on_a_device(self, statement: Statement) -> bool:
        effects = self.analysis.of(statement)
        read = self.analysis.read_by(statement)
        return bool(effects.probes) or not self.dependence.of.keys().isdisjoint(read)

    def _tensors_in(self, name: str, kinds: Callable[[Any], Any] = lambda t: t.Tensor) -> set[int]:
        torch = sys.modules.get("torch")
        if not torch or name not in self.values.variables:
            return set()
        held = self.values.inspect(name, self.replayed).packer
        return set(map(id, held.objects_of(lambda kind: issubclass(kind, kinds(torch)))))

    def _close_over_sharing(self, rebuilt: _RebuildSlice, depends_on: dict[str, Probes]) -> bool:
        """Rebuild whatever holds a rebuilt module too, since modules move in place.

        True if any does.
        """

        def movable(name: str) -> set[int]:
            return self._tensors_in(name, lambda torch: (torch.nn.Module, torch.nn.Parameter))

        remade = {name: movable(name) for name in self.again & depends_on.keys()}
        in_a_remade_one = set().union(*remade.values())
        sharing = False
        for name in sorted(rebuilt.from_kernel - self.again):
            if ":" in name and in_a_remade_one and movable(name) & in_a_remade_one:
                self.registries.add(name)
            binder = self.history.binder(name)
            own = movable(name) if binder and not binder.is_import else set()
            for other in (other for other, held in remade.items() if own & held):
                depends_on[name] = depends_on.get(name, frozenset()) | depends_on[other]
                self.again.add(name)
                sharing = True
        return sharing

    def _made_by(self, rebuilt: _RebuildSlice) -> dict[str, set[Statement]]:
        """For each variable that the rebuild makes, all the statements that lead to it."""
        made_by: dict[str, set[Statement]] = collections.defaultdict(set)
        for statement in sorted(rebuilt.statements, key=lambda s: s.index):
            changed = self.analysis.changed_by(statement)
            new = set(statement.binds) - self.dependence.may_keep(statement)
            inputs = self.analysis.read_when_run(statement) | changed - new
            made_by.update(dict.fromkeys(changed, {statement}.union(*(made_by[n] for n in inputs))))
        return {name: made_by[name] for name in rebuilt.made}
