"""Parses `--sweep NAME=A,B,C` into the values of a sweep's members."""

from __future__ import annotations

import ast
import contextlib
import itertools
import keyword
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..formats.errors import PreemptError

MOST_MEMBERS = 1000  # Slurm's usual limit on an array, and three digits.
_WORDS = {"true": True, "false": False, "none": None}
_ITEM = re.compile(r"""(?:"[^"]*"|'[^']*'|[^,])*""")
_QUOTED = re.compile(r"""(["']).*?\1""")
_UNKNOWN: Any = object()


def is_literal(value: Any) -> bool:
    """Whether a value can be written as a Python literal and read back."""
    with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError):
        return type(value) is not set and ast.literal_eval(repr(value)) == value
    return False


def _split(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    items = [""]
    at = 0
    while at <= len(text):
        part = _ITEM.match(text, at)
        assert part
        items[-1] += part[0]
        bare = _QUOTED.sub("", items[-1])
        if len(re.findall(r"[(\[{]", bare)) > len(re.findall(r"[)\]}]", bare)):
            items[-1] += ","
        else:
            items.append("")
        at = part.end() + 1
    return [item.strip() for item in items if item.strip()]


def _value(text: str, like: Any) -> Any:
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        value = ast.literal_eval(text)
        if isinstance(value, str) or (not isinstance(like, str) and is_literal(value)):
            return value
    return text if isinstance(like, str) else _WORDS.get(text.lower(), text)


def _values(name: str, text: str, like: Any) -> list[Any]:
    if found := re.fullmatch(r"range\((-?\d+(?:, *-?\d+){0,2})\)", text.strip()):
        with contextlib.suppress(ValueError):
            return list(range(*map(int, found[1].split(",")))[: MOST_MEMBERS + 1])
    items = _split(text)
    # What `{rates}` gives on a magic's line.
    if len(items) == 1 and (found := re.fullmatch(r"\[(.*)\]|\((.*)\)", items[0], re.DOTALL)):
        items = _split(found[1] or found[2] or "")
    values = [_value(item, like) for item in items]
    for value in values:
        if type(like) in (int, float) and isinstance(value, str):
            raise PreemptError(f"--sweep {name}: `{value}` is not a number, as `{name}` is now.")
    return values


def _axis(text: str, known: Mapping[str, Any] | None) -> tuple[str, list[str]]:
    """Parse one `NAME=A,B,C` into the name, and its values as Python literals."""
    name, equals, rest = (part.strip() for part in text.partition("="))
    if not (equals and name.isidentifier()) or keyword.iskeyword(name):
        raise PreemptError(
            f"Cannot read --sweep {text}. Write a variable's name and its values, as in "
            "--sweep lr=1e-3,3e-4. A part of an object needs a variable of its own."
        )
    like = "" if known is None else known.get(name, _UNKNOWN)
    if like is not _UNKNOWN and not (is_literal(like) or isinstance(like, float)):
        raise PreemptError(
            f"Cannot sweep `{name}`: it is a {type(like).__name__}, and swept values are "
            "numbers, text or lists of them. Sweep a name that chooses it instead."
        )
    return name, list(map(repr, _values(name, rest, like)))


def members(given: Sequence[str], known: Mapping[str, Any] | None) -> list[dict[str, str]]:
    """Expand `--sweep` options into every combination of their values, as Python literals.

    A value is read as the type that its variable has in `known`. With None, all are text.
    """
    axes: dict[str, list[str]] = {}
    for text in given:
        name, values = _axis(text, known)
        fault = None
        if name in axes:
            fault = "is given twice"
        elif not values:
            fault = "is empty"
        elif len(set(values)) < len(values):
            fault = "has a value twice"
        if fault:
            raise PreemptError(f"--sweep {name} {fault}. Write each once, as in {name}=1,2,3.")
        axes[name] = values
    if math.prod(map(len, axes.values())) > MOST_MEMBERS:
        raise PreemptError(f"A sweep can have {MOST_MEMBERS} members at most. Give fewer values.")
    return [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]


def label(values: Mapping[str, str]) -> str:
    """Write a member's values for people, as in "lr=0.001 depth=4"."""
    return " ".join(f"{name}={ast.literal_eval(text)}" for name, text in values.items())
