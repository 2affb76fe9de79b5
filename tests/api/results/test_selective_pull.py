"""`pull` by name fetches and loads what that name needs."""

import pytest
from rigs import terminal
from rigs.jobs import folder_of, on_backends, queue

TRAINING = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(1024, 1024)
opt, other = torch.optim.Adam(model.parameters()), torch.rand(1 << 20)
for step in range(3):
    opt.zero_grad(); model(other[:1024]).square().mean().backward(); opt.step(); opt.zero_grad()
total = model.weight.max().item()
"""
WEIGHTS = 4 << 20


def test_an_optimizer_comes_only_if_it_is_named_or_the_kernel_has_it(kernel):
    job = terminal.succeeds(queue(TRAINING))
    kernel.run(f"%preempt pull {job.id} model total")
    assert kernel.value("model.weight.max().item() == total and 'opt' not in globals()")
    holds = (
        "opt.param_groups[0]['params'][0] is model.weight, opt.state[model.weight]['step'].item()"
    )
    kernel.run(f"%preempt pull {job.id} model opt")
    assert kernel.value(holds) == (True, 3)
    kernel.run(f"%preempt pull {job.id} model")
    assert kernel.value(holds) == (True, 3)


def test_nor_does_the_data_that_only_a_trainer_ties_to_the_model():
    more = "trainer, layer = {'opt': opt, 'data': other}, [model]"
    assert sorted(terminal.succeeds(queue(TRAINING + more)).pull("model")) == ["layer", "model"]


@pytest.mark.parametrize("ending", ["", "for step in range(2):\n    assert not step"])
def test_the_pieces_of_other_values_are_not_read(ending):
    job = queue(TRAINING + ending, every=1, max_restarts=0)
    assert job.wait() == ("failed" if ending else "succeeded")
    whole = job.pull("model", "opt")
    weights = whole["model"].weight.detach().numpy().tobytes()
    pieces = folder_of(job).checkpoints.pieces.folder
    others = [
        p for p in pieces.iterdir() if p.stat().st_size == WEIGHTS and p.read_bytes() != weights
    ]
    assert len(others) >= 3
    for piece in others:
        piece.unlink()
    assert job.pull("model")["model"].weight.equal(whole["model"].weight)


@on_backends("far")
def test_from_another_host_only_its_pieces_are_fetched(backend):
    job = terminal.succeeds(queue(TRAINING, every=100))

    def fetched():
        return sum(p.stat().st_size for p in folder_of(job).checkpoints.pieces.folder.glob("*"))

    pulled = job.pull("model", "total")
    assert pulled["model"].weight.max().item() == pulled["total"]
    assert WEIGHTS <= fetched() < 1.1 * WEIGHTS
    assert job.pull("opt")["opt"].state and fetched() > 3 * WEIGHTS


def test_a_pull_by_name_leaves_a_trainers_large_checkpoints_out(folder, kernel):
    job = terminal.succeeds(
        queue("""
import os
os.makedirs("out/checkpoint-5"); os.makedirs("out/final")
for name, size in ("checkpoint-5/optimizer.pt", 101 << 20), ("checkpoint-5/model.bin", 9), ("final/model.bin", 9):
    with open(f"out/{name}", "wb") as file:
        file.write(bytes(size))
model = 1
""")
    )
    assert "out/checkpoint-5. `preempt pull" in kernel.run(f"%preempt pull {job.id} model").text
    assert [path.name for path in (folder / "out").iterdir()] == ["final"]
    terminal.preempt("pull", job.id)
    assert (folder / "out/checkpoint-5/optimizer.pt").stat().st_size == 101 << 20
