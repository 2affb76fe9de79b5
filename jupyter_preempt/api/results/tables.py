"""Metrics and usage as CSV."""

from __future__ import annotations

import csv
import io
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...model.records import JobRecord
from ...store.jobs import Store
from ...store.reports import Reports
from ..status import status_text

Row = dict[str, Any]
_FORMULA = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def metric_rows(reports: Reports) -> list[Row]:
    """What the job has logged, and beside it what was sampled of its loop's other numbers."""
    rows = reports.metrics()
    logged = {name for row in rows for name in row} - {"step"}
    at = {row["step"]: row for row in rows if type(row["step"]) is int}
    for event in reports.samples("scalars"):
        if values := {name: v for name, v in event["values"].items() if name not in logged}:
            if event["step"] not in at:
                rows.append(at.setdefault(event["step"], {"step": event["step"]}))
            at[event["step"]].update(values)
    return sorted(rows, key=lambda row: row["step"]) if len(at) == len(rows) else rows


def _usage_rows(reports: Reports) -> Iterator[Row]:
    for event in reports.samples("usage"):
        moment = time.gmtime(event["time"])
        when = {"time": time.strftime("%Y-%m-%dT%H:%M:%SZ", moment), "attempt": event["attempt"]}
        yield {**when, **{name.replace(" ", "_"): v for name, v in event["values"].items()}}


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins as a formula does."""
    if value is None or type(value) in (int, float, bool):
        return value
    text = status_text.plain_text(str(value))
    is_formula = text.lstrip().startswith(_FORMULA) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text


def as_csv(rows: Iterable[Row]) -> str:
    rows, text = list(rows), io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    # All text is quoted, since some locales split a line at its semicolons.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([list(map(_cell, columns))] * bool(columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def export(store: Store, jobs: Sequence[JobRecord], usage: bool) -> str:
    """A member's rows begin with its name and its swept values."""
    rows: list[Row] = []
    for job in jobs:
        reports = Reports(store.folder(job.id))
        own = {"job": job.name, **job.sweep.parsed} if job.sweep else {}
        rows += ({**own, **row} for row in (_usage_rows if usage else metric_rows)(reports))
    return as_csv(rows)
