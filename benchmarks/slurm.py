"""What Slurm jobs cost, on the tests' own cluster.

sudo python tests/rigs/confine.py python benchmarks/slurm.py
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import psutil
import submitit
from bench import report, workspace
from rigs.jobs import queue, record_of
from rigs.kernel import Kernel
from rigs.slurm import Cluster
from rigs.waiting import until

from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.leases import Lease

FIRST_LINE = "import time; open({!r}, 'w').write(str(time.time()))"
STARTS = """
import os, time
for step in range(10_000):
    open({!r} + str(os.getpid()), "a").close()
    time.sleep(0.02)
"""


def first_line(cluster: Cluster, root: Path) -> None:
    kernel = Kernel(".", load=False)
    kernel.run("%load_ext jupyter_preempt")

    def timed(submit: Callable[[str], object], mark: Path) -> float:
        cluster.clear()
        time.sleep(hash(mark) % 100 / 100)  # The scheduler ticks once a second.
        began = time.time()
        submit(FIRST_LINE.format(str(mark)))
        seconds = float(until(lambda: mark.exists() and mark.read_text())) - began
        until(lambda: not cluster.queue())
        return seconds

    def bare(code: str) -> None:
        (root / "bare.py").write_text(code)
        cluster.run("sbatch", f"--wrap={sys.executable} {root}/bare.py")

    ours, peer = [], []
    for n in range(21):
        ours.append(timed(lambda code: kernel.submit(code, "--on slurm"), root / f"ours{n}"))
        peer.append(timed(bare, root / f"bare{n}"))
    kernel.shut_down()
    extra = median(ours[1:]) - median(peer)
    figures = f"{median(ours[1:]):.2f} s, {extra:+.2f} s ({ours[0]:.2f} s the first time)"
    report("submit to first line", figures, f"sbatch {median(peer):.2f} s", "+1 s", extra <= 1)


class Peer:
    def __call__(self, code: str) -> None:
        exec(code)

    def checkpoint(self, code: str) -> object:
        return submitit.helpers.DelayedSubmission(self, code)


def recovery(cluster: Cluster, root: Path) -> None:
    """A job of higher priority takes the job's node, and the other node is free."""

    def timed(submit: Callable[[str], object], name: str) -> float:
        cluster.clear()
        submit(STARTS.format(f"{root}/{name}-"))
        until(lambda: list(root.glob(f"{name}-*")))
        time.sleep(2)
        node = cluster.run("squeue", "--noheader", "--states=running", "--format=%N")
        began = time.time()
        cluster.run("sbatch", f"--nodelist={node}", "--exclusive", "--wrap=sleep 600")
        until(lambda: len(list(root.glob(f"{name}-*"))) == 2, timeout=300)
        return time.time() - began

    executor = submitit.SlurmExecutor(root / "submitit")
    executor.update_parameters(partition="scavenger", time=30)
    ours, peer = [], []
    for n in range(3):
        ours.append(timed(lambda code: queue(code, on="slurm", partition="scavenger"), f"a{n}"))
        peer.append(timed(lambda code: executor.submit(Peer(), code), f"b{n}"))
    cluster.clear()
    figures = f"{median(ours):.1f} s", f"submitit {median(peer):.1f} s"
    report("preemption to running again", *figures, "no slower", median(ours) <= median(peer))


def many(cluster: Cluster, root: Path) -> None:
    """Four run, and the rest wait. The supervisor's children are counted with it."""
    calls = root / "calls"
    (root / "bin").mkdir()
    for name in ("squeue", "scontrol", "sinfo", "sacct"):
        real = subprocess.check_output(["which", name], text=True).strip()
        line = f'[ "$SLURM_JOB_ID" ] || echo {name} >> {calls}; exec {real} "$@"'
        (root / "bin" / name).write_text(f"#!/bin/sh\n{line}\n")
        (root / "bin" / name).chmod(0o755)
    os.environ["PATH"] = f"{root}/bin:{os.environ['PATH']}"
    code = "import time\nwhile True: time.sleep(1)"
    jobs = [queue(code, name=f"job {n}", on="slurm") for n in range(200)]
    until(lambda: all(record_of(job).queue for job in jobs), timeout=300)
    supervisor = psutil.Process(Lease(Store()).holder())
    time.sleep(30)
    calls.write_text("")
    before = sum(supervisor.cpu_times()[:4])
    time.sleep(120)
    share = (sum(supervisor.cpu_times()[:4]) - before) / 120
    megabytes, made = supervisor.memory_info().rss / 2**20, calls.read_text().split()
    figures = (
        f"{megabytes:.0f} MB, {share:.1%} of a core, {len(made)} calls of {set(made)} in 2 minutes"
    )
    report("200 active jobs", figures, "none", "100 MB and 2 %", megabytes < 100 and share < 0.02)
    cluster.clear()


if __name__ == "__main__":
    with workspace() as root:
        (root / "slurm").mkdir()
        with Cluster(root / "slurm") as cluster:
            os.environ["SLURM_CONF"] = str(cluster.conf)
            for benchmark in (first_line, recovery, many):
                if benchmark.__name__ in sys.argv or not sys.argv[1:]:
                    benchmark(cluster, root)
