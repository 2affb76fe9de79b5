"""All that a notebook's statements do by the device reaches the job, also after training or a pull."""

import re

import pytest
from rigs import gpus
from rigs.rebuilds import MODELS, START, TRIAL, assert_as_on_the_gpu, job_after
from rigs.terminal import succeeds

import jupyter_preempt as preempt

pytestmark = pytest.mark.gpu


def test_effects_outside_of_variables(new_kernel):
    registered = """
model, other = new(), new()
@model.register_forward_hook
def doubled(module, args, out):
    return out * 2
globals()["other"][1].p = 0.3
"""
    environment = """
os.environ["WHERE"] = device.type
placed = torch.ones(2).to(os.environ["WHERE"])
"""
    files = """
os.makedirs("cache", exist_ok=True)
torch.save(torch.arange(batch_size), os.path.join("cache", "rows.pt"))
np.save("columns.npy", np.arange(batch_size))
columns = np.load("columns.npy")
"""
    draws = """
noise = np.random.randn(batch_size)
order = random.sample(range(99), batch_size)
later = np.random.rand(), random.random()
"""
    cell = """
report(model(x), other[1].p, os.environ["WHERE"], placed.device.type, len(torch.load("cache/rows.pt")),
       len(columns), later, np.random.rand(), random.random())
"""
    assert_as_on_the_gpu(
        new_kernel(env=gpus.NONE), START, registered, environment, files, draws, cell
    )


def test_a_look_at_the_gradients_is_repeated(new_kernel):
    look = """
nn.Linear(4, 1)(torch.ones(4)).backward()
model = new()
nn.init.normal_(model[0].weight)
def attack(x):
    x = x.clone().requires_grad_()
    model(x).sum().backward()
    return (x + x.grad.sign()).detach()
attacked = attack(x)
"""
    cell = "report(model[0].weight, model[0].weight.grad, torch.rand_like(attacked))"
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), START, look, cell)


def test_settings_after_a_trial_are_the_workers_and_are_applied_once(new_kernel):
    between = 'opt.param_groups[0]["lr"] *= 0.5\nopt.param_groups[0]["tag"] = batch_size'
    after = """
opt.param_groups[0]["lr"] *= batch_size
schedule = torch.optim.lr_scheduler.LinearLR(opt, total_iters=64 // batch_size)
model[1].p = 0.5 if gpu else 0.1
if not gpu:
    model[0].slow = True
    model[2].requires_grad_(False)
losses.append(len(losses))
other.load_state_dict(first_weights)
"""
    cell = """
group = opt.param_groups[0]
report(group["lr"], group["initial_lr"], group["tag"], schedule.total_iters, model[1].p, losses,
       hasattr(model[0], "slow"), model[0].weight, other.state_dict(), schedule.optimizer is opt,
       opt.state[model[0].bias]["momentum_buffer"].device.type,
       model[2].weight.requires_grad, other.spare.requires_grad)
"""
    cells = START, MODELS, TRIAL, between, TRIAL, after, cell
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), *cells, exactly=False)


@pytest.mark.soak
def test_what_was_read_from_earlier_weights_stays_as_it_was_read(new_kernel):
    after = """
scores = {"batch size": 2}
scores["before"] = model(x).sum().item()
nn.init.zeros_(model[2].weight)
"""
    cells = START, MODELS, TRIAL, after, "report(scores, model.state_dict())"
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), *cells, exactly=False)


def test_a_job_after_a_pull_goes_on_as_one_notebook_would(new_kernel):
    made = "dtype = torch.bfloat16 if gpu else torch.float32\nmodel = new().to(dtype)"
    first = """
opt = torch.optim.SGD(model.parameters(), 0.01)
model(torch.rand(2, 4, device=device, dtype=dtype)).sum().backward(); opt.step()
drawn = torch.rand(1), np.random.rand(), random.random()
"""
    after = """
model[2] = nn.Linear(4, 2).to(device, dtype)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 64 // batch_size)
"""
    second = """
report([str(p.dtype) for p in model.parameters()], model.state_dict(), schedule.T_max,
       torch.rand(1), torch.rand(1, device=device), np.random.rand(), random.random())
"""
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, made)
    kernel.run(f"%preempt pull {job_after(kernel, first)[0].id}", after)
    job, _ = job_after(kernel, second)
    gpus.assert_same(gpus.reported(job.logs()), gpus.plainly(START, made, first, after, second))
    assert not job.status()["warnings"]


@pytest.mark.soak
def test_the_gpus_generator_goes_on_after_a_pull_with_nothing_to_rebuild(new_kernel):
    seed, draw = "import torch\ntorch.manual_seed(0)", "report(torch.rand(2, device='cuda'))"
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, seed)
    kernel.run(f"%preempt pull {job_after(kernel, draw)[0].id}")
    assert gpus.reported(job_after(kernel, draw)[0].logs()) == gpus.plainly(seed, draw, draw)
    kernel.run(seed)
    assert gpus.reported(job_after(kernel, draw)[0].logs()) == gpus.plainly(seed, draw)


def test_what_a_trial_has_fixed_for_the_kernels_machine_is_named(new_kernel):
    trial = """
model = new()
def fit():
    opt, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler(enabled=gpu)
    for rows in torch.ones(16, 4).to(device).split(batch_size):
        scaler.scale(model(rows).sum()).backward(); scaler.step(opt); scaler.update()
    return scaler
scaler = fit()
"""
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, trial)
    job, said = job_after(kernel, "report(model(x), scaler.is_enabled())")
    assert "`scaler` is made inside the training in cell" in said
    (of_the_size,) = job.status()["warnings"]
    assert "`batch_size` was 2 there and is 8 here" in of_the_size


SECOND_TRAINER = """
from transformers import Trainer, TrainingArguments
class Net(nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}
model, rows = Net(2, 1), [{"x": torch.ones(2)}] * 8
trainer = Trainer(model, TrainingArguments("smoke", max_steps=1), train_dataset=rows)
trainer.train()
arguments = TrainingArguments("out", per_device_train_batch_size=batch_size, fp16=gpu)
trainer = Trainer(model, arguments, train_dataset=rows)
found = trainer.args.per_device_train_batch_size, trainer.args.fp16
"""
PREPARED = """
from accelerate import Accelerator
model = nn.Linear(4, 1)
opt = torch.optim.Adam(model.parameters())
model(torch.ones(4)).backward(); opt.step()
accelerator = Accelerator(mixed_precision="fp16" if gpu else "no")
model, opt = accelerator.prepare(model, opt)
found = opt.scaler is not None, opt.state[model.weight]["exp_avg"].device.type
"""
KERAS = """
os.environ["KERAS_BACKEND"] = "torch"
import keras
keras.utils.set_random_seed(0)
layers = keras.Sequential([keras.Input(shape=(2,)), keras.layers.Dense(1)])
model = layers.layers[0]
found = layers(np.ones((1, 2))).device.type
"""


@pytest.mark.soak
@pytest.mark.parametrize(
    "cell", [SECOND_TRAINER, PREPARED, KERAS], ids=["a second Trainer", "Accelerate", "Keras"]
)
def test_libraries_that_choose_the_device(cell, new_kernel):
    if gpus.IS_REAL and cell is KERAS:
        pytest.importorskip("keras")
    last = "report(found, [(p, p.device.type) for p in model.parameters()])"
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), START, cell, last, exactly=False)


def test_a_repeated_statement_has_the_state_of_its_own_moment(new_kernel):
    before = """
import itertools, json, logging, time
logging.basicConfig(filename="lines.log", format="%(message)s", force=True)
def counter():
    count = 0
    def add(value):
        nonlocal count
        count += 1
        logging.error("counted")
        return count
    return add
add, numbers, log, calls = counter(), itertools.count(), {}, []
os.environ["RATE"] = "0.1"
json.dump(0.5, open("momentum.json", "w"))
model = new()
opt = torch.optim.SGD(model.parameters(), float(os.environ["RATE"]))
other = torch.optim.SGD(model.parameters(), 1, momentum=json.load(open("momentum.json")))
time.sleep(0.05)  # A file's time is coarse.
os.environ["RATE"] = "0.01"
json.dump(0.9, open("momentum.json", "w"))
torch.set_default_dtype(torch.float64)
precise = new()
torch.set_default_dtype(torch.float32)
handle = precise.register_forward_hook(lambda module, args, out: out * 2)
handle.remove()
model.register_forward_hook(lambda *given: calls.append(1))
first = add(model(x))
with open("log.csv", "a") as file:
    log[next(numbers)] = file.write(model(x).device.type[0])
def step():
    opt.zero_grad(); model(x).sum().backward(); opt.step()
"""
    between = """
log[next(numbers)] = step()
baseline = model(x).sum().item()
record = {"baseline": baseline, "batch size": batch_size}
model[0].weight.register_hook(lambda gradient: gradient * 2)
step()
log[next(numbers)] = device.type
"""
    cell = """
report(opt.param_groups[0]["lr"], other.param_groups[0]["momentum"], precise(x.double()), first,
       add(0), list(log), next(numbers), open("log.csv").read(), open("lines.log").read(), len(calls), record,
       len(model[0].weight._backward_hooks), model.state_dict())
"""
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), START, before, between, cell, exactly=False)


def test_graphs_from_the_set_up_do_not_hold_checkpoints_up(new_kernel):
    """One is never used. The other is used in each step, as a physics-informed net's points are."""
    made = """
model, teacher = new(), new()
targets = teacher(x)
points = torch.tensor(np.random.rand(8), requires_grad=True).float().view(2, 4).to(device)
opt = torch.optim.SGD(model.parameters(), 0.01)
"""
    cell = """
for step in range(12):
    out = model(points)
    (slope,) = torch.autograd.grad(out.sum(), points, create_graph=True)
    loss = (out - targets.detach()).square().mean() + slope.square().mean()
    opt.zero_grad(); loss.backward(); opt.step(); tick()
report(model.state_dict())
"""
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, made)
    kernel.submit(cell, f"--every 3 {gpus.options(FATE='8s')}")
    job = succeeds(preempt.jobs()[0])
    assert re.search("Resuming from step [1-9]", job.logs()) and not job.status()["warnings"]
    gpus.assert_same(gpus.reported(job.logs()), gpus.plainly(START, made, cell))


@pytest.mark.soak
def test_what_a_setup_cell_adds_to_a_record_stays(new_kernel):
    made = 'stages = ["kernel"]\nopen("stages.txt", "a").write("kernel")\nmodel = new()'
    setup = '%%preempt_setup\nstages.append("setup")\nopen("stages.txt", "a").write(" setup")'
    cell = 'report(stages, open("stages.txt").read(), model(x))'
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), START, made, setup, cell)
