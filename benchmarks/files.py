"""What the working folder and the file tracer cost a job."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from statistics import median

from bench import events, report, workspace
from rigs import terminal
from rigs.jobs import queue

FILES = 100_000
CALLS = {
    "Reading a small linked file": ("open(f'data/{n // 1000}/{n}').read()", 20_000),
    "Appending a line outside the folder": ("log.write(b'line')", 20_000),
    "`import torch`": ("import torch", 1),
}
TIMED = """
import time
log = open({log!r}, "ab", buffering=0)
began = time.perf_counter()
list(map(lambda n: exec(code), range({count})))
print((time.perf_counter() - began) / {count})
"""


def stall() -> float:
    job = terminal.succeeds(queue("import time\nfor n in range(20): time.sleep(0.05)", every=1))
    return median(event["stall"] for event in events(job, "checkpoint"))


def untouched_files() -> None:
    without = stall()
    for number in range(FILES):
        path = Path(f"data/{number // 1000}/{number}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("content")
    beside = stall()
    what = f"Stall for a checkpoint beside {FILES:,} files"
    ours = f"{beside * 1e3:.1f} ms, {beside / without:.2f} times"
    report(what, ours, f"no files: {without * 1e3:.1f} ms", "1.5 times", beside < 1.5 * without)


def calls() -> None:
    for what, (statement, count) in CALLS.items():
        code = f"code = compile({statement!r}, 'call', 'exec')"
        code += TIMED.format(log=str(Path("../log").resolve()), count=count)
        outputs = [
            (
                subprocess.check_output([sys.executable, "-c", code]),
                terminal.succeeds(queue(code)).logs(),
            )
            for _ in range(3)
        ]
        plain, ours = (median(float(pair[n].split()[-1]) for pair in outputs) for n in (0, 1))
        is_met = ours - plain < 200e-6 or ours < 1.2 * plain
        figure = f"{ours * 1e6:,.0f} µs, {ours / plain:.2f} times"
        report(what, figure, f"a plain run: {plain * 1e6:,.0f} µs", "200 µs or 20 % more", is_met)


if __name__ == "__main__":
    with workspace():
        untouched_files()
        calls()
