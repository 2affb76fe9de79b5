"""What each rank has for itself is shared out when a job goes on with another number of ranks."""

import pytest
from rigs import gpus
from rigs.other_hardware import close, goes_on, hardware, moved, steps_kept
from rigs.terminal import explains, succeeds

pytestmark = [pytest.mark.gpu, gpus.simulated_only, pytest.mark.timeout(500)]
soak = pytest.mark.soak

START = """
import contextlib, os, random, numpy as np, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
if "RANK" not in os.environ:
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
data = torch.randn(48, 5).cuda()
net = torch.nn.Linear(5, 5).cuda()
def of_all_ranks(value):
    dist.all_gather_object(values := [None] * world, value)
    return values
"""
DDP = """
model = DistributedDataParallel(net)
opt = torch.optim.SGD(model.parameters(), 0.1)
def step(rows):
    x = data[torch.as_tensor(rows) % 48]
    opt.zero_grad(); (model(x) - x).square().mean().backward(); opt.step(); tick()
"""


def test_a_new_rank_has_its_own_position_and_draws():
    code = """
class Reader:
    def __init__(self):
        self.position, self.count = 2 * rank, 0
    def read(self):
        self.position += 2 * world; self.count += 1
        return [self.position, self.position + 1]
reader, own, common = Reader(), np.random.default_rng(rank), torch.Generator().manual_seed(1)
random.seed(2); np.random.seed(rank)
for number in range(10):
    draws = own.random(), np.random.rand(), torch.rand(1, generator=common).item(), random.random()
    step(rows := reader.read())
first = of_all_ranks(rows[0] - of_all_ranks(rows[0])[0])
report(first, of_all_ranks(reader.count), [len(set(each)) for each in zip(*of_all_ranks(draws))])
"""
    assert goes_on(moved(START + DDP + code, 2, 3)) == [0, 2, 4, 10, 10, 10, 3, 3, 1, 1]


STREAM = """
class Stream(IterableDataset):
    def __init__(self): self.rank, self.world = rank, world
    def __iter__(self): yield from range(self.rank, 48, self.world)
seen = []
for number, rows in enumerate({}):
    step(rows); seen += rows.tolist()
report(seen)
"""


@pytest.mark.parametrize(
    "loader",
    [
        "DataLoader(Stream(), 2)",
        pytest.param("DataLoader(Stream(), 2, num_workers=1)", marks=soak),
        pytest.param(
            "DataLoader(range(48), 2, sampler=DistributedSampler(range(48), shuffle=False))",
            marks=soak,
        ),
    ],
)
def test_a_loader_that_is_in_no_variable_gives_the_rest_of_all_the_rows(loader):
    got = goes_on(job := moved(START + DDP + STREAM.format(loader), 2, 1))
    done = 4 * steps_kept(job)
    assert got == [*range(0, done, 2), *range(done, 48)]


@soak
def test_a_generator_for_the_earlier_ranks_is_refused_and_loses_nothing():
    code = """
def batches(rank, world):
    while True:
        for first in range(rank, 48, world): yield [first]
source = batches(rank, world)
for number in range(12):
    step(rows := next(source))
report(rows)
"""
    job = moved(START + DDP + code, 2, 1)
    explains(job, "`batches` is a generator", "that it had", timeout=200)
    job.wait()
    job.resume(**hardware(2))
    assert gpus.reported(succeeds(job).logs())[1] == [22]


ACCUMULATING = """
opt = torch.optim.SGD(model.parameters(), 0.5)
loader = DataLoader(range(48), 6 // world, sampler=DistributedSampler(range(48)))
for epoch in range(2):
    for number, rows in enumerate(loader):
        with syncing(number % 4 == 3):
            (model(data[rows]) - data[rows]).square().mean().backward()
        if number % 4 == 3:
            opt.step(); opt.zero_grad()
        tick()
report(model(data))
"""
SYNCING = {
    "DDP": "model = DistributedDataParallel(net)\n"
    "def syncing(wanted): return contextlib.nullcontext() if wanted else model.no_sync()",
    "fully_shard": "model = fully_shard(net)\n"
    "def syncing(wanted): return contextlib.nullcontext(model.set_requires_gradient_sync(wanted))",
}


@soak
@pytest.mark.parametrize(("kind", "after"), [("DDP", 1), ("fully_shard", 3)])
def test_gradients_that_a_rank_had_not_sent_count(kind, after):
    code = START + SYNCING[kind] + ACCUMULATING
    got = goes_on(job := moved(code, 2, after, fate="7s"))
    assert steps_kept(job) % 4 and got == close(gpus.plainly(code)[1])


@soak
def test_a_schedule_that_asks_its_loader_for_the_length_goes_on_falling():
    code = """
loader = DataLoader(range(48), 4, sampler=DistributedSampler(range(48)))
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda done: 1 - done / (2 * len(loader)))
rates = []
for epoch in range(2):
    for rows in loader:
        step(rows); schedule.step(); rates.append(schedule.get_last_lr()[0])
report(rates == sorted(set(rates), reverse=True), rates[-1])
"""
    assert goes_on(moved(START + DDP + code, 2, 1)) == [True, pytest.approx(0)]


@soak
def test_accelerates_schedule_which_steps_once_for_each_rank_keeps_its_rates():
    code = """
import torch, accelerate
accelerator = accelerate.Accelerator()
model = torch.nn.Linear(2, 2)
opt = torch.optim.SGD(model.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 12 * accelerator.num_processes)
model, opt, schedule = accelerator.prepare(model, opt, schedule)
rates = []
for step in range(12):
    accelerator.backward(model(torch.ones(2, device=accelerator.device)).sum())
    opt.step(); schedule.step(); rates.append(round(schedule.get_last_lr()[0], 9)); tick()
report(rates)
"""
    assert goes_on(moved(code, 2, 1)) == close(gpus.plainly(code)[1])


LIBRARIES = {
    "Accelerate": """
import accelerate
library = accelerate.Accelerator()
model, opt, loader = library.prepare(model, opt, loader)
gather = library.gather
""",
    "Fabric": """
import lightning
library = lightning.Fabric(accelerator="cuda")
library.launch()
(model, opt), loader = library.setup(model, opt), library.setup_dataloaders(loader)
gather = library.all_gather
""",
}
SHUFFLED = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
opt = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(torch.arange(36), 2, shuffle=True)
{}
seen = [[], []]
for epoch in range(2):
    for number, rows in enumerate(loader):
        library.backward(model(rows[:, None].float()).mean()); opt.step(); opt.zero_grad()
        seen[epoch] += gather(rows).flatten().tolist(); tick()
report([(len(rows), len(set(rows))) for rows in seen])
"""


@soak
@pytest.mark.parametrize(
    ("library", "after"), [("Accelerate", 1), ("Accelerate", 3), ("Fabric", 3)]
)
def test_a_shuffled_epoch_has_each_row_once(library, after):
    job = moved(SHUFFLED.format(LIBRARIES[library]), 2, after, fate="7s")
    assert goes_on(job) == [36, 36, 36, 36] and steps_kept(job) == 6


@soak
def test_an_epoch_keeps_its_length_where_one_rank_has_another_sampler():
    job = moved(SHUFFLED.format(LIBRARIES["Fabric"]), 2, 1, fate="7s")
    count, _, *next_epoch = goes_on(job)
    assert (count, next_epoch) == (36, [36, 36]) and "repeat or skip" in job.status()["warnings"][0]
