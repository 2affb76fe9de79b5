"""How fast checkpoints leave a pod, which here is a real sshd behind a proxy that adds delay.

sudo python tests/rigs/confine.py python benchmarks/pods.py [NAME...]
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import psutil
from bench import events, report, workspace
from rigs import laptop, terminal
from rigs.cloud import Cloud
from rigs.jobs import Gated, configure, queue
from rigs.ports import free_port
from rigs.proxy import Proxy
from rigs.waiting import until

from jupyter_preempt.formats.pieces import PIECE_BYTES, Pieces
from jupyter_preempt.model.records import Site
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.leases import Lease
from jupyter_preempt.supervisor.targets import client_of
from jupyter_preempt.sync.jobs import fetch_pieces
from jupyter_preempt.sync.transfer_client import TransferClient, Upload
from jupyter_preempt.transport import PodAccess


def _serve(target: int, port: int) -> None:
    Proxy(target, delay=0.025, port=port)
    time.sleep(1e6)


@contextlib.contextmanager
def delayed(target: int) -> Iterator[int]:
    """In a process of its own, so that it takes no turns with what is measured."""
    process = multiprocessing.Process(target=_serve, args=(target, port := free_port()))
    process.start()
    time.sleep(0.5)
    try:
        yield port
    finally:
        process.kill()


def timed(action: Callable[[], object], target: Path) -> float:
    """Until the bytes are on the disk, for each tool alike."""
    times = []
    for _ in range(3):
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        os.sync()
        began = time.perf_counter()
        action()
        os.sync()
        times.append(time.perf_counter() - began)
    return median(times)


def _race(cloud: Cloud, root: Path, what: str, sizes: list[int], goals: dict[str, float]) -> None:
    pod = cloud.new_pod("race")
    source = Pieces(pod.volume / "source")
    digests = [source.put(os.urandom(size)) for size in sizes]
    names = ["source"]
    if len(sizes) < 100:  # The peers get the one file that a trainer would have written.
        (pod.volume / "whole").write_bytes(source.read(digests))
        names = ["whole"]
    here, there = root / "arrived", pod.volume / "arrived"

    def both_ways(label: str, port: int) -> None:
        client = client_of(Store(), dict(os.environ))
        address = f"127.0.0.1:{port}"
        link = TransferClient(
            client.connect(address, pod=PodAccess(str(root / "pins"), False)),
            Site(host=address, root="/workspace"),
        )
        link.transport.run("true")
        # They get a connection that is open already, as ours is.
        ssh = ["-q", f"-oPort={port}", f"-oControlPath={root}/{port}", "-oStrictHostKeyChecking=no"]
        ssh += ["-oUserKnownHostsFile=/dev/null", "-i", f"{root}/laptop/.ssh/id_ed25519"]
        subprocess.run(["ssh", "-MNf", *ssh, "127.0.0.1"], check=True)
        uploads = [Upload(f"arrived/pieces/{digest}", source.folder / digest) for digest in digests]
        ways = {
            "down": (
                lambda: fetch_pieces(link, "/workspace/source", digests, Pieces(here)),
                here,
                [f"127.0.0.1:/workspace/{names[0]}", here],
            ),
            "up": (
                lambda: link.upload(uploads),
                there,
                [pod.volume / names[0], "127.0.0.1:/workspace/arrived"],
            ),
        }
        tools = {
            "rsync": ["rsync", "-a", "-e", " ".join(["ssh", *ssh])],
            "scp": ["scp", "-O", *ssh],
        }
        for way, (ours, target, paths) in ways.items():
            peers = {
                name: timed(partial(subprocess.run, [*tool, *paths], check=True), target)
                for name, tool in tools.items()
                if name == "rsync" or names == ["whole"]
            }
            seconds = timed(ours, target)
            ratio, theirs = (
                min(peers.values()) / seconds,
                ", ".join(f"{n} {s:.2f} s" for n, s in peers.items()),
            )
            report(
                f"{what} {way}, {label}",
                f"{seconds:.2f} s, {ratio:.2f} times as fast",
                theirs,
                f"{goals[label]} times",
                ratio >= goals[label],
            )

    both_ways("loopback", pod.port)
    with delayed(pod.port) as port:
        both_ways("50 ms", port)
    pod.destroy()


def large(cloud: Cloud, root: Path) -> None:
    _race(cloud, root, "1 GB", [PIECE_BYTES] * 32, {"loopback": 1, "50 ms": 2})


def small(cloud: Cloud, root: Path) -> None:
    _race(cloud, root, "1,000 files", [4096] * 1000, {"loopback": 1, "50 ms": 1})


def checkpoints(cloud: Cloud, root: Path) -> None:
    """A model of 100 MB, of which a tenth changes."""
    code = "import os, time\nfrozen = os.urandom(90 << 20)\n"
    code += "for step in range(6):\n    tuned = os.urandom(10 << 20); time.sleep(6)"
    job = queue(code, every=1)
    proxy, waits, received = cloud.pod(len(cloud.pods) + 1).proxy, [], [0]
    proxy.delay = 0.025
    for step in range(1, 6):
        terminal.is_safe(job, step)
        saved = next(event for event in events(job, "checkpoint") if event["step"] == step)
        waits.append(time.time() - saved["time"])
        received.append(proxy.bytes["down"])
    job.cancel()
    wait, share = median(waits[1:]), (received[2] - received[1]) / received[1]
    report(
        "whole to safe, 10 MB at 50 ms",
        f"{wait:.2f} s in all",
        "a loop: up to 60 s",
        "transfer and 2 s",
        wait <= 2,
    )
    report(
        "second checkpoint, 90 % frozen",
        f"{share:.1%} of the bytes",
        f"the first, {received[1] >> 20} MB",
        "15 %",
        share <= 0.15,
    )


def dead(cloud: Cloud, root: Path) -> None:
    for how in ("refuses connections", "is silent"):
        number = len(cloud.pods) + 1
        job = Gated(root / "gate").queue()
        terminal.reaches(job, 100)
        began = time.perf_counter()
        cloud.pod(number).destroy() if how != "is silent" else cloud.pod(
            number
        ).proxy.passing.clear()
        until(lambda job=job: job.state == "recovering")
        noticed = time.perf_counter() - began
        terminal.reaches(job, attempt=2)
        figures = (
            f"noticed in {noticed:.1f} s, running again in {time.perf_counter() - began:.1f} s"
        )
        report(f"a pod that {how}", figures, "none", "20 s", noticed <= 20)
        job.cancel()


def memory(cloud: Cloud, root: Path) -> None:
    code = "import os\nwith open('big', 'wb') as file:\n"
    code += "    any(not file.write(os.urandom(32 << 20)) for _ in range(320))"
    job, peak = queue(code), 0
    supervisor = psutil.Process(until(Lease(Store()).holder))
    while job.state not in ("succeeded", "failed"):
        keepers = [
            p
            for p in psutil.process_iter(["cmdline", "name"])
            if any(w.endswith("ssh.connection_daemon") for w in p.info["cmdline"] or ())
            or p.info["name"] == "ssh"
        ]
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(process.memory_info().rss for process in (supervisor, *keepers)))
        time.sleep(0.2)
    assert job.status()["checkpoint"]["safe"]["bytes"] >= 10 << 30
    report(
        "memory while syncing 10 GB",
        f"{peak >> 20} MB for supervisor and connection",
        "none",
        "300 MB",
        peak < 300 << 20,
    )


if __name__ == "__main__":
    for benchmark in (large, small, checkpoints, dead, memory):
        if benchmark.__name__ in sys.argv or not sys.argv[1:]:
            with workspace() as root, contextlib.closing(Cloud(root)) as cloud:
                os.environ.update(laptop.environment(root))
                configure('default = "pod"', "[profiles.pod]", *cloud.profile())
                benchmark(cloud, root)
