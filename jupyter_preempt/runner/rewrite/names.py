"""Which names a piece of code binds, and which it reads from outside itself."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Union

Function = Union[ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda]
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.While)


def header(node: Function | ast.ClassDef) -> list[ast.expr]:
    """The parts of a definition that are evaluated in the scope around it."""
    if isinstance(node, ast.ClassDef):
        return [*node.decorator_list, *node.bases, *(word.value for word in node.keywords)]
    parts = [*getattr(node, "decorator_list", ()), *node.args.defaults, *node.args.kw_defaults]
    parts += [argument.annotation for argument in _arguments(node)]
    return [part for part in (*parts, getattr(node, "returns", None)) if part is not None]


def body_of(node: Function | ast.ClassDef) -> Sequence[ast.AST]:
    """The statements of a definition, or the expression of a lambda."""
    return [node.body] if isinstance(node, ast.Lambda) else node.body


def _arguments(node: Function) -> list[ast.arg]:
    spec = node.args
    every = [*spec.posonlyargs, *spec.args, spec.vararg, *spec.kwonlyargs, spec.kwarg]
    return [argument for argument in every if argument]


def parameters(node: Function) -> list[str]:
    """The names of a function's parameters, in the order of its signature."""
    return [argument.arg for argument in _arguments(node)]


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node, in source order, without the bodies of nested functions and classes."""
    for node in nodes:
        yield node
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield from in_scope(header(node))
        else:
            yield from in_scope(ast.iter_child_nodes(node))


def _binds(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return None if node.name == "*" else node.asname or node.name.partition(".")[0]
    kind = type(node).__name__
    if isinstance(node, (*DEFINITIONS, ast.ExceptHandler)) or kind in ("MatchAs", "MatchStar"):
        return getattr(node, "name", None)
    return getattr(node, "rest", None) if kind == "MatchMapping" else None


def bindings(nodes: Iterable[ast.AST]) -> list[str]:
    """The names that this code may assign or delete in its own scope, once for each place."""
    found: list[str] = []
    private: set[int] = set()
    for node in in_scope(nodes):
        if isinstance(node, ast.comprehension):
            private.update(map(id, ast.walk(node.target)))
        name = _binds(node)
        if name and id(node) not in private:
            found.append(name)
    return found


def declared(nodes: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    """The names that this code declares `global`, or `nonlocal`."""
    return {name for node in in_scope(nodes) if isinstance(node, kind) for name in node.names}


def local_names(node: Function) -> set[str]:
    """A function's local variables, with its parameters."""
    body = body_of(node)
    outer = declared(body, ast.Global) | declared(body, ast.Nonlocal)
    return {*parameters(node), *bindings(body)} - outer


def is_generator(node: Function) -> bool:
    """Whether a function has a `yield` of its own."""
    return any(isinstance(n, (ast.Yield, ast.YieldFrom)) for n in in_scope(body_of(node)))


def callee_name(call: ast.Call) -> str:
    """The name of what is called: `f` for both `f()` and `x.f()`."""
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def root_name(node: ast.AST) -> str | None:
    """The variable that an expression starts from: `a` for `a`, `a.b[0]` and `a.b().c`."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Starred, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


@dataclass(frozen=True)
class Read:
    """A place where code reads a name that may have been bound before that code ran."""

    node: ast.Name
    certain: bool  # No earlier statement of the code can have bound the name.
    within: tuple[str, ...]  # The functions around the read: it happens only when they are called.

    @property
    def name(self) -> str:
        return self.node.id


def reads(nodes: Iterable[ast.AST]) -> list[Read]:
    """The reads that may see a value from before this code."""
    flow = _Flow()
    flow.visit_all(nodes)
    return [
        Read(read.node, read.name not in flow.possible, read.within) if read.within else read
        for read in flow.reads
    ]


def surely_bound(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that this code binds whichever way it goes."""
    flow = _Flow()
    flow.visit_all(nodes)
    return flow.sure


def read_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that this code may read before it binds them."""
    return {read.name for read in reads(nodes)}


class _Flow:
    """Follows execution order, keeping the names that are surely and that are possibly bound."""

    def __init__(self) -> None:
        self.sure: set[str] = set()
        self.possible: set[str] = set()
        self.reads: list[Read] = []

    def visit_all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in nodes:
            if node is not None:
                self.visit(node)

    def maybe(self, *nodes: ast.AST | None) -> set[str]:
        """Visit code that may not run. Returns what is bound if it does."""
        before = set(self.sure)
        self.visit_all(nodes)
        after, self.sure = self.sure, before
        return after

    def read(self, node: ast.Name, within: tuple[str, ...] = ()) -> None:
        if node.id not in self.sure:
            self.reads.append(Read(node, node.id not in self.possible, within))

    def bind(self, name: str | None) -> None:
        if name:
            self.sure.add(name)
            self.possible.add(name)

    def visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            self.read(node)
        elif isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            self.definition(node)
        elif isinstance(node, COMPREHENSIONS):
            self.comprehension(node)
        elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr, ast.AugAssign)):
            self.assignment(node)
        elif isinstance(node, (ast.If, ast.IfExp)):
            self.conditional(node)
        elif isinstance(node, ast.BoolOp):
            self.visit(node.values[0])
            self.maybe(*node.values[1:])
        elif isinstance(node, (ast.For, ast.AsyncFor, ast.While)):
            self.visit(node.test if isinstance(node, ast.While) else node.iter)
            self.maybe(getattr(node, "target", None), *node.body)
            self.maybe(*node.orelse)
        elif isinstance(node, ast.Try):
            outcomes = [self.maybe(*node.body, *node.orelse), *map(self.maybe, node.handlers)]
            self.sure = set.intersection(*outcomes)
            self.visit_all(node.finalbody)
        elif isinstance(node, ast.ExceptHandler):
            self.bind(node.name)
            self.visit_all(ast.iter_child_nodes(node))
        elif type(node).__name__ == "match_case":
            self.maybe(*ast.iter_child_nodes(node))
        else:
            self.visit_all(ast.iter_child_nodes(node))
            self.bind(_binds(node))

    def assignment(self, node: ast.Assign | ast.AnnAssign | ast.NamedExpr | ast.AugAssign) -> None:
        """Visit the value before the target, as Python evaluates them."""
        if isinstance(node, ast.Assign):
            self.visit_all([node.value, *node.targets])
        elif isinstance(node, ast.AnnAssign):
            self.visit(node.annotation)
            if node.value:
                self.visit_all([node.value, node.target])
        else:
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                self.read(node.target)
            self.visit_all([node.value, node.target])

    def conditional(self, node: ast.If | ast.IfExp) -> None:
        """A name is surely bound afterwards only if both arms bind it."""
        self.visit(node.test)
        arms = [arm if isinstance(arm, list) else [arm] for arm in (node.body, node.orelse)]
        self.sure = self.maybe(*arms[0]) & self.maybe(*arms[1])

    def definition(self, node: Function | ast.ClassDef) -> None:
        generic = {parameter.name for parameter in getattr(node, "type_params", ())}
        for read in reads(header(node)):
            if read.name not in generic:
                self.read(read.node, read.within)
        name = getattr(node, "name", None)
        if isinstance(node, ast.ClassDef):
            # A method does not see the names of its class, so each is looked at by itself.
            for read in reads(node.body):
                if not read.within and read.name not in generic:
                    self.read(read.node)
            self.bind(name)
            for statement in node.body:
                for read in reads([statement]):
                    if read.within and read.name not in {"__class__", *generic}:
                        self.read(read.node, (node.name, *read.within))
            return
        self.bind(name)
        hidden = local_names(node) | generic
        for read in reads(body_of(node)):
            if read.name not in hidden:
                self.read(read.node, (name or "<lambda>", *read.within))

    def comprehension(self, node: ast.AST) -> None:
        generators: list[ast.comprehension] = node.generators  # type: ignore[attr-defined]
        steps: list[ast.AST | None] = [p for g in generators for p in (g.iter, g.target, *g.ifs)]
        steps += [getattr(node, part, None) for part in ("key", "value", "elt")]
        possible = self.possible | set(bindings([node]))
        self.maybe(*steps)
        self.possible = possible
