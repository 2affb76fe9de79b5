"""Rewrites the body of a cell or function so that it can be entered in the middle.

Each place to enter at is a numbered *resume point*: a loop, a call that leads to one, or a `yield`.
Resume points are numbered in source order, so those in one statement form a range. While `frame.go`
holds a resume point's number, every statement whose range lacks it is skipped, and every condition
on the way is taken as decided. The resume point sets `frame.go` to 0, and from there the code runs
as it was written.

In the templates below, `F` is the `flow.frames.Frame`, and `RT` is `flow.runtime`.
"""

from __future__ import annotations

import ast
import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...formats.checkpoint_details import FrameDetails
from . import names
from .instrument_calls import Use, gathering, set_up_call, watched
from .lowering import AsWritten, Lowering, Suspension
from .reach import Reach
from .sources import Source, where
from .syntax import expression, slot, statements


@dataclass(frozen=True)
class ResumePoint:
    """A place in the code at which a resume can enter it."""

    number: int
    key: str  # Stays the same when other lines are edited.
    node: Any  # The loop, call or `yield`.
    statement: ast.stmt  # The user's statement that holds it.
    inside: tuple[str, ...]  # The keys of the loops and `with` blocks around it.
    place: str


@dataclass
class BodyOutline:
    """The body of a cell or function, as written and as rewritten, with its resume points by key."""

    source: Source
    written: list[ast.stmt]
    body: list[ast.stmt] = field(default_factory=list)
    points: dict[str, ResumePoint] = field(default_factory=dict)
    outlines: dict[str, FrameDetails] = field(default_factory=dict)  # Kept by `edits.outline`.
    statements: dict[str, ResumePoint] = field(default_factory=dict)  # See `statement_points`.

    def point(self, key: str) -> ResumePoint:
        """The resume point, or the statement, that has this key."""
        return self.points.get(key) or self.statements[key]


def rewrite(body: list[ast.stmt], source: Source, reach: Reach | None) -> BodyOutline:
    """Rewrite a body for resuming. With no `reach` it is a generator's, entered at its `yield`s."""
    rewriter = _Rewriter(BodyOutline(source, body), reach)
    rewriter.plan.body = rewriter.block(body)
    return rewriter.plan


class _Rewriter:
    def __init__(self, plan: BodyOutline, reach: Reach | None) -> None:
        self.plan = plan
        self._reach = reach
        self._seen: Counter[str] = Counter()
        self._inside: list[str] = []
        self._written = {id(node) for node in names.in_scope(plan.written)}
        self._statement: Any = None
        self._in_step = False
        self._iterated = {
            name
            for node in names.in_scope(plan.written)
            for name in names.read_names(_iterated_by(node))
        }

    def _is_stop(self, node: ast.AST) -> bool:
        if self._reach is None:
            return isinstance(node, (ast.Yield, ast.YieldFrom))
        return self._reach.resumable(node)

    def _is_tracked(self, node: Any) -> bool:
        if self._reach is None:
            return any(map(self._is_stop, names.in_scope([*node.body, *node.orelse])))
        return self._reach.tracked(node, nested=any(k.startswith("loop") for k in self._inside))

    def _has_point(self, body: Sequence[ast.AST]) -> bool:
        return any(
            self._is_stop(node) or (isinstance(node, names.LOOPS) and self._is_tracked(node))
            for node in names.in_scope(body)
        )

    def _unique(self, label: str) -> str:
        self._seen[label] += 1
        return f"{label} #{self._seen[label]}"

    def _point(self, key: str, node: Any) -> ResumePoint:
        place = where(self.plan.source.label, node.lineno)
        point = ResumePoint(self._next, key, node, self._statement, tuple(self._inside), place)
        self.plan.points[key] = point
        return point

    @property
    def _next(self) -> int:
        return len(self.plan.points) + 1

    def block(self, body: Sequence[ast.stmt], passed_by: bool = False) -> list[ast.stmt]:
        """Rewrite statements, so that a resume skips those before its resume point.

        With `passed_by`, the resume point may also come after the whole block.
        """
        parts = []
        for node in body:
            first, outer = self._next, self._statement
            if id(node) in self._written:
                self._statement = node
            parts.append((self._rewrite(node), first, self._next, node))
            self._statement = outer
        result: list[ast.stmt] = []
        skipped: Any = None
        for new, first, end, node in parts:
            if end == self._next and not passed_by:
                result += new
            elif end > first:
                skipped = None
                result += statements("if F.go < end: body", node, end=end, body=new)
            elif skipped:
                skipped.body += new
            else:
                skipped = statements("if not F.go: body", node, body=list(new))[0]
                result.append(skipped)
        return result

    def _rewrite(self, node: Any) -> list[ast.stmt]:
        if isinstance(node, Suspension):
            return self._stop(node)
        if isinstance(node, AsWritten):
            return [node.statement]
        lowering = Lowering(self._is_stop, self._unique, node)
        lowered = self._lower(node, lowering)
        if lowering.before:
            body = self.block([*lowering.before, *lowered])
            return self._dropping(lowering.slots, body, node)
        if isinstance(node, names.LOOPS) and self._is_tracked(node):
            return self._loop(node)
        if isinstance(node, ast.With) and self._has_point(node.body):
            return self._with(node)
        if isinstance(node, ast.If):
            return self._if(node)
        if isinstance(node, ast.Try):
            return [self._try(node)]
        is_in_a_loop = any(key.startswith("loop") for key in self._inside)
        if self._reach and not is_in_a_loop:
            node = gathering(node)
        if self._reach and (call := set_up_call(node, is_in_a_loop)):
            return [call]
        return [self._assignment(node) if isinstance(node, ast.Assign) else node]

    def _try(self, node: ast.Try) -> ast.Try:
        first = self._next
        node = copy.copy(node)
        node.body = self.block(node.body, passed_by=self._has_point(node.orelse))
        node.orelse = self.block(node.orelse)
        node.handlers = [self._handler(handler) for handler in node.handlers]
        if self._next > first and self._reach:
            (reraise,) = statements("try: pass\nexcept RT.SetUpIsOver: raise", node)
            node.handlers[:0] = reraise.handlers
            if node.finalbody:
                template = "if not RT.is_dropping_the_run(): body"
                node.finalbody = statements(template, node, body=node.finalbody)
        return node

    def _lower(self, node: Any, lowering: Lowering) -> list[ast.stmt]:
        """The statement that is left when its stops have moved to `lowering.before`."""
        node = copy.copy(node)
        if isinstance(node, ast.AugAssign) and lowering.has_stop(node.value):
            # The target is read before the call, which may change it.
            target = copy.copy(node.target)
            for part in ("value", "slice"):
                if hasattr(target, part):
                    setattr(target, part, lowering.hold(getattr(target, part)))
            read = copy.copy(target)
            read.ctx = ast.Load()
            held = lowering.hold(read)
            node.target, node.value = copy.copy(held), lowering.lower(node.value)
            node.target.ctx = ast.Store()
            return [node, ast.copy_location(ast.Assign([target], held), node)]
        if type(node).__name__ == "Match" and any(self._has_point(c.body) for c in node.cases):
            return self._match(node, lowering)
        parts = {ast.If: "test", ast.For: "iter", ast.Raise: "exc"}.get(type(node))
        if isinstance(node, (ast.Expr, ast.Assign, ast.AnnAssign, ast.Return)):
            parts = "value"
        if parts:
            setattr(node, parts, lowering.lower(getattr(node, parts)))
        return [node]

    def _match(self, node: Any, lowering: Lowering) -> list[ast.stmt]:
        """Turn a `match` into one that only notes which case applies, and an `if` for each case."""
        key = self._unique("case")
        lowering.slots.append(key)
        choose = "F.slots[key] = number"
        lowering.before += statements(choose, node, key=key, number=-1)
        arms: list[ast.stmt] = []
        node.cases = [copy.copy(case) for case in node.cases]
        for number, case in enumerate(node.cases):
            test = "if F.slots[key] == number: body"
            arms += statements(test, node, key=key, number=number, body=case.body)
            case.body = statements(choose, node, key=key, number=number)
        lowering.before.append(node)
        return arms

    def _dropping(self, keys: Sequence[str], body: list[ast.stmt], at: ast.AST) -> list[ast.stmt]:
        """Wrap `body` so that these slots are deleted when it ends."""
        return statements("try: body\nfinally: F.drop(keys)", at, body=body, keys=tuple(keys))

    def _assignment(self, node: ast.Assign) -> ast.Assign:
        iterating = bool(self._iterated.intersection(names.bindings(node.targets)))
        makes_iterator = isinstance(node.value, ast.GeneratorExp) or (
            isinstance(node.value, ast.Call) and names.callee_name(node.value) == "iter"
        )
        # What a step makes for itself is not worth the cost of recording.
        if makes_iterator or not self._in_step:
            node = copy.copy(node)
            node.value = watched(
                node.value, self.plan.source, Use.ITERATED if iterating else Use.KEPT
            )
        return node

    def _handler(self, handler: ast.ExceptHandler) -> ast.ExceptHandler:
        # A handler cannot be entered without its exception, so it has no resume points.
        handler = copy.copy(handler)
        handler.body = [
            self._assignment(node) if isinstance(node, ast.Assign) else node
            for node in handler.body
        ]
        return handler

    def _if(self, node: ast.If) -> list[ast.stmt]:
        first = self._next
        node = copy.copy(node)
        node.body = self.block(node.body)
        end = self._next
        node.orelse = self.block(node.orelse)
        if self._next > first:
            node.test = expression("F.go < end if F.go else test", node, end=end, test=node.test)
        return [node]

    def _loop(self, node: Any) -> list[ast.stmt]:
        is_for = isinstance(node, ast.For)
        key = self._unique(f"loop for {ast.unparse(node.target)}" if is_for else "loop while")
        self._point(key, node)
        in_step, self._in_step = self._in_step, not self._has_point(node.body)
        self._inside.append(key)
        body = self.block(node.body)
        self._inside.pop()
        self._in_step = in_step
        parts = {"key": key, "end": self._next, "body": body, "orelse": self.block(node.orelse)}
        if is_for:
            template = (
                "if not F.go: F.open(key, iterable)\n"
                "for V in F.items(key, end):\n"
                "    if not F.go: target = V\n"
                "    V = None\n"
                "    body\n"
                "else: orelse"
            )
            iterable = watched(node.iter, self.plan.source, Use.LOOPED_OVER)
            new = statements(template, node, iterable=iterable, target=node.target, **parts)
        else:
            template = (
                "if not F.go: F.open(key)\n"
                "while F.go < end if F.turn(key) else F.began(key) if test else F.ended(key):\n"
                "    body\n"
                "else: orelse"
            )
            new = statements(template, node, test=node.test, **parts)
        return self._dropping([key], new, node)

    def _with(self, node: ast.With) -> list[ast.stmt]:
        item, *rest = node.items
        inner = [ast.copy_location(ast.With(rest, node.body), node)] if rest else node.body
        key = self._unique(f"with {names.root_name(item.context_expr)}")
        self._inside.append(key)
        body = self.block(inner)
        self._inside.pop()
        template = (
            "if not F.go: F.slots[key] = RT.Block(manager, place)\n"
            "with F.slots[key] as V:\n"
            "    if F.slots[key].binds: target = V\n"
            "    V = None\n"
            "    body"
        )
        new = statements(
            template,
            node,
            key=key,
            manager=watched(item.context_expr, self.plan.source, Use.KEPT),
            place=where(self.plan.source.label, node.lineno),
            target=item.optional_vars or statements("V = 0", node)[0].targets[0],
            body=body,
        )
        return self._dropping([key], new, node)

    def _stop(self, node: Suspension) -> list[ast.stmt]:
        self._point(node.key, node.written)
        parts = {"key": node.key, "result": slot(node.key, node, store=True)}
        value = node.value
        if isinstance(value, ast.Call):
            plan = expression("F.plan(key, f)", node, key=node.key, f=value.func)
            plan.args += value.args
            plan.keywords = value.keywords
            template = (
                "result = F.reenter(key) if F.go else RT.made((P := plan), P(*()), (P := None))"
            )
            return statements(template, node, plan=plan, **parts)
        item = value.value or ast.copy_location(ast.Constant(None), node)
        if isinstance(value, ast.Yield):
            template = "result = yield F.pause(key, None if F.go else item)"
        else:
            item = watched(item, self.plan.source, Use.LOOPED_OVER)
            template = (
                "if F.go: yield F.pause(key, None)\n"
                "else: F.slots[key] = F.pause(key, RT.delegate(item))\n"
                "result = yield from F.slots[key]"
            )
        return statements(template, node, item=item, **parts)


def _iterated_by(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.For):
        return [node.iter]
    if isinstance(node, ast.Call) and names.callee_name(node) == "next":
        return node.args[:1]
    return []
