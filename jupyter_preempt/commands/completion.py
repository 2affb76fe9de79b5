"""What Tab offers, in a shell and on a magic's line."""

from __future__ import annotations

import contextlib
import re
import shlex

import click
from click.shell_completion import ShellComplete

from ..formats.errors import PreemptError
from ..model.profiles import load_profiles
from ..store.jobs import Store
from ..views.board import Board


def complete_job(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    """Complete the name or id of a job or a sweep."""
    jobs = [row["status"] for row in Board(Store()).rows().values()]
    known = [job["sweep"]["name"] for job in jobs if job["sweep"]]
    known += [job["name"] for job in jobs] + [job["id"] for job in jobs if typed]
    return [word for word in dict.fromkeys(known) if word.startswith(typed)]


def complete_profile(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    """Complete a profile's name, also after a comma."""
    with contextlib.suppress(PreemptError):  # The command itself will say what is wrong.
        before = "".join(typed.rpartition(",")[:2])
        return [before + n for n in load_profiles().options if (before + n).startswith(typed)]
    return []


def in_a_magic(command: click.Command, line: str) -> tuple[str, list[str]]:
    """Complete a magic's line.

    Returns its unfinished last word, and the words that may replace it.
    """
    typed = re.split(r"\s", line)[-1]
    try:
        words = shlex.split(line[: len(line) - len(typed)])
    except ValueError:
        return typed, []
    option, equals, value = typed.partition("=") if typed.startswith("--") else ("", "", "")
    if equals:
        words = [*words, option]
        typed = value
    completer = ShellComplete(command, {}, "preempt", "")
    found = completer.get_completions(words, typed.lstrip("'\""))
    if not (found or typed) and not (words and words[-1].startswith("-")):
        found = completer.get_completions(words, "--")
    plain = [item.value for item in found if item.type == "plain"]
    return typed, [shlex.quote(word).replace("{", "{{").replace("}", "}}") for word in plain]
