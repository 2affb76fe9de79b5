import json

from jupyter_preempt.formats.event_log import EventLog, read_events, stream_events
from jupyter_preempt.formats.events import Heartbeat, Metrics, Saved, Warned
from jupyter_preempt.formats.secrets import Secrets


def events_in(path):
    return [logged.event for logged in stream_events(path)]


def test_events_are_read_as_they_were_written_across_blocks(tmp_path):
    written = [Metrics(n, n, {"loss": n / 3, "text": "a\u2028b"}) for n in range(3000)]
    written[1000:1000] = [Heartbeat(), Saved("0001-000001", 5, 99, stall=0.5)]
    log = EventLog(tmp_path / "log")
    for event in written:
        log.emit(event)
    read = events_in(tmp_path / "log")
    assert read == written and list(map(type, read)) == list(map(type, written))


def test_a_torn_line_is_skipped_and_one_that_is_being_written_waits(tmp_path):
    path = tmp_path / "log"
    EventLog(path, Secrets({"KEY": "hunter2"})).emit(Warned("it is hunter2"))
    whole = path.read_text()
    path.write_text(f"{whole}{whole[:30]}\n{whole}{whole[:30]}")
    read, offset = read_events(path)
    assert [logged.event for logged in read] == [Warned("it is <secret:KEY>")] * 2
    assert path.read_text()[offset:] == whole[:30]


def test_a_secret_is_hidden_at_any_depth(tmp_path):
    log = EventLog(tmp_path / "log", Secrets({"KEY": "hunter2"}))
    log.emit(Metrics(0, 0, {"config": [{"hunter2": ("a", "is hunter2")}]}))
    (event,) = events_in(tmp_path / "log")
    assert event.values == {"config": [{"<secret:KEY>": ["a", "is <secret:KEY>"]}]}


def test_a_field_of_the_wrong_type_counts_as_absent_and_its_neighbours_stay(tmp_path):
    steps = [1, "2", 10**30, None, 2.5, 3]
    records = [{"event": "checkpoint", "time": 1.0, "step": s, "bytes": s} for s in steps]
    records += [{"event": "of a later release", "time": 2.0}, {"event": "checkpoint"}, [1]]
    (tmp_path / "log").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    *saved, unknown = events_in(tmp_path / "log")
    assert [(e.step, e.bytes) for e in saved] == [(1, 1), *[(None, 0)] * 4, (3, 3)]
    assert unknown is None
