"""Takes a statement apart until each resumable call and each `yield` is a statement of its own.

`scores.append(train(make_model()))` becomes three statements over hidden variables. A resume can
then enter `train` without making another model, and still finish the `append`.
"""

from __future__ import annotations

import ast
import copy
import zlib
from collections.abc import Callable
from typing import Any

from . import names
from .reach import does_long_work
from .syntax import FRAME, expression, slot, statements

_EMPTY = {ast.ListComp: "[]", ast.SetComp: "{*()}", ast.DictComp: "{}"}
_ADD = {
    ast.ListComp: "result.append(item)",
    ast.SetComp: "result.add(item)",
    ast.DictComp: "result.update(item)",
}


class Suspension(ast.stmt):
    """`slot = value`, where the value is a call or `yield` that a resume can go back into."""

    _fields = ("value",)
    value: Any
    key: str
    written: Any  # The call or `yield` as the user wrote it.


class AsWritten(ast.stmt):
    """A hidden statement that is rewritten no further."""

    _fields = ()
    statement: ast.stmt


class Lowering:
    """Collects the hidden statements that must run before one statement of the user's.

    A *stop* is a call or a `yield` that a resume can go back into. A *slot* is a hidden variable.
    """

    def __init__(
        self, is_stop: Callable[[ast.AST], bool], unique: Callable[[str], str], at: ast.stmt
    ) -> None:
        self._is_stop = is_stop
        self._unique = unique
        self._at = at
        self.before: list[ast.stmt] = []
        self.slots: list[str] = []

    def has_stop(self, node: Any) -> bool:
        """Whether an expression has a stop that can be moved out of it."""
        if not isinstance(node, ast.AST) or not _can_lower(node):
            return False
        return self._is_stop(node) or any(map(self.has_stop, ast.iter_child_nodes(node)))

    def lower(self, node: Any) -> Any:
        """Move the stops out of `node` into `before`, and return the expression that is left."""
        if not self.has_stop(node):
            return node
        if isinstance(node, ast.BoolOp):
            return self._bool_op(node)
        if isinstance(node, ast.IfExp):
            key = self._new_slot(node)
            arms = [[self._assign(key, arm)] for arm in (node.body, node.orelse)]
            self.before.append(ast.copy_location(ast.If(node.test, *arms), node))
            return slot(key, node)
        if isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp)):
            return self._comprehension(node)
        lowered = self._lower_parts(node)
        if not self._is_stop(node):
            return lowered
        stop = ast.copy_location(Suspension(lowered), node)  # type: ignore[call-arg]
        label = names.callee_name(node) if isinstance(node, ast.Call) else "yield"
        stop.key, stop.written = self._unique(f"call {label}"), node
        self.slots.append(stop.key)
        self.before.append(stop)
        return slot(stop.key, node)

    def hold(self, node: Any) -> Any:
        """Add a statement that evaluates `node` into a slot, and return an expression that reads it."""
        if node is None or isinstance(node, ast.Constant):
            return node
        if isinstance(node, (ast.Starred, ast.keyword)):
            node = copy.copy(node)
            if isinstance(node, ast.Starred):
                node.value = self.hold(expression("(*items,)", node, items=node.value))
            else:
                node.value = self.hold(node.value if node.arg else _unpacked(node.value))
            return node
        if isinstance(node, ast.FormattedValue):
            text = self.hold(ast.copy_location(ast.JoinedStr([node]), node))
            return ast.copy_location(ast.FormattedValue(text, -1, None), node)
        if isinstance(node, ast.Slice) or _holds_slice(node):
            return self._lower_parts(node, hold_all=True)
        key = self._new_slot(node)
        self.before.append(self._assign(key, node))
        return slot(key, node)

    def _lower_parts(self, node: Any, hold_all: bool = False) -> Any:
        node = copy.copy(node)
        places: list[tuple[Any, Any]] = []
        for field, value in ast.iter_fields(node):
            if isinstance(value, list):
                setattr(node, field, value := list(value))
                places += [(value, index) for index in range(len(value))]
            else:
                places.append((vars(node), field))
        if isinstance(node, ast.NamedExpr):
            places = [(vars(node), "value")]  # Its target is no value to hold.
        if isinstance(node, ast.Dict):
            places = [(side, i) for i in range(len(node.keys)) for side in (node.keys, node.values)]
        places = [(h, k) for h, k in places if isinstance(h[k], (ast.expr, ast.keyword))]
        stops = [number for number, (h, k) in enumerate(places) if self.has_stop(h[k])]
        last = len(places) if hold_all else max(stops, default=-1)
        for number, (holder, key) in enumerate(places[: last + 1]):
            part = self.lower(holder[key])
            is_unpacked = isinstance(node, ast.Dict) and node.keys[key] is None
            part = _unpacked(part) if is_unpacked else part
            holder[key] = part if number == last else self.hold(part)
        return node

    def _bool_op(self, node: ast.BoolOp) -> ast.expr:
        key = self._new_slot(node)
        self.before.append(self._assign(key, node.values[0]))
        test = "value" if isinstance(node.op, ast.And) else "not value"
        for value in node.values[1:]:
            body = [self._assign(key, value)]
            self.before += statements(f"if {test}: body", node, value=slot(key, node), body=body)
        return slot(key, node)

    def _comprehension(self, node: Any) -> ast.expr:
        written, result = node, self._new_slot(node)
        variables = {n: self._new_slot(ast.Name(n, ast.Load())) for n in _targets(node)}
        first = node.generators[0].iter
        node = _ToSlots(variables).visit(copy.deepcopy(node))
        node.generators[0].iter = first
        item = node.elt if hasattr(node, "elt") else ast.Dict([node.key], [node.value])
        item = ast.copy_location(item, node) if isinstance(item, ast.Dict) else item
        body = statements(_ADD[type(node)], node, result=slot(result, node), item=item)
        for generator in reversed(node.generators):
            for condition in reversed(generator.ifs):
                body = [ast.copy_location(ast.If(condition, body, []), node)]
            body = [ast.copy_location(ast.For(generator.target, generator.iter, body, []), node)]
        body.insert(0, self._assign(result, expression(_EMPTY[type(node)], node)))
        is_the_outermost = FRAME not in names.read_names([written])
        if is_the_outermost and not does_long_work([written]):
            body = self._unless_a_helper(result, written, body)
        self.before += body
        return slot(result, node)

    def _unless_a_helper(self, key: str, written: Any, loops: list[ast.stmt]) -> list[ast.stmt]:
        """Run a comprehension as it was written, once it has been found to be a part of a step."""
        plain = ast.copy_location(AsWritten(), written)
        plain.statement = self._assign(key, written)
        template = "if F.is_helper(key): plain\nelse:\n    try: loops\n    finally: F.judge(key)"
        return statements(template, written, key=key, plain=[plain], loops=loops)

    def _new_slot(self, node: ast.AST) -> str:
        # Named after its expression, so that it is found again in an edited cell.
        key = self._unique(f"value {zlib.crc32(ast.unparse(node).encode()):x}")
        self.slots.append(key)
        return key

    def _assign(self, key: str, value: ast.expr) -> ast.stmt:
        return ast.copy_location(ast.Assign([slot(key, self._at, store=True)], value), self._at)


def _unpacked(mapping: ast.expr) -> ast.expr:
    """A copy of what follows `**`, since a later call in the statement may change the mapping."""
    return ast.copy_location(ast.Dict([None], [mapping]), mapping)


def _holds_slice(node: ast.AST) -> bool:
    return isinstance(node, ast.Tuple) and any(isinstance(part, ast.Slice) for part in node.elts)


def _targets(node: Any) -> list[str]:
    return sorted({name for g in node.generators for name in names.bindings([g.target])})


def _can_lower(node: ast.AST) -> bool:
    if isinstance(node, (ast.Lambda, ast.GeneratorExp)):
        return False
    if isinstance(node, ast.Compare):
        return len(node.ops) == 1
    if isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp)):
        # Its variables become hidden ones, which an inner scope could outlive or shadow.
        inner = [part for part in ast.walk(node) if part is not node]
        return not any(
            isinstance(part, (ast.Lambda, ast.GeneratorExp))
            or getattr(part, "is_async", 0)
            or (isinstance(part, names.COMPREHENSIONS) and {*_targets(part)} & {*_targets(node)})
            for part in inner
        )
    return True


class _ToSlots(ast.NodeTransformer):
    def __init__(self, variables: dict[str, str]) -> None:
        self._variables = variables

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in self._variables:
            return node
        return slot(self._variables[node.id], node, store=isinstance(node.ctx, ast.Store))
