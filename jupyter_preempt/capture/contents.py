"""All the code and values of a job, once it is settled how each variable gets to the worker."""

from __future__ import annotations

import ast
import sys
from collections.abc import Sequence

from ..runner.rewrite.instrument_calls import prepare
from ..runner.rewrite.sources import Source, Sources
from ..runner.rewrite.syntax import parse_at
from ..runner.state import groups
from .dataflow.send_or_replay import TransferPlan
from .kernel.history import History
from .kernel.values import Values
from .modules import imported_by


class Contents:
    """A job's cell, with the statements that it replays and the values that it is sent."""

    def __init__(
        self, cell: Source, history: History, values: Values, transfer: TransferPlan
    ) -> None:
        self.cell = cell
        self.history = history
        self.values = values
        self.transfer = transfer
        self.body = parse_at(cell.text, cell.line)
        self.needed = transfer.main.from_kernel | transfer.main.made
        replayed = transfer.main.statements | (
            transfer.rebuild.slice.statements if transfer.rebuild else set()
        )
        self.statements = sorted(replayed, key=lambda statement: statement.index)
        self.inputs = transfer.rebuild.from_kernel if transfer.rebuild else set()  # Of a rebuild.
        self.inspections = [
            values.inspect(name, transfer.replayed)
            for name in sorted((self.needed | self.inputs) & values.variables.keys())
        ]
        self.sources = list(dict.fromkeys(s for found in self.inspections for s in found.sources))
        self.extra_modules: list[str] = []  # Those that the kernel has imported for their effect.
        self._groups: dict[tuple[str, ...], list[list[str]]] = {}
        self.trees: list[ast.AST] = [
            *self.body,
            *(node for statement in self.statements for node in statement.nodes),
            *(source.node() for source in self.sources),
        ]

    def imports(self) -> set[str]:
        """The modules that the job's code imports, or that its values come from."""
        found = imported_by(self.trees) | set(self.extra_modules)
        for inspection in self.inspections:
            found.update(inspection.noted("module"))
            found.update(kind.__module__ for kind in inspection.noted("type"))
        for name in self.transfer.main.from_kernel | self.inputs:
            binder = self.history.binder(name)
            found |= imported_by(binder.nodes) if binder and binder.is_import else set()
        return {name for name in found if isinstance(name, str) and not _is_made_in_memory(name)}

    def functions(self) -> dict[str, Source]:
        """The job's functions and methods by path. The cell's own win."""
        found = Sources()
        for source in self.sources:
            found.learn(source)
        for statement in self.statements:
            found.add(statement.label, statement.line, statement.text, self.cell.flags)
        found.add(self.cell.label, self.cell.line, self.cell.text, self.cell.flags)
        return {source.path: source for source in found if not source.is_class}

    def prepared_body(self) -> list[ast.stmt]:
        """The cell as the runner will see it."""
        return [prepare(node, self.cell) for node in parse_at(self.cell.text, self.cell.line)]

    def groups(self, names: Sequence[str]) -> list[list[str]]:
        """Group these variables by the memory that they share."""
        key = tuple(names)
        if key not in self._groups:
            self._groups[key] = groups.groups_of(self.values.memory(names, self.transfer.replayed))
        return self._groups[key]


def _is_made_in_memory(module: str) -> bool:
    """Whether a library has made this module as it loaded, as Cython does for its own types."""
    loaded = sys.modules.get(module.partition(".")[0])
    is_bare = loaded is not None and vars(loaded).get("__spec__") is None
    return is_bare and "__file__" not in vars(loaded) and module != "__main__"
