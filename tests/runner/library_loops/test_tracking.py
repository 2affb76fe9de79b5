"""Checkpoints inside a library's loop, shown with a small library that registers an adapter."""

import pytest
from rigs.bundles import result_in

import jupyter_preempt as preempt

pytestmark = pytest.mark.usefixtures("tinylib")
START = "import random, tinylib\nrandom.seed(0)\nmodel = tinylib.Model()\n"


CELLS = {
    "two in a row": "a = model.fit(3)\nresult = a, tinylib.Model().fit(3)",
    "in a comprehension": "result = [tinylib.Model().fit(3) for fold in range(2)]",
    "in a call that is out of reach": "result = (lambda: model.fit(4))()",
    "what a callback changes": """
import collections, dataclasses
@dataclasses.dataclass(slots=True)
class Count:
    n: int = 0
class Watch:
    made = 0
    def __init__(self): self.gone, self.recent, self.order = 1, collections.deque(maxlen=2), collections.OrderedDict(a=1, b=2)
def make():
    total = 0
    def callback(n):
        global last
        nonlocal total
        total += n; last = total; Watch.made += 1; count.n += 1
        seen.append((next(numbers), own.random())); kinds.add(n)
        watch.recent.append(n); watch.order.move_to_end("ab"[n % 2]); vars(watch).pop("gone", None)
        watch.alias = seen
        print(n, file=log)
    return callback
seen, kinds, count, watch, own = [], set(), Count(), Watch(), random.Random(1)
numbers = (n * n for n in range(99))
with open("log", "w") as log:
    model.fit(5, make())
result = last, Watch.made, count, sorted(kinds), vars(watch), watch.alias is seen, open("log").read()
""",
}


@pytest.mark.parametrize("name", CELLS)
def test_it_resumes_after_every_step(cells, name):
    job = cells.assert_exact(START + CELLS[name])
    assert not job.notes or "out of reach" in name
    assert job.resumed_at == sorted(job.resumed_at) and job.resumed_at[-1] >= 3


def test_the_second_training_of_one_call_keeps_its_place(cells):
    job = cells.assert_exact(START + "result = tinylib.twice(model)", fate="5n")
    assert job.resumed_at == [5]


def test_what_cannot_be_saved_is_named(cells):
    job = cells.bundle(
        START
        + "import os\ndef callback(n):\n    model.walk = os.walk('.'); next(model.walk)\n"
        + "result = model.fit(3, callback)"
    )
    job.finish()
    assert "`Model.walk`" in job.warnings[0]


def test_progress_and_metrics_are_reported_once_and_from_mends_what_follows(kernel):
    kernel.run(START)
    kernel.submit("score = model.fit(8)\nresult = 1 / 0", "--name a --every 2 --env FATE=4")
    first = preempt.job("a")
    assert first.wait(60) == "failed"
    assert [row["n"] for row in first.metrics()] == list(range(8))
    assert first.status()["progress"]["step"] == 8
    assert "already been given" in kernel.refuses("%%preempt_submit --from a\nscore = model.fit(9)")
    job = kernel.finish("score = model.fit(8)\nresult = score", "--from a")
    assert "Resuming from step 8" in job.logs()
    assert float(result_in(job.logs())) == kernel.value("model.fit(8)")


def test_from_goes_on_inside_a_library(kernel):
    kernel.run(START)
    kernel.submit("model.fit(8)\n1 / 0", "--name a --every 1 --env FATE=4n --max-restarts 0")
    assert preempt.job("a").wait(60) == "stopped"
    job = kernel.finish("model.fit(8)\nresult = model.weights", "--from a", fate="2n")
    assert "Resuming from step 4" in job.logs() and "Resuming from step 6" in job.logs()
    assert result_in(job.logs()) == str([kernel.value("model.fit(8)")])
