"""Time and memory at the usual size, and at ten times that. It needs 24 GB of memory and 45 GB of disk.

python benchmarks/growth.py [NAME...]
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil
from bench import report, workspace
from rigs import terminal
from rigs.jobs import queue
from rigs.kernel import Kernel

from jupyter_preempt import Job

Figures = Iterator[tuple[str, float, float]]  # What, its seconds, and its peak of bytes.


def command(*words: str) -> tuple[float, float]:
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
    record = json.loads((job._folder.path / "job.json").read_text())
    for number in range(1000 * scale):
        copy = job._store.folder(f"{number:08x}").path
        shutil.copytree(job._folder.path, copy, ignore=shutil.ignore_patterns("bundle", "work"))
        (copy / "job.json").write_text(
            json.dumps({**record, "id": copy.name, "name": f"run {number}"})
        )
    yield "the first list", *command("list")
    yield "list", *command("list")
    yield "show", *command("show", "run 7")
    yield "submit", *command("submit", "--", "true")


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
