import os
import random
import signal

import pytest
from rigs import digits, terminal
from rigs.jobs import folder_of

import jupyter_preempt as preempt
from jupyter_preempt.formats.event_log import events_of_kind
from jupyter_preempt.formats.events import Start


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("slurm", marks=pytest.mark.confined),
        pytest.param("local", marks=pytest.mark.soak),
    ],
    indirect=True,
)
def test_a_notebook_cell_survives_five_kills_with_no_kernel(backend, new_kernel):
    kernel = new_kernel()
    kernel.run(*digits.CELLS)
    kernel.run(digits.TRAINING)
    uninterrupted = kernel.value(f"({digits.BITS})")
    kernel.run(*digits.CELLS)
    kernel.submit(digits.TRAINING, "--name digits")
    kernel.shut_down()

    job = preempt.job("digits")
    moments = sorted(random.Random(backend).sample(range(digits.STEPS * 3 // 4), 5))
    for attempt, step in enumerate(moments, 1):
        terminal.reaches(job, step, attempt)
        start = events_of_kind(folder_of(job).layout.events(attempt), Start)[0]
        os.killpg(os.getpgid(start.pid), signal.SIGKILL)
    terminal.succeeds(job)

    status = terminal.show("digits")
    assert status["backend"] == backend
    assert [attempt["reason"] for attempt in status["attempts"]] == ["evicted"] * 5 + ["succeeded"]
    assert status["attempts"][-1]["first_step"] > digits.STEPS // 10
    assert status["warnings"] == []
    tomorrow = new_kernel()
    tomorrow.run("%preempt pull digits model losses")
    assert tomorrow.value(f"({digits.BITS})") == uninterrupted
    assert tomorrow.value("tuple(model(__import__('torch').zeros(1, 64)).shape)") == (1, 10)
