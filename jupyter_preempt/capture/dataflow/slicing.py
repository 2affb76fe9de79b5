"""Finds the earlier statements that a set of variables needs, by following data flow backwards."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Set

from ...runner.devices import outline
from ...runner.rewrite import names
from ...runner.state.registry import from_notebook
from ..kernel import translate
from ..kernel.history import END, History, Statement
from ..kernel.quick_look import GIVE_THE_NAMESPACE
from ..kernel.values import Values
from .effects import Analysis

_NEAR = 300


class CannotReplayError(Exception):
    """A variable cannot be made again on the worker. The message follows the word "because"."""


class Slice:
    """A program slice: the earlier statements to replay, and the variables that they need.

    A variable is taken from the kernel where that still has the value that is wanted.
    """

    def __init__(
        self, history: History, analysis: Analysis, values: Values, replayed: Set[str]
    ) -> None:
        self._history = history
        self._analysis = analysis
        self._values = values
        self._replayed = replayed
        self._visited: set[tuple[str, int]] = set()
        self._waiting: list[tuple[str, int, bool]] = []
        self._before: list[Statement] = []  # They leave a generator as an included one needs it.
        self.statements: set[Statement] = set()
        self.taken: dict[int, set[str]] = defaultdict(set)  # By the index that needs them.
        self.made: set[str] = set()  # The variables whose final values the statements give.

    @property
    def from_kernel(self) -> set[str]:
        """The variables that have to be sent by value."""
        return set().union(*self.taken.values())

    def need(self, name: str, at: int = END, surely: bool = False) -> None:
        """Add what it takes to have a variable as it was before statement `at`."""
        self._waiting.append((name, at, surely))
        self._work()

    def include(self, statement: Statement) -> None:
        """Add a statement, and all that it needs."""
        self._include(statement)
        self._work()

    def _work(self) -> None:
        while self._waiting or self._before:
            if self._before:
                self._include(self._before.pop())
                continue
            name, at, surely = self._waiting.pop()
            if (name, at) not in self._visited:
                self._visited.add((name, at))
                self._resolve(name, at, surely)

    def _resolve(self, name: str, at: int, surely: bool) -> None:
        binder = self._history.binder(name, at) or self._bound_by_a_function(name, at)
        in_kernel = name in self._values.variables and not (binder and binder.cell.setup)
        if in_kernel and self._unchanged_since(name, at) and self._is_sent(name):
            self.taken[at].add(name)
            self._follow(name, at)
        elif binder and (at != END or in_kernel or self._binds_only_there(binder, name)):
            self._make_again(name, at, binder, in_kernel)
        elif in_kernel and (surely or (at == END and not self._is_sent(name))):
            self._has_no_history(name, at)

    def _make_again(self, name: str, at: int, binder: Statement, in_kernel: bool) -> None:
        if at == END:
            self.made.add(name)
            if in_kernel:
                self._follow(name, at)
        for statement in self._analysis.changers(name, self._origin(name, binder).index, at):
            self._include_for(name, statement)

    def _binds_only_there(self, binder: Statement, name: str) -> bool:
        """Whether the worker may get from it a variable that the kernel does not have."""
        return binder.cell.setup

    def _may_keep(self, binder: Statement) -> set[str]:
        """The names that it may leave as they were, when it runs on the worker."""
        return binder.did_not_bind if binder.is_a_branch else set()

    def _origin(self, name: str, binder: Statement) -> Statement:
        """The earliest statement that a value may come from, past any `if` that may be skipped."""
        while name in self._may_keep(binder):
            if not (earlier := self._history.binder(name, binder.index)):
                break
            binder = earlier
        return binder

    def _bound_by_a_function(self, name: str, at: int) -> Statement | None:
        """The first statement that may have bound it through a `global`."""
        if name not in self._values.variables or self._is_sent(name):
            return None
        changers = self._analysis.changers(name, 0, at)
        return next((s for s in changers if name in self._analysis.of(s).rebinds), None)

    def _is_sent(self, name: str) -> bool:
        return name not in self._replayed

    def _include_for(self, name: str, statement: Statement) -> None:
        self._include(statement)

    def _has_no_history(self, name: str, at: int) -> None:
        raise CannotReplayError(f"no cell that this kernel ran shows how `{name}` was made")

    def _unchanged_since(self, name: str, at: int) -> bool:
        return at == END or all(s.cell.setup for s in self._analysis.changers(name, at, END))

    def _follow(self, name: str, at: int) -> None:
        """Add the globals that a value's functions read, and its notebook classes."""
        inspection = self._values.inspect(name, self._replayed)
        wanted = {read.name for _, read in inspection.reads} | set(inspection.noted("variable"))
        for source in inspection.sources:
            wanted |= names.read_names(translate.hidden_code([source.node()]))
            value = self._values.variables.get(source.path)
            if (
                isinstance(value, type)
                and from_notebook(value)
                and id(value) in inspection.packer.objects()
            ):
                wanted.add(source.path)
        self._waiting += [(other, at, False) for other in sorted(wanted)]

    def _include(self, statement: Statement) -> None:
        if statement in self.statements:
            return
        if reason := self._analysis.why_unrepeatable(statement):
            raise CannotReplayError(reason)
        self._add(statement)

    def _add(self, statement: Statement) -> None:
        effects = self._analysis.of(statement)
        self.statements.add(statement)
        index = statement.index
        direct = {read.name for read in statement.reads if not read.within}
        possible = effects.through_functions | names.read_names(
            translate.hidden_code(statement.nodes)
        )
        if not statement.is_definition:
            possible |= {read.name for read in statement.reads}
            possible |= self._looked_up_by_name(possible)
        self._waiting += [(name, index, True) for name in sorted(direct)]
        self._waiting += [(name, index, False) for name in sorted(possible - direct)]
        if statement.cell.setup or statement.is_definition:  # Its functions are called later.
            self._waiting += [(read.name, END, False) for read in statement.reads if read.within]
        for earlier in self._sets_random_state_for(statement):
            self._include(earlier)
        self._before += self._history.drawn_before(index)

    def _looked_up_by_name(self, read: set[str]) -> set[str]:
        """The variables that code which reads these may reach, as by `globals()[args.model]`."""
        if read.isdisjoint(GIVE_THE_NAMESPACE):
            return set()
        variables = self._values.variables
        parts = (
            p for name in read & variables.keys() for p in outline.near(variables[name], _NEAR)
        )
        return {part for part in parts if type(part) is str and part in variables}

    def _sets_random_state_for(self, statement: Statement) -> list[Statement]:
        """The earlier statements to replay for a draw whose random state was not recorded."""
        run = statement.run
        state_is_known = run and (run.random or not run.drew)
        if statement.cell.setup or not may_draw(statement) or state_is_known:
            return []
        return [] if self._analysis.of(statement).seeds else self._back_to_a_known_state(statement)

    def _back_to_a_known_state(self, statement: Statement) -> list[Statement]:
        """The statements that may draw, back to a seed or a recorded state. Empty if there is none."""
        found: list[Statement] = []
        for earlier in reversed(self._history.statements[: statement.index]):
            effects = self._analysis.of(earlier)
            in_another_cell = statement.run and earlier.cell is not statement.cell
            if effects.trains or earlier.failed or in_another_cell:
                return []
            if effects.seeds or (earlier.run and earlier.run.random):
                return [*found, earlier, *self._other_seeds(earlier)]
            if may_draw(earlier) and earlier.binds:
                found.append(earlier)
        return []

    def _other_seeds(self, seed: Statement) -> list[Statement]:
        earlier = self._history.statements[: seed.index]
        return [s for s in earlier if s.cell is seed.cell and self._analysis.of(s).seeds]


def may_draw(statement: Statement) -> bool:
    """Whether it makes a model or calls something random, going by the names of what it calls."""
    if statement.is_definition:
        return False
    called = [
        names.callee_name(n) for n in names.in_scope(statement.nodes) if isinstance(n, ast.Call)
    ]
    return any(name not in _NEVER_RANDOM for name in called)


_NEVER_RANDOM = {
    *("is_available", "device", "device_count", "cpu_count", "getenv", "get", "print", "len"),
    "int",
    *("float", "str", "min", "max", "range", "open", "connect", "Lock", "Path", "join", "to"),
}
