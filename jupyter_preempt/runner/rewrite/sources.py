"""Finds the source of the notebook's functions and classes, and compiles one again from it."""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import importlib.util
import linecache
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from . import names
from .syntax import no_arguments, parse_at

LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
FIRST_ITERABLE = "_preempt_first_"


class Source(NamedTuple):
    """The text and the origin of one `def`, `lambda`, `class` or generator expression."""

    label: str  # The file name in tracebacks, such as "<cell 7>".
    line: int
    text: str
    path: str  # Its name, after those of the definitions around it.
    owner: str  # The innermost class around it, which decides how `__private` names are mangled.
    flags: int

    @property
    def name(self) -> str:
        """Its own name, without those around it."""
        return self.path.rpartition(".")[2]

    @property
    def is_class(self) -> bool:
        """Whether it is a `class` statement."""
        return isinstance(self.node(), ast.ClassDef)

    def node(self) -> Any:
        """Parse it into a new tree. A generator expression comes as the equivalent function."""
        if self.name in ("<lambda>", "<genexpr>"):
            node = parse_at(f"({self.text})", self.line)[0].value  # type: ignore[attr-defined]
            return _as_function(node) if isinstance(node, ast.GeneratorExp) else node
        if self.text[0].isspace():
            return parse_at(f"if 1:\n{self.text}", self.line - 1)[0].body[0]  # type: ignore[attr-defined]
        return parse_at(self.text, self.line)[0]


def _as_function(node: ast.GeneratorExp) -> ast.FunctionDef:
    body: ast.stmt = ast.Expr(ast.Yield(node.elt))
    node.generators[0].iter = ast.Name(FIRST_ITERABLE, ast.Load())
    for generator in reversed(node.generators):
        for condition in reversed(generator.ifs):
            body = ast.If(condition, [body], [])
        body = ast.For(generator.target, generator.iter, [body], [])
    function: Any = parse_at(f"def genexpr({FIRST_ITERABLE}): pass", node.lineno)[0]
    function.body = [ast.copy_location(body, node)]
    return ast.fix_missing_locations(function)


class Sources:
    """An index of the user's definitions that this process knows, by name and by code object."""

    def __init__(self) -> None:
        self._by_name: dict[str, list[Source]] = {}
        self._by_code: dict[tuple[str, CodeType], Source | None] = {}
        self._lines: dict[str, dict[int, str]] = {}
        self.modules: set[str] = set()  # The labels that are paths of the user's own modules.
        # The runner sets this, so that code compiled later is rewritten like the rest of the job.
        self.prepare: Callable[[Any, Source], Any] = lambda node, source: node

    def add(self, label: str, line: int, text: str, flags: int = 0) -> list[ast.stmt]:
        """Learn the definitions in some top-level code, and return its statements."""
        statements = parse_at(text, line)
        self._index(statements, Source(label, line, text, "", "", flags))
        return statements

    def add_module(self, path: str) -> list[ast.stmt]:
        """Learn the definitions in one of the user's files, and return its statements."""
        try:
            with open(path, "rb") as file:
                text = importlib.util.decode_source(file.read())
            lazy = "from __future__ import annotations" in text
            statements = self.add(path, 1, text, LAZY_ANNOTATIONS if lazy else 0)
        except (OSError, SyntaxError, ValueError):  # An import of it will say so.
            return []
        self.modules.add(path)
        return statements

    def show(self, label: str, line: int, text: str) -> str:
        """Make lines appear in tracebacks. Returns the label, changed if it has other lines."""
        new = dict(enumerate(text.split("\n"), line))
        while any(self._lines.get(label, {}).get(n, row) != row for n, row in new.items()):
            label = f"{label[:-1]}'>"
        known = self._lines.setdefault(label, {})
        known.update(new)
        rows = [known.get(n, "") + "\n" for n in range(1, max(known) + 1)]
        linecache.cache[label] = (sum(map(len, rows)), None, rows, label)
        return label

    def adopt(self, source: Source) -> Source:
        """Learn a definition that arrived in a pickle."""
        for known in self._by_name.get(source.name, ()):
            if known[1:] == source[1:] and known.label.startswith(source.label[:-1]):
                return known
        has_its_file = source.label not in self.modules and os.path.isfile(source.label)
        if not (source.name.startswith("<") or has_its_file):
            source = source._replace(label=self.show(source.label, source.line, source.text))
        self.learn(source)
        return source

    def learn(self, source: Source) -> None:
        """Add a definition and those inside it, as older than any that is known."""
        self._by_name.setdefault(source.name, []).insert(0, source)
        node = source.node()
        owner = node.name if isinstance(node, ast.ClassDef) else source.owner
        self._index(ast.iter_child_nodes(node), source._replace(owner=owner), oldest=True)

    def _index(self, nodes: Iterable[ast.AST], around: Source, oldest: bool = False) -> None:
        rows = around.text.split("\n")
        for node in names.in_scope(nodes):
            if not isinstance(node, (*names.FUNCTIONS, ast.ClassDef)):
                continue
            first = min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
            if isinstance(node, ast.Lambda):
                name, text = "<lambda>", ast.unparse(node)
            else:
                last = node.end_lineno or first
                name = node.name
                text = "\n".join(rows[first - around.line : last - around.line + 1])
            path = f"{around.path}.{name}".lstrip(".")
            known = self._by_name.setdefault(name, [])
            source = around._replace(line=first, text=text, path=path)
            known.insert(0 if oldest else len(known), source)
            owner = name if isinstance(node, ast.ClassDef) else around.owner
            self._index(names.body_of(node), around._replace(path=path, owner=owner), oldest)

    def named(self, name: str) -> list[Source]:
        """The definitions of that name, newest first."""
        return self._by_name.get(name, [])[::-1]

    def count(self) -> int:
        """How many definitions are known."""
        return sum(map(len, list(self._by_name.values())))

    def __iter__(self) -> Iterator[Source]:
        return (source for known in self._by_name.values() for source in known)

    def of(self, code: CodeType) -> Source | None:
        """The definition that a code object was compiled from, if it is known."""
        key = code.co_filename, code
        if key not in self._by_code:
            self._by_code[key] = self._search(code)
        return self._by_code[key]

    def _search(self, code: CodeType) -> Source | None:
        candidates = self.named(code.co_name)
        candidates.sort(key=lambda source: source.line != code.co_firstlineno)
        here = [
            s for s in candidates if (s.label, s.line) == (code.co_filename, code.co_firstlineno)
        ]
        if len(here) == 1:
            return here[0]
        # A kernel's file names say nothing about cells, so there the compiled code decides.
        wanted = signature(code)
        for source in here + candidates:
            try:
                if (
                    not source.is_class
                    and signature(self._plain(source, code.co_freevars)) == wanted
                ):
                    return source
            except SyntaxError:  # Its `nonlocal` names are not this code's.
                continue
        return None

    def _plain(self, source: Source, free: Sequence[str]) -> CodeType:
        return compile_alone(self.prepare(source.node(), source), source, free)

    def compile(self, source: Source, free: Sequence[str]) -> CodeType:
        """Compile a function whose closure has the `free` names."""
        code = self._plain(source, free)
        self._by_code[code.co_filename, code] = source
        return code


SOURCES = Sources()


def mangled(name: str, owner: str) -> str:
    """The name that Python uses for `name` inside the class `owner`."""
    if owner.strip("_") and name.startswith("__") and not name.endswith("__"):
        return f"_{owner.lstrip('_')}{name}"
    return name


def compile_alone(node: Any, source: Source, free: Iterable[str]) -> CodeType:
    """Compile one function, as if it stood in a scope that binds the names in `free`."""
    node.args.defaults = []
    node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
    for part in ast.walk(node.args):
        if isinstance(part, ast.arg):
            part.annotation = None
    if isinstance(node, ast.Lambda):
        name, inner = "<lambda>", ast.Expr(node)
    else:
        node.decorator_list, node.returns, node.type_params = [], None, []
        name, inner = mangled(node.name, source.owner), node
    outer: Any = parse_at("def outer(): pass", source.line)[0]
    outer.args = no_arguments()
    outer.args.args = [ast.arg(variable) for variable in sorted(set(free))]
    bound = source.owner or name
    if source.owner:
        holder: Any = parse_at(f"class {source.owner}: pass", source.line)[0]
        holder.body, inner = [inner], holder
    visible = bound in set(free) or bound == "<lambda>"
    outer.body = [inner] if visible else [ast.Global([bound]), inner]
    module = ast.fix_missing_locations(ast.Module([outer], []))
    code: CodeType = compile(module, source.label, "exec", source.flags, dont_inherit=True)
    for _ in range(3 if source.owner else 2):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code objects inside this one, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


_NOISE = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"}


def signature(code: CodeType) -> tuple[Any, ...]:
    """A value that is equal for two compilations of the same function, wherever they were made."""
    return code.co_varnames, code.co_argcount, code.co_kwonlyargcount, _steps(code)


@functools.lru_cache(maxsize=1024)
def _steps(code: CodeType) -> tuple[Any, ...]:
    instructions = list(dis.get_instructions(code))
    rank, count = {}, 0
    for instruction in instructions:
        rank[instruction.offset] = count
        if instruction.opname not in _NOISE:
            count += 1
    steps = []
    for instruction in instructions:
        value = instruction.argval
        if instruction.opname in _NOISE:
            continue
        if isinstance(value, CodeType):
            value = signature(value)
        elif instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            value = rank.get(value)
        elif isinstance(value, str) and "<locals>" in value:
            value = value.rpartition(".")[2]
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        # A call on an imported name compiles differently when the import is in the same unit.
        steps.append((instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR"), repr(value)))
    return tuple(steps)


def where(label: str, line: int) -> str:
    """A place in the code as the user is told it, such as "cell 7, line 2"."""
    return f"{os.path.basename(label) if os.path.isabs(label) else label.strip('<>')}, line {line}"
