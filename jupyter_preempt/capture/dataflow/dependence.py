"""Finds the variables and statements that depend on the machine, such as on whether it has a GPU."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ...runner.devices import outline
from ...runner.devices.parts import is_a
from ...runner.state import device_names
from ...runner.system import machine
from ..kernel.history import END, History, Statement
from ..modules import imported_by
from .draw_chains import DrawChains
from .effects import Analysis, Effects
from .written_files import WrittenFiles

Probes = frozenset[str]  # Questions about the machine.
_NONE: Probes = frozenset()
_NEAR = 300
_KEEPS_A_DEVICE = ("device", "DEVICE", "DEFAULT_DEVICE", "default_device", "_default_device")


class Dependence:
    """For each variable (`of`) and statement, the questions about the machine that it depends on."""

    def __init__(self, history: History, analysis: Analysis, variables: Mapping[str, Any]) -> None:
        self._history = history
        self._analysis = analysis
        self._variables = variables
        self.of: dict[str, Probes] = {}
        self.of_statements: dict[Statement, Probes] = {}
        self.draws = DrawChains(analysis)
        # Those that set a library up in a way that depends on the machine.
        self.settings: list[Statement] = []
        self._defaults = _NONE  # What the device and the type of a new tensor depend on.
        self.files = WrittenFiles(history, analysis, variables)
        self._environment: dict[str, Probes] = {}  # By the name of a variable there.
        self._placing = _libraries_with_a_device(history)
        self._naming = self._that_name_a_device(variables)
        for statement in history.statements:
            self._follow(statement)
        self.draws.wait_for_all(END)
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
            self.draws.wait_for_all(statement.index)
            self.of.update(dict.fromkeys(statement.binds, _NONE))
        elif statement.is_import or statement.cell.pulled:
            if statement.cell.took_random_states:
                self.draws.start_anew()
            for name in statement.binds:
                # What is pulled takes the place of a value that the notebook may have placed.
                earlier = self.of.get(name, _NONE) if statement.cell.pulled else _NONE
                self.of[name] = earlier | {machine.DEVICES} if name in naming else earlier
        else:
            self._follow_code(statement, names_a_device=bool(naming))
        self.files.follow(statement, self.of_statements.get(statement, _NONE))

    def _follow_code(self, statement: Statement, names_a_device: bool) -> None:
        """Pass what a statement's inputs depend on to the variables that it binds or changes."""
        effects = self._analysis.of(statement)
        read = {r.name for r in statement.reads if not r.within} | effects.through_functions
        found = frozenset(effects.probes).union(*(self.of.get(name, ()) for name in read))
        if names_a_device or self._is_placed_by_a_library(statement, read):
            found |= {machine.DEVICES}
        found |= self.files.read_by(statement)
        found |= self._through_the_environment(statement, effects, found)
        if not statement.is_definition:
            if found and effects.sets:
                self.settings.append(statement)
                if any(name.startswith("set_default_") for name in effects.sets):
                    self._defaults |= found
            if self._defaults and any(map(self._may_hold_a_tensor, statement.binds)):
                found |= self._defaults
        if self.draws.follow(statement, any(map(machine.is_about_devices, found))):
            found |= {machine.DEVICES}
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
        if "torch" not in sys.modules:
            return False
        kinds = sys.modules["torch"].Tensor, sys.modules["torch"].nn.Module
        parts = outline.near(self._variables.get(name), _NEAR)
        return name not in self._variables or any(is_a(part, kinds) for part in parts)

    def _is_placed_by_a_library(self, statement: Statement, read: set[str]) -> bool:
        """Whether it makes tensors with a library that has chosen its device as it was imported."""
        binders = (self._history.binder(name, statement.index) for name in read)
        if statement.is_definition or self._placing.isdisjoint(binders):
            return False
        return any(map(self._may_hold_a_tensor, statement.binds))

    def _through_the_environment(
        self, statement: Statement, effects: Effects, found: Probes
    ) -> Probes:
        """Note the environment variables that it sets by the device. Returns what it reads so."""
        asked = " ".join(effects.probes)
        read = _NONE.union(*(of for key, of in self._environment.items() if repr(key) in asked))
        # Setting one counts as a question about it, which says nothing of the machine.
        own = {probe for probe in found if "environ" in probe or "getenv" in probe}
        if effects.environment and (decided_by := (found - own) | read):
            self._environment.update(dict.fromkeys(effects.environment, decided_by))
            self.settings.append(statement)
        return read


def _libraries_with_a_device(history: History) -> set[Statement]:
    """The imports of packages that keep a device in a module's variable, as Keras does on torch."""
    if "torch" not in sys.modules:
        return set()
    packages = {
        name.partition(".")[0]
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and not name.startswith(("torch.", "__main__"))
        if any(device_names.is_device(vars(module).get(key)) for key in _KEEPS_A_DEVICE)
    }
    return {
        statement
        for statement in history.statements
        if statement.is_import
        if any(name.partition(".")[0] in packages for name in imported_by(statement.nodes))
    }
