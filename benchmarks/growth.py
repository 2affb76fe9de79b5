"""Time and memory at the usual size, and at ten times that. It needs 24 GB of memory and 45 GB of disk.

python benchmarks/growth.py [NAME...]
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator

import psutil
from bench import report, workspace
from rigs import terminal
from rigs.jobs import folder_of, queue
from rigs.kernel import Kernel

from jupyter_preempt import Job
from jupyter_preempt.api.submit import parents
from jupyter_preempt.api.sweep import store_of
from jupyter_preempt.capture import cell as capturing
from jupyter_preempt.formats.checkpoints import FINAL, Checkpoint
from jupyter_preempt.formats.event_log import EventLog
from jupyter_preempt.formats.events import Metrics
from jupyter_preempt.store.lookup import look_up

Figures = Iterator[tuple[str, float, float]]  # What, its seconds, and its peak of bytes.
_BY_HAND = """import csv, json, sys
for_csv = csv.writer(sys.stdout)
for event in map(json.loads, open(sys.argv[1])):
    for_csv.writerow([event.get("step"), *event["values"].values()])
"""


def command(*words: str) -> tuple[float, int]:
    began = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", "jupyter_preempt", *words], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    assert not status, words
    return time.perf_counter() - began, usage.ru_maxrss << 10


def used_by(job: Job) -> tuple[float, float]:
    usage = terminal.succeeds(job, timeout=3000).status()["usage"]
    return usage["seconds"], usage["memory"]


def records(scale: int) -> Figures:
    job = terminal.succeeds(queue("for n in range(50): pass"))
    record = json.loads((folder_of(job).path / "job.json").read_text())
    for number in range(1000 * scale):
        copy = store_of(job).folder(f"{number:08x}").path
        shutil.copytree(folder_of(job).path, copy, ignore=shutil.ignore_patterns("bundle", "work"))
        (copy / "job.json").write_text(
            json.dumps({**record, "id": copy.name, "name": f"run {number}"})
        )
    yield "the first list", *command("list")
    yield "list", *command("list")
    yield "show", *command("show", "run 7")
    yield "submit", *command("submit", "--", "true")


def ratio(what: str, ours: float, peer: float, peers_name: str) -> None:
    print(f"{what}: {ours:.3f} s, {ours / peer:.2f} times {peers_name} ({peer:.3f} s)")


def best_of(work: Callable[[], object], times: int = 3) -> float:
    return min(timeit.repeat(work, number=1, repeat=times))


def history() -> None:
    """Each cost beside a peer that does the work which it avoids, in the same run."""
    job = terminal.succeeds(queue("for n in range(50): pass"))
    store, folder = store_of(job), folder_of(job)
    # This comes first, because a child's peak of memory is at least its parent's.
    path = folder.layout.metrics(1)
    with contextlib.closing(EventLog(path)) as events:
        for n in range(1_000_000):
            events.emit(Metrics(n, n, {"loss": 1 / (n + 1)}))
    peer = subprocess.Popen([sys.executable, "-c", _BY_HAND, path], stdout=subprocess.DEVNULL)
    by_hand = best_of(peer.wait, 1)
    seconds, size = command("metrics", job.id)
    ratio(f"1,000,000 points, metrics in {size >> 20} MB", seconds, by_hand, "a json and csv loop")

    record = json.loads((folder.path / "job.json").read_text())
    for number in range(10_000):
        copy = store.folder(f"{number:08x}").path
        copy.mkdir()
        own = {"id": copy.name, "name": f"run {number}", "folder": "/elsewhere"}
        (copy / "job.json").write_text(json.dumps({**record, **own}))
    everything = best_of(store.all)
    for what, work, times in (
        ("the first look-up", lambda: look_up(store, "run 7"), 1),
        ("a look-up", lambda: look_up(store, "run 7"), 3),
        ("a submit's earlier jobs", lambda: parents.unpulled(store, capturing.Kernel(), None), 3),
    ):
        ratio(f"10,000 jobs, {what}", best_of(work, times), everything, "reading all records")

    entries = {f"out/{n}": {"kind": "file", "pieces": []} for n in range(100_000)}
    folder.checkpoints.commit(FINAL, Checkpoint(50, files=entries), lambda: None)
    parse = best_of(lambda: folder.checkpoints.manifest(FINAL))
    ratio("100,000 files, a refresh", best_of(job.status), parse, "parsing the manifest")


def state(scale: int) -> Figures:
    cell = (
        f"import os, numpy as np\nweights = np.arange({scale} << 27, dtype=float)\n"
        "for step in range(2):\n    weights[::512] += 1\n"
        "    if os.environ['JUPYTER_PREEMPT_ATTEMPT'] == '1': os.kill(os.getpid(), 15)\n"
    )
    yield "save, resume and finish", *used_by(queue(cell, every="1h", keep=1))


def log(scale: int) -> Figures:
    cell = f"for n in range({scale} << 10):\n    print(('x' * 127 + '\\n') * 8192)"
    yield "print", *used_by(job := queue(cell))
    yield "logs", *command("logs", job.id)
    yield "show", *command("show", job.id)


def cells(scale: int) -> Figures:
    kernel = Kernel(".", load=False)
    kernel.run("%load_ext jupyter_preempt", "import os, random\nx0, seen = 0, []")
    kernel.run(
        "workers = os.cpu_count()"
    )  # So that every statement is searched for what it affects.
    process = psutil.Process(kernel.value("os.getpid()"))
    began = time.perf_counter()
    kernel.run(
        *(f"x{n + 1} = x{n} + random.random(); seen.append(x{n})" for n in range(500 * scale))
    )
    yield "run them", time.perf_counter() - began, process.memory_info().rss
    began = time.perf_counter()
    kernel.submit(f"for n in range(3): seen.append(x{500 * scale})")
    yield "submit", time.perf_counter() - began, process.memory_info().rss
    kernel.shut_down()


def files(scale: int) -> Figures:
    cell = (
        "import os\nfor part in range(10):\n    os.makedirs(f'out/{part}')\n"
        f"    for n in range({1000 * scale}):\n"
        "        with open(f'out/{part}/{n}', 'w') as file: file.write(f'{part} {n}')"
    )
    yield "write and save", *used_by(job := queue(cell))
    yield "show", *command("show", job.id)
    yield "pull", *command("pull", job.id)


if __name__ == "__main__":
    # Only by name: it raises this process's peak of memory, which its children would report.
    if "history" in sys.argv:
        with workspace():
            history()
    for measure in (records, state, log, cells, files):
        if measure.__name__ not in sys.argv and sys.argv[1:]:
            continue
        runs = []
        for scale in (1, 10):
            with workspace():
                runs.append(list(measure(scale)))
        for (what, *small), (_, *large) in zip(*runs, strict=True):
            usual, grown = (
                f"{seconds:.1f} s and {size / 2**20:.0f} MB" for seconds, size in (small, large)
            )
            met = all(b <= 10 * a for a, b in zip(small, large, strict=True))
            report(f"{measure.__name__}, {what}", grown, usual, "ten times", met)
