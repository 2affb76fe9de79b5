"""Finds the variables and statements that depend on the machine, such as on whether it has a GPU."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from ...runner.devices import outline
from ...runner.devices.parts import is_a
from ...runner.system import machine
from ..kernel.history import END, History, Statement
from .effects import Analysis

Probes = frozenset[str]  # Questions about the machine.
_NONE: Probes = frozenset()
TORCHS_GENERATORS = frozenset({"torch", "cuda", "mps"})
_NEAR = 300


class Dependence:
    """For each variable (`of`) and statement, the questions about the machine that it depends on."""

    def __init__(self, history: History, analysis: Analysis, variables: Mapping[str, Any]) -> None:
        self._history = history
        self._analysis = analysis
        self._variables = variables
        self.of: dict[str, Probes] = {}
        self.of_statements: dict[Statement, Probes] = {}
        # On a GPU, some draws come from another generator, which changes all later draws from the
        # CPU's. By a statement's index: the earlier ones that have to draw before it, as they would.
        self.draws_before: dict[int, list[Statement]] = {}
        # Those that set a library up in a way that depends on the machine.
        self.settings: list[Statement] = []
        self._defaults = _NONE  # What the device and the type of a new tensor depend on.
        self._drawn: list[Statement] = []
        self._naming = self._that_name_a_device(variables)
        for statement in history.statements:
            self._follow(statement)
        self.draws_before[END] = list(self._drawn)
        self.of = {name: probes for name, probes in self.of.items() if probes}

    def _that_name_a_device(
        self, variables: Mapping[str, Any]
    ) -> set[tuple[Statement | None, str]]:
        """The variables that hold a device, which a library may have asked for unseen."""
        if "torch" not in sys.modules:
            return set()
        from ...runner.devices.placement import former_device

        tensor = sys.modules["torch"].Tensor
        return {
            (self._history.binder(name), name)
            for name, value in variables.items()
            if outline.devices_named_in(value, _NEAR)
            or any(
                is_a(part, tensor) and former_device(part) for part in outline.near(value, _NEAR)
            )
        }

    def _follow(self, statement: Statement) -> None:
        naming = {name for name in statement.binds if (statement, name) in self._naming}
        if statement.cell.setup:
            self.draws_before[statement.index] = list(self._drawn)
            self.of.update(dict.fromkeys(statement.binds, _NONE))
        elif statement.is_import or statement.cell.pulled:
            for name in statement.binds:
                # What is pulled takes the place of a value that the notebook may have placed.
                earlier = self.of.get(name, _NONE) if statement.cell.pulled else _NONE
                self.of[name] = earlier | {machine.DEVICES} if name in naming else earlier
        else:
            self._follow_code(statement, names_a_device=bool(naming))

    def _follow_code(self, statement: Statement, names_a_device: bool) -> None:
        """Pass what a statement's inputs depend on to the variables that it binds or changes."""
        effects = self._analysis.of(statement)
        read = {r.name for r in statement.reads if not r.within} | effects.through_functions
        found = frozenset(effects.probes).union(*(self.of.get(name, ()) for name in read))
        if names_a_device:
            found |= {machine.DEVICES}
        if not statement.is_definition:
            if found and effects.sets:
                self.settings.append(statement)
                if any(name.startswith("set_default_") for name in effects.sets):
                    self._defaults |= found
            if any(map(self._may_hold_a_tensor, statement.binds)):
                found |= self._defaults
        found |= self._through_draws(statement, found)
        self.of_statements[statement] = found
        for name in effects.mutates | effects.rebinds:
            self.of[name] = self.of.get(name, _NONE) | found
        kept = {name: self.of.get(name, _NONE) for name in self.may_keep(statement)}
        self.of.update({name: found | kept.get(name, _NONE) for name in statement.binds})

    def may_keep(self, statement: Statement) -> set[str]:
        """The names that a statement may leave as they were, on this machine or another."""
        may_go_another_way = self.of_statements.get(statement) or not statement.run
        if statement.is_a_branch and may_go_another_way:
            return statement.may_not_bind
        return statement.did_not_bind

    def _may_hold_a_tensor(self, name: str) -> bool:
        if not self._defaults or "torch" not in sys.modules:
            return False
        kinds = sys.modules["torch"].Tensor, sys.modules["torch"].nn.Module
        parts = outline.near(self._variables.get(name), _NEAR)
        return name not in self._variables or any(is_a(part, kinds) for part in parts)

    def _through_draws(self, statement: Statement, found: Probes) -> Probes:
        run = statement.run
        if not run or not run.seeding_after:  # With no seed, one draw is as good as another.
            return _NONE
        if run.seeding_after is not run.seeding:
            self._drawn = []
        if TORCHS_GENERATORS.isdisjoint(run.drew):
            return _NONE
        if self._analysis.why_unrepeatable(statement):
            self._drawn = []  # The generator goes on from where the kernel's did.
            return _NONE
        self.draws_before[statement.index] = earlier = list(self._drawn)
        if earlier or any(map(machine.is_about_devices, found)):
            self._drawn.append(statement)
        return frozenset([machine.DEVICES] if earlier else ())
