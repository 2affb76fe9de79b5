import pytest

SETUP = """
import random
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

random.seed(0); np.random.seed(0); torch.manual_seed(0)

class Noisy(Dataset):
    def __init__(self):
        self.x, self.own = torch.randn(12, 4), np.random.default_rng(3)
    def __len__(self):
        return len(self.x)
    def __getitem__(self, i):
        noise = torch.randn(4) + random.random() + np.random.rand() + self.own.random()
        return (self.x[i] + noise).float(), i % 3

model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))
losses = []
"""
SUMMARY = (
    "\nresult = losses, [t.tolist() for t in model.state_dict().values()], torch.rand(1).item()"
)
# Plain SGD by hand: torch's optimizers take seconds to import, in every attempt.
STEP = """
def step(x, y):
    tick()
    loss = nn.functional.cross_entropy(model(x), y)
    model.zero_grad(); loss.backward()
    for p in model.parameters():
        p.data -= 0.1 * p.grad
    losses.append(loss.item())
"""


@pytest.mark.parametrize(
    "options",
    [
        pytest.param("", marks=pytest.mark.soak),
        pytest.param(
            "generator=torch.Generator().manual_seed(5), drop_last=True", marks=pytest.mark.soak
        ),
        pytest.param("num_workers=2", marks=pytest.mark.soak),
        "num_workers=2, persistent_workers=True",
    ],
)
def test_a_shuffled_augmenting_loader_resumes_mid_epoch(cells, options):
    loop = f"""
loader = DataLoader(Noisy(), batch_size=3, shuffle=True, {options})
for epoch in range(4):
    for x, y in loader:
        step(x, y)
"""
    job = cells.assert_exact(SETUP + STEP + loop + SUMMARY, fate="2n 4n 2n 4")
    assert job.resumed_at[:3] == [2, 6, 8]


@pytest.mark.soak
def test_workers_that_are_spawned_find_the_notebooks_classes(cells):
    loop = """
if __name__ == "__main__":
    loader = DataLoader(Noisy(), batch_size=3, shuffle=True, num_workers=1, multiprocessing_context="spawn")
    for x, y in loader:
        step(x, y)
"""
    cells.assert_exact(SETUP + STEP + loop + SUMMARY, fate="2n")


@pytest.mark.soak
def test_iterable_data_sets_and_a_loader_stepped_by_hand(cells):
    loop = """
class Stream(IterableDataset):
    def __iter__(self):
        for i in range(9):
            yield torch.randn(4), i % 3
for x, y in DataLoader(Stream(), batch_size=3):
    step(x, y)
loader = DataLoader(Noisy(), batch_size=4, shuffle=True)
batches = iter(loader)
while len(losses) < 9:
    try:
        batch = next(batches)
    except StopIteration:
        batches = iter(loader)
        batch = next(batches)
    step(*batch)
"""
    cells.assert_exact(SETUP + STEP + loop + SUMMARY, fate="2n 3n 2n")


@pytest.mark.soak
def test_accumulation_a_scheduler_and_evaluation_inside_a_function(cells):
    loop = """
@torch.no_grad()
def evaluate(loader):
    model.eval()
    total = 0.0
    for x, y in loader:
        tick()
        out = model(x)
        total += out.sum().item() + out.requires_grad
    model.train()
    return total

def train(loader):
    opt = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: 0.9 ** n)
    for epoch in range(2):
        for i, (x, y) in enumerate(loader):
            tick()
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = nn.functional.cross_entropy(model(x), y) / 2
            loss.backward()
            if i % 2:
                opt.step(); opt.zero_grad(); schedule.step()
        losses.append(evaluate(loader))
        with torch.no_grad():
            for x, y in loader:
                tick(); losses.append(model(x).requires_grad)

train(DataLoader(Noisy(), batch_size=3, shuffle=True))
"""
    job = cells.assert_exact(SETUP + loop + SUMMARY, fate="3n 3n 4n")
    assert job.resumed_at == [3, 6, 10]


def test_a_checkpoint_waits_for_a_graph_that_will_be_used(cells):
    loop = """
total = 0
for i in range(12):
    tick()
    total = total + model(torch.randn(3, 4)).square().mean()
    if i % 3 == 2:
        model.zero_grad(); total.backward()
        for p in model.parameters():
            p.data -= 0.1 * p.grad
        losses.append(total.item())
        total = 0
"""
    job = cells.assert_exact(SETUP + loop + SUMMARY, fate="4n 2n")
    assert job.resumed_at == [6, 9]


@pytest.mark.parametrize("made", ["raw.exp()", "(raw * 0.3).clamp(-1, 1).softmax(-1)"])
def test_a_function_of_a_parameter_that_each_step_leaves_for_the_next_is_saved(cells, made):
    loop = f"""
raw = torch.randn(3, requires_grad=True)
scale = {made}
for i in range(6):
    raw.grad = None
    (scale * torch.randn(3)).sum().backward()
    raw.data -= raw.grad
    scale = {made}
    losses.append(raw.tolist())
    tick()
"""
    job = cells.assert_exact(SETUP + loop + SUMMARY, fate="2n 1n")
    assert job.resumed_at == [2, 3]


def test_tied_weights_views_and_hooks_stay_connected(cells):
    loop = """
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
model[1].weight = model[0].weight
as_array, first_row = model[0].bias.detach().numpy(), model[0].weight.data[0]
model[0].register_forward_hook(lambda module, given, out: losses.append(out.sum().item()))
model[1].bias.register_hook(lambda grad: grad * 2)
for i in range(4):
    as_array += 1; first_row *= 0.5
    step(torch.randn(3, 4), torch.tensor([0, 1, 2]))
"""
    cells.assert_exact(SETUP + STEP + loop + SUMMARY, fate="1n 2n")


def test_a_module_and_an_optimizer_whose_new_needs_an_argument(cells):
    cells.assert_exact(
        """
        import torch
        class Average(torch.nn.Linear):
            def __new__(cls, width, height): return super().__new__(cls)
        class Descent(torch.optim.SGD):
            def __new__(cls, parameters): return super().__new__(cls)
        torch.manual_seed(0)
        model = Average(2, 1); opt = Descent(model.parameters())
        for n in range(4):
            tick(); model(torch.ones(2)).backward(); opt.step()
        result = model.weight.tolist()
        """,
        fate="3n",
    )


def test_a_computed_tensor_keeps_the_memory_that_it_has(cells):
    """A view stays behind when its parameter gets other `.data`. FSDP then frees that memory."""
    cells.assert_exact(
        """
        import torch
        weight, other = (torch.nn.Parameter(torch.arange(6.0)) for _ in range(2))
        left_behind, freed = weight[1:3], other[2:]
        weight.data, other.data = torch.ones(6), torch.ones(2)
        freed.untyped_storage().resize_(0)
        total = weight + other.sum()
        alias = total.detach()
        for n in range(6):
            tick(); alias += 1; weight.data += 1
        result = left_behind.tolist(), total.tolist(), freed.shape
        """,
        fate="4n",
    )


@pytest.mark.soak
def test_what_is_compiled_stays_compiled(cells):
    cells.assert_exact(
        """
        import torch
        torch.manual_seed(0)
        def doubling(graph, inputs):  # So that it shows whether it has been used.
            return lambda *given: [2 * part for part in graph(*given)]
        first, second = torch.compile(torch.nn.Linear(2, 2), backend=doubling), torch.nn.Sequential(torch.nn.Linear(2, 2))
        class Own(torch.nn.Module):
            def forward(self, x): return x.cos()
        third = Own(); third.compile(backend=doubling)
        @torch.compile(backend=doubling)
        def last(x): return x.sin()
        result = []
        for n in range(4):
            tick(); result.append(last(third(second(first(torch.rand(2))))).tolist())
        """,
        fate="2n",
    )
