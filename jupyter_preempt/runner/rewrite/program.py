"""Writes and reads `job.py`: sections of code, each under a comment that says where it is from."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

HEADER = '''\
"""A jupyter-preempt job. `python job.py` runs it; the same command resumes it."""

import os
import sys

sys.path.insert(0, os.path.join(os.path.dirname(os.path.abspath(__file__)), "runtime.zip"))
from jupyter_preempt.runner.launcher.attempt_monitor import start

_job = start(__file__)  # Reads the sections below and runs them, with their loops tracked.
'''

_MARKER = re.compile(r"# ==== (?P<role>[a-z ]+?)(?:: (?P<label>.+), line (?P<line>\d+))? ====")
_QUOTED = "#~ "


class Role(Enum):
    """What a section of `job.py` is for. The value is the text of its heading."""

    STEPS = "the job"  # Calls on `_job`, and imports.
    EARLIER = "from the notebook"
    REBUILD = "again if the machine differs"
    CELL = "the submitted cell"


class Section(NamedTuple):
    """Some code in `job.py`, with the cell and line that it came from."""

    role: Role
    text: str
    label: str = "<job>"
    line: int = 1


def _stands_alone(text: str) -> bool:
    """Whether Python would accept this in the middle of a file, as it would not `await`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(f"pass\n{text}", "job.py", "exec", dont_inherit=True)
    except SyntaxError:
        return False
    return not re.search(r"^global\b", text, re.MULTILINE)


def write(sections: Sequence[Section]) -> str:
    """The text of a `job.py` with these sections. Code that is not valid there is commented out."""
    parts = [HEADER]
    for section in sections:
        origin = f": {section.label.strip('<>')}, line {section.line}"
        marker = f"# ==== {section.role.value}{'' if section.role is Role.STEPS else origin} ===="
        quote_all = not _stands_alone(section.text)
        rows = [
            _QUOTED + row if quote_all or row.startswith(_QUOTED) or _MARKER.fullmatch(row) else row
            for row in section.text.split("\n")
        ]
        parts.append("\n".join([marker, *rows, ""]))
    return "\n".join(parts)


def read(text: str) -> list[Section]:
    """The sections of a `job.py`: the reverse of `write`."""
    found: list[tuple[re.Match[str], list[str]]] = []
    for row in text.split("\n"):
        if marker := _MARKER.fullmatch(row):
            found.append((marker, []))
        elif found:
            found[-1][1].append(row.removeprefix(_QUOTED))
    return [
        Section(
            Role(m["role"]),
            "\n".join(rows).rstrip("\n"),
            f"<{m['label'] or 'job'}>",
            int(m["line"] or 1),
        )
        for m, rows in found
    ]
