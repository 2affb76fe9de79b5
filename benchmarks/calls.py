"""What it costs that long calls can be saved, and that helpers are watched."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from bench import report, workspace
from rigs import terminal
from rigs.jobs import queue

LIBRARY = """
def collatz(count):
    longest = 0
    for start in range(1, count):
        longest = max(longest, length(start))
    return longest

def length(number):
    steps = 0
    while number != 1:
        number, steps = (3 * number + 1 if number % 2 else number // 2), steps + 1
    return steps
"""
CASES = {
    "a library's loop in pure Python": ("from plain import collatz", "collatz(600_000)", 1.05),
    "a step of recursive helpers": (
        "def visit(node, out):\n"
        "    for child in node:\n"
        "        visit(child, out)\n"
        "    out.append(len(node))\n"
        "def grow(depth):\n"
        "    return [grow(depth - 1), grow(depth - 1)] if depth else []\n"
        "tree = grow(10)",
        "for step in range(10_000):\n    visit(tree, [])",
        1.5,
    ),
    "a step of twenty calls of a tokenizer": (
        "def tokens(text):\n"
        "    found = []\n"
        "    for word in text.split():\n"
        "        found.append(len(word))\n"
        "    return found\n"
        "texts = ['some words of a line ' * 20] * 20",
        "for step in range(15_000):\n    batch = [tokens(text) for text in texts]",
        1.5,
    ),
}


def compare(what: str, set_up: str, work: str, goal: float) -> None:
    code = f"import time\n{set_up}\nbegan = time.process_time()\n{work}\n"
    code += "print(time.process_time() - began)"
    runs = [
        (
            subprocess.check_output([sys.executable, "-c", code]),
            terminal.succeeds(queue(code)).logs(),
        )
        for _ in range(3)
    ]
    plain, ours = (median(float(run[n].split()[-1]) for run in runs) for n in (0, 1))
    figures = f"{ours:.2f} s of CPU, {ours / plain:.2f} times", f"{plain:.2f} s"
    report(what, *figures, f"{goal} times", ours <= goal * plain)


if __name__ == "__main__":
    with workspace():
        packages = Path("../site-packages").resolve()
        packages.mkdir()
        (packages / "plain.py").write_text(LIBRARY)
        sys.path.append(str(packages))
        os.environ["PYTHONPATH"] = str(packages)
        for name, case in CASES.items():
            compare(name, *case)
