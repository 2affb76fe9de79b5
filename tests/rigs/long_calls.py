"""Evicts jobs inside long calls, which have no steps to choose the instant by."""

import os
import subprocess
import sys

from rigs.bundles import result_in
from rigs.waiting import until

HEAD = """import functools, random, time
import slow_library as lib
from slow_library import slow, work
random.seed(0)
"""


def work_in(output):
    return output.count("WORK\n")


def assert_no_work_is_repeated(cells, code, python=sys.executable, fate="2n 2n"):
    job = cells.assert_exact(HEAD + code, fate=fate, python=python, every="0.4s")
    assert len(job.resumed_at) > 1
    assert work_in(job.output) == work_in(cells.plain_output), job.output
    return job


def killed_part_way(cells, code, after):
    """Kill the job once it has a checkpoint from after so many calls of `slow`, and finish it.

    Checks that it is exact, and that those calls are not all made again.
    """
    job = cells.bundle(HEAD + code, every="0.4s")
    log = job.run.parent / "first.log"
    with open(log, "w") as output, subprocess.Popen(job.command, stdout=output) as monitor:
        try:
            until(lambda: work_in(log.read_text()) >= after, timeout=120)
            # The next one may have been begun before.
            earlier = len(job.events("checkpoint"))
            until(lambda: len(job.events("checkpoint")) > earlier + 1, timeout=120)
            os.kill(job.events("process")[0]["pid"], 9)
            monitor.wait(60)
        finally:
            monitor.kill()
    assert result_in(job.finish()) == cells.plainly(HEAD + code)
    assert job.resumed_at and not job.warnings and not job.doubts
    return job, work_in(cells.plain_output) - work_in(job.output)
