"""Finds where code would depend on the order of a set, if a variable or an attribute held one."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from . import names

_IN_ORDER = {
    "list",
    "tuple",
    "iter",
    "enumerate",
    "zip",
    "map",
    "filter",
    "join",
    "extend",
    "fromkeys",
}
_IN_ANY_ORDER = {"sorted", "set", "frozenset", "any", "all", "len", "min", "max"}


def read_in_order(nodes: Iterable[ast.AST]) -> Iterator[ast.Name | ast.Attribute]:
    """The variables and attributes that are looped over, listed or popped among these nodes.

    The nodes come outermost first.
    """
    harmless: set[ast.AST] = set()
    for node in nodes:
        used: list[ast.AST] = []
        if isinstance(node, ast.SetComp) or node in harmless:
            harmless.update(getattr(node, "generators", ()))
        elif isinstance(node, (ast.For, ast.comprehension, ast.Starred)):
            used = [node.value if isinstance(node, ast.Starred) else node.iter]
        elif isinstance(node, ast.Call):
            name = names.callee_name(node)
            harmless.update(node.args if name in _IN_ANY_ORDER else ())
            if name == "pop" and isinstance(node.func, ast.Attribute):
                used = [node.func.value]
            elif name in _IN_ORDER:
                used = [*node.args]
        yield from (part for part in used if isinstance(part, (ast.Name, ast.Attribute)))
