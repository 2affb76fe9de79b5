"""Finds what a cell for `preempt exec` may need from the notebook, in case its job lacks that."""

from __future__ import annotations

import ast

from ..runner.rewrite import names
from .credentials import Credentials
from .kernel.history import History, Statement

_LONGEST = 100_000  # Characters of one statement.


def _is_a_constant(statement: Statement) -> bool:
    node = statement.nodes[0] if len(statement.nodes) == 1 else None
    if not isinstance(node, ast.Assign):
        return False
    try:
        hash(ast.literal_eval(node.value))  # A list may have been changed since.
    except (ValueError, TypeError):
        return False
    return True


def _may_be_lent(statement: Statement) -> bool:
    if not (statement.is_import or statement.is_definition or _is_a_constant(statement)):
        return False
    found = Credentials(())
    found.scan_code(statement.nodes)
    return not found.values and len(statement.text) <= _LONGEST


def loans_for(cell: list[ast.stmt], history: History) -> dict[str, str]:
    """By name, the imports, definitions and constants that the cell leads to, each as its statement."""
    found: dict[str, str] = {}
    waiting = list(names.read_names(cell))
    while waiting:
        name = waiting.pop()
        statement = history.binder(name)
        if name not in found and statement and _may_be_lent(statement):
            found[name] = statement.text
            waiting += names.read_names(statement.nodes)
    return found
