"""One workload and one schedule of evictions, for jupyter-preempt and its peers, side by side.

sudo python tests/rigs/confine.py python benchmarks/race.py [MINUTES [MINUTES_BETWEEN_EVICTIONS]]

On Slurm, evictions are by turns a kill and a preemption with 10 s of grace. A pod is destroyed.
SkyPilot has a Slurm cluster of its own, and needs `scripts/test-tools --soak`.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from bench import report, workspace
from rigs import laptop
from rigs.cloud import Cloud
from rigs.jobs import configure, queue, record_of
from rigs.skypilot import SkyPilot
from rigs.slurm import Cluster

from jupyter_preempt import Job

PEERS = Path(__file__).resolve().with_name("peers")
# Each with the files that its user writes in place of plain.py.
RACES = {
    "slurm": {
        "sbatch": ["by_hand.py", "job.sbatch"],
        "submitit": ["by_hand.py", "with_submitit.py"],
        "skypilot": ["by_hand.py", "managed_job.yaml"],
    },
    "pod": {"scp": ["by_hand.py", "scp_loop.sh"]},
}
COMMANDS = {
    "plain": [sys.executable, "plain.py"],
    "sbatch": ["sbatch", "job.sbatch"],
    "submitit": [sys.executable, "with_submitit.py"],
    "scp": ["bash", "scp_loop.sh"],
}
# Seconds after the evictions on Slurm, so that not all contestants start again at once.
LATER = {"pod": 30, "scp": 30, "skypilot": 70}
SECONDS_A_STEP = 0.5
GOALS = {"slurm": 0.985, "pod": 0.98}


@dataclass
class Course:
    events: list[tuple[float, str, int]] = field(default_factory=list)
    last: str = ""
    held: float = 0.0

    def stalls(self, evictions: list[float]) -> list[float]:
        return [
            b[0] - a[0]
            for a, b in itertools.pairwise(self.events)
            if a[1] == "ends" and not any(a[0] - 12 < at < b[0] for at in evictions)
        ]

    @property
    def steps_lost(self) -> int:
        ended = [step for _, kind, step in self.events if kind == "ends"]
        return len(ended) - len(set(ended))

    def least_waste(self, evictions: list[float]) -> float:
        """Stalls and lost steps at the best interval. It trades them, and keeps their product."""
        return 2 * math.sqrt(sum(self.stalls(evictions)) * self.steps_lost * SECONDS_A_STEP)

    def figures(self, evictions: list[float]) -> str:
        stalls = self.stalls(evictions)
        # The gap in which it was away is the longest one near each eviction.
        gaps = [(b[0] - a[0], b[0]) for a, b in itertools.pairwise(self.events)]
        back = [max(gap for gap in gaps if at < gap[1] < at + 200)[1] - at for at in evictions]
        return (
            f"{self.steps_lost} steps lost; stalls of {sum(stalls):.1f} s, at most "
            f"{max(stalls):.2f} s; back in {' and '.join(f'{s:.1f}' for s in back)} s"
        )


def listen(line: socket.socket, courses: dict[str, Course]) -> None:
    while True:
        name, moment, kind, step, *value = line.recv(200).decode().split()
        courses[name].events.append((float(moment), kind, int(step)))
        courses[name].last = "".join(value) or courses[name].last


def lines_of(*names: str) -> int:
    lines = [line.strip() for name in names for line in (PEERS / name).read_text().splitlines()]
    return len([line for line in lines if line and not line.startswith(('"""', "# ", "#!"))])


class Runners:
    """The contestants. They start in turn, since they share the machine."""

    def __init__(
        self, cloud: Cloud, sky: SkyPilot, variables: dict[str, str], courses: dict[str, Course]
    ) -> None:
        self._cloud, self._sky, self._variables, self._courses = cloud, sky, variables, courses
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.jobs: list[Job] = []
        self.starting = threading.Thread(target=self._start, daemon=True)
        self.starting.start()

    def _start(self) -> None:
        Path("rent.py").write_text(
            "import os, urllib.request as u\n"
            f"url = '{self._cloud.url}/rent/scp-%d?boot=/dev/null' % os.getpid()\n"
            "said = u.urlopen(url).read()\n"
            "print(said.decode().split(':')[1])"
        )
        os.mkdir("home")
        for name in ("plain", *(n for ours, peers in RACES.items() for n in (ours, *peers))):
            own = {**self._variables, "RACE_NAME": name}
            listed = list(map("=".join, own.items()))
            if name in RACES:
                self.jobs.append(
                    queue(Path("plain.py").read_text(), name=name, on=name, env=listed)
                )
            elif name == "skypilot":
                shutil.copytree(PEERS, folder := Path("on-skypilot").resolve())
                given = ["--env", f"FOLDER={folder}", "--env", f"VARIABLES={' '.join(listed)}"]
                self._sky.run("jobs", "launch", "-yd", *given, folder / "managed_job.yaml")
            else:
                own.update(VARIABLES=" ".join(listed), RENT=f"{sys.executable} -S rent.py")
                self.processes[name] = subprocess.Popen(COMMANDS[name], env={**os.environ, **own})
            while len(self._courses[name].events) < 6:
                time.sleep(0.1)

    def is_running(self, name: str) -> bool:
        return name in self.processes and self.processes[name].poll() is None

    def is_over(self) -> bool:
        running = self.starting.is_alive() or any(map(self.is_running, list(self.processes)))
        return not (running or any(record_of(job).active for job in self.jobs))


def evict_on_slurm(cluster: Cluster, number: int) -> None:
    if number % 2 == 0:
        cluster.take_all_nodes(1)
        return
    for job in cluster.in_state("RUNNING"):
        steps = cluster.run("squeue", "--steps", "--noheader", "--format=%i", f"--jobs={job}")
        cluster.run("scancel", "--signal=KILL", *(s for s in steps.split() if s[-1].isdigit()))


def evict_on_skypilot(sky: SkyPilot, number: int) -> None:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("RACE_NAME") == "skypilot":
                process.kill() if number % 2 else process.terminate()
    if number % 2:
        sky.take_machines_away()


def race(cluster: Cluster, cloud: Cloud, sky: SkyPilot, minutes: float, between: float) -> None:
    line, courses = socket.socket(type=socket.SOCK_DGRAM), defaultdict(Course)
    line.bind(("127.0.0.1", 0))
    threading.Thread(target=listen, args=(line, courses), daemon=True).start()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)  # Into the page cache.
    given = {
        "STEPS": int(minutes * 60 / SECONDS_A_STEP),
        "PORT": line.getsockname()[1],
        "CALM": 60 * between,
    }
    runners = Runners(
        cloud, sky, {f"RACE_{name}": str(value) for name, value in given.items()}, courses
    )
    before, chance, count = time.time(), random.Random(0), int(minutes / between)
    moments = [before + 60 * between * (n + chance.uniform(0.3, 0.7)) for n in range(count)]
    evictions = defaultdict(lambda: moments)
    evictions.update({name: [at + later for at in moments] for name, later in LATER.items()})
    while (rows := cluster.queue("%j %T")) or not runners.is_over() or sky.machines():
        holders = {row.split()[0] for row in rows if row.split()[1] in ("RUNNING", "COMPLETING")}
        holders |= {"scp" if "scp" in pod.name else "pod" for pod in cloud.pods if pod.running}
        holders |= {"plain"} if runners.is_running("plain") else set()
        holders -= set() if runners.is_running("scp") else {"scp"}
        holders |= {"skypilot"} if sky.machines() else set()
        now = time.time()
        for name in holders:
            courses[name].held += now - before
        for number, moment in enumerate(moments, 1):
            if before <= moment < now:
                evict_on_slurm(cluster, number)
            if before <= moment + LATER["skypilot"] < now:
                evict_on_skypilot(sky, number)
            if before <= moment + LATER["pod"] < now:
                for pod in [pod for pod in cloud.pods if pod.running]:
                    pod.destroy()
        before = now
        time.sleep(0.25)
    judge(courses, evictions)


def judge(courses: dict[str, Course], evictions: dict[str, list[float]]) -> None:
    plain = courses["plain"]
    print(f"uninterrupted: {plain.held:.1f} s")
    for ours, peers in RACES.items():
        for name in (ours, *peers):
            course = courses[name]
            lines = lines_of(*peers[name]) - lines_of("plain.py") if name in peers else 1
            print(
                f"{name}: {lines} lines added; {course.figures(evictions[name])}; wasted "
                f"{course.held - plain.held:.1f} s; goodput {plain.held / course.held:.1%}; "
                f"{'the same' if course.last == plain.last else 'ANOTHER'} result"
            )
        wasted, best = (
            min(courses[n].held for n in names) - plain.held for names in ([ours], peers)
        )
        goodput = plain.held / courses[ours].held
        goal, least = GOALS[ours], courses[ours].least_waste(evictions[ours])
        limit = f"{plain.held / (plain.held + least):.1%} at best, with restarts that take no time"
        report(f"goodput on {ours}", f"{goodput:.1%}", limit, f"{goal:.1%}", goodput >= goal)
        report(f"wasted on {ours}", f"{wasted:.1f} s", f"{best:.1f} s", "half", wasted < best / 2)


if __name__ == "__main__":
    minutes, between = [*map(float, sys.argv[1:]), *(20, 10)[len(sys.argv) - 1 :]]
    with workspace() as root:
        (root / "slurm").mkdir()
        shutil.copytree(PEERS, ".", dirs_exist_ok=True)
        sys.path.insert(0, os.getcwd())  # As in a kernel.
        os.environ.update(laptop.environment(root), OMP_NUM_THREADS="1")
        (root / "sky").mkdir()
        with (
            SkyPilot(root / "sky") as sky,
            Cluster(root / "slurm") as cluster,
            contextlib.closing(Cloud(root)) as cloud,
        ):
            os.environ["SLURM_CONF"] = str(cluster.conf)
            configure(
                "[profiles.slurm]", 'partition = "scavenger"', "[profiles.pod]", *cloud.profile()
            )
            race(cluster, cloud, sky, minutes, between)
