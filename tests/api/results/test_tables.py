import csv
import io

from hypothesis import given, settings
from hypothesis import strategies as st
from rigs import terminal
from rigs.jobs import queue

from jupyter_preempt.api.results.tables import as_csv


def rows_of(text, **dialect):
    return list(csv.reader(io.StringIO(text, newline=""), **dialect))


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("=+-@\t\r\n \x1b\x00\"',;a1\uff1d", max_size=6))
def test_no_text_can_become_a_formula(text):
    found = rows_of(as_csv([{text: text, "last": -1.5}]))
    assert [row[-1] for row in found] == ["last", "-1.5"] and len(found[0]) == len(found[1]) == 2
    assert not any(row[0].lstrip().startswith(("=", "+", "-", "@", "\uff1d")) for row in found)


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
