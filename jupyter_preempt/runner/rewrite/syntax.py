"""Builds syntax trees from templates."""

from __future__ import annotations

import ast
from typing import Any

RUNTIME = "_preempt_"  # The `flow.runtime` module, reachable as a builtin.
FRAME = "_preempt_frame_"
PLANNED = "_preempt_call_"
RESULT = "_preempt_result_"  # The value of the cell's last line.
ITEM = "_preempt_item_"

_SHORT = {"RT": RUNTIME, "F": FRAME, "P": PLANNED, "V": ITEM}


def parse_at(text: str, line: int) -> list[ast.stmt]:
    """Parse statements that begin at this line of their cell or file."""
    return ast.increment_lineno(ast.parse(text), line - 1).body


def no_arguments() -> ast.arguments:
    """The argument list of a function with no parameters."""
    return ast.arguments([], [], None, [], [], None, [])


class _Fill(ast.NodeTransformer):
    def __init__(self, parts: dict[str, Any]) -> None:
        self._parts = parts

    def visit_Expr(self, node: ast.Expr) -> Any:
        if isinstance(node.value, ast.Name) and isinstance(self._parts.get(node.value.id), list):
            return self._parts[node.value.id] or ast.copy_location(ast.Pass(), node)
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> Any:
        if node.id not in self._parts:
            node.id = _SHORT.get(node.id, node.id)
            return node
        part = self._parts[node.id]
        return part if isinstance(part, ast.AST) else ast.copy_location(ast.Constant(part), node)


def statements(template: str, at: ast.AST, **parts: Any) -> list[Any]:
    """Parse `template` and fill in its named parts: trees, lists of statements, or constants.

    `RT`, `F`, `P` and `V` stand for the hidden names above. The result has the position of `at`.
    """
    tree = ast.parse(template)
    line, column = getattr(at, "lineno", 1), getattr(at, "col_offset", 0)
    for node in ast.walk(tree):
        if "lineno" in node._attributes:
            node.lineno = node.end_lineno = line  # type: ignore[attr-defined]
            node.col_offset = node.end_col_offset = column  # type: ignore[attr-defined]
    return _Fill(parts).visit(tree).body


def expression(template: str, at: ast.AST, **parts: Any) -> Any:
    """Like `statements`, for a template that is one expression."""
    return statements(f"({template})", at, **parts)[0].value


def slot(key: str, at: ast.AST, store: bool = False) -> ast.Subscript:
    """Build an expression for a hidden variable of the frame, which is saved with it."""
    node: ast.Subscript = expression("F.slots[key]", at, key=key)
    node.ctx = ast.Store() if store else ast.Load()
    return node
