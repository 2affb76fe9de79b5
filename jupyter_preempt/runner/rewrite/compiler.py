"""Compiles the cell, and the tracked versions of the user's functions.

A *tracked function* is a second compilation of a function that has a loop, rewritten so that a
resume can enter it. Rewritten code calls it in place of the original, which stays as it is.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from . import names
from .instrument_calls import prepare
from .reach import Reach
from .resumable_body import BodyOutline, ResumePoint, rewrite
from .sources import Source, compile_alone, mangled
from .syntax import FRAME, expression, no_arguments, statements


def compile_cell(
    body: list[ast.stmt], source: Source, reach: Reach
) -> tuple[BodyOutline, CodeType]:
    """Rewrite the cell's statements for resuming, and compile them."""
    plan = rewrite(body, source, reach)
    return plan, compile_top_level(plan.body, source)


def compile_top_level(body: list[ast.stmt], source: Source) -> CodeType:
    """Compile statements as a module's code, with `await` allowed as in a notebook."""
    module = ast.fix_missing_locations(ast.Module(body, []))
    flags = source.flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return compile(module, source.label, "exec", flags, dont_inherit=True)


@dataclass(frozen=True)
class TrackedFunction:
    """A function's body with every local in a cell of the frame, so that all can be saved."""

    plan: BodyOutline
    code: CodeType
    binder: CodeType  # Has the function's signature, and returns its arguments as a tuple.
    parameters: tuple[str, ...]


@functools.cache
def tracked_function(source: Source, free: frozenset[str], reach: Reach | None) -> TrackedFunction:
    """Compile the tracked version of a function, or with no `reach`, of a generator function.

    `free` names the variables that it takes from the scopes around it.
    """
    node = _definition(source)
    parameters, local = names.parameters(node), names.local_names(node)
    outer = names.declared(node.body, ast.Global)
    shared = local | names.declared(node.body, ast.Nonlocal)
    body = [_Unscoped(parameters[:1]).visit(prepare(part, source)) for part in node.body]
    plan = rewrite(body, source, reach)
    declarations = [
        kind(sorted(found))
        for kind, found in ((ast.Global, outer), (ast.Nonlocal, shared))
        if found
    ]
    node.body, node.args = declarations + plan.body, no_arguments()
    node.args.args = [ast.arg(FRAME)]
    code = compile_alone(node, source, free | {mangled(name, source.owner) for name in local})

    binder = _definition(source)
    binder.body = statements("return ()", binder)
    binder.body[0].value.elts = [ast.Name(name, ast.Load()) for name in parameters]
    variables = tuple(mangled(name, source.owner) for name in parameters)
    return TrackedFunction(plan, code, compile_alone(binder, source, ()), variables)


def _definition(source: Source) -> Any:
    """Parse a function into a new tree. A lambda comes as the equivalent `def`."""
    node = source.node()
    if not isinstance(node, ast.Lambda):
        return node
    function: Any = statements("def function(): return value", node, value=node.body)[0]
    function.name, function.args = source.name, node.args
    return function


class _Unscoped(ast.NodeTransformer):
    """Removes declarations and annotations, and spells out `super()`, as the locals become cells."""

    def __init__(self, first: list[str]) -> None:
        self._first = first

    def visit(self, node: Any) -> Any:
        if isinstance(node, (*names.FUNCTIONS, ast.ClassDef)):
            return node
        if isinstance(node, (ast.Global, ast.Nonlocal)):
            return ast.copy_location(ast.Pass(), node)
        if isinstance(node, ast.AnnAssign):
            plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
            node = ast.copy_location(plain, node)
        if isinstance(node, ast.Call) and self._first and ast.unparse(node) == "super()":
            first = ast.copy_location(ast.Name(self._first[0], ast.Load()), node)
            return expression("super(__class__, first)", node, first=first)
        return self.generic_visit(node)


def path_to(plan: BodyOutline, point: ResumePoint) -> Iterator[tuple[list[ast.stmt], int]]:
    """Yield each block around a resume point, outermost first, with its statement's index."""
    block: Any = plan.written
    while True:
        index = next(i for i, node in enumerate(block) if point.statement in ast.walk(node))
        yield block, index
        node = block[index]
        if node is point.statement:
            return
        blocks = [
            getattr(part, name, ())
            for part in (node, *getattr(node, "cases", ()))
            for name in ("body", "orelse")
        ]
        block = next(b for b in blocks if any(point.statement in ast.walk(part) for part in b))


def still_read(plan: BodyOutline, point: ResumePoint) -> set[str]:
    """The names whose present values the scope may yet read when it goes on from `point`."""
    found = {read.name for read in names.reads(plan.written) if read.within}
    for node in names.in_scope(plan.written):
        if isinstance(node, (*names.FUNCTIONS, ast.ClassDef)):
            found |= names.read_names([node])
    for block, index in path_to(plan, point):
        node = block[index]
        found |= names.read_names(block[index + 1 :])
        if isinstance(node, names.LOOPS) or node is point.statement:
            found |= names.read_names([node])
        for part in ("handlers", "orelse", "finalbody"):
            found |= names.read_names(getattr(node, part, ()))
    return found
