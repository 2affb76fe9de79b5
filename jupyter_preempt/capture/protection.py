"""Says in one line where a job resumes."""

from __future__ import annotations

import ast
import builtins
import re
import sys
from typing import Any

from ..runner.rewrite import names, statement_points
from ..runner.rewrite.resumable_body import BodyOutline
from .modules import imported_by

# Which call is the long one shows only when it runs. Until then, these are named before others.
_LIKELY = re.compile(
    r"(?i)fit|train|learn|optimi[sz]e|minimi[sz]e|map|apply|encode|predict|run|main|solve|sampl"
    r"|search|cross_val|generat|eval|Parallel|comprehension"
)
_OUR_OWN = ("end_cell", "capture", "end_capture", "tic", "toc", "run_line_magic")
_MOST = 3


def _lines(numbers: list[int]) -> str:
    *first, last = map(str, numbers)
    return f"lines {', '.join(first)} and {last}" if first else f"line {last}"


def _calls_in(plan: BodyOutline) -> dict[str, int]:
    """The line of each call outside the loops that may be the long one."""
    found: dict[str, int] = {}
    for point in statement_points.points_of(plan).values():
        if point.inside or isinstance(point.statement, (*names.LOOPS, *names.DEFINITIONS)):
            continue
        called = {names.callee_name(n) for n in ast.walk(point.node) if isinstance(n, ast.Call)}
        called -= {*dir(builtins), *_OUR_OWN} - {"map"}
        likely = set(filter(_LIKELY.search, called))
        work = statement_points.work_in(point.node, likely or called)
        if work and (called or not work.startswith("`")):
            found.setdefault(work, point.statement.lineno)
    return found


def may_have_a_long_call(plan: BodyOutline, script: ast.Module) -> bool:
    """Whether a script has any call of a library's, or one that is named like long work."""
    packages = {name.partition(".")[0] for name in imported_by([script])}
    uses_a_library = bool(packages - sys.stdlib_module_names)
    calls = _calls_in(plan)
    return any(uses_a_library or _LIKELY.search(work.rpartition(".")[2]) for work in calls)


def protection(plan: BodyOutline, stops_in_calls: bool) -> str:
    """Such as "Resumes at each step of `study.optimize` (line 3)". Empty if nothing resumes."""
    found: list[Any] = [point.statement for point in plan.points.values()]
    found += names.in_scope(plan.written) if stops_in_calls else ()
    found = [node for node in found if isinstance(node, names.LOOPS)]
    inner = {id(node) for loop in found for node in names.in_scope(loop.body)}
    loops = sorted({loop.lineno for loop in found if id(loop) not in inner})[-_MOST:]
    parts = [f"the loop{'s' * (len(loops) > 1)} ({_lines(loops)})"] if loops else []
    calls = _calls_in(plan)
    resumable = {point.statement.lineno for point in plan.points.values()}
    chosen = [
        work
        for work, line in calls.items()
        if line in resumable or (stops_in_calls and _LIKELY.search(work.rpartition(".")[2]))
    ]
    if stops_in_calls and not (chosen or loops):
        chosen = list(calls)[-1:]
    parts += [f"{work} (line {calls[work]})" for work in chosen[-_MOST:]]
    *first, last = parts or [""]
    listed = f"{', '.join(first)} and {last}" if first else last
    is_sure = all(calls[work] in resumable or not work.startswith("`") for work in chosen)
    caveat = "" if is_sure else ", but not inside compiled code"
    return f"Resumes at each step of {listed}{caveat}" if listed else ""
