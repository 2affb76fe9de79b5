"""How long a resume takes late in an epoch, beside one early in it."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path

from bench import TESTS, report, workspace
from rigs.bundles import Cells

STEPS = 2000
SET_UP = f"""
import time, torch
from torch.utils.data import DataLoader, Dataset
def load(row):
    time.sleep(0.002)
    return row
class Rows(Dataset):
    def __len__(self): return {STEPS} * 8
    def __getitem__(self, index): return load(torch.rand(4) + index)
def stream(count):
    import datasets
    return datasets.Dataset.from_dict({{"n": range(count)}}).to_iterable_dataset(8).map(load)
"""
SOURCES = {
    "a DataLoader": "DataLoader(Rows(), 8, shuffle=True)",
    "a DataLoader with two workers": "DataLoader(Rows(), 8, shuffle=True, num_workers=2)",
    "a stream of datasets": f"DataLoader(stream({STEPS} * 8), 8)",
    "a stream of datasets with two workers": f"DataLoader(stream({STEPS} * 8), 8, num_workers=2)",
}


def resumes(cells: Cells, name: str, source: str) -> None:
    job = cells.bundle(f"{SET_UP}\nfor result in {source}: tick()", every=10 * STEPS)
    seconds = []
    for steps in (STEPS // 20, STEPS * 9 // 10):
        job.attempt(f"{steps}n ...")
        tries = []
        for _ in range(3):  # Each starts, resumes, takes one step, saves and exits.
            began = time.perf_counter()
            job.attempt("1n ...")
            tries.append(time.perf_counter() - began)
        seconds.append(min(tries))
    early, late = seconds
    assert len(job.resumed_at) == 7 and not job.warnings, job.output
    figures = f"{late:.2f} s, {late / early:.2f} times", f"at 5 % {early:.2f} s"
    report(f"a resume at 95 % of {name}", *figures, "1.1 times", late <= 1.1 * early)


if __name__ == "__main__":
    sys.path.append(str(TESTS / "rigs"))  # For `tick`.
    os.environ["PYTHONPATH"] = sys.path[-1]
    with workspace() as root:
        cells = Cells(Path(root))
        for name, source in SOURCES.items():
            resumes(cells, name, source)
