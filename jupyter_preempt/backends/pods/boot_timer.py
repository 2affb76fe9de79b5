"""Ends the bill of a machine that nobody logs in to, from its boot until the watchdog takes over."""

from __future__ import annotations

import math
import shlex

from ...model.spec import Spec

_TO_ANSWER = 900.0


def seconds_to_answer(spec: Spec) -> float:
    """How long a new machine has until the first login."""
    return min(_TO_ANSWER, spec.max_unused)


def script(spec: Spec, marker: str, end: str) -> str:
    """A shell line that starts the timer. It runs `end` until the file `marker` exists."""
    seconds = math.ceil(seconds_to_answer(spec) * 4 / 3)
    timer = f"sleep {seconds}; until [ -e {shlex.quote(marker)} ]; do\n(\n{end}\n)\nsleep 60; done"
    return f"setsid bash -c {shlex.quote(timer)} </dev/null >/dev/null 2>&1 &"
