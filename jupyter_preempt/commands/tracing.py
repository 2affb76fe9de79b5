"""`diff` and `recipe`."""

from __future__ import annotations

import itertools
import textwrap

import click

from ..api.job import job as find_job
from ..api.results import comparison, differences
from ..api.status.status_text import plain_text
from ..api.sweep import store_of
from ..model.recipe import Recipe
from ..model.status import Difference
from ..store.last_values import LastValues
from ..store.reports import Reports
from .completion import complete_job
from .options import Caller, job_argument, json_option, pass_caller
from .output import say, say_json, table

_MOST_JOBS = 8
_WIDEST = 60


def _where_they_part(texts: list[str | None]) -> list[str]:
    """Cut long texts so that their first difference shows."""
    columns = enumerate(itertools.zip_longest(*(text or "" for text in texts)))
    same = next((place for place, letters in columns if len(set(letters)) > 1), 0)
    start = same - _WIDEST // 3 if same > _WIDEST * 2 // 3 else 0
    return [("…" * bool(start) + text[start:])[:_WIDEST] if text else "-" for text in texts]


def _as_text(titles: list[str], found: list[Difference]) -> str:
    parts = [
        f"{difference['name'][0].upper()}{difference['name'][1:]}, from {titles[0]} to {title}:\n"
        + textwrap.indent(patch, "  ")
        for difference in found
        if difference["kind"] == differences.CODE
        for title, patch in zip(titles, difference["texts"], strict=True)
        if patch
    ]
    rows = [
        (d["kind"], d["name"].replace("`", ""), *_where_they_part(d["texts"]))
        for d in found
        if d["kind"] != differences.CODE
    ]
    parts += [table(("", "", *titles), rows)] if rows else []
    if all(difference["kind"] == "metric" for difference in found):
        parts.insert(0, "They have the same code, values, files, options and packages.")
    return "\n\n".join(parts)


@click.command()
@click.argument("jobs", nargs=-1, required=True, metavar="JOB JOB...", shell_complete=complete_job)
@json_option
@pass_caller
def diff(caller: Caller, jobs: tuple[str, ...], as_json: bool) -> None:
    """Compare jobs: their code, values, files, options, packages and metrics."""
    if not 2 <= len(jobs) <= _MOST_JOBS:
        raise click.UsageError(f"Name from 2 to {_MOST_JOBS} jobs.")
    found = list(map(find_job, jobs))
    store = store_of(found[0])
    rows = differences.between([differences.made(store, store.read(job.id)) for job in found])
    folders = [store.folder(job.id) for job in found]
    numbers = [comparison.numbers(LastValues(f.layout), Reports(f)) for f in folders]
    for name in dict.fromkeys(itertools.chain(*numbers)):
        texts = [_shown(each[name]) if name in each else None for each in numbers]
        rows.append({"kind": "metric", "name": name, "texts": texts})
    text = _as_text([f"{job.name} ({job.id})" for job in found], rows)
    if as_json:
        say_json(rows)
    elif caller.has_a_front_end:
        from ..widgets.view import show_comparison

        show_comparison(found, plain_text(text))
    else:
        say(text)


def _shown(number: float | None) -> str:
    return "not finite" if number is None else f"{number:.5g}"


def _recipe_text(recipe: Recipe) -> str:
    parts = [f"# Cell {given.cell}\n{given.text}" for given in recipe.inputs]
    parts.append(f"# The job\n{recipe.code.strip()}")
    facts = [f"# {name} = {value.text}" for name, value in recipe.values.items() if value.is_whole]
    facts += [f"# git commit {recipe.commit}"] if recipe.commit else []
    facts += textwrap.wrap(
        " ".join(f"{name}=={version}" for name, version in recipe.packages.items()),
        100,
        initial_indent="# ",
        subsequent_indent="# ",
        break_on_hyphens=False,
    )
    return "\n\n".join([*parts, "\n".join(facts)]).rstrip()


@click.command()
@job_argument
@json_option
def recipe(job: str, as_json: bool) -> None:
    """Print what a job was made from: the cells behind its inputs, the git commit, all packages."""
    found = find_job(job)
    made = differences.made(store_of(found), store_of(found).read(found.id))
    if as_json:
        say_json(made.recipe.model_dump(mode="json"))
    else:
        say(_recipe_text(made.recipe))
