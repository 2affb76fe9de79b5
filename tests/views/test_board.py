import json

from rigs import terminal
from rigs.jobs import queue
from rigs.waiting import until

from jupyter_preempt.store.jobs import Store
from jupyter_preempt.views.board import Board


def test_the_listing_is_never_behind_the_records(gated):
    job, board = gated.queue(), Board(Store())
    terminal.reaches(job)
    job.cancel()
    until(lambda: board.row(job.id)["status"]["state"] == "cancelled")
    assert "cancelled" in terminal.preempt("panel")
    job.resume()
    gated.assert_exact(job)
    until(lambda: board.rows()[job.id]["status"] == job.status())
    for cache in (None, "[", '{"for": 1}'):
        if cache:
            (Store().root / "listing.json").write_text(cache)
        assert json.loads(terminal.preempt("list", "--json")) == [job.status()]


def test_time_left_comes_from_the_pace_so_far():
    job = queue("import time\nfor i in range(2000): time.sleep(0.05)")
    assert 80 < until(lambda: Board(Store()).row(job.id)["remaining"]) < 400
