"""A job does not leave its GPU unused in silence."""

import re

import pytest
from rigs import gpus
from rigs.jobs import queue
from rigs.terminal import explains, succeeds
from rigs.waiting import until

import jupyter_preempt as preempt

pytestmark = pytest.mark.gpu

SET_UP = """
import copy, torch
from torch import nn
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), 0.1)
"""
FOR_EVER = """
while True:
    opt.zero_grad(); model(torch.ones(4, device=model.weight.device)).sum().backward(); opt.step()
"""


def test_training_on_the_cpu_is_said_at_once_and_goes_on():
    env = [f"{name}={value}" for name, value in gpus.environment().items()]
    job = queue(SET_UP.strip() + FOR_EVER, gpus=1, env=env)
    (warning,) = until(lambda: job.status()["warnings"], 90, job.logs)
    assert "has a GPU, but trains on the CPU at cell 1, line 7" in warning
    assert job.status()["state"] == "running"


def test_each_later_waste_is_said_too():
    code = """
model.to(device)(torch.ones(4, device=device)).sum().backward(); opt.step(); opt.zero_grad()
nn.Linear(4, 4)(torch.ones(4)).sum().backward()
weight = torch.ones(4, requires_grad=True); torch.autograd.grad(weight.sum(), weight)
stale, model = torch.optim.SGD(model.parameters(), 0.1), nn.Linear(4, 4).to(device)
for step in range(4):
    model(torch.ones(4, device=device)).cpu().sum().backward(); stale.step()
"""
    env = [f"{name}={value}" for name, value in gpus.environment().items()]
    job = succeeds(queue(SET_UP.strip() + code, gpus=1, env=env))
    second_model, by_grad, stale = job.status()["warnings"]
    assert "on the CPU at cell 1, line 7" in second_model and "CPU at cell 1, line 8" in by_grad
    assert "optimizer at cell 1, line 11 finds no gradients" in stale


def test_an_optimizer_with_only_frozen_weights_is_said_unless_another_learns():
    code = """
model.to(device).requires_grad_(False)
adapter, temperature = nn.Linear(4, 4).to(device), torch.zeros(1, requires_grad=True)
other, later = torch.optim.SGD(adapter.parameters()), torch.optim.SGD(model.parameters())
for step in range(4):
    adapter(model(torch.ones(4, device=device))).sum().backward(); opt.step()
for step in range(4):
    temperature.exp().sum().backward(); later.step(); other.step()
"""
    env = [f"{name}={value}" for name, value in gpus.environment().items()]
    (warning,) = succeeds(queue(SET_UP.strip() + code, gpus=1, env=env)).status()["warnings"]
    assert "optimizer at cell 1, line 10 finds no gradients" in warning


def test_a_move_that_only_the_kernels_training_makes_stops_the_job(new_kernel):
    kernel = new_kernel(env=gpus.NONE)
    trial = """
    def trial():
        if device == "cuda":
            model.cuda()
        model(torch.ones(4, device=device)).sum().backward(); opt.step()
    """
    kernel.run(SET_UP, trial, "trial()")
    kernel.submit(FOR_EVER, gpus.options())
    explains(preempt.jobs()[0], "`model` would train on the CPU", "cell 4, line 1", "model.to(")
    assert preempt.jobs()[0].wait(60) == "failed"


def test_an_optimizer_that_loses_its_model_on_a_gpu_stops_the_job(new_kernel):
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(SET_UP, "if device == 'cuda':\n    model = copy.deepcopy(model).cuda()")
    kernel.submit(FOR_EVER, gpus.options())
    explains(preempt.jobs()[0], "`opt` (cell 2, line 5) does not hold the parameters of `model`")
    assert preempt.jobs()[0].wait(60) == "failed"


def test_a_dry_run_says_what_will_be_on_the_gpu(new_kernel):
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(SET_UP, "_ = model.to(device)\nother = nn.Linear(2, 2)", FOR_EVER.split("\n")[2])
    kernel.run("both = [nn.Linear(2, 2), nn.Linear(2, 2).to(device)]")
    kernel.run("wide = nn.Linear(2, len(device))")
    said = kernel.submit(FOR_EVER + "print(other, both, wide)", "--dry-run --gpus 1").text
    assert re.search(r"wide .*on the CPU, unless", said)
    assert re.search(r"both .*partly on the GPU", said)
    assert re.search(r"model .*on the GPU, where cell 3, line 1 puts it, with the kernel's n", said)
    assert re.search(r"other .*on the CPU, unless the cell moves it", said)
