"""`--from` goes on with what the user has mended in the kernel."""

import pytest
from rigs.bundles import result_in

import jupyter_preempt as preempt

SUMS = """
for i in range(6):
    total += check(holder.data[i]) + view[i] + 0 * data[i]
result = float(total)
"""


@pytest.mark.parametrize(
    ("mend", "options", "expected"),
    [
        ("data[4] = 4", "", 30.0),
        ("data = np.array([9, 9, 9, 9, 4, 5, 6.0]); view = data[:]", "--send data", 30.0),
    ],
)
def test_mended_data_is_taken(kernel, mend, options, expected):
    kernel.run(
        """
        import types, numpy as np
        data = np.array([0, 1, 2, 3, np.nan, 5]); view = data[:]; total = 0
        holder = types.SimpleNamespace(data=data)
        def check(x): assert x == x; return x
    """
    )
    kernel.submit(SUMS, "--every 1 --name one")
    assert preempt.jobs()[0].wait() == "failed"
    kernel.run(mend)
    job = kernel.finish(SUMS, f"--from one {options}")
    assert float(result_in(job.logs())) == expected and not job.status()["warnings"]


SET_UP = """
opt = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5)
schedule = torch.optim.lr_scheduler.StepLR(opt, 2, 0.5)
"""
TRAINS = """
for i in range(epochs):
    rates.append(opt.param_groups[0]["lr"]); opt.step(); schedule.step()
result = lr, rates
"""


@pytest.mark.parametrize("is_in_the_cell", [False, True])
def test_an_edited_rate_is_the_one_that_trains(kernel, is_in_the_cell):
    kernel.run("import torch\nmodel = torch.nn.Linear(1, 1); lr, epochs, rates = 1.0, 3, []")
    before, cell = ("pass", SET_UP + TRAINS) if is_in_the_cell else (SET_UP, TRAINS)
    kernel.run(before)
    kernel.finish(cell, "--name one")
    kernel.run("lr, epochs = 0.25, 5", before)
    job = kernel.finish(cell, "--from one")
    assert result_in(job.logs()) == "(0.25, [1.0, 1.0, 0.5, 0.125, 0.0625])"
    assert not job.status()["warnings"]
    if not is_in_the_cell:
        assert "`opt.param_groups[0]['lr']` from 1.0 to 0.25" in " ".join(job.status()["notes"])
        kernel.run("opt = torch.optim.Adam(model.parameters())")
        assert "has the type Adam now" in kernel.refuses(f"%%preempt_submit --from one{TRAINS}")


def test_an_edited_cached_function_and_a_long_list_are_taken(kernel):
    cached = "import functools\n@functools.cache\ndef f(x): return {} * x"
    cell = "for i in range(n):\n    seen.append((f(1), table[-1]))\nresult = seen"
    kernel.run(cached.format(2), "n, seen, table = 1, [], [0] * 5000")
    kernel.finish(cell, "--name one")
    kernel.run(cached.format(3), "n, table[-1] = 2, 7")
    assert result_in(kernel.finish(cell, "--from one").logs()) == "[(2, 0), (3, 7)]"
