"""Decides whether edited code can resume from a checkpoint of the code before the edit (`--from`)."""

from __future__ import annotations

import ast
import zlib
from collections import Counter

from ...formats.checkpoint_details import FrameDetails
from ...formats.errors import PreemptError
from . import names, statement_points
from .compiler import path_to
from .resumable_body import BodyOutline, ResumePoint
from .sources import where

_PURE_CALLS = {"len", "int", "float", "min", "max", "round", "abs", "dict", "list", "str", "ceil"}
_ONLY_SHOWS = {"print", "display", "tic", "toc", "end_cell"}
_RANGE_WRAPPERS = {"tqdm", "enumerate", "loop"}
_GROWS = {"append", "extend", "update", "add", "pop", "insert", "setdefault", "remove", "clear"}
REDEFINITIONS = (*names.DEFINITIONS, ast.Import, ast.ImportFrom)


class IncompatibleEditError(PreemptError):
    """The edited code cannot resume from a checkpoint. The message says why not."""


def digest(node: ast.AST | None) -> int:
    """A checksum of some code that ignores its formatting and its position."""
    return zlib.crc32(ast.unparse(node).encode()) if node else 0


def is_pure(node: ast.AST) -> bool:
    """Whether evaluating this again has no side effect."""
    return not any(
        isinstance(part, (ast.NamedExpr, ast.Await, ast.Yield))
        or (isinstance(part, ast.Call) and names.callee_name(part) not in _PURE_CALLS)
        for part in ast.walk(node)
    )


def is_setting(node: ast.stmt, plan: BodyOutline) -> bool:
    """Whether this gives a name its only value, as `epochs = 10` does."""
    if (
        not isinstance(node, (ast.Assign, ast.AnnAssign))
        or not node.value
        or not is_pure(node.value)
    ):
        return False
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    if any(
        isinstance(part, (ast.Attribute, ast.Subscript)) for t in targets for part in ast.walk(t)
    ):
        return False
    counts = Counter(names.bindings(plan.written))
    return all(counts[name] == 1 for name in names.bindings(targets))


def _is_changed_in_place(name: str, plan: BodyOutline) -> bool:
    return any(
        names.root_name(node) == name
        and (isinstance(node.ctx, ast.Store) or getattr(node, "attr", "") in _GROWS)
        for node in names.in_scope(plan.written)
        if isinstance(node, (ast.Attribute, ast.Subscript))
    )


def only_shows(node: ast.Expr) -> bool:
    """Whether a statement is a constant, or a call such as `print`."""
    shows = isinstance(node.value, ast.Call) and names.callee_name(node.value) in _ONLY_SHOWS
    return shows or isinstance(node.value, ast.Constant)


def _is_harmless(node: ast.stmt, plan: BodyOutline) -> bool:
    """Whether a statement before the resume point may be added, edited or removed."""
    if isinstance(node, ast.Expr):
        return only_shows(node)
    return isinstance(node, (*REDEFINITIONS, ast.Pass)) or is_setting(node, plan)


def behind(plan: BodyOutline, point: ResumePoint) -> tuple[list[ast.stmt], list[ast.expr]]:
    """The statements that have run for good before `point`, and the `if` tests that led there."""
    done: list[ast.stmt] = []
    conditions: list[ast.expr] = []
    for block, index in path_to(plan, point):
        done += block[:index]
        node = block[index]
        if isinstance(node, names.LOOPS):
            break
        if isinstance(node, ast.If):
            conditions.append(node.test)
    return done, conditions


def open_loops(plan: BodyOutline, point: ResumePoint) -> list[ResumePoint]:
    """The `for` loops that are under way at `point`, outermost first."""
    around = [plan.points[key] for key in point.inside if key in plan.points]
    return [loop for loop in (*around, point) if isinstance(loop.node, ast.For)]


def range_in(iterable: ast.expr) -> ast.Call | None:
    """The `range(...)` call that a loop runs over, if any. An edit may change its end."""
    while isinstance(iterable, ast.Call) and iterable.args:
        if names.callee_name(iterable) in ("range", "trange"):
            return iterable if all(map(is_pure, iterable.args)) else None
        if names.callee_name(iterable) not in _RANGE_WRAPPERS:
            break
        iterable = iterable.args[0]
    return None


def _fixed_part(iterable: ast.expr) -> list[int]:
    """Digests of those parts of a loop's iterable that an edit must not change."""
    counted = range_in(iterable)
    if counted is None:
        return [digest(iterable)]
    enumerated = "enumerate" in names.read_names([iterable])
    start = counted.args[:1] if len(counted.args) > 1 else []
    return [enumerated, *map(digest, start + counted.args[2:])]


def arguments_of(call: ast.Call) -> dict[str, ast.expr]:
    """A call's arguments, by position ("0", "1", ...) or keyword. `**kwargs` is under "**"."""
    given = {str(index): part for index, part in enumerate(call.args)}
    return {**given, **{word.arg or "**": word.value for word in call.keywords}}


def outline(plan: BodyOutline, point: ResumePoint) -> FrameDetails:
    """Describe the code around a resume point, for a checkpoint to keep and `fit` to compare with."""
    if point.key not in plan.outlines:
        done, conditions = behind(plan, point)
        is_call = isinstance(point.node, ast.Call)
        given = {**arguments_of(point.node), "callee": point.node.func} if is_call else {}
        plan.outlines[point.key] = {
            "scope": plan.source.path,
            "at": point.key,
            "place": point.place,
            "inside": list(point.inside),
            "done": [[digest(node), _is_harmless(node, plan)] for node in done],
            "bound": sorted(set(names.bindings(done))),
            "conditions": [digest(test) for test in conditions],
            "loops": {
                loop.key: [digest(loop.node.iter), _fixed_part(loop.node.iter)]
                for loop in open_loops(plan, point)
            },
            "arguments": {key: digest(part) for key, part in given.items()},
        }
    return plan.outlines[point.key]


def fit(old: FrameDetails, plan: BodyOutline) -> ResumePoint:
    """Find the resume point in `plan` that a saved position corresponds to.

    Raises `IncompatibleEditError` if there is none, or if the edit changes what has already run.
    """
    point = plan.points.get(old["at"]) or statement_points.points_of(plan).get(old["at"])
    if point is None and old["at"].startswith(statement_points.KIND):
        raise IncompatibleEditError(
            f"it was taken inside the statement at {old['place']}, which has been edited"
        )
    if point is None or list(point.inside) != old["inside"]:
        what = old["at"].rpartition(" #")[0].replace("loop ", "").replace("call ", "call to ")
        raise IncompatibleEditError(
            f"it was taken in the `{what}` at {old['place']}, which is no longer there"
        )
    new = outline(plan, point)
    _check_statements_that_ran(old, new, plan, point)
    if new["conditions"] != old["conditions"]:
        raise IncompatibleEditError(f"a condition around {point.place} has changed")
    for loop in open_loops(plan, point):
        if new["loops"][loop.key][1] != old["loops"][loop.key][1]:
            raise IncompatibleEditError(
                f"the loop at {loop.place} runs over something else now; only the end of a "
                "`range` can change"
            )
    if isinstance(point.node, ast.Call):
        _check_call(old, new, point)
    return point


def _check_statements_that_ran(
    old: FrameDetails, new: FrameDetails, plan: BodyOutline, point: ResumePoint
) -> None:
    """Raise if the edit adds, changes or removes work that lies before the resume point."""
    done, _ = behind(plan, point)
    for node in done:
        if digest(node) in dict(old["done"]):
            continue
        reset = [
            n for n in names.bindings([node]) if n in old["bound"] and _is_changed_in_place(n, plan)
        ]
        if not _is_harmless(node, plan) or (reset and is_setting(node, plan)):
            raise IncompatibleEditError(
                f"{where(plan.source.label, node.lineno)} is new or edited, but comes before the "
                f"place where it was taken ({point.place}), so it would never run"
            )
    if any(not harmless and text not in dict(new["done"]) for text, harmless in old["done"]):
        raise IncompatibleEditError(
            f"a statement that had run before {point.place} has been removed"
        )


def _check_call(old: FrameDetails, new: FrameDetails, point: ResumePoint) -> None:
    """Raise if the call that is under way cannot take its edited arguments."""
    given = {**arguments_of(point.node), "callee": point.node.func}
    edited = [part for key, part in given.items() if digest(part) != old["arguments"].get(key)]
    if old.get("library") and new["arguments"] != old["arguments"]:
        raise IncompatibleEditError(
            f"the library at {point.place} has already been given its arguments"
        )
    if not all(map(is_pure, edited)) or point.node.func in edited:
        raise IncompatibleEditError(
            f"the call at {point.place} is given something that would have to be made anew"
        )
