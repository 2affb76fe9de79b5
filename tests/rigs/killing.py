"""Kills a job from outside, at steps that its code knows nothing of."""

import os
import random
import signal
import struct
import time

from rigs.jobs import folder_of, record_of

from jupyter_preempt.formats.event_log import events_of_kind
from jupyter_preempt.formats.events import ProcessStarted


def _step_and_process(layout):
    number = max(layout.attempt_numbers(), default=0)
    pids = [event.pid for event in events_of_kind(layout.events(number), ProcessStarted)]
    step_counter = layout.step_counter(number).read_bytes() if pids else b""
    return (struct.unpack("q", step_counter)[0], pids[0]) if len(step_counter) == 8 else (-1, None)


def kill_thrice(job, steps, seed, victim=lambda pid: pid):
    """At random steps among the first two thirds: with no notice, with notice, and with none."""
    targets = sorted(random.Random(seed).sample(range(4, 2 * steps // 3), 3))
    killed = None
    for target, how in zip(targets, (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL), strict=True):
        deadline, looked = time.monotonic() + 200, 0
        while True:
            step, pid = _step_and_process(folder_of(job).layout)
            if step >= target and pid != killed:
                break
            if time.monotonic() - looked > 1:
                looked = time.monotonic()
                assert record_of(job).active and looked < deadline, job.logs()[-4000:]
            time.sleep(0.002 if step >= 0 else 0.02)
        os.kill(victim(pid), how)
        killed = pid
