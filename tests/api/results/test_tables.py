import contextlib
import csv
import io
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rigs import terminal
from rigs.jobs import queue

from jupyter_preempt.api.results.metric_table import metric_rows
from jupyter_preempt.api.results.tables import as_csv
from jupyter_preempt.formats.event_log import EventLog
from jupyter_preempt.formats.events import Metrics, Running, ScalarSample
from jupyter_preempt.store.jobs import JobFolder
from jupyter_preempt.store.reports import Reports


def rows_of(text, **dialect):
    return list(csv.reader(io.StringIO(text, newline=""), **dialect))


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("=+-@\t\r\n \x1b\x00\"',;a1\uff1d", max_size=6))
def test_no_text_can_become_a_formula(text):
    found = rows_of("".join(as_csv([{text: text, "last": -1.5}])))
    assert [row[-1] for row in found] == ["last", "-1.5"] and len(found[0]) == len(found[1]) == 2
    assert not any(row[0].lstrip().startswith(("=", "+", "-", "@", "\uff1d")) for row in found)


def table_of(tmp_path, *attempts):
    """Each attempt is the step and the count of calls that it resumes at, and then its events."""
    folder = JobFolder(tmp_path)
    for number, ((step, logged), *events) in enumerate(attempts, 1):
        folder.layout.attempt(number).mkdir(parents=True)
        for path, written in (
            (folder.layout.events(number), [Running(step, logged)]),
            (folder.layout.metrics(number), events),
        ):
            with contextlib.closing(EventLog(path)) as log:
                for event in written:
                    log.emit(event)
    return metric_rows(Reports(folder))


def test_a_resume_takes_back_later_rows_and_samples_join_their_steps(tmp_path):
    first = [Metrics(n, 2 * n, {"loss": n}) for n in range(3)]
    first += [ScalarSample(step, {"loss": -1, "lr": step}) for step in (1, 2, 3)]
    second = [Metrics(0, 0, {"loss": 10}), Metrics(2, 5, {"loss": 12})]
    assert list(table_of(tmp_path, [(0, 0), *first], [(2, 2), *second])) == [
        {"step": 0, "loss": 10},
        {"step": 1, "lr": 1},
        {"step": 2, "loss": 1, "lr": 2},
        {"step": 5, "loss": 12},
    ]


@pytest.mark.parametrize(
    "logged, shown", [([3, 1], [1, 2, 3]), ([3, 3], [3, 3, 2]), ([3, "last"], [3, "last", 2])]
)
def test_rows_are_sorted_by_step_only_if_each_has_its_own(tmp_path, logged, shown):
    events = [Metrics(n, 0, {"step": step}) for n, step in enumerate(logged)]
    rows = table_of(tmp_path, [(0, 0), *events, ScalarSample(2, {"lr": 1})])
    assert [row["step"] for row in rows] == shown


def test_an_export_holds_few_of_its_rows_at_a_time(tmp_path):
    count = 60_000
    rows = table_of(tmp_path, [(0, 0), *(Metrics(n, n, {"loss": n / 7}) for n in range(count))])
    before, lines, most = sys.getallocatedblocks(), 0, 0

    def watched():
        nonlocal most
        for row in rows:
            if row["step"] % 1000 == 0:
                most = max(most, sys.getallocatedblocks() - before)
            yield row

    for block in as_csv(watched()):
        lines += block.count("\n")
        most = max(most, sys.getallocatedblocks() - before)
    assert lines == count + 1 and most < count


def test_metrics_come_once_each_and_usage_with_its_attempt():
    job = queue(
        "import time, jupyter_preempt as preempt\nfrom fate import tick\nfor i in range(6):\n"
        "    tick(); preempt.log(**{'=A1': -i, 'note': '@SUM(A1)'})\n"
        "big = b'x' * (300 << 20); time.sleep(2); del big",
        every=2,
        env=["FATE=4"],
    )
    header, *rows = rows_of(terminal.preempt("metrics", terminal.succeeds(job).id))
    assert header == ["step", "'=A1", "note"]
    assert [row[1:] for row in rows] == [[str(-i), "'@SUM(A1)"] for i in range(6)]
    usage = list(csv.DictReader(io.StringIO(terminal.preempt("metrics", job.id, "--usage"))))
    assert list(usage[-1])[:4] == ["time", "attempt", "cpu", "memory"]
    assert usage[-1]["attempt"] == "2"
    assert "--mem 512M --cpus 1 --time 5m" in terminal.preempt("show", job.id)
