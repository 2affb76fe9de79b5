"""Finds from a cell's text what would fail in a job, or would not resume well."""

from __future__ import annotations

import ast
import builtins
import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from ..formats.errors import PreemptError
from ..model.suggest import did_you_mean
from ..runner.rewrite import compiler, edits, names
from ..runner.rewrite.reach import LONG_WORK, Reach, may_train
from ..runner.rewrite.resumable_body import BodyOutline
from ..runner.rewrite.set_readers import read_in_order
from ..runner.rewrite.sources import SOURCES, Source, where
from ..runner.state import set_order
from ..runner.state.definitions import find_in
from . import modules

PROVIDED = {
    *dir(builtins),
    "display",
    "get_ipython",
    "_job",
    "_exit_code",
    "__builtins__",
    "__class__",
}
# Decorators that give the function back, or whose wrapper a resume can go through.
_SEEN_THROUGH = {
    *("staticmethod", "classmethod", "wraps", "abstractmethod", "override", "final"),
    *("no_type_check", "no_grad", "enable_grad", "set_grad_enabled", "inference_mode"),
}
_TIDIES_UP = {"close", "remove", "unlink", "terminate", "kill", "join", "flush", "print", "cancel"}
NO_LOOP = (
    "This cell has no loop that can be resumed, so after an eviction it runs again from its start."
)


class Code(NamedTuple):
    """A piece of code to check for undefined names."""

    label: str
    tree: Sequence[ast.AST]
    only: set[str] | None = None  # For a definition that has run: the globals that it still reads.


def _catches_name_errors(node: ast.Try) -> bool:
    caught = " ".join(ast.unparse(h.type) if h.type else "Exception" for h in node.handlers)
    return any(name in caught for name in ("NameError", "Exception", "ImportError", "ModuleNot"))


def _not_taken(
    node: ast.If | ast.IfExp, variables: Mapping[str, Any], assigned: set[str]
) -> list[ast.AST]:
    """The branch that a setting switches off, or all of a test for whether a name is defined."""
    read = names.read_names([node.test])
    if read & {"globals", "locals", "dir", "vars"}:
        return [node]
    if edits.is_pure(node.test) and not read & assigned:
        with contextlib.suppress(Exception):  # The test is the user's code.
            known = {name: variables[name] for name in read if name not in PROVIDED}
            branch = node.orelse if eval(ast.unparse(node.test), known) else node.body
            return [*branch] if isinstance(branch, list) else [branch]
    return []


def _harmless_positions(
    tree: Iterable[ast.AST], variables: Mapping[str, Any], assigned: set[str]
) -> set[tuple[int, int]]:
    """The positions of code whose NameError is caught, or that a setting has switched off."""
    skipped: list[ast.AST] = []
    for node in (part for top in tree for part in ast.walk(top)):
        if isinstance(node, ast.Try) and _catches_name_errors(node):
            skipped += node.body
        elif isinstance(node, (ast.If, ast.IfExp)):
            skipped += _not_taken(node, variables, assigned)
    parts: Iterator[Any] = (part for node in skipped for part in ast.walk(node))
    return {(part.lineno, part.col_offset) for part in parts if hasattr(part, "lineno")}


def refuse_undefined(
    code: Sequence[Code], variables: Mapping[str, Any], defined: set[str]
) -> list[str]:
    """Raise if the code reads a name that nothing defines. Returns notes for reads that may not run."""
    nodes = [part for piece in code for top in piece.tree for part in ast.walk(top)]
    assigned = {name for piece in code for name in names.bindings(piece.tree)}
    by_functions = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    known = {*variables, *defined, *PROVIDED, *by_functions}
    notes = []
    for piece in code:
        missing = _unknown_reads(piece, known, assigned)
        for read in _that_would_fail(missing, piece.tree, variables, assigned | by_functions):
            text = f"`{read.name}` ({where(piece.label, read.node.lineno)}) is not defined."
            text += did_you_mean(read.name, [*variables, *assigned])
            method = _unused_method_around(read, nodes)
            if not method:
                raise PreemptError(
                    f"{text}\nRun the cell that defines it first. Nothing was queued."
                )
            notes.append(f"{text} The job fails if `{method}` is called.")
    return notes


def _unknown_reads(code: Code, known: set[str], assigned: set[str]) -> list[names.Read]:
    missing = [r for r in names.reads(code.tree) if r.name not in known and r.certain]
    if code.only is not None:
        missing = [r for r in missing if r.within and r.name in code.only]
    # A function may be called after the cell has assigned what it reads.
    return [r for r in missing if not (r.within and r.name in assigned)]


def _that_would_fail(
    reads: list[names.Read],
    tree: Sequence[ast.AST],
    variables: Mapping[str, Any],
    assigned: set[str],
) -> Iterator[names.Read]:
    if not reads:
        return
    harmless = _harmless_positions(tree, variables, assigned)
    loops = [node for node in names.in_scope(tree) if isinstance(node, names.LOOPS)]
    for read in reads:
        in_loop = any(
            read.name in names.bindings([loop]) and _conditional(loop, read) for loop in loops
        )
        if not in_loop and (read.node.lineno, read.node.col_offset) not in harmless:
            yield read


def _unused_method_around(read: names.Read, nodes: Iterable[ast.AST]) -> str | None:
    """The name of the method that has this read, if nothing in the job is seen to call it."""
    if len(read.within) < 2:
        return None
    method = read.within[1]
    mentioned = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    is_called = method in mentioned or method == "forward" or method.startswith("__")
    return None if is_called else method


def _conditional(loop: ast.AST, read: names.Read) -> bool:
    """Whether a read is under a condition, so that an earlier iteration may have assigned its name."""
    branches = (ast.If, ast.IfExp, ast.BoolOp)
    return any(isinstance(n, branches) and read.node in ast.walk(n) for n in ast.walk(loop))


def refuse_missing_modules(label: str, body: Sequence[ast.stmt]) -> None:
    """Raise if the cell imports a module that this environment lacks."""
    for node in body:
        if "sys.path" in ast.unparse(node) or "get_ipython" in ast.unparse(node):
            return  # The cell may be making the module available.
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for top in (name.partition(".")[0] for name in modules.imported_by([node])):
                if top not in sys.modules and modules.find(top) is None:
                    raise PreemptError(
                        f"No module named `{top}` ({where(label, node.lineno)}). Install it in "
                        "this kernel's environment, or name another interpreter with --python."
                    )


def function_plan(source: Source, reach: Reach) -> BodyOutline:
    """Rewrite a function as the runner will, and return the outline of where it can resume."""
    free = frozenset(names.declared(source.node().body, ast.Nonlocal))
    return compiler.tracked_function(source, free, reach).plan


def resume_notes(
    cell: BodyOutline,
    functions: Sequence[Source],
    reach: Reach,
    variables: Mapping[str, Any],
    in_a_library: bool,
) -> list[str]:
    """Warn of each place, with its line, where the job could not resume from the middle."""
    notes = []
    has_a_loop = False
    unvisited = [source for source in functions if source.name in reach.leading]
    own = {source.name for source in functions}
    aliases = (node for node in names.in_scope(cell.written) if isinstance(node, ast.alias))
    own |= {alias.asname for alias in aliases if alias.asname and alias.name in _SEEN_THROUGH}
    long = _doing_long_work(functions)
    plans = [(cell, False)]  # Each with whether it runs inside a loop that takes checkpoints.
    for plan, is_in_a_loop in plans:  # It grows by the functions that are called.
        loops = [
            point.node for point in plan.points.values() if isinstance(point.node, names.LOOPS)
        ]
        has_a_loop |= bool(loops)
        looped = {_position(node) for loop in loops for node in names.in_scope(loop.body)}
        for point in plan.points.values():
            is_a_step = is_in_a_loop or _position(point.node) in looped
            for source in _take_called(point.node, unvisited, reach):
                hiding = _decorators(source) - _SEEN_THROUGH - own
                if not hiding or _is_seen_through(source, variables):
                    plans.append((function_plan(source, reach), is_a_step))
                elif source.name in long or not is_a_step:
                    what = f"`{source.name}` at {where(source.label, source.line)}"
                    notes.append(_unreachable(what, f"is behind @{min(hiding)}"))
        entered = {_position(point.node) for point in plan.points.values()}
        # A helper with a small loop is a part of the step, at whose end a checkpoint is taken.
        calls = (node for node in names.in_scope(plan.written) if isinstance(node, ast.Call))
        short = {_position(call) for call in calls if names.callee_name(call) not in long}
        notes += _out_of_reach(plan, entered | (short if is_in_a_loop else short & looped), reach)
        notes += _set_order(plan, variables)
    return notes if has_a_loop or in_a_library else [*notes, NO_LOOP]


def _position(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _called_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {names.callee_name(n) for n in names.in_scope(nodes) if isinstance(n, ast.Call)}


def _doing_long_work(functions: Sequence[Source]) -> set[str]:
    """The names of the functions that train, step or sleep, themselves or through others."""
    called = [(source.name, _called_in(names.body_of(source.node()))) for source in functions]
    long: set[str] = set()
    while more := {name for name, used in called if used & (LONG_WORK | long)} - long:
        long |= more
    return long


def _take_called(node: ast.AST, unvisited: list[Source], reach: Reach) -> list[Source]:
    """Remove from `unvisited` the functions that this node may call. Returns those that resume."""
    called = names.callee_name(node) if isinstance(node, ast.Call) else ""
    taken = [source for source in unvisited if source.name == called]
    if called and called not in reach.leading and not may_train(node):
        taken = list(unvisited)  # A variable may hold any of them.
    unvisited[:] = [source for source in unvisited if source not in taken]
    return [source for source in taken if reach.can_enter(source.node())]


def _is_seen_through(source: Source, variables: Mapping[str, Any]) -> bool:
    """Whether its decorators have given the kernel the function itself, or one of torch's modes."""
    value = find_in(variables, source.path)
    while type(value) is FunctionType and value.__code__.co_name == "decorate_context":
        value = getattr(value, "__wrapped__", None)
    return type(value) is FunctionType and SOURCES.of(value.__code__) == source


def _decorators(source: Source) -> set[str]:
    """The last part of each decorator's name."""
    texts = map(ast.unparse, source.node().decorator_list)
    return {text.partition("(")[0].rpartition(".")[2] for text in texts}


def _unreachable(what: str, why: str) -> str:
    return (
        f"No checkpoint can be taken inside {what}: it {why}. After an eviction there, the job "
        "goes back to the checkpoint before it."
    )


def _out_of_reach(plan: BodyOutline, entered: set[tuple[int, int]], reach: Reach) -> Iterator[str]:
    for node in names.in_scope(plan.written):
        if _position(node) in entered:
            continue
        place = where(plan.source.label, getattr(node, "lineno", 0))
        if isinstance(node, ast.AsyncFor):
            yield _unreachable(f"the loop at {place}", "is an `async for`")
        elif (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Name)
            and node.func.id in reach.leading
        ):
            yield _unreachable(
                f"the call to `{node.func.id}` at {place}",
                "is not in a plain statement (assign its result to a variable first)",
            )
        elif isinstance(node, (ast.ExceptHandler, ast.AsyncWith, ast.Try)):
            body = node.finalbody if isinstance(node, ast.Try) else node.body
            loops = (part for part in names.in_scope(body) if reach.tracked(part, nested=True))
            if loop := next((one for one in loops if not _only_tidies_up(one)), None):
                what = f"the loop at {where(plan.source.label, getattr(loop, 'lineno', 0))}"
                yield _unreachable(what, "is in an `except`, `finally` or `async with` block")


def _only_tidies_up(loop: Any) -> bool:
    called = _called_in(loop.body)
    return bool(called) and called <= _TIDIES_UP


def _set_order(plan: BodyOutline, variables: Mapping[str, Any]) -> Iterator[str]:
    """Warn of code that depends on the order of a set which the job cannot give the kernel's."""
    nodes = list(names.in_scope(plan.written))
    bound = set(names.bindings(plan.written))
    for used in read_in_order(nodes):
        if not isinstance(used, ast.Name) or used.id in bound:
            continue
        bound.add(used.id)
        value: Any = variables.get(used.id)
        is_a_set = isinstance(value, set | frozenset) and len(value) > 1
        if is_a_set and not all(map(set_order.is_portable, value)):
            yield (
                f"{where(plan.source.label, used.lineno)} depends on the order of the set "
                f"`{used.id}`, which differs between this kernel and the job. Use "
                f"sorted({used.id}), or a dict."
            )
