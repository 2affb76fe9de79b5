"""Decides which loops are tracked, and which calls may lead to one.

Between the iterations of a *tracked* loop, a checkpoint can be taken. A function *leads* to such a
loop if it has one, or calls a function that leads to one.
"""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Iterable, Sequence
from typing import Any

from . import names

# A short loop over one of these is part of a step, not a series of steps.
_PARTS_OF_A_MODEL = {
    *("parameters", "named_parameters", "buffers", "named_buffers", "param_groups"),
    *("modules", "named_modules", "children", "named_children", "state_dict"),
}
_PARTS_OF_A_DICT = {"items", "keys", "values"}
LONG_WORK = {"fit", "partial_fit", "train", "backward", "step", "sleep"}
# Calls in which a thread may wait. Whether one does is seen when it is made.
_MAY_WAIT = {
    *("put", "get", "join", "wait", "wait_for", "acquire", "result", "exception", "sleep"),
    *("send", "send_bytes", "recv", "recv_bytes", "poll"),
}


def does_long_work(body: Iterable[ast.AST]) -> bool:
    """Whether this code has a call whose name says that it trains or waits."""
    calls = (node for node in names.in_scope(body) if isinstance(node, ast.Call))
    return not LONG_WORK.isdisjoint(map(names.callee_name, calls))


def may_train(node: ast.AST) -> bool:
    """Whether this call may run a library's loop. `model.train()` only sets a mode."""
    if not isinstance(node, ast.Call) or names.callee_name(node) not in ("fit", "train"):
        return False
    given = [*node.args, *(word.value for word in node.keywords)]
    has_data = any(not isinstance(getattr(part, "value", None), bool) for part in given)
    return has_data or bool(re.search(r"(?i)trainer|^super", ast.unparse(node.func)))


def _import_aliases(nodes: list[ast.AST]) -> list[tuple[str, str]]:
    return [(n.name, n.asname) for n in nodes if isinstance(n, ast.alias) and n.asname]


def _names_used_as_values(nodes: list[ast.AST]) -> set[str | None]:
    """The names and attributes that are read anywhere but as the callee of a call."""
    callees = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    return {
        getattr(node, "id", None) or getattr(node, "attr", None)
        for node in nodes
        if isinstance(getattr(node, "ctx", None), ast.Load) and id(node) not in callees
    }


def _may_be_called_indirectly(functions: list[Any], nodes: list[ast.AST]) -> set[ast.AST]:
    """Those of `functions` that a call may reach under another name than their own."""
    methods = {id(n) for node in nodes if isinstance(node, ast.ClassDef) for n in node.body}
    called = {names.callee_name(node) for node in nodes if isinstance(node, ast.Call)}
    passed = _names_used_as_values(nodes)
    return {
        function
        for function in functions
        if function.name in passed
        or function.name == "__call__"
        or (id(function) not in methods and function.name not in called)
        or function.decorator_list
    }


class Reach:
    """Knows which functions lead to a tracked loop.

    That is decided by names alone. What a call really reaches is checked when it is made.
    """

    def __init__(self, trees: Sequence[ast.AST], known: Sequence[Any] = ((), False)) -> None:
        nodes = [node for tree in trees for node in ast.walk(tree)]
        functions: list[Any] = [node for node in nodes if self.can_enter(node)]
        maybe_indirect = _may_be_called_indirectly(functions, nodes)
        self._settled = set(dir(builtins)).union(
            names.bindings(node for node in nodes if isinstance(node, (ast.alias, ast.ClassDef)))
        )
        renamed = _import_aliases(nodes)
        # A checkpoint's positions depend on these, so a resume starts from what was known then.
        self.leading: set[str] = set(known[0])
        self._indirect: bool = known[1]  # Whether one may be called under another name.
        while found := [f for f in functions if f.name not in self.leading and self.leads(f.body)]:
            self.leading.update(function.name for function in found)
            self.leading.update(new for old, new in renamed if old in self.leading)
            if not maybe_indirect.isdisjoint(found):
                self._indirect = True

    @property
    def known(self) -> list[Any]:
        """What has been decided, as JSON. A checkpoint keeps it, to be given to a later `Reach`."""
        return [sorted(self.leading), self._indirect]

    def resumable(self, node: ast.AST) -> bool:
        """Whether this is a call that may run a tracked loop."""
        if not isinstance(node, ast.Call):
            return False
        if names.callee_name(node) in self.leading or may_train(node):
            return True
        if isinstance(node.func, ast.Name):
            return self._indirect and node.func.id not in self._settled
        return self._indirect and isinstance(node.func, (ast.Subscript, ast.Call))

    def tracked(self, node: ast.AST, nested: bool = False) -> bool:
        """Whether this is a loop between whose iterations a checkpoint can be taken."""
        if not isinstance(node, ast.For):
            return isinstance(node, ast.While)
        over = {getattr(part, "attr", None) for part in ast.walk(node.iter)}
        if not (over & _PARTS_OF_A_MODEL or (nested and over & _PARTS_OF_A_DICT)):
            return True
        return any(
            isinstance(part, names.LOOPS)
            or (isinstance(part, ast.Call) and names.callee_name(part) in LONG_WORK | self.leading)
            for part in names.in_scope(node.body)
        )

    def leads(self, body: Iterable[ast.AST]) -> bool:
        """Whether these statements have a tracked loop, or a call that may lead to one."""
        return any(self.tracked(node) or self.resumable(node) for node in names.in_scope(body))

    @staticmethod
    def can_enter(node: ast.AST) -> bool:
        """Whether this defines a function of the kind that a resume can go back into."""
        if not isinstance(node, ast.FunctionDef) or names.is_generator(node):
            return False
        # Special methods and `forward` are called by Python or by torch, not by the job's code.
        special = node.name.startswith("__") and node.name.endswith("__")
        return node.name == "__call__" or not (special or node.name == "forward")


class BackgroundReach(Reach):
    """The reach for code that runs beside the main thread: it is also entered where it waits."""

    def __init__(self, leading: Iterable[str]) -> None:
        self.leading, self._indirect = set(leading), False

    @classmethod
    def leading_in(cls, trees: Iterable[ast.AST]) -> frozenset[str]:
        """The names of the functions in this code that lead to a loop or a wait."""
        reach = cls(())
        functions: list[Any] = [n for tree in trees for n in ast.walk(tree) if cls.can_enter(n)]
        while found := {f.name for f in functions if reach.leads(f.body)} - reach.leading:
            reach.leading |= found
        return frozenset(reach.leading)

    def resumable(self, node: ast.AST) -> bool:
        name = names.callee_name(node) if isinstance(node, ast.Call) else None
        return name in _MAY_WAIT or name in self.leading
