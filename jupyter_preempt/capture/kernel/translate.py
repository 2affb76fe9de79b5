"""Translates a cell's IPython syntax to Python, with every line staying where it was."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from ...formats.errors import PreemptError
from ...runner.cell import shell
from ...runner.rewrite import names
from ...runner.rewrite.sources import where
from ...runner.rewrite.syntax import parse_at

_TRANSPARENT = re.compile(r"\s*%%(time|capture)\b[^\n]*")  # They run their body as it is.


def to_python(text: str) -> str:
    """Translate a cell as IPython does: `!ls` becomes a call on `get_ipython()`."""
    from IPython.core.inputtransformer2 import TransformerManager  # Slow, and few commands need it.

    text = text.replace("\r\n", "\n").removeprefix("\ufeff")
    while wrapper := _TRANSPARENT.match(text):
        text = "\n" * wrapper[0].count("\n") + text[wrapper.end() :]
    blank = re.match(r"(\s*\n)?", text)
    assert blank
    return "\n" * blank[0].count("\n") + TransformerManager().transform_cell(text).rstrip()


def magic_call(node: ast.AST) -> tuple[str, str] | None:
    """The name and argument of a translated magic. The name of `!command` is "!"."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return None
    given: list[Any] = [part.value for part in node.args if isinstance(part, ast.Constant)]
    if not given or ast.unparse(node.func.value) != "get_ipython()":
        return None
    if node.func.attr in ("system", "getoutput"):
        return "!", given[0]
    prefix = {"run_line_magic": "", "run_cell_magic": "%"}.get(node.func.attr)
    return None if prefix is None or len(given) < 2 else (prefix + given[0], given[1])


def inline_timing(text: str) -> str:
    """Take statements out of `%time`, whose string hides their names and loops."""
    rows = text.split("\n")
    for node in names.in_scope(ast.parse(text).body):
        if not isinstance(node, (ast.Expr, ast.Assign)) or node.lineno != node.end_lineno:
            continue
        name, line = magic_call(node.value) or ("", "")
        if name == "time" and line.strip():
            row = rows[node.lineno - 1].encode()
            inner = ast.parse(line.strip()).body
            statement = row[node.col_offset : node.value.col_offset].decode() + ast.unparse(
                inner[0]
            )
            if len(inner) > 1 or hasattr(inner[0], "body"):
                statement = line.strip()
            else:
                statement = f"_job.tic(); {statement}; _job.toc()"
            rows[node.lineno - 1] = row[: node.col_offset].decode() + statement
    return "\n".join(rows)


def hidden_code(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The Python inside strings: in a shell command, after `%time`, or in a pandas query."""
    for node in (part for tree in nodes for part in ast.walk(tree)):
        name, line = magic_call(node) or ("", "")
        texts = [line] if name == "time" else shell.fields(line)
        if isinstance(node, ast.Call) and names.callee_name(node) in ("query", "eval", "exec"):
            for given in (a.value for a in node.args if isinstance(a, ast.Constant)):
                texts += [given, *re.findall(r"@(\w+)", given)] if isinstance(given, str) else []
        for text in texts:
            with contextlib.suppress(SyntaxError):
                yield from parse_at(
                    f"f'''{{{text}}}'''" if name not in ("", "time") else text.strip(), 1
                )


def for_job(text: str, label: str, first_line: int) -> str:
    """Translate a cell for a worker. Raises on a syntax error, or a magic that needs IPython."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            python = inline_timing(to_python(text))
            compile(python, label, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        line = first_line - 1 + (getattr(error, "lineno", None) or 1)
        row = (text.split("\n")[line - first_line :] or [""])[0].strip()
        raise PreemptError(
            f"{type(error).__name__} in {where(label, line)}: {getattr(error, 'msg', error)}\n"
            f"    {row}\nFix it and run the cell again. Nothing was queued."
        ) from None
    body = parse_at(python, first_line)
    for node in (part for tree in body for part in ast.walk(tree)):
        name, _ = magic_call(node) or ("!", "")
        if name not in {"!", *shell.SUPPORTED, *shell.IGNORED}:
            raise PreemptError(
                f"%{name} ({where(label, getattr(node, 'lineno', 1))}) needs IPython, so it cannot "
                "run in a job. Write it as plain Python, or move it to a cell of its own."
            )
    if not body:
        raise PreemptError("The cell has no code. Put the code to run below the magic.")
    wrappers = re.match(rf"(?:{_TRANSPARENT.pattern})*", text)
    assert wrappers
    begins: list[str] = []
    ends: list[str] = []
    for name, options in re.findall(r"%%(time|capture)\b(.*)", wrappers[0]):
        begin, end = ("_job.tic()", "_job.toc()") if name == "time" else capture_calls(options)
        begins.append(begin)
        ends.insert(0, end)
    return "\n".join(["; ".join(begins) + python, *ends])


def capture_calls(options: str) -> tuple[str, str]:
    """The statements that begin and end a `%%capture` with these options."""
    words = options.partition("#")[0].split()
    streams = [word.removeprefix("--no-") for word in words if word.startswith("-")]
    targets = [word for word in words if not word.startswith("-")]
    if set(streams) - {"stdout", "stderr", "display"} or not re.fullmatch(
        r"(?!\d)\w*", " ".join(targets)
    ):
        raise PreemptError(
            f"Cannot read `%%capture{options}`. It takes a name, --no-stdout, --no-stderr "
            "and --no-display."
        )
    call = f"_job.capture({', '.join(f'{name}=False' for name in dict.fromkeys(streams))})"
    return " = ".join([*targets, call]), "_job.end_capture()"
