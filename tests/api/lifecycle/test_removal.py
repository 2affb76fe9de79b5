import re
import time

from rigs import terminal
from rigs.jobs import queue

import jupyter_preempt as preempt
from jupyter_preempt.api.lifecycle import removal
from jupyter_preempt.store.jobs import Store


def test_by_age_and_state_with_the_space_that_it_frees(gated, monkeypatch):
    active, failed = gated.queue(name="active"), queue("1 / 0", name="failed")
    terminal.succeeds(queue("import os\nbig = os.urandom(5 << 20)", name="big"))
    failed.wait(60)
    assert "No job fits" in terminal.preempt("rm", "--older-than", "1h")
    assert "Cannot read `soon`" in terminal.preempt("rm", "--older-than", "soon", status=1)
    terminal.preempt("rm", status=2)
    with monkeypatch.context() as later:
        later.setattr(time, "time", lambda now=time.time(): now + 7200)  # noqa: B008
        chosen = removal.Removal([], 3600, (), force=False).choose(Store(), print)
    assert {job.name for job in chosen} == {"failed", "big"}
    would = terminal.preempt("rm", "--state", "succeeded", "--dry-run")
    assert len(preempt.jobs()) == 3
    size = re.search(r"would free (\d+\.\d) MB", would)[1]
    runner = Store().folder(preempt.job("big").id).bundle.runtime.stat().st_size
    assert abs(float(size) * (1 << 20) - (5 << 20) - runner) < 300_000
    assert f"Freed {size} MB" in terminal.preempt("rm", "--state", "succeeded")
    assert set(preempt.jobs()) == {active, failed}
