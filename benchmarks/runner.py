"""What tracking and checkpoints cost a job."""

from __future__ import annotations

import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from statistics import median

from bench import events, report, workspace
from rigs import terminal
from rigs.jobs import Gated, queue

from jupyter_preempt import Job

STEPS = """
import time
clock = time.perf_counter
began = clock()
for epoch in range(10):
    for step in range(1000):
        end = clock() + 0.001
        while_busy(end)
print("SECONDS", clock() - began)
"""
# An installed library, so that its own loop is not tracked.
BUSY = "import time\ndef while_busy(end):\n    while time.perf_counter() < end:\n        pass"
SAVE = """
import os, resource, time, torch
state = [torch.rand(1 << 22) for _ in range(64)]
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
for _ in range(5):
    began = time.perf_counter()
    with open("state.pt", "wb") as file:
        torch.save(state, file); file.flush(); os.fsync(file.fileno())
    print(time.perf_counter() - began)
"""


def plainly(code: str) -> str:
    return subprocess.check_output([sys.executable, "-c", code], text=True)


def tracking() -> None:
    packages = Path("../site-packages").resolve()
    packages.mkdir()
    (packages / "busy.py").write_text(BUSY)
    sys.path.append(str(packages))
    os.environ["PYTHONPATH"] = str(packages)
    code = f"from busy import while_busy{STEPS}"
    outputs = [(plainly(code), terminal.succeeds(queue(code)).logs()) for _ in range(3)]
    plain, ours = (median(float(pair[n].split()[-1]) for pair in outputs) for n in (0, 1))
    cost = ours / plain - 1
    what = "10,000 steps of 1 ms, checkpoints included"
    report(what, f"{ours:.3f} s, {cost:+.2%}", f"{plain:.3f} s", "1 %", cost < 0.01)


VERIFIED = """
import time, torch
from jupyter_preempt.runner.verification.verifier import Verifier
import spent
spent.watch(Verifier, "sample", "digests")
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))
opt, losses, began = torch.optim.Adam(model.parameters()), [], time.perf_counter()
for step in range(20_000):
    x = torch.randn(32, 64)
    opt.zero_grad(); loss = model(x).pow(2).mean(); loss.backward(); opt.step()
    losses.append(loss.item())
print(spent.seconds, time.perf_counter() - began)
"""
SPENT = """
import time
seconds = 0.0
def watch(kind, *names):
    for name in names:
        setattr(kind, name, timed(getattr(kind, name)))
def timed(method):
    def call(*args):
        global seconds
        began = time.perf_counter()
        try:
            return method(*args)
        finally:
            seconds += time.perf_counter() - began
    return call
"""


def verifying() -> None:
    Path("../site-packages/spent.py").write_text(SPENT)
    spent, whole = map(float, terminal.succeeds(queue(VERIFIED), timeout=600).logs().split()[-2:])
    figures = f"{spent:.3f} s, {spent / whole:.2%}", f"{whole:.1f} s in all"
    report("samples and digests, 20,000 steps of torch", *figures, "0.5 %", spent / whole < 0.005)


def train(constant_mb: int, changing_mb: int) -> Job:
    code = f"""
import time, torch
data = torch.rand({constant_mb} << 18)
state = [torch.rand(1 << 22) for _ in range({changing_mb // 16})]
for step in range(7):
    torch._foreach_add_(state, 1.0)
    time.sleep(8)  # So that the write before has ended.
"""
    return terminal.succeeds(queue(code, every=1), timeout=600)


def stall() -> None:
    memory, *seconds = map(float, plainly(SAVE).split())
    job = train(0, 1024)
    stalls = [event["stall"] for event in events(job, "checkpoint")[:-1]]
    ours, peer = median(stalls[1:]), median(seconds)
    figures = f"{ours:.3f} s, 1/{peer / ours:.0f} ({stalls[0]:.2f} s for the first)"
    report("stall, 1 GB", figures, f"torch.save and fsync {peer:.2f} s", "1/10", ours <= peer / 10)
    extra = (events(job, "progress")[-1]["peak_memory"] - memory) / 2**30
    figures = f"{extra:.2f} copies", f"{memory / 2**30:.2f} GB with no checkpoint"
    report("extra memory, 1 GB", figures[0], figures[1], "one copy", round(extra, 1) <= 1)


def constant_data() -> None:
    saved, alone = (events(train(size, 16), "checkpoint")[1:-1] for size in (1024, 0))
    figures = [
        f"{max(e['copied'] for e in each) / 2**20:.0f} MB copied, "
        f"{median(e['seconds'] for e in each):.3f} s a checkpoint"
        for each in (saved, alone)
    ]
    met = max(event["copied"] for event in saved) < 17 << 20
    report(
        "16 MB of state beside 1 GB of data", figures[0], f"no data: {figures[1]}", "no copy", met
    )


def steps_lost(root: Path) -> None:
    gated = Gated(root / "gate")
    job = gated.queue(every=20)
    for attempt in range(1, 11):
        terminal.reaches(job, attempt * 47, attempt)
        terminal.preempt("evict", job.id, "--notice", 30 * (attempt % 2))
    attempts = gated.assert_exact(job)
    lost = [a["last_step"] - b["first_step"] for a, b in pairwise(attempts)]
    figures = f"{max(lost[::2])} with notice, at most {max(lost[1::2])} without"
    met = not any(lost[::2]) and max(lost) <= 20
    report("steps lost", figures, "an interval of 20", "0 and one interval", met)


if __name__ == "__main__":
    with workspace() as root:
        tracking()
        verifying()
        stall()
        constant_data()
        steps_lost(root)
