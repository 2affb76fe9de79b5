"""Finds in what some jobs differ: code, values, files, packages and resources."""

from __future__ import annotations

import ast
import contextlib
import difflib
import shlex
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...model.options import OPTIONS, PROFILE_ONLY
from ...model.recipe import Recipe, Value
from ...model.records import JobRecord
from ...model.spec import Every, Gpus
from ...model.status import Difference
from ...model.sweeps import label
from ...model.units import format_duration, format_size
from ...runner.rewrite import program
from ...store.jobs import Store

CODE, VALUE, FILE, OPTION, PACKAGE, COMMIT = "code", "value", "file", "option", "package", "commit"
_KINDS = (CODE, VALUE, FILE, OPTION, PACKAGE, COMMIT)


class Made(NamedTuple):
    """A job, or one that is about to be queued, with its recipe."""

    record: JobRecord
    recipe: Recipe


class _Fact(NamedTuple):
    key: str  # What is compared.
    shown: str


def made(store: Store, job: JobRecord) -> Made:
    """A job with its recipe. Of a job that has none, its bundle gives the code and the values."""
    folder = store.folder(job.id)
    if recipe := Recipe.read(folder.path):
        return Made(job, recipe)
    manifest = folder.bundle.manifest()
    sections = program.read(folder.bundle.program.read_text(encoding="utf-8"))
    cell = next((s.text for s in sections if s.role is program.Role.CELL), "")
    values = {name: Value(digest=d, text="") for name, d in manifest.fingerprints.items()}
    code = shlex.join(manifest.command) if manifest.command else cell
    return Made(job, Recipe(code=code, values=values, environment=manifest.env))


def between(jobs: Sequence[Made]) -> list[Difference]:
    """All that is not the same in each of these jobs. Comments and layout do not count."""
    facts = [dict(_facts(job)) for job in jobs]
    is_known = all(job.recipe.packages for job in jobs)
    subjects = dict.fromkeys(subject for known in facts for subject in known)
    found: list[Difference] = []
    for kind, name in sorted(subjects, key=lambda subject: _KINDS.index(subject[0])):
        each = [known.get((kind, name)) for known in facts]
        # Where a job has no recipe, what it lacks says nothing.
        if len({fact and fact.key for fact in each}) > 1 and (is_known or all(each)):
            texts = [fact and fact.shown for fact in each]
            if kind == CODE:
                texts = [None, *(_patch(texts[0] or "", text or "") for text in texts[1:])]
            found.append({"kind": kind, "name": name, "texts": texts})
    return found


def in_a_line(difference: Difference) -> str:
    """Say how the second of two jobs differs from the first."""
    kind, name = difference["kind"], difference["name"]
    before, now = (text or "none" for text in difference["texts"])
    if kind in (CODE, FILE) or before == now:
        return f"{name} has changed"
    return f"{name} is {now}, and was {before}"


def _patch(first: str, other: str) -> str:
    lines = difflib.unified_diff(first.splitlines(), other.splitlines(), n=1, lineterm="")
    return "\n".join(list(lines)[2:])


def _code(text: str) -> _Fact:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        return _Fact(ast.dump(ast.parse(text)), text)
    return _Fact(text, text)


def _plain(text: str) -> _Fact:
    return _Fact(text, text)


def _facts(job: Made) -> Iterator[tuple[tuple[str, str], _Fact]]:
    yield from _code_and_inputs(*job)
    yield from _surroundings(*job)


def _code_and_inputs(record: JobRecord, recipe: Recipe) -> Iterator[tuple[tuple[str, str], _Fact]]:
    is_a_cell = bool(record.cell.code)
    yield (
        (CODE, "the cell" if is_a_cell else "the command"),
        (_code if is_a_cell else _plain)(recipe.code),
    )
    if recipe.earlier_code:
        yield (CODE, "the code that runs before it"), _code(recipe.earlier_code)
    for name, text in recipe.definitions.items():
        yield (CODE, f"`{name}`"), _code(text)
    swept = record.sweep.values if record.sweep else {}
    for name, value in recipe.values.items():
        shown = value.text if value.is_whole else f"{value.text} #{value.digest[:6]}".lstrip()
        yield (VALUE, f"`{name}`"), _Fact(value.digest, shown)
    for name, text in swept.items():
        yield (VALUE, f"`{name}`"), _Fact(text, label({name: text}).partition("=")[2])
    if recipe.random:
        yield (VALUE, "the random state"), _Fact(recipe.random, f"#{recipe.random[:6]}")
    for name, variable in {**recipe.environment, **record.spec.env}.items():
        yield (VALUE, f"${name}"), _plain(repr(variable))
    if record.parent:
        yield (VALUE, "the job that it starts from"), _plain(record.parent)
    for name, digest in recipe.files.items():
        if not name.endswith(".ipynb"):  # Saving a notebook changes it.
            yield (FILE, name), _Fact(digest, f"#{digest[:6]}")


def _surroundings(record: JobRecord, recipe: Recipe) -> Iterator[tuple[tuple[str, str], _Fact]]:
    yield (
        (OPTION, "--on"),
        _plain(",".join([record.profile, *(p.profile for p in record.fallbacks)])),
    )
    for option in (*OPTIONS, *PROFILE_ONLY):
        given = getattr(record.spec, option.field)
        if option.name not in ("env", "webhook") and (text := _option_text(option.metavar, given)):
            name = f"--{option.name}" if option in OPTIONS else f"`{option.name}` in the profile"
            yield (OPTION, name), _Fact(repr(given), text)
    for name, version in recipe.packages.items():
        yield (PACKAGE, name), _plain(version)
    if recipe.commit:
        yield (
            (COMMIT, "the git commit"),
            _Fact(recipe.commit, recipe.commit[:10] + recipe.commit[40:]),
        )


def _option_text(metavar: str, value: Any) -> str:
    """An option's value as it would be typed, or nothing if it is not set."""
    if value is None or value is False:
        return ""
    if isinstance(value, Gpus):
        return f"{value.type}:{value.count}" if value.type else str(value.count)
    if isinstance(value, Every):
        return str(value.steps or (format_duration(value.seconds) if value.seconds else ""))
    if isinstance(value, list):
        return " ".join(value)
    formats: dict[str, Any] = {"SIZE": format_size, "TIME": format_duration}
    return str(formats.get(metavar, str)(value))
