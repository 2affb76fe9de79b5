"""Reads options as sbatch spells them: on a command line, and in a cell's `#SBATCH` lines."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from ..formats.errors import PreemptError
from ..model.options import parse_options

_SHORT = {
    "p": "partition",
    "t": "time",
    "c": "cpus-per-task",
    "N": "nodes",
    "A": "account",
    "q": "qos",
    "C": "constraint",
    "J": "job-name",
    "G": "gpus",
    "o": "output",
    "e": "error",
    "n": "ntasks",
}
# sbatch's names for our options, where they differ.
_RENAMED = {
    "cpus-per-task": "cpus",
    "job-name": "name",
    "gres": "gpus",
    "gpus-per-node": "gpus",
    "tmp": "disk",
}
_SAME = ("partition", "time", "nodes", "account", "qos", "constraint", "gpus", "mem")
_OF_SLURM_ALONE = ("partition", "account", "qos", "constraint", "sbatch")
# The job keeps its own logs, and sees to its own restarts.
_NEEDLESS = ("output", "error", "open-mode", "requeue", "no-requeue")
_DIRECTIVE = re.compile(r"^[ \t]*#SBATCH\b(.*)", re.MULTILINE)


def _in_our_terms(name: str, value: str) -> tuple[str, str]:
    """One of sbatch's options as ours. Its times and sizes may lack a unit, which ours may not."""
    if name == "gres":
        kind, _, value = value.partition(":")
        if kind != "gpu" or "," in value:
            return "sbatch", f"--gres={kind}:{value}".rstrip(":")
        value = value if re.fullmatch(r"(.*:)?\d+", value) else f"{value}:1".lstrip(":")
    elif name == "time":
        if found := re.fullmatch(r"(\d+)(?::(\d+))?", value):
            value = f"{found[1]}m{found[2] or 0}s"
        elif found := re.fullmatch(r"(\d+-\d+)(:\d+)?", value):
            value = f"{found[1]}{found[2] or ':00'}:00"
    elif name in ("mem", "tmp") and value.isdecimal():
        value += "M"
    return _RENAMED.get(name, name), value


def _spelled(word: str) -> tuple[str, str | None]:
    """The long name of an option, and its value if the same word has it."""
    if word.startswith("--"):
        name, equals, value = word[2:].partition("=")
        return name, value if equals else None
    return _SHORT.get(word[1:2], word[1:2]), word[2:].removeprefix("=") or None


def translate(words: Sequence[str], takes_a_value: set[str]) -> list[str]:
    """Write sbatch's spellings among a command's words as our options.

    `takes_a_value` has our own options whose next word is their value, and so is left alone.
    """
    rest = iter(words)
    found: list[str] = []
    for word in rest:
        if word == "--":
            return [*found, word, *rest]
        name, value = _spelled(word)
        is_short = word[:1] == "-" and word[1:2] in _SHORT and name in (*_SAME, *_RENAMED)
        if is_short or (word.startswith("--") and name in _RENAMED):
            if (value := next(rest, None) if value is None else value) is None:
                raise PreemptError(f"{word} needs a value.")
            found.append("--{}={}".format(*_in_our_terms(name, value)))
        else:
            found.append(word)
            if word in takes_a_value and (value := next(rest, None)) is not None:
                found.append(value)
    return found


def _directives(text: str) -> Iterator[tuple[str, str | None]]:
    for line in _DIRECTIVE.findall(text):
        try:
            words = shlex.split(line, comments=True)
        except ValueError:
            raise PreemptError(f"A quote is not closed in `#SBATCH{line}`.") from None
        while words:
            if not (word := words.pop(0)).startswith("-"):
                raise PreemptError(f"Cannot read `{word}` in `#SBATCH{line}`. Write --NAME=VALUE.")
            name, value = _spelled(word)
            if value is None and words and not words[0].startswith("-"):
                value = words.pop(0)
            yield name, value


class Directives:
    """The `#SBATCH` lines of a cell or a notebook."""

    def __init__(self, text: str) -> None:
        given: dict[str, Any] = {}
        self.needless: list[str] = []
        for name, value in _directives(text):
            if name in _NEEDLESS or (name in ("ntasks", "ntasks-per-node") and value == "1"):
                self.needless.append(f"--{name}")
                continue
            if name in (*_SAME, *_RENAMED):
                name, value = _in_our_terms(name, value or "")
            elif len(name) == 1:
                name, value = "sbatch", f"-{name}{value or ''}"
            else:
                name, value = "sbatch", f"--{name}" + (f"={value}" if value else "")
            given[name] = [*given.get(name, ()), value] if name == "sbatch" else value
        self.name: str | None = given.pop("name", None)
        try:
            self._options = parse_options(given)
        except PreemptError as error:
            raise PreemptError(f"In an #SBATCH line: {error}") from None

    def options(self, is_on_slurm: bool) -> dict[str, Any]:
        """The options that they give. Another backend gets the resources alone."""
        return {n: v for n, v in self._options.items() if is_on_slurm or n not in _OF_SLURM_ALONE}

    def notes(self, is_on_slurm: bool) -> list[str]:
        """Say which of them are left out."""
        others = [f"--{name}" for name in self._options.keys() - self.options(is_on_slurm).keys()]
        left_out = sorted({*self.needless, *others} - {"--sbatch"})
        left_out += self._options["sbatch"] if "--sbatch" in others else []
        return (
            [f"These #SBATCH lines do not apply here: {', '.join(left_out)}."] if left_out else []
        )
