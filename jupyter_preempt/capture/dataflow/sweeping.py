"""Finds what a notebook has derived from swept names, so that each member can make it anew.

A member is the notebook as if each plain assignment to a swept name had given the member's value.
"""

from __future__ import annotations

import ast
import copy
import dataclasses
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from ...formats.errors import PreemptError
from ...runner.rewrite import names
from ...runner.rewrite.syntax import parse_at
from ..kernel import translate
from ..kernel.history import END, History, Statement
from .effects import Analysis
from .slicing import may_draw

Origins = frozenset[str]  # The swept names that something comes from.
_NONE: Origins = frozenset()
_GENERATORS = {"random": ["python"], "numpy": ["numpy"], "torch": ["torch", "cuda"]}
_ALL = [name for found in _GENERATORS.values() for name in found]
_ONLY_SHOWS = re.compile(r"print|display|info|debug|warning|set_(description|postfix)|title")
_SHOWS_OR_LOGS = re.compile(f"{_ONLY_SHOWS.pattern}|log")
_SETS_STATE = re.compile(r"(set|use|enable|disable)_\w+|update|putenv|chdir")
_WRITES = re.compile(r"save\w*|dump|to_(csv|parquet|json|pickle)|write\w*")


def assignment(name: str) -> str:
    """The line of code that gives a swept name its member's value."""
    return f"{name} = _job.swept({name!r})"


def with_swept(text: str, first_line: int, swept: Collection[str]) -> str:
    """The code, with the member's value after each top-level assignment. No line moves."""
    rows = [row.encode() for row in text.split("\n")]
    for node in reversed(parse_at(text, first_line)):
        if not (isinstance(node, ast.Assign | ast.AnnAssign) and node.value):
            continue
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        given = set(names.bindings(targets)) & set(swept) - names.read_names([node.value])
        row, column = (node.end_lineno or 0) - first_line, node.end_col_offset
        added = "".join(f"; {assignment(name)}" for name in sorted(given)).encode()
        rows[row] = rows[row][:column] + added + rows[row][column:]
    return b"\n".join(rows).decode()


def varied(history: History, swept: Collection[str]) -> History:
    """Copy a history, with the member's value after each assignment to a swept name."""
    other = copy.copy(history)
    other.statements = list(history.statements)
    other.draws = {}
    for statement in history.statements:
        if statement.text and set(statement.binds) & set(swept):
            text = with_swept(statement.text, statement.line, swept)
            nodes = parse_at(text, statement.line)
            other.statements[statement.index] = dataclasses.replace(
                statement, text=text, nodes=nodes
            )
    return other


class Influence:
    """Follows the swept names forwards, through variables and through random generators."""

    def __init__(
        self,
        history: History,
        analysis: Analysis,
        variables: Mapping[str, Any],
        swept: Collection[str],
    ) -> None:
        self._history = history
        self._analysis = analysis
        self._variables = variables
        self._swept = swept
        self._chains: dict[str, tuple[int, Origins]] = {}  # By generator: its last user's index.
        self.of: dict[str, Origins] = {name: frozenset([name]) for name in swept}
        self.notes: list[str] = []
        for statement in history.statements:
            self._follow(statement)
        history.draws[END] = {name: index for name, (index, _) in self._chains.items()}

    def _read_by(self, nodes: Iterable[ast.AST]) -> Origins:
        return _NONE.union(*(self.of.get(name, ()) for name in names.read_names(nodes)))

    def _follow(self, statement: Statement) -> None:
        if statement.is_import or statement.cell.pulled:
            self.of.update(dict.fromkeys(statement.binds, _NONE))
            return
        effects = self._analysis.of(statement)
        nodes = statement.nodes
        # A function reads its globals when it is called.
        read = {r.name for r in statement.reads if not (r.within and statement.is_definition)}
        read |= effects.through_functions | names.read_names(translate.hidden_code(nodes))
        found = _NONE.union(*(self.of.get(name, ()) for name in read))
        if found and not (effects.seeds or statement.cell.setup):
            self._refuse_hidden_state(statement)
        found |= self._through_generators(statement, found)
        for name in effects.mutates | effects.rebinds:
            self.of[name] = self.of.get(name, _NONE) | found
        self._bind(statement, found)

    def _bind(self, statement: Statement, found: Origins) -> None:
        # What a branch or a loop binds may keep its earlier value.
        surely = statement.is_definition or not any(hasattr(n, "body") for n in statement.nodes)
        for name in statement.binds:
            if assignment(name) in statement.text:
                self.of[name] = frozenset([name])
            else:
                earlier = _NONE if surely else self.of.get(name, _NONE) - {name}
                self.of[name] = found | earlier | _given_by(statement, self._swept)

    def _through_generators(self, statement: Statement, found: Origins) -> Origins:
        """Follow swept names through a statement's random draws. Returns those that it inherits.

        Notes in the history which earlier statement leaves each generator as this one needs it.
        """
        chains = self._chains
        if statement.cell.setup:
            self._history.draws[statement.index] = {n: index for n, (index, _) in chains.items()}
            return _origins_of(chains)
        only_seeds = self._analysis.of(statement).seeds and not statement.binds
        touched, reset = self._generators_used_by(statement, only_seeds)
        before = {name: chains[name] for name in touched - reset if name in chains}
        inherited = _origins_of(before)
        for name in touched:
            chains.pop(name, None)
            if name in before or found or (inherited and not only_seeds):
                own = before.get(name, (0, _NONE))[1] if only_seeds else inherited
                chains[name] = statement.index, found | own
        if found or before:
            self._history.draws[statement.index] = {n: before.get(n, [None])[0] for n in touched}
        return inherited

    def _generators_used_by(
        self, statement: Statement, only_seeds: bool
    ) -> tuple[set[str], set[str]]:
        """The generators whose state a statement changes, and those of them that it seeds anew."""
        touched: set[str] = set()
        reset: set[str] = set()
        if statement.run:
            touched.update(statement.run.drew)
            if only_seeds:
                reset.update(statement.run.drew)
        elif may_draw(statement):
            touched.update(_ALL)
        if self._analysis.of(statement).seeds and (only_seeds or touched):
            # A seed that gave the state which the kernel had anyway has left no trace.
            named = self._generators_seeded_by(statement)
            touched.update(named or _ALL)
            reset.update(named or ())
        return touched, reset

    def _generators_seeded_by(self, statement: Statement) -> list[str] | None:
        """The generators that a direct call such as `np.random.seed(n)` seeds, or None if unknown."""
        node: Any = statement.nodes[0]
        call = getattr(node, "value", None)
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)):
            return None
        module = self._variables.get(names.root_name(call) or "")
        if not isinstance(module, ModuleType):
            return None
        found = _GENERATORS.get(module.__name__.partition(".")[0])
        return ["cuda"] if found and "cuda" in ast.unparse(call.func) else found

    def _refuse_hidden_state(self, statement: Statement) -> None:
        """Raise if a swept value is put into a library, where no member could replace it."""
        for node in names.in_scope(statement.nodes):
            call = node.value if isinstance(node, ast.Expr) else None
            callee = names.callee_name(call) if isinstance(call, ast.Call) else ""
            origins = self._read_by([node]) if callee or isinstance(node, ast.Assign) else _NONE
            if origins and _WRITES.fullmatch(callee):
                self.notes.append(
                    f"{statement.place} wrote a file from `{min(origins)}`. Members that read it "
                    "get it as it is now."
                )
            places = _state_set_by(node, callee)
            if origins and any(self._is_a_library(names.root_name(p) or "") for p in places):
                raise PreemptError(
                    f"Cannot sweep `{min(origins)}`: {statement.place} puts it into a module, where "
                    "every member would find the kernel's value. Move that line into the submitted "
                    "cell, and restart the kernel."
                )

    def _is_a_library(self, name: str) -> bool:
        value = self._variables.get(name)
        binder = self._history.binder(name)
        drawing = sys.modules.get("matplotlib.pyplot", self)
        return value is not drawing and bool(binder and binder.is_import)

    def refuse_if_unused(
        self, body: list[ast.stmt], text: str, reaching: Collection[str], sent: Collection[str]
    ) -> list[str]:
        """Raise if no result of the cell depends on a swept name. Returns notes on those only logged.

        `reaching` has the variables that the job's functions and setup cells read.
        """
        for name in self._unused(_without(_ONLY_SHOWS, body), text, reaching, sent):
            raise PreemptError(
                f"Nothing that this cell computes depends on `{name}`, so the members would all "
                f"be the same run. Use `{name}` in the cell, or in the cells that make what it "
                "trains, and run those again."
            )
        return [
            f"`{name}` is only logged, so the members that differ in it alone do the same work."
            for name in self._unused(_without(_SHOWS_OR_LOGS, body), text, reaching, sent)
        ]

    def _unused(
        self, computing: list[ast.stmt], text: str, reaching: Collection[str], sent: Collection[str]
    ) -> Iterator[str]:
        used = names.read_names(computing) | set(reaching)
        origins = set().union(*(self.of.get(name, ()) for name in used - set(sent)))
        origins.update(name for _, found in self._chains.values() for name in found)
        parts = (part for node in computing for part in ast.walk(node))
        loaded = {p.id for p in parts if isinstance(p, ast.Name) and isinstance(p.ctx, ast.Load)}
        for name in self._swept:
            if assignment(name) in text and name in used | loaded:
                continue
            if name in used and name not in self.of[name]:
                binder = self._history.binder(name)
                raise PreemptError(
                    f"Cannot sweep `{name}`: {binder and binder.place} gives it its value in another "
                    f"way than by `{name} = ...`. Assign it in a statement of its own."
                )
            if name not in origins:
                yield name


def _origins_of(chains: Mapping[str, tuple[int, Origins]]) -> Origins:
    return _NONE.union(*(origins for _, origins in chains.values()))


def _state_set_by(node: ast.AST, callee: str) -> Sequence[ast.AST]:
    """The attributes and items that a statement assigns, or its call if that is of a setter."""
    if isinstance(node, ast.Assign):
        return [target for target in node.targets if not isinstance(target, ast.Name)]
    if isinstance(node, ast.Expr) and _SETS_STATE.fullmatch(callee):
        return [node.value]
    return []


def _given_by(statement: Statement, swept: Collection[str]) -> Origins:
    """The swept names that a setup cell assigns. Anything that it binds may come from them."""
    found = [name for name in swept if assignment(name) in statement.text]
    return frozenset(found if statement.cell.setup else ())


class _WithoutCalls(ast.NodeTransformer):
    def __init__(self, callees: re.Pattern[str]) -> None:
        self._callees = callees

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        call = node.value
        if isinstance(call, ast.Call) and self._callees.fullmatch(names.callee_name(call)):
            inner = [n for n in ast.walk(call) if isinstance(n, ast.Call) and n is not call]
            return node if inner else ast.Pass()
        return node


def _without(callees: re.Pattern[str], body: list[ast.stmt]) -> list[ast.stmt]:
    return [_WithoutCalls(callees).visit(copy.deepcopy(node)) for node in body]
