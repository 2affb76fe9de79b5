"""Finds from a job's text the places where it could not resume from the middle."""

from __future__ import annotations

import ast
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

from ..runner.rewrite import compiler, names
from ..runner.rewrite.reach import LONG_WORK, Reach, may_train
from ..runner.rewrite.resumable_body import BodyOutline
from ..runner.rewrite.set_readers import read_in_order
from ..runner.rewrite.sources import SOURCES, Source, where
from ..runner.state import set_order
from ..runner.state.definitions import find_in
from ..runner.state.registry import from_notebook
from .contents import Contents
from .dataflow.effects import Analysis

# Decorators that give the function back, or whose wrapper a resume can go through.
_SEEN_THROUGH = {
    *("staticmethod", "classmethod", "wraps", "abstractmethod", "override", "final"),
    *("no_type_check", "no_grad", "enable_grad", "set_grad_enabled", "inference_mode"),
}
_TIDIES_UP = {"close", "remove", "unlink", "terminate", "kill", "join", "flush", "print", "cancel"}
NO_LOOP = (
    "This cell has no loop that can be resumed, so after an eviction it runs again from its start."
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
    stops_in_calls: bool,
) -> list[str]:
    """Warn of each place, with its line, where the job could not resume from the middle.

    If it `stops_in_calls`, a function resumes however it is called.
    """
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
            for source in _take_called(point.node, unvisited, reach):
                # Where only a variable may hold it, it is more likely a helper than the training.
                is_a_guess = source.name != names.callee_name(point.node)
                is_a_step = is_in_a_loop or is_a_guess or _position(point.node) in looped
                hiding = _decorators(source) - _SEEN_THROUGH - own
                if stops_in_calls or not hiding or _is_seen_through(source, variables):
                    plans.append((function_plan(source, reach), is_a_step))
                elif source.name in long or not is_a_step:
                    what = f"`{source.name}` at {where(source.label, source.line)}"
                    notes.append(_unreachable(what, f"is behind @{min(hiding)}"))
        entered = {_position(point.node) for point in plan.points.values()}
        # A helper with a small loop is a part of the step, at whose end a checkpoint is taken.
        calls = (node for node in names.in_scope(plan.written) if isinstance(node, ast.Call))
        short = {_position(call) for call in calls if names.callee_name(call) not in long}
        passed = entered | (short if is_in_a_loop else short & looped)
        notes += _out_of_reach(plan, passed, reach, stops_in_calls)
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


def _out_of_reach(
    plan: BodyOutline, entered: set[tuple[int, int]], reach: Reach, stops_in_calls: bool
) -> Iterator[str]:
    for node in names.in_scope(plan.written):
        is_async = isinstance(node, (ast.AsyncFor, ast.AsyncWith))
        if _position(node) in entered or (stops_in_calls and not is_async):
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


def threads_left_behind(contents: Contents, analysis: Analysis) -> Iterator[str]:
    """Warn of a variable that is sent while a thread of the kernel's may go on changing it."""
    work = (getattr(thread, "_target", None) or thread.run for thread in threading.enumerate())
    if not any(map(from_notebook, work)):
        return
    for statement in contents.history.statements:
        if statement not in contents.statements and "start" in _called_in(statement.nodes):
            for name in sorted(analysis.of(statement).mutates & contents.transfer.main.from_kernel):
                yield (
                    f"The job gets `{name}` as it is now, without the thread that {statement.place} "
                    "has started. If it needs that thread, start it in the submitted cell."
                )
