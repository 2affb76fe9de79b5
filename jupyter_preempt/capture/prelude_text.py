"""Writes the part of `job.py` that comes before the cell."""

from __future__ import annotations

import ast
import copy
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from ..runner.devices.random_states import Draws
from ..runner.rewrite import names
from ..runner.rewrite.program import Role, Section
from ..runner.state.definitions import is_constant
from ..runner.state.registry import from_notebook
from ..runner.system import machine
from .dataflow.draw_chains import generators_used_by
from .dataflow.effects import Analysis
from .dataflow.rebuilding import RebuildPlan
from .dataflow.send_or_replay import TransferPlan
from .dataflow.setters import AUTOCAST
from .dataflow.slicing import Slice
from .kernel.history import END, History, Statement
from .kernel.recorder import Run, Seeding
from .kernel.values import Values


class PreludeText:
    """Writes the steps that recreate the kernel's state: imports, definitions, loads and replays.

    Imports and definitions are written out for the reader. The serialized values have them too, and
    win.
    """

    def __init__(
        self, history: History, analysis: Analysis, values: Values, transfer: TransferPlan
    ) -> None:
        self._history = history
        self._analysis = analysis
        self._values = values
        self._transfer = transfer
        self.sections: list[Section] = []
        self.random: dict[str, dict[str, Any]] = {}
        self.draws: dict[str, Draws] = {}  # For `Rebuild.draws`.
        self.imported: dict[str, str] = {}
        self.defined: dict[str, Statement] = {}
        self.loaded: set[str] = set()
        self._bound: set[str] = set()
        self._last_setup: Statement | None = None
        self._seeding: Seeding | None = None
        self._torch_defaults = "", True
        self._last_drawn: dict[str, int] = {}  # By generator, the index of a rebuild's last draw.
        inputs = transfer.rebuild.slice.from_kernel if transfer.rebuild else set()
        for name in sorted(transfer.main.from_kernel | inputs, key=self._age):
            self._place(name)

    def _age(self, name: str) -> tuple[int, str]:
        binder = self._history.binder(name)
        return binder.index if binder else -1, name

    def _place(self, name: str) -> bool:
        """Whether `name` can be had before anything is replayed."""
        if name in self.imported or name in self.defined:
            return True
        if name not in self._values.variables or name in self._transfer.replayed:
            return False
        value = self._values.variables[name]
        binder = self._history.binder(name)
        if line := _import_line(name, value, binder):
            self.imported[name] = line
            return True
        if name in self._transfer.depends_on:
            return False
        if binder and binder.is_definition and self._can_be_defined_again(name, binder):
            self.defined[name] = binder
            return True
        return is_constant(value)

    def _can_be_defined_again(self, name: str, binder: Statement) -> bool:
        """Whether running its `def` or `class` first gives the same, and all that needs is there."""
        if not self._still_as_defined(name, binder):
            return False
        effects = self._analysis.of(binder)
        inputs = {read.name for read in binder.reads if not read.within}
        if _runs_notebook_code(binder, self._values.variables[name]):
            inputs |= effects.through_functions
        present = [other for other in inputs - {name} if self._history.binder(other)]
        older = all(self._age(other)[0] < binder.index for other in present)
        if not older or effects.probes or name in inputs:
            return False
        return all(map(self._place, present))

    def _still_as_defined(self, name: str, binder: Statement) -> bool:
        sources = self._values.inspect(name).sources
        return any(source.path == name and source.text == binder.text for source in sources)

    def _step(self, text: str, role: Role = Role.STEPS) -> None:
        if self.sections and (self.sections[-1].role, self.sections[-1].label) == (role, "<job>"):
            text = f"{self.sections.pop().text}\n{text}"
        self.sections.append(Section(role, text))

    def _call(
        self, function: str, arguments: Iterable[str], role: Role = Role.STEPS, why: str = ""
    ) -> None:
        if listed := ", ".join(map(repr, sorted(arguments))):
            comment = f"  # {why}" if why else ""
            self._step(f"_job.{function}({listed}){comment}", role)

    def _load(self, wanted: Iterable[str], role: Role = Role.STEPS, why: str = "") -> None:
        missing = set(wanted) - self._bound
        self._call("load", missing, role, why)
        self._bound |= missing
        self.loaded |= missing

    def _set_random(self, states: dict[str, Any], key: str, role: Role = Role.STEPS) -> None:
        if states:
            self.random[key] = states
            self._step(f"_job.random({key!r})", role)

    def write(self, root: Path, at_submit: Run, first: Iterable[str], modules: list[str]) -> None:
        """Fill `sections`, beginning with the lines in `first`. `modules` are imported too."""
        transfer = self._transfer
        for line in first:
            self._step(line)
        for line in dict.fromkeys(self.imported.values()):
            self._step(line)
        if modules:
            self._step(f"_job.modules({', '.join(map(repr, modules))})")
        # What a module's own state replaces has to be replaced under its imported name too.
        variables = self._values.variables
        replaced = {id(variables[name]) for name in transfer.main.from_kernel if ":" in name}
        shared = {n for n in self.imported if id(variables[n]) in replaced}
        self._bound |= set(self.imported) - {n for n in shared if not is_constant(variables[n])}
        self._step("_job.settings()  # Such as torch's default dtype, and the set-up of logging.")
        for binder in sorted(self.defined.values(), key=lambda statement: statement.index):
            inputs = {read.name for read in binder.reads if not read.within}
            inputs |= self._analysis.of(binder).through_functions & self._constants()
            self._load(inputs & self._constants())
            self.sections.append(Section(Role.EARLIER, binder.text, binder.label, binder.line))
        if transfer.rebuild:
            self._write_rebuild(transfer.rebuild, root, at_submit)
        self._replay(
            transfer.main, sorted(transfer.main.statements, key=lambda s: s.index), root, at_submit
        )
        self._load_the_rest(transfer.main, Role.STEPS)
        states = self._since_setup(at_submit, END)
        if "torch" in states and at_submit.seeding and isinstance(at_submit.seeding[0], list):
            states["cuda"] = at_submit.seeding[0]
        self._set_random(states, "at the submit")

    def _load_the_rest(self, chosen: Slice, role: Role) -> None:
        transfer = self._transfer
        self._load(chosen.from_kernel - set(self.defined) - chosen.made, role)
        self._load(set(self.defined) - chosen.made, role, why="What was set on them since.")
        self._call("check", transfer.replayed.keys() - transfer.swept, role)
        self._call("check_if_as_in_the_kernel", transfer.replayed.keys() & transfer.swept, role)

    def _write_rebuild(self, plan: RebuildPlan, root: Path, at_submit: Run) -> None:
        asked = names.read_names(
            map(ast.parse, self._transfer.probes - {machine.DEVICES, machine.CARD})
        )
        self._load(sorted(asked & self._constants() & plan.slice.from_kernel))
        bound = set(self._bound)
        role = Role.REBUILD
        self._step("_job.rebuild.begin()  # If the machine differs, what follows is all that runs.")
        attributes = [name for name in plan.slice.from_kernel if ":" in name]
        self._load((n for n in attributes if re.split("[.:]", n)[-1] in plan.sets), role)
        if "set_default_device" in plan.sets:
            self._step("_job.rebuild.forget_the_default_device()", role)
        if AUTOCAST in plan.sets:
            self._step("_job.rebuild.forget_autocast()", role)
        appended = (os.path.relpath(path, at_submit.cwd) for path in plan.appended)
        self._call("rebuild.appended_to", appended, role)
        self._torch_defaults = at_submit.torch_defaults
        self._replay(plan.slice, plan.events, root, at_submit, plan)
        self._set_torch_defaults(at_submit, plan)
        self._hand_over(plan, END)
        self._load_the_rest(plan.slice, role)
        self._set_draws(
            self._since_setup(at_submit, END), "at the end of a rebuild", at_submit, None, plan
        )
        self._step("_job.rebuild.end()", role)
        self._bound = bound
        self._last_setup = None

    def _set_torch_defaults(self, run: Run, plan: RebuildPlan) -> None:
        """Unless they follow the device, these are as they were at that point in the kernel."""
        is_decided_there = plan.sets & {"set_default_dtype", "set_default_tensor_type"}
        if run.torch_defaults != self._torch_defaults and not is_decided_there:
            self._torch_defaults = run.torch_defaults
            self._step(f"_job.rebuild.torch_defaults{run.torch_defaults!r}", Role.REBUILD)

    def _hand_over(self, plan: RebuildPlan, index: int) -> None:
        if not (step := plan.handovers.steps.get(index)):
            return
        if step.restored or step.handover["unknown"]:
            self._step(f"_job.rebuild.restore{(index, *sorted(step.restored))!r}", Role.REBUILD)
        if step.kept:
            self._step(f"_job.rebuild.keep{(index, *sorted(step.kept))!r}", Role.REBUILD)
        self.loaded |= step.final_values
        self._bound |= step.kept

    def _constants(self) -> set[str]:
        variables = self._values.variables
        return {
            n
            for n in variables
            if is_constant(variables[n])
            and n not in self._transfer.replayed
            and n not in self._transfer.depends_on
        }

    def _replay(
        self,
        chosen: Slice,
        statements: list[Statement],
        root: Path,
        at_submit: Run,
        plan: RebuildPlan | None = None,
    ) -> None:
        role, steps = (Role.REBUILD, Role.REBUILD) if plan else (Role.EARLIER, Role.STEPS)
        cwd = at_submit.cwd
        for statement in statements:
            run = statement.run
            self._load(chosen.taken.get(statement.index, ()), steps)
            if statement in chosen.statements:
                if run and run.cwd and run.cwd != cwd:
                    cwd = run.cwd
                    self._step(f"_job.cd({os.path.relpath(cwd, root)!r})", steps)
                self._set_generators(statement, plan)
                if plan and run and not statement.cell.setup:
                    self._set_torch_defaults(run, plan)
                if plan:
                    self._describe_inputs(statement, plan)
                self.sections.append(Section(role, statement.text, statement.label, statement.line))
                self._bound -= {*statement.binds, *self._analysis.of(statement).rebinds}
            elif plan:
                given = statement.index, statement.place, plan.inputs_of[statement]
                self._step(f"_job.rebuild.skip{given!r}  # It is not repeated.", steps)
            if plan:
                self._hand_over(plan, statement.index)
        if cwd != at_submit.cwd:
            self._step(f"_job.cd({os.path.relpath(at_submit.cwd, root)!r})", steps)

    def _describe_inputs(self, statement: Statement, plan: RebuildPlan) -> None:
        """Name what a statement reads that is not as it was in the kernel."""
        if uses := plan.handovers.uses.get(statement):
            self._step(f"_job.rebuild.uses{tuple(uses)!r}", Role.REBUILD)
        if statement.index in plan.newer_entries:
            self._step(f"_job.rebuild.hide_newer_entries({statement.index})", Role.REBUILD)
        if statement.index in plan.writes:
            self._step(f"_job.rebuild.changes_files({statement.index})", Role.REBUILD)

    def _set_generators(self, statement: Statement, plan: RebuildPlan | None) -> None:
        run = statement.run
        if not run:
            return
        if statement.cell.setup:
            states = self._since_setup(run, statement.index)
            key = f"before setup {statement.index}"
            self._last_setup = statement
        else:
            touched = self._history.draws.get(statement.index) or dict.fromkeys(run.drew)
            states = {n: s for n, s in run.random.items() if touched.get(n, END) is None}
            key = f"before {statement.place} ({statement.index})"
        if plan:
            self._set_draws(states, f"{key} of a rebuild", run, statement, plan)
        else:
            self._set_random(states, key)

    def _set_draws(
        self,
        states: dict[str, Any],
        key: str,
        run: Run,
        statement: Statement | None,
        plan: RebuildPlan,
    ) -> None:
        """Set the random states in a rebuild, where they may go on from earlier statements."""
        index = statement.index if statement else END
        swept = {n for n, at in self._history.draws.get(index, {}).items() if at is not None}
        of_devices = {name: state for name, state in states.items() if name in ("cuda", "mps")}
        before = {name: state for name, state in states.items() if name not in of_devices}
        on_a_device = bool(
            {"cuda", "mps"} & {*run.drew, *run.random_after.keys() - run.random.keys()}
        )
        may_seed = statement and any("seed" in name for name in self._analysis.of(statement).sets)
        if "torch" in run.random.keys() - swept and (on_a_device or may_seed):
            before["torch"] = run.random["torch"]
        if before:
            is_reseeded = "torch" in before and run.seeding is not self._seeding
            follows_on = {name for name in before if not self._skips_draws(name, index)}
            if is_reseeded or not run.seeding:
                follows_on.discard("torch")
            self.draws[key] = {
                "before": before,
                "after": {name: run.random_after.get(name) for name in before},
                "follows_on": sorted(follows_on),
                "gpu": run.seeding[0] if run.seeding and is_reseeded else None,
                "on_a_device": on_a_device,
                "only_draws": statement in plan.only_draw,
            }
            self._seeding = run.seeding_after if "torch" in before else self._seeding
            self._last_drawn.update(dict.fromkeys(before, index))
            self._step(f"_job.rebuild.draws({key!r})", Role.REBUILD)
        self._set_random(of_devices, key, Role.REBUILD)

    def _skips_draws(self, generator: str, index: int) -> bool:
        """Whether the rebuild leaves out a statement that used a generator since its last draw."""
        between = self._history.statements[self._last_drawn.get(generator, -1) + 1 : index]
        return any(s.cell.took_random_states or generator in generators_used_by(s) for s in between)

    def _since_setup(self, run: Run, index: int) -> dict[str, Any]:
        """The random states to restore.

        One that is untouched since a setup cell goes on from that cell.
        """
        last = self._last_setup
        swept = self._history.draws.get(index, {})
        states = {name: state for name, state in run.random.items() if name not in swept}
        if last is None or last.run is None:
            return states
        between = self._history.statements[last.index + 1 : index]
        touched = {name for s in between if s.run and not s.cell.setup for name in s.run.drew}
        return {name: state for name, state in states.items() if name in touched}


def _runs_notebook_code(binder: Statement, value: Any) -> bool:
    """Whether making this definition calls something, as a decorator or a metaclass does."""
    hooked = isinstance(value, type) and (
        from_notebook(type(value))
        or any(from_notebook(b) and "__init_subclass__" in vars(b) for b in value.__mro__[1:])
    )
    node: Any = binder.nodes[0]
    evaluated = names.in_scope([node, *(node.body if isinstance(node, ast.ClassDef) else ())])
    return (
        hooked or bool(node.decorator_list) or any(isinstance(part, ast.Call) for part in evaluated)
    )


def _import_line(name: str, value: Any, binder: Statement | None) -> str | None:
    """The import that gives `value`, if it is a module or the statement that bound it has one."""
    for node in reversed(list(names.in_scope(binder.nodes))) if binder else ():
        if line := _import_in(node, name, value):
            return line
    if (
        isinstance(value, ModuleType)
        and name.isidentifier()
        and sys.modules.get(value.__name__) is value
    ):
        return f"import {value.__name__} as {name}"
    return None


def _import_in(node: ast.AST, name: str, value: Any) -> str | None:
    """The part of an import statement that binds `name` to `value`."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            if names.bindings([alias]) == [name] and sys.modules.get(module) is value:
                return ast.unparse(ast.Import([alias]))
    elif isinstance(node, ast.ImportFrom) and not node.level:
        for alias in node.names:
            wanted = ast.alias(name) if alias.name == "*" else copy.copy(alias)
            found = getattr(sys.modules.get(node.module or ""), wanted.name, node)
            if names.bindings([wanted]) == [name] and found is value:
                return ast.unparse(ast.ImportFrom(node.module, [wanted], 0))
    return None
