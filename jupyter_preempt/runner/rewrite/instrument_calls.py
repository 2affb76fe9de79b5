"""Rewrites the places where iterators and handles are made, so that they can be saved later."""

from __future__ import annotations

import ast
import copy
import enum
from typing import Any

from . import names
from .sources import Source
from .syntax import expression, statements

# Any other decorator may compile the function or ask what kind it is, so that one stays as written.
_HARMLESS_DECORATORS = {"staticmethod", "classmethod", "contextmanager", "property"}
_ITERATOR_MAKERS = {"iter", "enumerate", "zip", "map", "filter", "cycle", "islice", "chain"}
_GATHERERS = {"list", "tuple", "sorted", "sum"}
# These find their class or scope by looking at the calling code.
_LEFT_ALONE = {"super", "locals", "globals", "vars", "eval", "exec", "range", "len"}


class Use(enum.IntEnum):
    """What the code goes on to do with a value."""

    KEPT = 0
    ITERATED = 1
    LOOPED_OVER = 2  # Nothing but the loop sees it, so any iterator can stand in for it.


def watched(node: ast.expr, around: Source, use: Use) -> ast.expr:
    """Rewrite an expression so that the call which makes its value is recorded.

    The call itself still comes from the user's frame, which `DataFrame.query` and others inspect.
    """
    if isinstance(node, ast.GeneratorExp):
        return _generator_expression(node, around)
    if not isinstance(node, ast.Call) or names.callee_name(node) in _LEFT_ALONE:
        return node
    consumes = names.callee_name(node) in _ITERATOR_MAKERS
    use = max(use, Use.ITERATED) if consumes else use
    plan = expression("RT.plan(use, f)", node, use=int(use), f=node.func)
    inner = Use.LOOPED_OVER if consumes else Use.ITERATED
    plan.args += [watched(part, around, inner) if use else part for part in node.args]
    plan.keywords = node.keywords
    # With `P()`, a partial would overwrite itself on the stack, where `interpreter.links` looks for it.
    return expression("RT.made((P := plan), P(*()), (P := None))", node, plan=plan)


def set_up_call(node: ast.stmt, is_in_a_loop: bool) -> ast.stmt | None:
    """Rewrite a statement that may set a library up, so that it is recorded. None for any other."""
    call: Any = node.value if isinstance(node, ast.Expr) else None
    target: Any = node.targets[0] if isinstance(node, ast.Assign) and not node.targets[1:] else None
    if isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Constant):
        # Only where the order in which the table and the value are evaluated cannot matter.
        value = node.value  # type: ignore[attr-defined]
        is_simple = not any(isinstance(part, ast.Call) for part in ast.walk(node))
        if is_simple and isinstance(target.value, ast.Attribute):
            template = "table.__setitem__(key, value)"
            call = expression(template, node, table=target.value, key=target.slice, value=value)
    if not isinstance(call, ast.Call) or names.callee_name(call) in {*_LEFT_ALONE, "print"}:
        return None
    if is_in_a_loop and not names.callee_name(call).startswith("register"):
        return None
    plan = expression("RT.set_up(f)", call, f=call.func)
    plan.args += call.args
    plan.keywords = call.keywords
    return statements("plan(*())", node, plan=plan)[0]


def gathering(node: ast.stmt) -> ast.stmt:
    """Rewrite a statement so that `list(...)` and its kin run in a loop of Python's."""
    if not any(map(_gathers, names.in_scope([node]))):
        return node
    rewritten: ast.stmt = _Gathering().visit(copy.deepcopy(node))
    return rewritten


def _gathers(node: ast.AST) -> bool:
    return (
        isinstance(node, ast.Call)
        and getattr(node.func, "id", "") in _GATHERERS
        and isinstance(next(iter(node.args), None), (ast.Call, ast.GeneratorExp, ast.Name))
    )


class _Gathering(ast.NodeTransformer):
    def visit(self, node: Any) -> Any:
        if isinstance(node, (ast.Lambda, *names.DEFINITIONS, *names.COMPREHENSIONS, *names.LOOPS)):
            return node
        node = self.generic_visit(node)
        if _gathers(node):
            node.func, node.args = expression("RT.gathered", node), [node.func, *node.args]
        return node


def _generator_expression(node: ast.GeneratorExp, around: Source) -> ast.expr:
    unusual = (ast.NamedExpr, ast.Await, ast.Yield)
    if any(isinstance(part, unusual) or getattr(part, "is_async", 0) for part in ast.walk(node)):
        return node
    rest = copy.deepcopy(node)
    rest.generators[0].iter = ast.Constant(None)
    text = ast.unparse(rest)
    if "_preempt_" in text:
        return node
    source = around._replace(line=node.lineno, text=text, path="<genexpr>")
    return expression(
        "RT.generator_expression(source, cells, first)",
        node,
        source=tuple(source),
        cells=_cells(names.read_names([rest]), node),
        first=watched(node.generators[0].iter, around, Use.LOOPED_OVER),
    )


def _cells(variables: set[str], at: ast.AST) -> ast.expr:
    """Build a lambda that is never called, and whose closure holds the cells of these variables."""
    node = expression("lambda: ()", at)
    node.body.elts = [ast.copy_location(ast.Name(v, ast.Load()), at) for v in sorted(variables)]
    return node


def is_suspendable(node: ast.FunctionDef) -> bool:
    """Whether this is a generator function that can be resumed at each of its `yield`s."""
    if not names.is_generator(node):
        return False
    for part in names.in_scope(node.body):
        out_of_reach: list[Any] = [*getattr(part, "handlers", ()), *getattr(part, "finalbody", ())]
        if isinstance(part, (ast.While, ast.Assert, ast.IfExp, ast.BoolOp, ast.Compare)):
            out_of_reach = [part.test] if isinstance(part, ast.While) else [part]
        elif isinstance(part, (ast.withitem, ast.Raise)) or type(part).__name__ == "TryStar":
            out_of_reach = [part]
        if any(isinstance(n, (ast.Yield, ast.YieldFrom)) for n in names.in_scope(out_of_reach)):
            return False
    return True


class _Prepare(ast.NodeTransformer):
    def __init__(self, around: Source) -> None:
        self._around = around
        self._function = ""

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        inner = _Prepare(self._around._replace(owner=node.name))
        return inner.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        decorators = {ast.unparse(part).rpartition(".")[2] for part in node.decorator_list}
        if not decorators <= _HARMLESS_DECORATORS:
            return node
        if is_suspendable(node):
            outside = names.read_names(node.body) - names.local_names(node)
            variables = outside | names.declared(node.body, ast.Nonlocal)
            cells = _cells(variables | set(names.parameters(node)), node)
            docstring = node.body[:1] if ast.get_docstring(node) else []
            node.body = docstring + statements("return RT.generator(cells)", node, cells=cells)
            return node
        inner = _Prepare(self._around)
        inner._function = node.name
        return inner.generic_visit(node)

    def visit_Return(self, node: ast.Return) -> ast.AST:
        if isinstance(node.value, ast.GeneratorExp):
            node.value = watched(node.value, self._around, Use.ITERATED)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if self._function == "__init__" and isinstance(node.targets[0], ast.Attribute):
            node.value = watched(node.value, self._around, Use.KEPT)
        return node


def prepare(node: Any, around: Source) -> Any:
    """Rewrite, in place, the functions defined in `node`.

    A generator function becomes one whose generators can be saved. Other functions keep their loops:
    the tracked version is compiled apart, so that compilers and DataLoader workers see ordinary code.
    """
    return _Prepare(around).visit(node)
