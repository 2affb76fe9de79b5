"""A job is killed, and resumed with other devices or another number of ranks."""

import pytest
from rigs import gpus
from rigs.jobs import command
from rigs.other_hardware import close, goes_on, hardware, moved, steps_kept
from rigs.terminal import explains, succeeds

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(500)]
simulated = gpus.simulated_only
soak = pytest.mark.soak


ONE_DEVICE = """
import torch
from torch import nn
torch.manual_seed(0)
class Settings:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
x = torch.randn(64, 4).to(Settings.device)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
opt = torch.optim.Adam(model.parameters(), 1e-2)
model.to(Settings.device)
total = torch.zeros((), device=Settings.device)
for epoch in range(4):
    for rows in torch.utils.data.DataLoader(range(64), 16, shuffle=True):
        loss = (model(x[rows]) - x[rows]).square().mean()
        opt.zero_grad(); loss.backward(); opt.step()
        total += loss.detach()
        tick()
report(total, model[2].weight, model[1].running_var, opt.state[model[2].weight]["exp_avg_sq"], x.device.type)
"""


@pytest.mark.parametrize(("before", "after"), [(0, 1), pytest.param(1, 0, marks=soak)])
def test_between_a_cpu_and_a_gpu(before, after):
    plain = gpus.plainly(ONE_DEVICE, env=gpus.environment() if after else gpus.NONE)[1]
    assert goes_on(moved(ONE_DEVICE, before, after)) == close(plain)
    assert plain[-1] == ("cuda" if after else "cpu")


SCALED = """
import torch
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(4, 4).to(device)
opt = torch.optim.SGD(model.parameters(), 0.05)
scaler = torch.amp.GradScaler(enabled=device == "cuda")
for step, x in enumerate(torch.randn(15, 8, 4).to(device)):
    scaler.scale((model(x) - x).square().mean()).backward()
    if step % 5 == 4:
        scaler.step(opt); scaler.update(); opt.zero_grad()
    tick()
report(model.state_dict())
"""
SCALER_UNUSED = SCALED.replace("scaler.scale(", "(").replace(
    "scaler.step(opt); scaler.update()", "opt.step()"
)
SCALED_BY_LIGHTNING = """
import torch, lightning as L, torchmetrics
L.seed_everything(0)
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.accuracy = torch.nn.Linear(4, 4), torchmetrics.Accuracy("multiclass", num_classes=4)
    def training_step(self, x):
        tick()
        with torch.autocast(self.device.type, enabled=False):
            self.accuracy(self.layer(x), x.argmax(1))
            self.log("accuracy", self.accuracy, on_epoch=False, batch_size=8)
            return (self.layer(x) - x).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.25)
model = Net()
L.Trainer(
    max_epochs=1, accumulate_grad_batches=5, enable_checkpointing=False, logger=False,
    precision="16-mixed" if torch.cuda.is_available() else "32",
).fit(model, torch.utils.data.DataLoader(torch.randn(120, 4), 8))
report(model.state_dict(), model.accuracy.tp)
"""


@pytest.mark.parametrize(
    ("code", "before", "after"),
    [
        pytest.param(SCALED, 1, 0, id="off"),
        pytest.param(SCALED, 0, 1, id="on", marks=soak),
        pytest.param(SCALER_UNUSED, 0, 1, id="unused", marks=soak),
        pytest.param(SCALED_BY_LIGHTNING, 1, 0, id="Lightning, off", marks=soak),
        pytest.param(SCALED_BY_LIGHTNING, 0, 1, id="Lightning, on"),
    ],
)
def test_a_scaler_is_switched_while_gradients_are_added_up(code, before, after):
    job = moved(code, before, after, fate="9s")
    assert goes_on(job) == close(gpus.plainly(code)[1])
    assert steps_kept(job) % 5


def test_a_loop_over_a_tuple_of_models_goes_on_with_this_hardwares():
    code = """
import torch
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
first, second = (torch.nn.Linear(4, 1).to(device) for _ in range(2))
for number, net in enumerate((first, second)):
    opt = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(10):
        opt.zero_grad(); net(torch.ones(4, device=device)).square().backward(); opt.step(); tick()
report(first.weight, second.weight, second.weight.device.type)
"""
    assert goes_on(moved(code, 0, 1)) == close(gpus.plainly(code)[1])


@soak
def test_a_script_goes_from_a_cpu_to_a_gpu(folder):
    def start(code, **options):
        (folder / "train.py").write_text(code)
        return command("python", "train.py", **options)

    assert goes_on(moved(ONE_DEVICE, 0, 1, start)) == close(gpus.plainly(ONE_DEVICE)[1])


@simulated
@soak
def test_a_model_on_two_gpus_goes_on_with_one():
    code = """
import torch
torch.manual_seed(0)
first, last = torch.device("cuda:0"), torch.device("cuda", torch.cuda.device_count() - 1)
a, b = torch.nn.Linear(4, 4).to(first), torch.nn.Linear(4, 1).to(last)
opt, x = torch.optim.Adam([*a.parameters(), *b.parameters()], 0.1), torch.randn(8, 4).to(first)
noise = torch.Generator(last).manual_seed(1)
for step in range(12):
    torch.rand(1, generator=noise, device=last)
    opt.zero_grad(); b(a(x).to(last)).square().mean().backward(); opt.step(); tick()
report(a.weight, b.weight, str(b.weight.device), torch.rand(1, generator=noise, device=last))
"""
    assert goes_on(moved(code, 2, 1)) == close(gpus.plainly(code)[1])


RANKS = """
import os, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
if "RANK" not in os.environ:
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
data = torch.randn(48, 5)
net = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 5)).cuda()
model = {wrap}
opt = torch.optim.Adam(model.parameters(), 1e-2)
sampler = DistributedSampler(range(48))
loader = DataLoader(range(48), {batch}, sampler=sampler)
length = 3 * len(loader)
schedule = {schedule}
rates = []
for epoch in range(3):
    sampler.set_epoch(epoch)
    for rows in loader:
        x = data[rows].cuda()
        opt.zero_grad(); (model(x) - x).square().mean().backward(); opt.step(); schedule.step()
        rates.append(schedule.get_last_lr()[0])
        tick()
"""
DDP = "torch.nn.parallel.DistributedDataParallel(net)"
SHARDED = "fully_shard(net)"
LINEAR = "torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 1 - step / length)"
COSINE = "torch.optim.lr_scheduler.CosineAnnealingLR(opt, length)"


@simulated
@pytest.mark.parametrize(
    ("wrap", "before", "after"),
    [
        (DDP, 2, 1),
        pytest.param(SHARDED, 2, 3, marks=soak),
        pytest.param(DDP, 1, 2, marks=soak),
        pytest.param(DDP, 3, 2, marks=soak),
        pytest.param(SHARDED, 3, 2, marks=soak),
    ],
)
def test_other_ranks_that_share_the_same_batches_learn_the_same(wrap, before, after):
    code = RANKS.format(wrap=wrap, batch="12 // dist.get_world_size()", schedule=LINEAR)
    code += "report(model(data.cuda()), rates)"
    assert goes_on(moved(code, before, after)) == close(gpus.plainly(code)[1])


@simulated
@pytest.mark.parametrize(("schedule", "before", "after"), [(LINEAR, 1, 2), (COSINE, 2, 1)])
@soak
def test_a_schedule_ends_with_a_training_that_has_changed_its_length(schedule, before, after):
    code = RANKS.format(wrap=DDP, batch=2, schedule=schedule)
    code += "report(rates == sorted(set(rates), reverse=True), rates[-1], len(rates))"
    got, kept = goes_on(job := moved(code, before, after)), steps_kept(job)
    assert got == [True, pytest.approx(0), kept + (72 - kept * before) // after]


@simulated
@soak
def test_a_new_rank_has_on_its_own_gpu_what_the_set_up_has_not_made():
    code = RANKS.format(wrap=DDP, batch=4, schedule=LINEAR).replace(
        "        tick()", "        kept.append(x[0]); tick()"
    )
    code = f"kept = []\n{code}report(len(torch.stack(kept)) > 1)"
    assert goes_on(moved(code, 2, 3)) == [True]


@simulated
@pytest.mark.soak
def test_ranks_with_work_of_their_own_are_refused_and_lose_nothing():
    code = RANKS.format(wrap="net", batch=2, schedule=LINEAR) + "report(len(rates))"
    job = moved(code, 2, 1)
    explains(job, "DistributedDataParallel or `fully_shard`", "that it had", timeout=200)
    job.wait()
    job.resume(**hardware(2))
    assert gpus.reported(succeeds(job).logs())[1] == [36]


TRAINER = """
import torch, transformers as t
torch.manual_seed(0)
model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1))
for part in model.modules():
    if isinstance(part, torch.nn.Dropout):
        part.p = 0.0
rows = [{{"input_ids": row, "labels": row}} for row in torch.randint(50, (48, 6))]
class Ticks(t.TrainerCallback):
    def on_step_end(self, *args, **options):
        tick()
ranks = max(torch.cuda.device_count(), 1)
arguments = t.TrainingArguments("out", num_train_epochs=3, learning_rate=1e-2, logging_steps=1, {})
trainer = t.Trainer(model, arguments, train_dataset=rows, callbacks=[Ticks()])
trainer.train()
logs = [entry for entry in trainer.state.log_history if "loss" in entry]
"""


@pytest.mark.parametrize(
    ("before", "after", "more"),
    [
        (0, 1, ""),
        pytest.param(2, 1, "", marks=simulated),
        pytest.param(1, 2, "", marks=simulated),
        pytest.param(2, 3, ", fsdp=True, fsdp_config={'version': 2}", marks=simulated),
    ],
)
@soak
def test_a_trainer_with_the_same_batches_learns_the_same(before, after, more):
    code = TRAINER.format("per_device_train_batch_size=12 // ranks{}")
    code += "report([entry['loss'] for entry in logs], model.device.type)"
    plain = gpus.plainly(code.replace("ranks{}", "ranks"))[1]
    assert goes_on(moved(code.replace("ranks{}", f"ranks{more}"), before, after)) == close(plain)


@simulated
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
@soak
def test_a_trainer_goes_on_at_the_same_share_of_its_epochs(before, after):
    code = TRAINER.format("per_device_train_batch_size=2")
    code += "report([[entry['epoch'], entry['learning_rate']] for entry in logs])"
    got, kept = goes_on(job := moved(code, before, after)), steps_kept(job)
    epochs, rates = got[2 * kept :: 2], got[2 * kept + 1 :: 2]
    steps = range(kept * before // after, 72 // after)
    assert epochs == [pytest.approx((step + 1) * after / 24) for step in steps]
    assert rates == [pytest.approx(1e-2 * (1 - step * after / 72)) for step in steps]


LIGHTNING = """
import torch, lightning as L
L.seed_everything(0)
places = []
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 4)
    def training_step(self, x, index):
        places.append((self.current_epoch, index, self.lr_schedulers().get_last_lr()[0]))
        tick()
        return (self.net(x) - x).square().mean()
    def configure_optimizers(self):
        opt, steps = torch.optim.SGD(self.parameters(), 1e-2), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 1 - step / steps)
        return [opt], [{{"scheduler": schedule, "interval": "step"}}]
trainer = L.Trainer(max_epochs=2, enable_checkpointing=False, logger=False, strategy={})
trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(48, 4), 2))
report(places)
"""


@soak
@simulated
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_lightning_goes_on_at_the_same_share_of_its_epochs(before, after):
    got, kept = goes_on(job := moved(LIGHTNING.format("'auto'"), before, after)), steps_kept(job)
    steps, length = range(kept * before // after, 48 // after), 24 // after
    expected = [v for s in steps for v in (*divmod(s, length), 1e-2 * (1 - s / 2 / length))]
    assert got[3 * kept :] == close(expected)


@soak
@simulated
def test_other_ranks_are_refused_under_the_first_fsdp():
    job = moved(LIGHTNING.format("'fsdp'"), 2, 3)
    explains(job, "DistributedDataParallel or `fully_shard`", "that it had", timeout=300)


HIDDEN = """
import random, time, torch, tools
random.seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(2, 2).to(device)
opt = torch.optim.SGD(model.parameters(), 0.1)
began, seen, ages = time.time(), [], []
for i in range(12):
    model(torch.ones(2, device=tools.device())).sum().backward(); opt.step()
    seen.append((tools.noise(i % 3), tools.Calls.add())); ages.append(time.time() - began)
    tick()
report(len(set(noise for noise, _ in seen)), seen[-1][1], ages == sorted(ages), tools.device())
"""
TOOLS = """
import functools, random, torch
@functools.cache
def device(): return "cuda" if torch.cuda.is_available() else "cpu"
@functools.cache
def noise(key): return random.random()
class Calls:
    n = 0
    @classmethod
    def add(cls): cls.n += 1; return cls.n
"""


@soak
def test_hidden_state_goes_from_a_cpu_to_a_gpu_and_a_cached_device_does_not(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    (folder / "tools.py").write_text(TOOLS)
    assert goes_on(moved(HIDDEN, 0, 1)) == [3, 12, True, "cuda"]
