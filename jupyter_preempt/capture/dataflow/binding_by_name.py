"""Finds code that sets variables which its text does not name, as a file of settings under `exec`."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from ...runner.rewrite import names
from ..kernel.quick_look import GIVE_THE_NAMESPACE


def _is_the_namespace(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or node.args:
        return False
    return getattr(node.func, "id", None) in GIVE_THE_NAMESPACE


def executes_text(nodes: Sequence[ast.AST]) -> bool:
    """Whether it calls `exec` in the notebook's namespace. That may read and set any variable."""
    return any(
        isinstance(node, ast.Call)
        and getattr(node.func, "id", None) == "exec"
        and all(map(_is_the_namespace, node.args[1:]))
        for node in names.in_scope(nodes)
    )


def writes_to_the_namespace(nodes: Sequence[ast.AST]) -> bool:
    """Whether it has `globals().update(...)` or `globals()[name] = ...`."""
    for node in names.in_scope(nodes):
        is_set = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        is_updated = isinstance(node, ast.Attribute) and node.attr == "update"
        if (is_set or is_updated) and _is_the_namespace(node.value):  # type: ignore[attr-defined]
            return True
    return False
