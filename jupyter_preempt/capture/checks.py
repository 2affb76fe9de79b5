"""Finds from a cell's text what would fail in a job: undefined names and missing modules."""

from __future__ import annotations

import ast
import builtins
import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..formats.errors import PreemptError
from ..model.suggest import did_you_mean
from ..runner.rewrite import edits, names
from ..runner.rewrite.sources import where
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
    code: Sequence[Code],
    variables: Mapping[str, Any],
    defined: set[str],
    lacked_a_gpu: Mapping[str, str],
) -> list[str]:
    """Raise if the code reads a name that nothing defines. Returns notes for reads that may not run.

    `lacked_a_gpu` has names that a cell would have bound, with the place at which it has failed.
    """
    nodes = [part for piece in code for top in piece.tree for part in ast.walk(top)]
    assigned = {name for piece in code for name in names.bindings(piece.tree)}
    by_functions = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    known = {*variables, *defined, *PROVIDED, *by_functions}
    notes = []
    for piece in code:
        missing = _unknown_reads(piece, known, assigned)
        for read in _that_would_fail(missing, piece.tree, variables, assigned | by_functions):
            text = f"`{read.name}` ({where(piece.label, read.node.lineno)}) is not defined."
            method = _unused_method_around(read, nodes)
            if read.name in lacked_a_gpu and not method:
                raise PreemptError(
                    f"{text} The code in {lacked_a_gpu[read.name]} has failed for lack of a GPU.\n"
                    "Put %%preempt_setup at the top of that cell, and of those that need it, and run "
                    "them again. They then run on the worker. Nothing was queued."
                )
            text += did_you_mean(read.name, [*variables, *assigned])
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


def _uses_of_self_in_unrelated_classes(owner: str, nodes: Sequence[ast.AST]) -> set[int]:
    """The ids of each `self.name` that cannot mean a method of the class `owner`."""
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    in_a_family = names.read_names([base for one in classes for base in one.bases])
    if owner in in_a_family:
        return set()
    unrelated = [one for one in classes if one.name != owner and one.name not in in_a_family]
    parts = (part for one in unrelated for part in ast.walk(one) if isinstance(part, ast.Attribute))
    return {id(part) for part in parts if getattr(part.value, "id", None) == "self"}


def _unused_method_around(read: names.Read, nodes: Sequence[ast.AST]) -> str | None:
    """The name of the method that has this read, if nothing in the job is seen to call it."""
    if len(read.within) < 2:
        return None
    owner, method = read.within[:2]
    others = _uses_of_self_in_unrelated_classes(owner, nodes)
    nodes = [node for node in nodes if id(node) not in others]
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
