"""Exports metrics and resource usage as CSV. The rows wait in a temporary file, not in memory."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...model.records import JobRecord
from ...store.jobs import Store
from ...store.reports import Reports
from ..status import status_text
from .metric_table import Row, metric_rows
from .spool import Spool

_FORMULA = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_NOT_TEXT = {int, float, bool, type(None)}


def export(store: Store, jobs: Sequence[JobRecord], usage: bool) -> Iterator[str]:
    """The jobs' metrics, or else their usage, as blocks of one CSV file.

    The rows of a sweep's member begin with its name and its swept values.
    """
    return as_csv(itertools.chain.from_iterable(_rows_of(store, job, usage) for job in jobs))


def as_csv(rows: Iterable[Row]) -> Iterator[str]:
    """Write rows as blocks of CSV. All rows are read before this returns, to find the columns."""
    spool = Spool[Row]()
    spool.extend(rows)
    columns = list(dict.fromkeys(itertools.chain.from_iterable(spool)))
    return _blocks(columns, spool)


def _rows_of(store: Store, job: JobRecord, usage: bool) -> Iterator[Row]:
    reports = Reports(store.folder(job.id))
    rows = _usage_rows(reports) if usage else metric_rows(reports)
    if not job.sweep:
        return rows
    own = {"job": job.name, **job.sweep.parsed}
    return ({**own, **row} for row in rows)


def _usage_rows(reports: Reports) -> Iterator[Row]:
    for moment, attempt, values in reports.usage_samples():
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))
        named = {name.replace(" ", "_"): value for name, value in values.items()}
        yield {"time": when, "attempt": attempt, **named}


def _blocks(columns: list[str], spool: Spool[Row]) -> Iterator[str]:
    with contextlib.closing(spool):
        if columns:
            yield _lines([map(_cell, columns)])
        for batch in spool.batches():
            by_column = [_cells([row.get(name) for row in batch]) for name in columns]
            yield _lines(zip(*by_column, strict=True))


def _lines(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    # All text is quoted, since some locales split a line at its semicolons.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _cells(values: list[Any]) -> list[Any]:
    return values if _NOT_TEXT.issuperset(map(type, values)) else list(map(_cell, values))


def _cell(value: Any) -> Any:
    """Make a value safe to open: a spreadsheet would run text that begins as a formula does."""
    if type(value) in _NOT_TEXT:
        return value
    text = status_text.plain_text(str(value))
    is_formula = text.lstrip().startswith(_FORMULA) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text
