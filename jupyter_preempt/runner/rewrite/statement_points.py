"""Describes the statement in which a rewritten body stands when it is held between resume points."""

from __future__ import annotations

import ast
import copy
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from . import names
from .resumable_body import BodyOutline, ResumePoint
from .sources import where
from .syntax import RESULT

KIND = "statement"  # How the key of such a point begins.


def _header_of(node: Any) -> ast.AST:
    """What a statement evaluates by itself, without the blocks in it."""
    if isinstance(node, ast.Expr) or (
        isinstance(node, ast.Assign) and RESULT in names.bindings([node])
    ):
        return node.value
    if not hasattr(node, "body") and not hasattr(node, "cases"):
        return node
    parts = [getattr(node, field, None) for field in ("test", "iter", "subject")]
    parts += [item.context_expr for item in getattr(node, "items", ())]
    return ast.Tuple([part for part in parts if part], ast.Load())


def _statements_in(
    block: Sequence[Any], inside: tuple[str, ...], loops: dict[tuple[int, int], str]
) -> Iterator[tuple[ast.stmt, tuple[str, ...]]]:
    for node in block:
        yield node, inside
        if not isinstance(node, names.DEFINITIONS):
            key = (
                loops.get((node.lineno, node.col_offset)) if isinstance(node, names.LOOPS) else None
            )
            for part in (node, *getattr(node, "cases", ())):
                within = (*inside, key) if key else inside
                yield from _statements_in(getattr(part, "body", ()), within, loops)
                yield from _statements_in(getattr(part, "orelse", ()), inside, loops)


def points_of(plan: BodyOutline) -> dict[str, ResumePoint]:
    """A point for each of a body's statements, by a key that depends on its own text alone."""
    if not plan.statements:
        loops = {
            (point.node.lineno, point.node.col_offset): key
            for key, point in plan.points.items()
            if isinstance(point.node, names.LOOPS)
        }
        seen: Counter[int] = Counter()
        for node, inside in _statements_in(plan.written, (), loops):
            header = ast.copy_location(ast.Expr(_header_of(node)), node)  # type: ignore[arg-type]
            digest = zlib.crc32(ast.unparse(header.value).encode())
            seen[digest] += 1
            key = f"{KIND} {digest:x} #{seen[digest]}"
            place = where(plan.source.label, node.lineno)
            plan.statements[key] = ResumePoint(0, key, header, node, inside, place)
    return plan.statements


def point_at(plan: BodyOutline, line: int) -> ResumePoint:
    """The point of the innermost statement that has this line."""
    points = list(points_of(plan).values())
    return next((point for point in reversed(points) if line in lines_of(point)), points[0])


def lines_of(point: ResumePoint) -> range:
    """The lines of a point's statement."""
    node = point.statement
    last = max(getattr(part, "end_lineno", None) or 0 for part in ast.walk(node))
    return range(node.lineno, max(last, node.lineno) + 1)


def work_in(node: ast.AST, running: Collection[str] = ()) -> str | None:
    """What a statement spends its time in, for the user. `running` names the likely functions."""
    calls: list[ast.Call] = []
    for part in names.in_scope([node]):
        is_an_argument = bool(calls) and "__call__" in running
        if isinstance(part, (ast.ListComp, ast.SetComp, ast.DictComp)) and not is_an_argument:
            return "the comprehension"
        if isinstance(part, ast.Call):
            calls.append(part)
            if names.callee_name(part) in running:
                return _name_of(part)
    return _name_of(calls[0]) if calls else None


def _name_of(call: ast.Call) -> str:
    return f"`{ast.unparse(_WithoutArguments().visit(copy.deepcopy(call.func)))}`"


class _WithoutArguments(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        return ast.Call(self.visit(node.func), [ast.Name("…", ast.Load())], [])
