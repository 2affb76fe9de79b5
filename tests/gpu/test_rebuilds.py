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
def wide(): return nn.Linear(4, 9)
choices = {"network": "wide", "device": device}
chosen = vars()[choices["network"]]().to(device)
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
report(model(x), chosen(x), other[1].p, os.environ["WHERE"], placed.device.type, len(torch.load("cache/rows.pt")),
       len(columns), later, np.random.rand(), random.random())
"""
    assert_as_on_the_gpu(
        new_kernel(env=gpus.NONE), START, registered, environment, files, draws, cell
    )


def test_settings_that_are_set_by_name(new_kernel):
    """As by nanoGPT's file of settings. `batch_size` and `rate` are given the kernel's values."""
    file = "%%writefile settings.py\nsteps, batch_size = 3, 2\nkind = str(device) + str(gpu)"
    cell = """
steps, width, rate, depth = 40, 16 if gpu else 8, 0.5 if gpu else 0.25, 2 if gpu else 1
exec(open("settings.py").read())
steps *= batch_size + gpu
def apply(chosen):
    for name, value in chosen.items():
        globals()[name] = value
apply({"width": 5})
globals().update(dict(zip(["rate"], [0.25])))
"""
    last = "report(steps, batch_size, kind, width, rate, depth, x.device.type)"
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), file, START, cell, last)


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


def test_a_size_that_has_gone_into_a_trials_loader_is_named(new_kernel):
    """The job has no use for the loaders, so it does not make them."""
    trials = """
from torch.utils.data import DataLoader
class Settings:
    pass
settings, num_workers = Settings(), 2 if gpu else 1
settings.batch_size = 4 if gpu else 1
first = DataLoader(torch.ones(8, 4), batch_size)
second = DataLoader(torch.ones(8, 4), settings.batch_size)
third = DataLoader(torch.ones(8, 4), 4, num_workers=num_workers)
for rows in first: model(rows.to(device)).sum().backward(); opt.step()
for rows in second: model(rows.to(device)).sum().backward(); opt.step()
for rows in third: model(rows.to(device)).sum().backward(); opt.step()
"""
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, MODELS, trials)
    first, second = job_after(kernel, "report(model(x))")[0].status()["warnings"]
    assert "`batch_size` was 2 there and is 8 here" in first
    assert "`settings.batch_size` was 1 there and is 4 here" in second


def test_the_submit_names_what_the_job_builds_on_and_does_not_repeat(new_kernel):
    def said(cell="model(x), torch.rand(1)"):
        return kernel.submit(cell, "--dry-run --gpus 1").text

    as_it_ran = r"goes on from the training in cell \d+, line \d+ as it ran in this kernel"
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, MODELS)
    assert "training in" not in said()
    kernel.run(TRIAL)
    assert re.search(as_it_ran, said())

    kernel.run("nn.Dropout()(other(x)).sum().backward(); opt.step()", "model = new()")
    # The new model's weights were drawn after the dropout, so a seed comes too late for them.
    assert "drew random numbers" in said("torch.manual_seed(1); model(x)")
    kernel.run("torch.manual_seed(2); model = new()")
    assert "training in" not in said()
    kernel.run("nn.Dropout()(other(x)).sum().backward(); opt.step()")
    assert "drew random numbers" in said()
    assert "training in" not in said("torch.manual_seed(1); model(x), torch.rand(1)")

    failed = kernel.collect(kernel.send('for place in ("cpu", "cuda"): torch.rand(1).to(place)'))
    assert failed.error and "has failed for lack of a GPU" in said()


def test_the_submit_names_a_training_that_reaches_the_job_through_a_file(new_kernel):
    def said(cell):
        return kernel.submit(cell, "--dry-run --gpus 1").text

    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, MODELS, TRIAL, 'torch.save(model.state_dict(), "best.pt")')
    kernel.run("torch.manual_seed(1); fresh = new()")
    assert "training in" not in said("fresh(x)")
    assert "goes on from the training in" in said('fresh.load_state_dict(torch.load("best.pt"))')
    kernel.run('fresh.load_state_dict(torch.load("best.pt"))')
    assert "goes on from the training in" in said("fresh(x)")


def test_a_name_from_a_cell_that_has_failed_for_lack_of_a_gpu(new_kernel):
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START)
    cell = "model = nn.Linear(4, 1).cuda()\nopt = torch.optim.SGD(model.parameters())"
    kernel.fails(cell)
    kernel.fails("step = opt.step")
    for use in ("opt.step()", "step()"):
        error = kernel.refuses(f"%%preempt_submit --gpus 1\n{use}")
        assert "cell 4, line 1 has failed for lack of a GPU" in error and "%%preempt_setup" in error
    assert_as_on_the_gpu(kernel, START, f"%%preempt_setup\n{cell}", "opt.step(); report(model(x))")


def test_what_a_library_does_to_an_object_that_it_is_given(new_kernel, site_packages):
    """As with the engines, metrics and handlers of Ignite."""
    (site_packages / "engines.py").write_text("""
class Engine:
    def __init__(self, step):
        self.step, self.handlers, self.mode = step, {"end": []}, "plain"
    def run(self):
        return [self.step(), self.mode, *(handler() for handler in self.handlers["end"])]
class Constant(int):
    def attach(self, engine):
        engine.handlers["end"].append(lambda: int(self))
        return self
def configure(engine, mode):
    engine.mode = mode
def merge(options, **more):
    options.update(more)
""")
    cell = """
import engines
model = new()
def step():
    model(x).sum().backward()
    return model[0].weight.grad
engine = engines.Engine(step)
engines.Constant(1).attach(engine)
kept = engines.Constant(2).attach(engine)
engines.configure(engine, "fancy")
options = {"rows": batch_size, "rate": 1}
engines.merge(options, rate=2)
"""
    kernel = new_kernel(env=gpus.NONE)
    assert_as_on_the_gpu(kernel, START, cell, "report(engine.run(), options)")
    assert "training in" not in kernel.submit("engine.run()", "--dry-run --gpus 1").text


@pytest.mark.parametrize(
    "trial", ["", pytest.param(TRIAL, marks=pytest.mark.soak)], ids=["new", "trained"]
)
def test_a_modules_list_of_layers_has_those_that_are_made_again(trial, new_kernel, site_packages):
    """As snnTorch's, through which it resets its neurons."""
    (site_packages / "neurons.py").write_text("""
import torch
class Neuron(torch.nn.Linear):
    instances = []
    def __init__(self):
        super().__init__(4, 4)
        Neuron.instances.append(self)
""")
    cell = """
import neurons, chosen
neurons.Neuron()
model, other, plain = neurons.Neuron().to(device), new(), neurons.Neuron()
chosen.choose(other)
opt, losses = torch.optim.SGD([*model.parameters(), *other.parameters()], 0.01), []
"""
    drawn = trial or "nn.init.normal_(model.weight)"
    last = """
with torch.no_grad():
    for layer in (*neurons.Neuron.instances, chosen.MODELS[0][0]):
        layer.bias += 1
report(model(x), other(x), plain.bias, len(neurons.Neuron.instances))
"""
    module = "%%writefile chosen.py\nMODELS = []\ndef choose(model):\n    MODELS.append(model)"
    assert_as_on_the_gpu(
        new_kernel(env=gpus.NONE), module, START, cell, drawn, last, exactly=not trial
    )


def test_numbers_that_the_worker_only_rounds_otherwise_stay_its_own(new_kernel):
    """As for a LoRA on a model in bfloat16, and the codes of quantized weights."""
    cell = """
adapter = nn.Linear(16, 16).to(device, torch.bfloat16 if gpu else torch.float32).float()
codes = torch.full([200], 100, dtype=torch.uint8).to(device)
codes[0] += gpu
"""
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), START, cell, "report(adapter.weight, codes)")


def test_an_optimizer_may_have_its_parameters_in_the_order_of_a_set(new_kernel):
    cell = """
model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(12)]).to(device)
opt = torch.optim.SGD(list(set(model.parameters())), 0.1)
"""
    last = "model(x).sum().backward(); opt.step(); report(model.state_dict())"
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), START, cell, last)


def test_numbers_that_differ_for_no_known_reason_are_all_the_kernels(new_kernel):
    cell = """
layer = nn.LayerNorm(16).to(device)
layer.weight.data[0] += random.SystemRandom().random() / 1e5
layer.bias.data[0] = random.SystemRandom().gauss(0, 1)
"""
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, cell)
    job, _ = job_after(kernel, "report(layer.state_dict())")
    assert gpus.reported(job.logs()) == gpus.reported(kernel.run("report(layer.state_dict())").text)
    assert "give other numbers on the worker" in job.status()["warnings"][0]


@pytest.mark.parametrize("where", ["kernel", pytest.param("cell", marks=pytest.mark.soak)])
def test_an_autocast_block_that_is_entered_by_hand(where, new_kernel):
    enter = "block = torch.autocast(device.type, torch.bfloat16, cache_enabled=False)\n"
    enter += "block.__enter__()\n"
    cell = """
for step in range(8):
    with torch.autocast("cuda", torch.float16):
        for inner in range(2): tick()
    opt.zero_grad(); model(x).sum().backward(); opt.step()
report(model(x).float(), str(model(x).dtype), torch.is_autocast_enabled("cpu"))
"""
    cells = (START + MODELS + enter, cell) if where == "kernel" else (START + MODELS, enter + cell)
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, cells[0])
    kernel.submit(cells[1], f"--every 1 {gpus.options(FATE='5n')}")
    job = succeeds(preempt.jobs()[0])
    assert "Resuming from step" in job.logs() and not job.status()["warnings"]
    gpus.assert_same(gpus.reported(job.logs()), gpus.plainly(*cells))


def test_a_trials_input_that_the_gpu_draws_anew_is_named(new_kernel):
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, MODELS, "x = torch.randn(2, 4, device=device)", TRIAL)
    (warning,) = job_after(kernel, "report(model(x))")[0].status()["warnings"]
    assert "It used `x`, which has other random numbers" in warning
    kernel.submit("model(x); report(x, x.device.type)", f"--send x {gpus.options()}")
    job, own = succeeds(preempt.jobs()[0]), kernel.run('report(x, "cuda")').text
    assert gpus.reported(job.logs())[1] == gpus.reported(own)[1] and not job.status()["warnings"]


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


STEPS = """%%writefile steps.py
import torch
WIDTH = 1
class Steps:
    rate = 0.1
def layer():
    return torch.nn.Linear(4, WIDTH)
"""


def test_changes_that_no_assignment_in_the_notebook_shows(new_kernel):
    """Through a patched class, a module's setting, an alias, a closure and a library's object."""
    before = """
import steps, matplotlib.pyplot as plt
from sklearn.model_selection import ShuffleSplit
def set_rate(self, rate):
    self.rate = rate
setattr(steps.Steps, "set_rate", set_rate)
own = steps.Steps()
own.set_rate(0.01 * batch_size)
steps.WIDTH = 3
head = steps.layer().to(device)
steps.WIDTH = 5
model = new()
model.append(nn.Linear(1, 4).to(device)).append(head)
opt = torch.optim.SGD(model.parameters(), 0.01)
def make_step(scale, where=device):
    def step(extra=scale):
        model(x.to(where)).sum().backward(); opt.step()
        return scale, extra, where.type
    return step
step = make_step(0.8 if gpu else 0.2)
log = [batch_size]
splits = ShuffleSplit(1, random_state=np.random.RandomState(0))
def tried(splits):
    plt.contourf(model(x).detach().cpu())
    return model(x).device.type, next(splits.split(range(99)))[1].tolist()
first = tried(splits)
"""
    trial = "log.append(bool(step()))"
    after = "head.bias.data += torch.randn(3, device=device)"
    cell = "report(own.rate, steps.WIDTH, first, log, step(), model.state_dict())"
    cells = STEPS, START, before, trial, after, cell
    assert_as_on_the_gpu(new_kernel(env={**gpus.NONE, "MPLBACKEND": "agg"}), *cells, exactly=False)


def test_a_value_from_code_that_was_edited_since_is_the_kernels(new_kernel):
    made = "import importlib, steps\nlayer = steps.layer().to(device)"
    edited = STEPS.replace("Linear(4, WIDTH)", "Linear(4, WIDTH + 1)")
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(
        gpus.START, STEPS, START, made, "time.sleep(0.05)", edited, "importlib.reload(steps)"
    )
    job, _ = job_after(kernel, "report(layer.out_features, layer.weight.device.type)")
    assert gpus.reported(job.logs())[1] == [1, "cuda"]
    assert "because `steps.py` has changed since cell" in job.status()["warnings"][0]


def test_a_shuffled_trial_and_a_named_pull_raise_no_alarm(new_kernel):
    trial = """
for rows in torch.utils.data.DataLoader(torch.ones(4, 4), 2, shuffle=True):
    model(rows.to(device)).sum().backward(); opt.step()
"""
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, MODELS, trial)
    job, said = job_after(kernel, "model(x).sum().backward(); opt.step()")
    assert "drew random numbers" not in said
    kernel.run(
        f"%preempt pull {job.id} model", "model(nn.Dropout()(x)).sum().backward(); opt.step()"
    )
    _, said = job_after(kernel, "report(model(x), torch.ones(batch_size), nn.ReLU().inplace)")
    assert "drew random numbers" in said


@pytest.mark.parametrize("where", ["job", pytest.param("kernel", marks=pytest.mark.soak)])
def test_second_order_gradients_are_added_up_in_the_same_order(where, new_kernel):
    """The order follows the steps before, wherever those have run."""
    earlier = "[first(x).sum().backward() for step in range(300)]"
    made = """
first = new()
torch.manual_seed(1)
layers = nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
critic = nn.Sequential(*layers, nn.Sigmoid()).to(device)
opt = torch.optim.Adam(critic.parameters(), 0.01)
"""
    cell = """
gradients = []
for step in range(16):
    mixed = torch.randn(16, 8, device=device, requires_grad=True)
    loss = critic(torch.randn_like(mixed)).mean() - critic(torch.randn_like(mixed) + 1).mean()
    (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    opt.zero_grad(); (loss + 10 * (slope.norm(dim=1) - 1).pow(2).mean()).backward(); opt.step(); tick()
    gradients += [p.grad.clone() for p in critic.parameters()]
report(gradients)
"""
    made, cell = (made, earlier + cell) if where == "job" else (made + earlier, cell)
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, made)
    kernel.submit(cell, f"--every 3 {gpus.options(FATE='8s')}")
    job = succeeds(preempt.jobs()[0])
    assert re.search("Resuming from step [1-9]", job.logs())
    gpus.assert_same(gpus.reported(job.logs()), gpus.plainly(START, made, cell))


@pytest.mark.soak
def test_lightning_after_an_earlier_fit(new_kernel):
    """A model is back on the CPU after `fit`, and a callback still leads to the earlier trainer."""
    made = """
import lightning as L
class Lit(L.LightningModule):
    def __init__(self):
        super().__init__(); self.net = nn.Linear(4, 1)
    def training_step(self, rows, index):
        tick(); return self.net(rows).square().mean()
    def validation_step(self, rows, index):
        self.log("loss", self.net(rows).mean())
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
rows, quiet = torch.utils.data.DataLoader(torch.ones(8, 4), 2), {"enable_progress_bar": False}
def fitted():
    L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, **quiet).fit(one := Lit(), rows)
    return one
other, model, best = fitted(), Lit(), L.pytorch.callbacks.ModelCheckpoint()
trainer = L.Trainer(max_epochs=1, callbacks=[best], **quiet)
trainer.fit(model, rows)
loss = trainer.validate(model, rows)[0]["loss"]
model, trainer = Lit.load_from_checkpoint(best.best_model_path), L.Trainer(max_epochs=4, **quiet)
"""
    cell = "trainer.fit(model, rows)\nreport(loss, model.state_dict(), other.device.type)"
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, made)
    kernel.submit(cell, f"--every 3 {gpus.options(FATE='11')}")
    job = succeeds(preempt.jobs()[0])
    assert re.search("Resuming from step [1-9]", job.logs()) and not job.status()["warnings"]
    gpus.assert_same(gpus.reported(job.logs()), gpus.plainly(START, made, cell), exactly=False)
