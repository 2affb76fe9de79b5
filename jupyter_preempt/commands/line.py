"""Splits a magic's line into words."""

from __future__ import annotations

import os
import re
import shlex
from typing import Any

from ..formats.errors import PreemptError
from ..model.suggest import did_you_mean

_FIELD = re.compile(r"\$?\{([^{}]+)\}")
# Quotes are matched too, since `$name` is not filled in between single ones, nor after `--`.
_PART = re.compile(r"""\{\{|\}\}|\$\$|\\[$'"]|\$?\{[^{}]+\}|\$[A-Za-z_]\w*|['"]|(?<!\S)--(?!\S)""")


def join_continued(line: str, cell: str) -> tuple[str, str]:
    """Move the cell's first lines to the magic's, while that ends in a backslash.

    Blank lines take their places, so that line numbers stay as the notebook shows them.
    """
    rows, taken = cell.split("\n"), 0
    while line.rstrip().endswith("\\") and taken < len(rows):
        line = f"{line.rstrip()[:-1]} {rows[taken]}"
        rows[taken] = ""
        taken += 1
    return line, "\n".join(rows)


def split(line: str, namespace: dict[str, Any]) -> list[str]:
    """Split a line as a shell would, then fill in `{expression}` and `$name`. Each stays one word."""
    if "\0" in line:
        raise PreemptError("The magic's line has a null character. Type it again.")
    text, fields = _with_fields_set_aside(line)
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    words: list[str] = []
    try:
        while not text[lexer.instream.tell() :].lstrip().startswith("#"):  # type: ignore[attr-defined]
            if (word := lexer.get_token()) is None:
                break
            words.append(re.sub(r"\0(\d+)\0", lambda n: _fill(fields[int(n[1])], namespace), word))
    except ValueError:
        raise PreemptError(
            "A quote on the magic's line is not closed. Put text that has an apostrophe in double "
            'quotes, as in --name "Ada\'s run".'
        ) from None
    return words


def _with_fields_set_aside(line: str) -> tuple[str, list[str]]:
    """The line with a number between null characters for each field, and the fields."""
    fields: list[str] = []
    open_quote, is_a_command = "", False

    def set_aside(found: re.Match[str]) -> str:
        nonlocal open_quote, is_a_command
        part, kept = found[0], ""
        if part in ("'", '"'):
            open_quote = {"": part, part: ""}.get(open_quote, open_quote)
            return part
        if part == "--" or part[0] == "\\":
            is_a_command |= part == "--" and not open_quote
            return part
        if part[0] == "$" and (is_a_command or open_quote == "'"):
            if not _FIELD.fullmatch(part):
                return part
            kept, part = "$", part[1:]
        fields.append(part)
        return f"{kept}\0{len(fields) - 1}\0"

    return _PART.sub(set_aside, line), fields


def _fill(field: str, namespace: dict[str, Any]) -> str:
    if field in ("{{", "}}", "$$"):
        return field[0]
    if field[0] == "$" and (name := field[1:].strip("{}")).isidentifier():
        if name in namespace or name in os.environ:
            return str(namespace.get(name, os.environ.get(name)))
        raise PreemptError(
            f"Cannot fill in {field}: neither the kernel nor the environment has a variable of that "
            f"name.{did_you_mean(name, namespace)} For a dollar sign itself, write it twice."
        )
    try:
        return str(eval(f"f'''{field.removeprefix('$')}'''", namespace))
    except Exception as error:  # The expression is the user's.
        hint = did_you_mean(error.name or "", namespace) if isinstance(error, NameError) else ""
        raise PreemptError(
            f"Cannot fill in {field}: {error}.{hint} For a brace itself, write it twice."
        ) from None
