"""A member gives what the notebook would, had it been written with the member's values."""

import itertools

import pytest
from rigs import terminal
from rigs.bundles import SHOW, result_in
from rigs.jobs import folder_of
from rigs.kernel import submitting
from rigs.sweeps import most_at_once
from rigs.waiting import until

import jupyter_preempt as preempt

TORCH = [
    "import torch\nfrom fate import digest\nlr, seed = {lr}, {seed}",
    "torch.manual_seed(0)\nx = torch.randn(20, 4)",
    "torch.manual_seed(seed)\nmodel = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())",
    "opt = torch.optim.SGD(model.parameters(), lr)\nschedule = torch.optim.lr_scheduler.StepLR(opt, 2)",
    """for step in range(6):
    tick(); opt.zero_grad(); model(x).square().mean().backward(); opt.step(); schedule.step()
result = digest(model.state_dict())""",
]
PLAIN = [
    "import random\nimport numpy as np\nlr = {lr}\nseed = {seed}",
    "class Descent:\n    def __init__(self, rate): self.rate = rate\nconfig = dict(rate=0)",
    "config['rate'] = lr * 2\nopt = Descent(**config)\ndef noise(): return random.random() * lr",
    "np.random.seed(seed); random.seed(1)",
    "w = np.random.rand(2)\nalias = w\nfirst = random.random()",
    """for step in range(6):
    tick(); w -= opt.rate * w + noise() + np.random.rand()
result = alias.tolist(), first""",
]


@pytest.mark.parametrize(
    "cells", [PLAIN, pytest.param(TORCH, marks=pytest.mark.soak)], ids=["numpy", "torch"]
)
def test_what_was_derived_is_rebuilt_for_each_member(cells, kernel):
    first, *rest, training = cells
    kernel.run(first.format(lr=0.1, seed=0), *rest)
    options = "--name s --sweep lr=0.1,0.3 --sweep seed=0,1 --every 1 --env FATE=3n"
    assert "a sweep of 4 jobs" in kernel.submit(training + SHOW, options).text
    found = [result_in(terminal.succeeds(job).logs()) for job in preempt.sweep("s").jobs]
    plain = [
        result_in(kernel.run(first.format(lr=lr, seed=seed), *rest, training + SHOW).text)
        for lr, seed in itertools.product((0.1, 0.3), (0, 1))
    ]
    assert found == plain and len(set(plain)) == 4
    assert all("Resuming from" in job.logs() for job in preempt.sweep("s").jobs)


def test_a_sweep_that_would_give_identical_runs_is_refused(kernel):
    def refusal(cell, name="lr"):
        return kernel.refuses(submitting(cell, f"--sweep {name}=1,2"))

    kernel.run("import os\nlr = 0.1\nw = [1.0]")
    assert "would all be the same run" in refusal("print(lr)\nw[0] += 1")
    assert "would all be the same run" in refusal("w[0] += lr", name="rate")
    kernel.run("for n in range(3): pass")
    assert "in a statement of its own" in refusal("w[0] += n", name="n")
    kernel.run(
        "class Model:\n    def fit(self, rate): self.w = rate\nmodel = Model()", "model.fit(lr)"
    )
    assert "`model` comes from `lr`" in refusal("model.w += 1")
    kernel.run("os.environ['RATE'] = str(lr)")
    assert "puts it into a module" in refusal("x = lr")
    said = terminal.preempt("submit", "--sweep", "n=1,2", "--", "echo", "n", status=1)
    assert "does not use `n`" in said and not preempt.jobs()


def test_a_swept_value_stays_text_in_a_command(folder):
    values = ["$(touch pwned)", "a b"]
    for name, words in {"a": ["echo", "{v}"], "b": ["sh", "-c", 'echo "$v"']}.items():
        terminal.preempt("submit", "--name", name, "--sweep", f"v={','.join(values)}", "--", *words)
        assert [terminal.succeeds(job).logs().strip() for job in preempt.sweep(name).jobs] == values


def test_the_group_keeps_its_cap_and_is_compared_retried_cancelled_and_removed(kernel, tmp_path):
    kernel.run(
        f"import os, time\nx = 0\ngate = {str(tmp_path / 'gate')!r}\nbig = os.urandom(9 << 20)"
    )
    cell = "for i in range(3):\n    loss = (x - 2) ** 2 + 1 / len(big)\n"
    cell += (
        "while not os.path.exists(gate): time.sleep(0.05)\nassert x < 3 or 'MENDED' in os.environ"
    )
    kernel.submit(cell, "--name s --sweep x={range(4)} --max-parallel 2")
    sweep = preempt.sweep("s")
    until(lambda: [job.state for job in sweep.jobs] == ["running"] * 2 + ["queued"] * 2)
    assert (
        "still active" in kernel.submit(cell, "--name s --sweep x={range(4)} --max-parallel 2").text
    )
    assert "Waiting for its turn" in terminal.preempt("why", "s")
    assert "4 cancelled" in terminal.preempt("cancel", "s")
    assert not sweep.jobs[3].status()["attempts"]
    (tmp_path / "gate").touch()
    sweep.resume()
    assert sweep.wait(60) == ["succeeded"] * 3 + ["failed"]
    terminal.preempt("resume", "s", "--env", "MENDED=1")
    assert "4 succeeded" in terminal.preempt("wait", "s")
    assert most_at_once(sweep) == 2
    assert [(row["x"], round(row["loss"])) for row in sweep.table()] == [
        (0, 4),
        (1, 1),
        (2, 0),
        (3, 1),
    ]
    assert "--lowest METRIC" in kernel.refuses("%preempt pull s")
    assert "The best is s-2, with x=2" in kernel.run("%preempt pull s loss --lowest loss").text
    assert kernel.value("loss") == 1 / (9 << 20) and sweep.best("loss", highest=True).name == "s-0"
    pieces = [folder_of(job).bundle.folder.glob("pieces/**/*") for job in sweep.jobs]
    assert len({max(found, key=lambda p: p.stat().st_size).stat().st_ino for found in pieces}) == 1
    terminal.preempt("rm", "s-0")
    assert len(sweep.jobs[0].pull("big")["big"]) == 9 << 20
    terminal.preempt("rm", "s")
    assert not preempt.jobs()
