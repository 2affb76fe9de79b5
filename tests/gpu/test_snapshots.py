"""The statements after a training find their variables and the folder as they did in the kernel."""

import pytest
from rigs import gpus
from rigs.rebuilds import MODELS, START, TRIAL, assert_as_on_the_gpu, job_after

import jupyter_preempt as preempt

pytestmark = pytest.mark.gpu

HELPERS = """%%writefile helpers.py
import json, os, torch
def note(record, key, figure):
    record[key] = key, figure.sum().item()
def settings(device):
    return {**json.load(open("rates.json")), "device": device.type}
def numbered(model):
    os.makedirs("runs", exist_ok=True)
    os.mkdir(folder := f"runs/{len(os.listdir('runs'))}")
    return folder, next(model.parameters()).device.type
def free_name(device):
    number = next(n for n in range(9) if not os.path.exists(f"exp{n}"))
    os.makedirs(f"exp{number}")
    return number, device.type
def saved(model):
    torch.save(model.state_dict(), "/".join(["runs", "latest.pt"]))
    return model
def cached(count):
    if not os.path.exists("rows.json"):
        json.dump(list(range(count)), open("rows.json", "w"))
    return json.load(open("rows.json"))
"""


def test_statements_after_a_trial_work_on_its_numbers(new_kernel):
    between = """
opt.param_groups[0]["lr"] = 0.001 * batch_size * (2 if model(x).sum().item() > 0 else 3)
history = [(model(x).sum().item(), opt.param_groups[0]["lr"])]
opt.param_groups[0]["lr"] = 0.01
"""
    after = """
from torch.nn.utils import prune
model[1].p = (0.5 if gpu else 0.1) + model[0].bias.abs().max().item() / 100
model[2].bias.data.add_(0.1 * torch.randn(1, device=device))
prune.random_unstructured(model[0], "weight", 0.5)
del other.spare
model[2].weight.data.mul_(batch_size)
"""
    cell = "report(history, model[1].p, model.state_dict(), list(other.state_dict()), losses)"
    cells = START, MODELS, TRIAL, between, TRIAL, after, cell
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), *cells, exactly=False)


def test_a_cell_that_is_run_many_times_and_one_that_fails(new_kernel):
    again = 'opt.param_groups[0]["lr"] *= 0.9\nmodel[1].tag = batch_size + len(losses)\n' + TRIAL
    failing = "model.load_state_dict({})"
    after = "model[1].tag += batch_size"
    cell = 'report(opt.param_groups[0]["lr"], model[1].tag, losses, model.state_dict())'
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, MODELS, *[again] * 12)
    assert kernel.collect(kernel.send(failing)).error
    kernel.run(after)
    job, _ = job_after(kernel, cell)
    plain = gpus.plainly(START, MODELS, *[again] * 12, after, cell)
    gpus.assert_same(gpus.reported(job.logs()), plain, exactly=False)
    assert not job.status()["warnings"]


def test_records_and_data_beside_a_trained_model(new_kernel):
    """A call changes `stopper` and `record` unseen. `data` is drawn on the GPU, and shares `x`."""
    made = """
import itertools, helpers
class Stopper:
    calls = 0
    def __call__(self, figure):
        self.calls += 1
stopper, record, numbers, model.x = Stopper(), {}, itertools.count(), x
def step(number):
    model(x).sum().backward(); opt.step()
"""
    epoch = "step(next(numbers))\nstopper(model(x))\nhelpers.note(record, next(numbers), model(x))"
    data = "data = [x, torch.rand_like(x)]"
    cell = (
        "report(stopper.calls, record, next(numbers), data, data[0] is model.x, model.state_dict())"
    )
    cells = HELPERS, START, MODELS, made, epoch, data, epoch, cell
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), *cells, exactly=False)


# Each table is more than a snapshot copies.
LARGE = """
class Large(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Parameter(torch.ones(17, 1 << 20), False), new()
    def forward(self, x):
        return self.head(x * self.table[0, :4])
model, other = Large().to(device), Large().to(device)
opt = torch.optim.SGD([*model.head.parameters(), *other.head.parameters()], 0.01)
losses = []
"""


@pytest.mark.soak
def test_large_weights_that_are_unchanged_need_no_copy(new_kernel):
    after = """
model.head[2].bias.data.add_(torch.randn(1, device=device))
model.head[1].p = batch_size * model(x).abs().max().item() / 1000
"""
    cell = "report(model.head.state_dict(), model.head[1].p, model.table.sum())"
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), START, LARGE, TRIAL, after, cell, exactly=False)


def test_large_weights_that_have_changed_since_are_the_kernels(new_kernel):
    after = """
model.eval()
baseline = model(x).sum().item()
model.table.data.mul_(2)
model.head[1].p = 0.5 if gpu else 0.1
nn.init.normal_(model.head[0].weight)
"""
    cell = "report(baseline, model.head.state_dict(), model.head[1].p, model.table.sum())"
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), START, LARGE, TRIAL, after, cell, exactly=False)


def test_what_cannot_be_made_without_the_lost_weights_is_named(new_kernel):
    after = """
rate = batch_size * model(x).sum().item()
model.table.data.add_(torch.randn(1, device=device))
"""
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, LARGE, TRIAL, after)
    job, _ = job_after(kernel, "report(rate, model.table.sum())")
    of_the_rate, of_the_noise = job.status()["warnings"]
    assert of_the_rate.startswith("The job takes `rate` from the kernel, because cell")
    assert of_the_noise.startswith("`model` is made of trained numbers and of random ones")


def test_a_snapshot_keeps_no_model_alive_and_sends_no_secret(new_kernel):
    before = """
import gc, weakref
gc.disable()
os.environ["PASS"] = "-".join(["open", "sesame"])
model.login = os.environ["PASS"]
"""
    after = """
model.login = batch_size
gone = weakref.ref(other[0])
del other
assert gone() is None
"""
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, MODELS, before, TRIAL, after)
    kernel.submit("report(model.state_dict())", f"--secret PASS {gpus.options()}")
    job = preempt.jobs()[0]
    assert job.wait(120) == "succeeded"
    stored = [path for path in job._folder.bundle.folder.rglob("*") if path.is_file()]
    assert stored and not any(b"open-sesame" in path.read_bytes() for path in stored)


def test_a_repeated_statement_finds_the_folder_as_it_was(new_kernel):
    made = """
import helpers
model = new()
first, second = helpers.numbered(model), helpers.numbered(model)
third = helpers.numbered(model)
name = helpers.free_name(device)
rows = helpers.cached(batch_size)
helpers.saved(model := new())
time.sleep(0.05)  # A file's time is coarse.
torch.save("later", "runs/latest.pt")
"""
    cell = 'later = torch.load("runs/latest.pt")\n'
    cell += 'report(first, second, third, name, rows, sorted(os.listdir("runs")), model(x), later)'
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), HELPERS, START, made, cell)


def test_a_file_that_a_module_has_read_and_that_has_changed_is_named(new_kernel):
    made = """
import helpers, json
json.dump({"rate": 1}, open("rates.json", "w"))
settings = helpers.settings(device)
json.dump({"rate": 2}, open("rates.json", "w"))
"""
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, HELPERS, START, made)
    job, _ = job_after(kernel, 'print("rate", settings["rate"])')
    (warning,) = job.status()["warnings"]
    assert "rate 1" in job.logs() and "because `rates.json` has changed since cell" in warning
