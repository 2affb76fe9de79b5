"""Writes down what a job is made from: its code, its inputs and their cells, packages and commit."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from ..formats.secrets import Secrets
from ..model.recipe import Input, Recipe, Value
from ..runner.rewrite.program import Role
from ..runner.state import caches
from ..runner.state.definition_state import Search
from ..runner.state.definitions import is_code
from ..runner.state.fingerprint import fingerprint
from ..runner.state.registry import from_notebook
from .contents import Contents
from .credentials import Credentials
from .dataflow.effects import Analysis
from .draft import Draft
from .kernel.history import Statement
from .plain_values import is_plain

_LONGEST_VALUE = 300
_GIT_SECONDS = 3


def of_a_command(draft: Draft) -> Recipe:
    """The recipe of a job that is a command line."""
    code = draft.secrets.hide(shlex.join(draft.manifest.command or ()))
    return _with_surroundings(draft, draft.secrets).model_copy(update={"code": code})


def of_a_cell(draft: Draft, contents: Contents, analysis: Analysis) -> Recipe:
    """The recipe of a job that is a cell."""
    makers = _statements_that_made(contents, analysis)
    # These statements do not travel, so nobody has looked for credentials in them yet.
    found = Credentials(())
    found.scan_code(node for statement in makers for node in statement.nodes)
    secrets = Secrets({f"{n}_2": v for n, v in found.values.items()} | draft.secrets.values)
    hide = secrets.hide
    definitions = {s.path: hide(s.text) for s in contents.sources if "." not in s.path}
    variables = contents.values.variables
    earlier = dict.fromkeys(
        s.text
        for s in draft.sections
        if s.role is Role.EARLIER and hide(s.text) not in definitions.values()
    )
    own = {
        "code": hide(contents.cell.text),
        "earlier_code": hide("\n".join(earlier)),
        "definitions": definitions,
        "values": {
            name: _value(variables[name], digest, secrets)
            for name, digest in draft.manifest.fingerprints.items()
            if name not in definitions
        }
        | {
            path: _value(part, fingerprint(part, contents.values.packing), secrets)
            for name in definitions
            for path, part in _values_within(variables.get(name), name)
        },
        "inputs": [
            Input(cell=number, text=hide("\n".join(statement.text for statement in group)))
            for number, group in itertools.groupby(makers, lambda s: s.cell.number)
        ],
    }
    return _with_surroundings(draft, secrets).model_copy(update=own)


def _values_within(definition: object, name: str) -> Iterator[tuple[str, object]]:
    """What its source does not tell: a class's data, and a function's defaults and closure."""
    search = Search(from_notebook, lambda owner, attribute, value: not is_code(value))
    for path, part in search.within(definition, name):
        if not isinstance(part, caches.Content):
            yield path, part


def _statements_that_made(contents: Contents, analysis: Analysis) -> list[Statement]:
    """Those that bound or changed what the job needs, or what those statements read."""
    wanted, found = set(contents.needed), []
    for statement in reversed(contents.history.statements):
        if statement.failed or not statement.nodes:
            continue
        effects = analysis.of(statement)
        if effects.seeds or wanted & {*statement.binds, *effects.mutates, *effects.rebinds}:
            found.append(statement)
            wanted -= set(statement.binds) - statement.may_not_bind
            wanted.update(read.name for read in statement.reads)
    return found[::-1]


def _value(value: object, digest: str, secrets: Secrets) -> Value:
    with contextlib.suppress(Exception):  # A config class may have a `__repr__` of the user's.
        text = secrets.hide(repr(value)) if is_plain(value) else ""
        if 0 < len(text) <= _LONGEST_VALUE and " at 0x" not in text:
            return Value(digest=digest, text=text, is_whole=True)
    return Value(digest=digest, text=type(value).__name__)


def _with_surroundings(draft: Draft, secrets: Secrets) -> Recipe:
    states = repr(sorted(draft.manifest.random.items())).encode()
    return Recipe(
        files=draft.file_digests,
        environment={name: v and secrets.hide(v) for name, v in draft.manifest.env.items()},
        random=hashlib.sha256(states).hexdigest() if draft.seeded else None,
        packages={"python": platform.python_version(), **_installed()},
        commit=_commit(),
    )


def _installed() -> dict[str, str]:
    """The versions are in the folders' names. Reading each package's metadata would take a second."""
    found: dict[str, str] = {}
    for entry in reversed(sys.path):
        for path in Path(entry).glob("*.*-info"):
            if named := re.fullmatch(r"([^-]+)-([^-]+?)(-py[\d.]+)?\.(dist|egg)-info", path.name):
                found[named[1].lower().replace("_", "-")] = named[2]
    return dict(sorted(found.items()))


def _commit() -> str | None:
    words = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        done = subprocess.run(
            words, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    said = os.fsdecode(done.stdout)
    if not (head := re.search(r"^# branch\.oid ([0-9a-f]+)$", said, re.MULTILINE)):
        return None
    return head[1] + (" and changes" if re.search(r"^[^#]", said, re.MULTILINE) else "")
