"""Finds what a cell for `preempt exec` may need from the notebook, in case its job lacks that."""

from __future__ import annotations

import ast
from typing import Any

from ..runner.rewrite import names
from .credentials import Credentials
from .kernel.history import History, Statement
from .kernel.recorder import Recorder

_LONGEST = 100_000  # Characters of one statement.


def _is_a_constant(statement: Statement, value: Any) -> bool:
    """Whether it assigns a lambda, or a literal that the variable still has."""
    node = statement.nodes[0] if len(statement.nodes) == 1 else None
    if not isinstance(node, ast.Assign):
        return False
    if isinstance(node.value, ast.Lambda):
        return True
    try:
        literal = ast.literal_eval(node.value)
    except (ValueError, TypeError):
        return False
    is_unpacked = isinstance(node.targets[0], ast.Tuple) and isinstance(literal, tuple)
    written = literal if is_unpacked else [literal]
    return any(type(one) is type(value) and repr(one) == repr(value) for one in written)


def _may_be_lent(statement: Statement, value: Any) -> bool:
    if not (statement.is_import or statement.is_definition or _is_a_constant(statement, value)):
        return False
    found = Credentials(())
    found.scan_code(statement.nodes)
    return not found.values and len(statement.text) <= _LONGEST


def loans_for(cell: list[ast.stmt], recorder: Recorder) -> dict[str, str]:
    """By name, the imports, definitions and constants that the cell leads to, each as its statement."""
    history, variables = History.of(recorder), recorder.shell.user_ns
    found: dict[str, str] = {}
    waiting = list(names.read_names(cell))
    while waiting:
        name = waiting.pop()
        statement = history.binder(name)
        if name not in found and statement and _may_be_lent(statement, variables.get(name)):
            found[name] = statement.text
            waiting += names.read_names(statement.nodes)
    return found
