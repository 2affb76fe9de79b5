"""What a checkpoint of 2 GB on a GPU costs, beside `torch.distributed.checkpoint.async_save`.

With REAL_GPU=1 the GPU is the machine's own. Without, it is the tests' simulated one.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median

from bench import TESTS, events, report, workspace
from rigs import gpus
from rigs.jobs import folder_of, queue

TENSORS, SAVES = 60, 5
STATE = f"""
import json, time, torch
state = [torch.empty((2 << 30) // 4 // {TENSORS}, device="cuda").random_() for _ in range({TENSORS})]
"""
# The job lets each write end before the next begins, as the peer does.
OURS = f"""
for step in range({SAVES + 1}):
    time.sleep(PAUSE)
    torch._foreach_add_(state[:CHANGING], 1024)
    torch.cuda.synchronize()
"""
PEER = f"""
import torch.distributed.checkpoint as dcp
writer = dcp.FileSystemWriter("peer", cache_staged_state_dict=True) if KEEPS_ITS_BUFFER else None
for step in range({SAVES}):
    time.sleep(PAUSE)
    torch._foreach_add_(state, 1024)
    torch.cuda.synchronize()
    began = time.perf_counter()
    named = {{str(number): tensor for number, tensor in enumerate(state)}}
    saving = dcp.async_save(named, checkpoint_id=f"peer/{{step}}", storage_writer=writer, no_dist=True)
    stall = time.perf_counter() - began
    saving.result()
    print(json.dumps({{"stall": stall, "seconds": time.perf_counter() - began}}))
"""
# On the simulated GPU this runs on the host's cores, and is most of a stall.
CHECKSUM = f"""
from jupyter_preempt.runner.adapters.torch.device_memory import bytes_of, sums_of
for step in range({SAVES}):
    began = time.perf_counter()
    sums_of([bytes_of(tensor.untyped_storage()) for tensor in state])
    print(time.perf_counter() - began)
"""


def medians(saves: list[dict[str, float]]) -> tuple[float, float]:
    """The stall and the time until durable. The first save, which sets things up, is left out."""
    return median(s["stall"] for s in saves[1:]), median(s["seconds"] for s in saves[1:])


def of_the_peer(keeps_its_buffer: bool) -> list[dict[str, float]]:
    code = f"PAUSE, KEEPS_ITS_BUFFER = 0.2, {keeps_its_buffer}{STATE}{PEER}"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    shutil.rmtree("peer")
    return [json.loads(line) for line in output.splitlines()]


def of_the_checksum() -> float:
    output = subprocess.check_output([sys.executable, "-c", STATE + CHECKSUM], text=True)
    return median(map(float, output.split()))


def of_a_job(changing: int, pause: float) -> list[dict[str, float]]:
    job = queue(f"CHANGING, PAUSE = {changing}, {pause}{STATE}{OURS}del state", every=1, gpus=1)
    assert job.wait() == "succeeded", job.logs()
    saves = [event for event in events(job, "checkpoint") if event["bytes"] > 2e9]
    shutil.rmtree(folder_of(job).layout.checkpoints / "pieces")
    return saves[:SAVES]


def add_the_simulated_gpu(root: Path) -> None:
    library = shutil.copytree(TESTS / "rigs" / "gpu", root / "site-packages")
    os.environ.update(gpus.environment(), PYTHONPATH=str(library), JUPYTER_PREEMPT_CHECK_GPU="0")


if __name__ == "__main__":
    with workspace() as root:
        if not gpus.IS_REAL:
            add_the_simulated_gpu(root)
        peer_stall, peer_seconds = medians(of_the_peer(keeps_its_buffer=False))
        tuned_stall, _ = medians(of_the_peer(keeps_its_buffer=True))
        checksum = of_the_checksum()
        everything = of_a_job(TENSORS, pause=1.2 * peer_seconds)
        stall, seconds = medians(everything)
        _, frozen = medians(of_a_job(TENSORS // 20, pause=1.2 * peer_seconds))
    first = everything[0]
    print(f"The first save: a stall of {first['stall']:.2f} s, durable in {first['seconds']:.2f} s")
    print(f"The checksum on the device, which each save includes: {checksum:.3f} s")
    print(f"The stall of async_save with cache_staged_state_dict: {tuned_stall:.3f} s")
    for what, ours, peer, goal in (
        ("stall", stall, peer_stall, 1),
        ("durable", seconds, peer_seconds, 0.75),
        ("durable, with 95 % frozen", frozen, peer_seconds, 0.1),
    ):
        figure = f"{ours:.3f} s, {ours / peer:.2f} times"
        report(what, figure, f"async_save {peer:.3f} s", f"{goal} times", ours <= goal * peer)
