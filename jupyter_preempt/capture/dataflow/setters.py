"""Recognises code that sets something outside the notebook's variables."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...runner.rewrite import names

_SETS_A_LIBRARY = re.compile(r"(set|use|enable|disable)_\w+|update|manual_seed(_all)?")
AUTOCAST = "autocast"  # Among the names of setters: a block that is entered or left by hand.


def switches_autocast(nodes: Sequence[ast.stmt], variables: Mapping[str, Any]) -> bool:
    """Whether this code calls `__enter__` or `__exit__` on an autocast block."""
    for node in names.in_scope(nodes):
        if isinstance(node, ast.Attribute) and node.attr in ("__enter__", "__exit__"):
            block = variables.get(names.root_name(node) or "")
            if AUTOCAST in f"{ast.unparse(node)} {type(block).__name__}":
                return True
    return False


def settings_in(node: ast.AST) -> list[tuple[str, ast.expr, list[ast.expr]]]:
    """What a statement such as `a.b = c` or `a.set_b(c)` sets, on what, and to what."""
    if isinstance(node, ast.Assign):
        return [(t.attr, t, [node.value]) for t in node.targets if isinstance(t, ast.Attribute)]
    call = node.value if isinstance(node, ast.Expr) else None
    if isinstance(call, ast.Call) and _SETS_A_LIBRARY.fullmatch(name := names.callee_name(call)):
        return [(name, call.func, [*call.args, *(word.value for word in call.keywords)])]
    return []


def environment_set_by(node: ast.AST) -> list[tuple[str, ast.expr]]:
    """The environment variables that a statement sets by name, each with its value."""
    pairs: list[tuple[ast.expr, Any, ast.expr]] = []
    if isinstance(node, ast.Assign):
        targets = [target for target in node.targets if isinstance(target, ast.Subscript)]
        pairs = [(t.value, getattr(t.slice, "value", None), node.value) for t in targets]
    elif isinstance(node, ast.Call) and names.callee_name(node) == "update":
        owner = getattr(node.func, "value", node.func)
        pairs = [(owner, word.arg, word.value) for word in node.keywords]
        for table in (given for given in node.args if isinstance(given, ast.Dict)):
            keys = [getattr(key, "value", None) for key in table.keys]
            pairs += [(owner, key, value) for key, value in zip(keys, table.values, strict=True)]
    return [
        (key, value)
        for owner, key, value in pairs
        if isinstance(key, str) and ast.unparse(owner).endswith("environ")
    ]
