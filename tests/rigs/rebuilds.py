"""Cells and checks for notebooks that go from a kernel with no GPU to a worker with one."""

from rigs import gpus
from rigs.terminal import succeeds

import jupyter_preempt as preempt

START = """
import copy, os, random, numpy as np, torch
from torch import nn
torch.manual_seed(0); np.random.seed(0); random.seed(0)
gpu = torch.cuda.is_available()
device = torch.device("cuda" if gpu else "cpu")
batch_size = 8 if gpu else 2
x = torch.ones(2, 4).to(device)
def new():
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(0), nn.Linear(4, 1)).to(device)
"""
MODELS = """
model, other = new(), new()
nn.init.normal_(other[0].weight)
other.spare = nn.Parameter(torch.ones(1), requires_grad=gpu)
first_weights = copy.deepcopy(other.state_dict())
opt = torch.optim.SGD([*model.parameters(), *other.parameters()], 0.01, momentum=0.9)
losses = []
"""
TRIAL = """
for step in range(2):
    opt.zero_grad(); (model(x) + other(x)).sum().backward(); opt.step(); losses.append(step)
"""


def job_after(kernel, cell):
    said = kernel.submit(cell, gpus.options()).text
    return succeeds(preempt.jobs()[0]), said


def assert_as_on_the_gpu(kernel, *cells, exactly=True):
    kernel.run(gpus.START, *cells[:-1])
    job, _ = job_after(kernel, cells[-1])
    gpus.assert_same(gpus.reported(job.logs()), gpus.plainly(*cells), exactly)
    assert not job.status()["warnings"]
