import json
import math

from rigs import terminal
from rigs.jobs import folder_of, queue, reports_of
from rigs.waiting import until

from jupyter_preempt.views.charts import Charts, Series

CELL = """
import time, numpy as np, jupyter_preempt as preempt
from fate import tick
def train():
    history = []
    for epoch in range(4):
        start = time.time()
        for batch in range(10):
            n = epoch * 10 + batch + 1
            loss, vector = np.float32(n), np.ones(3)
            preempt.log(twice=2 * n, text="a", wild=float("nan"))
            time.sleep(0.03); tick()
        history.append(epoch / 2)
train()
"""


def by_name(found):
    return {series["name"]: list(zip(series["x"], series["y"], strict=True)) for series in found}


def test_a_loops_own_numbers_are_charted_and_none_twice_after_a_resume():
    job = queue(CELL, every=8, env="FATE=15 12")
    live, seen = Charts(folder_of(job).layout, reports_of(job)), []
    until(lambda: seen.append(live.news()) or job.state == "succeeded", what=job.logs)
    charts = Charts(folder_of(job).layout, reports_of(job)).news()
    assert (live.news() or next(filter(None, reversed(seen)))) == charts
    metrics = by_name(charts["metrics"])
    assert set(metrics) == {"twice", "wild", "loss", "history"}
    assert metrics["twice"] == [(n - 1, 2 * n) for n in range(1, 41)]
    steps = [step for step, loss in metrics["loss"] if step == loss - 1]  # As for `twice`.
    assert steps == sorted(set(steps)) and len(steps) == len(metrics["loss"]) > 10
    assert metrics["history"] == [(10, 0), (20, 0.5), (30, 1), (40, 1.5)]
    assert len(charts["timeline"]) == 3 and charts["timeline"][0]["checkpoints"]
    assert set(job.metrics()[0]) == {"step", "twice", "text", "wild"}
    json.dumps(charts, allow_nan=False)


def test_usage_counts_the_jobs_subprocesses(tmp_path):
    hog = (
        f"import os; held = b'x' * 2**28\nwhile not os.path.exists({str(tmp_path / 'end')!r}): pass"
    )
    job = queue(f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {hog!r}])")

    def busy():
        usage = by_name(Charts(folder_of(job).layout, reports_of(job)).news()["usage"])
        return usage and usage["memory"][-1][1] > 2**28 and 0.1 < usage["cpu"][-1][1] < 1.5

    until(busy)
    (tmp_path / "end").touch()
    terminal.succeeds(job)


def test_a_long_series_keeps_its_ends_and_its_spikes():
    series = Series()
    for n in range(100_000):
        series.add(n, n, {777: 50.0, 4242: -9.0, 50_000: math.nan}.get(n, n / 1e5))
    drawn = series.drawn("loss")
    assert len(drawn["x"]) < 510 and {0, 777, 4242, 99_999} <= set(drawn["x"])
