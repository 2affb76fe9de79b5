"""The kernel's past as a list of statements, in the order in which they ran."""

from __future__ import annotations

import ast
import bisect
import contextlib
import dataclasses
import functools
import sys
import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from ...runner.rewrite import names
from ...runner.rewrite.sources import LAZY_ANNOTATIONS, SOURCES, where
from ...runner.rewrite.syntax import parse_at
from ...runner.state.variables import assigned_attributes
from . import translate
from .recorder import Cell, Recorder, Run
from .torch_watch import TorchActivity, TorchWatch

END = sys.maxsize  # The index of the moment of the submit.


@dataclass(eq=False)
class Statement:
    """One top-level statement, or a whole `%%preempt_setup` cell."""

    index: int
    cell: Cell
    line: int
    text: str
    nodes: list[ast.stmt]
    run: Run | None  # None: when and how it ran is not known.
    binds: list[str]

    @property
    def label(self) -> str:
        """The name of its cell in tracebacks."""
        return f"<cell {self.cell.number}>"

    @property
    def place(self) -> str:
        """Its cell and line, for messages."""
        return where(self.label, self.line)

    @property
    def failed(self) -> bool:
        return self.run is not None and self.run.failed

    @property
    def seen(self) -> TorchActivity | None:
        """What it was seen to do with torch."""
        return self.run.seen if self.run else self.cell.pulling

    @property
    def is_import(self) -> bool:
        return bool(self.nodes) and all(
            isinstance(n, (ast.Import, ast.ImportFrom)) for n in self.nodes
        )

    @property
    def is_definition(self) -> bool:
        return len(self.nodes) == 1 and isinstance(self.nodes[0], names.DEFINITIONS)

    @property
    def decorators(self) -> list[ast.expr]:
        return getattr(self.nodes[0], "decorator_list", []) if self.is_definition else []

    @property
    def is_a_branch(self) -> bool:
        """Whether it is an `if`, `try` or `match`, which may go another way on the worker."""
        return any(isinstance(node, (ast.If, ast.Try, ast.Match)) for node in self.nodes)

    @functools.cached_property
    def may_not_bind(self) -> set[str]:
        """Those of its names that may keep their earlier values, as under an `if`."""
        has_a_body = any(hasattr(node, "body") for node in self.nodes) or self.is_a_branch
        if self.cell.setup or not has_a_body:
            return set()
        return set(self.binds) - names.surely_bound(self.nodes)

    @property
    def did_not_bind(self) -> set[str]:
        """Those of `may_not_bind` that kept their earlier values in the kernel."""
        return self.may_not_bind - self.run.rebound if self.run else set()

    @functools.cached_property
    def reads(self) -> list[names.Read]:
        return names.reads(self.nodes)


class History:
    """The statements that the kernel has run, and which of them bind each name."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        # For each job that this kernel has submitted, the index of the first statement after it.
        self.submits: dict[str, int] = {}
        self.assigned: set[str] = set()
        self.called: set[str] = set()
        # For each name that a cell has not come to bind for lack of a GPU, where that has failed.
        self.lacked_a_gpu: dict[str, str] = {}
        self.flags = 0
        self.torch = TorchWatch()
        # In a sweep, by a statement's index and then by generator: the index of the statement that
        # leaves it in the member's state, or None where the kernel's state holds.
        self.draws: dict[int, dict[str, int | None]] = {}
        self._binders: dict[str, list[int]] = defaultdict(list)
        self.classes: list[Statement] = []
        self._cells_read = 0

    @classmethod
    def of(cls, recorder: Recorder) -> History:
        """Bring the kernel's history up to date and return it. Each cell is parsed only once."""
        recorder.catch_up()
        return cls._of_finished_cells(recorder)

    @classmethod
    def learn_sources(cls, recorder: Recorder) -> None:
        """Tell `SOURCES` of each definition that has run, up to those in the running statement."""
        running = cls()
        running.flags = cls._of_finished_cells(recorder).flags
        running._read_all(recorder.running)

    @classmethod
    def _of_finished_cells(cls, recorder: Recorder) -> History:
        history: History = recorder.analysis or cls()
        recorder.analysis = history
        history.torch = recorder.torch
        history._read_all(recorder.cells[history._cells_read :])
        history._cells_read = len(recorder.cells)
        return history

    def _read_all(self, cells: list[Cell]) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The kernel has shown any SyntaxWarning already.
            for cell in cells:
                with contextlib.suppress(SyntaxError, ValueError):
                    self._read(cell)

    def binder(self, name: str, before: int = END) -> Statement | None:
        """The last statement before this index that may have bound `name`."""
        indexes = self._binders.get(name, [])
        count = bisect.bisect_left(indexes, before)
        return self.statements[indexes[count - 1]] if count else None

    def drawn_before(self, index: int) -> list[Statement]:
        """In a sweep, the statements that leave the random generators as this one needs them."""
        earlier = self.draws.get(index, {}).values()
        return [self.statements[at] for at in earlier if at is not None]

    def _read(self, cell: Cell) -> None:
        if cell.submitted:
            self.submits[cell.submitted] = len(self.statements)
        if cell.pulled:
            self._add(cell, 1, "", [], None, list(cell.pulled))
        if not cell.text or cell.runs == []:
            return
        if cell.setup:
            nodes = parse_at(cell.text, cell.first_line)
            self._add(cell, cell.first_line, cell.text, nodes, cell.runs[0] if cell.runs else None)
        else:
            self._read_statements(cell)

    def _read_statements(self, cell: Cell) -> None:
        """Add each top-level statement of a cell that has run, with the record of its run."""
        wrapped = cell.text.lstrip().startswith("%%")
        if wrapped and cell.runs is not None and not cell.text.lstrip().startswith("%%time"):
            return  # `%%capture` runs its body as a cell of its own; others run no Python here.
        text = translate.to_python(cell.text)
        rows = text.split("\n")
        nodes = parse_at(text, 1)
        for position, node in enumerate(nodes):
            run = None
            if cell.runs is not None:
                if position < cell.reported:
                    continue
                if wrapped:
                    run = _share(cell.runs[0], position)
                elif position < len(cell.runs):
                    run = cell.runs[position]
                else:
                    break
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            own = _segment(rows, first, node)
            if "'time'" in own:
                own = (
                    translate.inline_timing(own)
                    .removeprefix("_job.tic(); ")
                    .removesuffix("; _job.toc()")
                )
            line = first + cell.first_line - 1
            self._add(cell, line, own, parse_at(own, line), run)
            if run and run.failed:
                self._note_failure(run, where(f"<cell {cell.number}>", line), nodes[position:])

    def _note_failure(self, run: Run, place: str, rest: list[ast.stmt]) -> None:
        """`rest` is the statement that has failed, and those after it in its cell."""
        lacking = sorted(
            names.read_names(rest[:1]) & self.lacked_a_gpu.keys() - self._binders.keys()
        )
        if run.failed_on_a_device or lacking:
            cause = place if run.failed_on_a_device else self.lacked_a_gpu[lacking[0]]
            self.lacked_a_gpu.update(dict.fromkeys(names.bindings(rest), cause))

    def _add(
        self,
        cell: Cell,
        line: int,
        text: str,
        nodes: list[ast.stmt],
        run: Run | None,
        binds: list[str] | None = None,
    ) -> None:
        statement = Statement(len(self.statements), cell, line, text, nodes, run, binds or [])
        if _failed_without_effect(statement):
            return
        statement.binds += names.bindings(nodes)
        for node in (part for tree in nodes for part in ast.walk(tree)):
            if isinstance(node, ast.Call):
                self.called.add(names.callee_name(node))
            elif isinstance(node, ast.ImportFrom):
                statement.binds += star_names(node) or ()
                if node.module == "__future__" and "annotations" in statement.binds:
                    self.flags = LAZY_ANNOTATIONS
        self.assigned |= assigned_attributes(nodes)
        if text and not cell.setup:
            SOURCES.add(statement.label, line, text, self.flags)
        self.statements.append(statement)
        if statement.is_definition and isinstance(nodes[0], ast.ClassDef):
            self.classes.append(statement)
        for name in set(statement.binds):
            self._binders[name].append(statement.index)


def _failed_without_effect(statement: Statement) -> bool:
    """A failed assignment binds nothing, but a call or a loop may have done part of its work."""
    if not statement.failed or statement.cell.text.lstrip().startswith("%%"):
        return False
    nodes = statement.nodes
    simple = all(not hasattr(node, "body") or isinstance(node, names.DEFINITIONS) for node in nodes)
    return simple and not any(isinstance(node, ast.Expr) for node in nodes)


def star_names(node: ast.ImportFrom) -> list[str] | None:
    """What `from x import *` binds. None when `x` has not been imported here."""
    if node.names[0].name != "*":
        return []
    module = sys.modules.get(node.module or "")
    if module is None:
        return None
    return list(
        getattr(module, "__all__", None) or (n for n in vars(module) if not n.startswith("_"))
    )


def _share(run: Run, position: int) -> Run:
    """One statement's part of a `%%time` cell's run. Only the first has a known random state."""
    return dataclasses.replace(run, random=run.random if position == 0 else {}, random_after={})


def _segment(rows: list[str], first: int, node: Any) -> str:
    if hasattr(node, "body") or hasattr(node, "cases"):
        return "\n".join(rows[first - 1 : node.end_lineno])
    own = [row.encode() for row in rows[first - 1 : node.end_lineno]]
    own[-1] = own[-1][: node.end_col_offset]
    own[0] = own[0][node.col_offset :]
    return b"\n".join(own).decode()
