"""Splits a magic's line into words."""

from __future__ import annotations

import re
import shlex
from typing import Any

from ..formats.errors import PreemptError
from ..model.suggest import did_you_mean

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def split(line: str, namespace: dict[str, Any]) -> list[str]:
    """Split a line as a shell would, then fill in each `{expression}`, so that it stays one word."""
    values: list[str] = []
    if "\0" in line:
        raise PreemptError("The magic's line has a null character. Type it again.")

    def set_aside(found: re.Match[str]) -> str:
        values.append(found[0])
        return f"\0{len(values) - 1}\0"

    lexer = shlex.shlex(text := _FIELD.sub(set_aside, line), posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    words: list[str] = []
    try:
        while not text[lexer.instream.tell() :].lstrip().startswith("#"):  # type: ignore[attr-defined]
            if (word := lexer.get_token()) is None:
                break
            words.append(re.sub(r"\0(\d+)\0", lambda n: _fill(values[int(n[1])], namespace), word))
    except ValueError:
        raise PreemptError(
            "A quote on the magic's line is not closed. Put text that has an apostrophe in double "
            'quotes, as in --name "Ada\'s run".'
        ) from None
    return words


def _fill(field: str, namespace: dict[str, Any]) -> str:
    if field in ("{{", "}}"):
        return field[0]
    try:
        return str(eval(f"f'''{field}'''", namespace))
    except Exception as error:  # The expression is the user's.
        hint = did_you_mean(error.name or "", namespace) if isinstance(error, NameError) else ""
        raise PreemptError(
            f"Cannot fill in {field}: {error}.{hint} For a brace itself, write it twice."
        ) from None
