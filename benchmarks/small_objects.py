"""What a replay buffer costs a submit and a checkpoint, beside `pickle.dumps` of it."""

from __future__ import annotations

import time
from statistics import median

from bench import events, report, workspace
from rigs import terminal
from rigs.kernel import Kernel

import jupyter_preempt as preempt

# A row, the number of rows, and the function that makes a state.
BUFFERS = {
    "tuples with two arrays": ("(s.copy(), 1, random.random(), s2, False)", 100_000, "array"),
    "the same, sharing each state": ("(s, 1, random.random(), s2, False)", 100_000, "array"),
    "named tuples with two tensors": (
        "Step(s.clone(), 1, random.random(), s2, False)",
        50_000,
        "tensor",
    ),
    "tuples of numbers": ("(s, 1, random.random(), s2, False)", 100_000, "number"),
}
SET_UP = """
import collections, pickle, random, time, numpy as np
Step = collections.namedtuple("Step", "s a r s2 done")
def array(): return np.random.rand(4).astype("float32")
def tensor(): return __import__("torch").rand(4)
def number(): return random.random()
def play(s, count):
    for _ in range(count):
        s2 = {state}(); buffer.append({row}); s = s2
    return s
def peer():
    began = time.perf_counter(); pickle.dumps(buffer)
    return time.perf_counter() - began
buffer = collections.deque(maxlen={count})
s = play({state}(), {count})
"""
TRAINING = """
for step in range(7):
    s, batch = play(s, 1), random.sample(buffer, 32)
    time.sleep(1)  # So that the write before has ended.
"""


def measure(name: str, row: str, count: int, state: str) -> None:
    kernel = Kernel(".", load=False)
    kernel.run("%load_ext jupyter_preempt", SET_UP.format(row=row, count=count, state=state))
    peers, submits = [], []
    for turn in range(4):
        peers.append(kernel.value("peer()"))
        began = time.perf_counter()
        kernel.submit(TRAINING, f"--every 1 --name run{time.time_ns()}")
        submits.append(time.perf_counter() - began)
        job = preempt.jobs()[0]
        if turn < 3:
            job.cancel()
            job.wait()
    saves = events(terminal.succeeds(job, timeout=600), "checkpoint")[1:-1]
    kernel.shut_down()
    peer = median(peers)
    for what, seconds, most in (
        ("stall", median(save["stall"] for save in saves), 0.25),
        ("whole save", median(save["seconds"] for save in saves), 2),
        ("submit", median(submits[1:]), 2),
    ):
        figures = f"{seconds:.3f} s, {seconds / peer:.2f} times", f"pickle.dumps {peer:.2f} s"
        report(f"{what}, {count:,} {name}", *figures, f"{most} times", seconds <= most * peer)


if __name__ == "__main__":
    with workspace():
        for name, buffer in BUFFERS.items():
            measure(name, *buffer)
