"""Faults that only a GPU has."""

import pytest
from rigs.jobs import queue
from rigs.terminal import explains

pytestmark = [pytest.mark.gpu, pytest.mark.real]


def test_its_memory_runs_out():
    job = queue("import torch\ntorch.empty(1 << 40, dtype=torch.uint8, device='cuda')", gpus=1)
    explains(job, "The GPU ran out of memory", "CUDA out of memory", "--gpus TYPE:N")


def test_nccl_times_out():
    job = queue(
        "import datetime, time, torch, torch.distributed as dist\n"
        "dist.init_process_group('nccl', 'tcp://127.0.0.1:29700', datetime.timedelta(seconds=5), 1, 0)\n"
        "x = torch.ones(9, device='cuda'); dist.all_reduce(x); torch.cuda.synchronize()\n"
        "torch.cuda._sleep(25 * 10**9); dist.all_reduce(x); time.sleep(100)",
        max_restarts=0,
    )
    explains(job, "ranks waited for each other", "NCCL", timeout=150)


@pytest.mark.alone
def test_it_is_idle():
    job = queue(
        "import time, torch\nheld = torch.empty(2 << 30, dtype=torch.uint8, device='cuda')\ntime.sleep(200)",
        gpus=1,
    )
    explains(job, "The GPU is idle", "waiting for data", timeout=150)
    assert job.status()["usage"]["gpu_memory"] >= 2 << 30
