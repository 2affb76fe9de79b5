"""Time away does not count against a budget.

No test measures time. Each job gets a `time` module whose clocks go one second for each step, and
jump between attempts: the wall clock by a day, and the others to another origin.
"""

import ast
import time

import pytest
from rigs import terminal
from rigs.bundles import result_in
from rigs.jobs import command

import jupyter_preempt as preempt

CLOCKS = """
import datetime, os, sys, time
def install():
    attempt, real = int(os.environ.get("JUPYTER_PREEMPT_ATTEMPT", 0)), dict(vars(time))
    def now(name):
        return (1.9e9 + 86400 * attempt if name == "time" else 5000.25 - 900 * attempt) + time.steps
    def clock(name, scale):
        def read():
            caller = sys._getframe(1).f_globals["__name__"]
            if caller in ("__main__", "budget") or caller.endswith(("state.clocks", "callbacks.timer")):
                return now(name) if scale == 1 else int(now(name) * 4) * scale // 4
            return real[name + "_ns" * (scale > 1)]()
        read.__module__, read.__qualname__ = "time", name + "_ns" * (scale > 1)
        return read
    time.steps, time.wall = 0, lambda: now("time")
    for name in ("time", "monotonic", "perf_counter", "process_time"):
        setattr(time, name, clock(name, 1)); setattr(time, name + "_ns", clock(name, 10**9))
install()
"""
BUDGET = """
import time
IMPORTED = time.monotonic()
class Budget:
    def __init__(self, seconds, clock=time.perf_counter):
        self.clock, self.until = clock, clock() + seconds
    def left(self): return self.until - self.clock()
def since(start): return time.time() - start
def age(): return time.monotonic() - IMPORTED
"""
SET_UP = """
import dataclasses, datetime as dt, time, budget
from time import process_time as cpu
class datetime:
    now = staticmethod(lambda: dt.datetime.fromtimestamp(time.wall()))
@dataclasses.dataclass
class Run:
    began: float
class Span:
    def __init__(self, until): self.until = until
def stopwatch():
    start = time.monotonic()
    return lambda: time.monotonic() - start
t0, n = time.time(), 0
deadline, nanos, used, millis = time.time() + 50, time.monotonic_ns(), cpu(), int(time.time() * 1000)
ends = datetime.now() + dt.timedelta(seconds=50)
limit, watch, state, run = budget.Budget(50), stopwatch(), {"began": time.time()}, Run(began=time.time())
pair, laps, never = (time.perf_counter(), 0), [time.perf_counter()], 0.0
span, fixed, stamp, stamps, rows = Span(5000.25), 2e9, time.time(), [], []
def step(_=None):
    global n
    n += 1; time.steps += 1; now = time.time(); stamps.append(now); laps.append(time.perf_counter())
    rows.append([
        now - t0, deadline - time.time(), (time.monotonic_ns() - nanos) / 1e9, cpu() - used,
        (time.time() * 1000 - millis) / 1000, (ends - datetime.now()).total_seconds(), limit.left(), watch(),
        budget.since(state["began"]), time.time() - run.began, time.perf_counter() - pair[0],
        laps[-1] - laps[0], budget.age(), time.time() < fixed,
    ])
"""
LOOP = """
def train():
    begin = time.time()
    while time.time() - begin < 6:
        tick(); step()
train()
"""
REPORT = "\nresult = rows, stamps, (stamp, fixed, span.until)"
ROWS = [[n, 50 - n, n, n, n, 50 - n, 50 - n, n, n, n, n, n, n, True] for n in range(1, 7)]
DAY = 86400


@pytest.fixture
def stepped(folder, site_packages):
    """For `env`: makes each process of a job install the clocks as it starts."""
    (folder / "budget.py").write_text(BUDGET)
    (folder.parent / "clocks-packages").mkdir()
    (folder.parent / "clocks-packages/sitecustomize.py").write_text(CLOCKS)
    return f"{folder.parent / 'clocks-packages'}:{site_packages}"


@pytest.mark.parametrize(
    "loop", [LOOP, "import tinylib\ntinylib.Model().fit(6, step)"], ids=["own", "library"]
)
def test_a_budget_counts_only_the_steps_that_are_kept(folder, stepped, tinylib, tmp_path, loop):
    (folder / "train.py").write_text(
        f"from fate import tick\n{SET_UP}{loop}{REPORT}\nprint('RESULT', result)"
    )
    env = ["FATE=2n 4s", f"PYTHONPATH={stepped}:{tmp_path / 'site-packages'}"]
    job = terminal.succeeds(command("python", "train.py", every=2, env=env))
    rows, stamps, untouched = ast.literal_eval(result_in(job.logs()))
    assert rows == ROWS
    assert [int((stamp - 1.9e9) // DAY) for stamp in stamps] == [1, 1, 2, 2, 3, 3]
    assert untouched == (1.9e9 + DAY, 2e9, 5000.25)
    assert not job.status()["warnings"]


def test_a_script_with_only_a_loop_and_a_budget_makes_all_its_steps(folder, stepped):
    (folder / "train.py").write_text("""
import time, fate
t0, n = time.time(), 0
while time.time() - t0 < 5:
    fate.tick(); n += 1; time.steps += 1
print("RESULT", n)
""")
    job = command("python", "train.py", every=1, env=["FATE=2n", f"PYTHONPATH={stepped}"])
    assert result_in(terminal.succeeds(job).logs()) == "5" and "Resuming from" in job.logs()


def test_a_start_from_the_kernel_does_not_count_the_queue(new_kernel, stepped):
    kernel = new_kernel(env={"PYTHONPATH": stepped})
    kernel.run(SET_UP, "step(); step()")
    job = kernel.finish(
        f"while time.time() - t0 < 6:\n    tick(); step(){REPORT}",
        f"--env PYTHONPATH={stepped}",
        "2n",
    )
    rows, _, untouched = ast.literal_eval(result_in(job.logs()))
    assert rows == ROWS and untouched == (1.9e9, 2e9, 5000.25)
    assert "t0" not in preempt.jobs()[0].pull()


def test_the_real_clock_is_left_alone_and_a_start_in_a_history_is_told_of(cells):
    job = cells.bundle("""
        import time
        stamps = [time.time()]
        for i in range(3):
            tick(); stamps.append(time.time())
            if time.time() - stamps[0] > 1000: break
        result = stamps
    """)
    before = time.time()
    stamps = [before, *ast.literal_eval(result_in(job.finish("2n"))), time.time()]
    assert stamps == sorted(stamps)
    assert len(job.warnings) == 1 and "`stamps`" in job.warnings[0]


@pytest.mark.soak
def test_lightnings_time_limit_counts_only_its_steps(folder, stepped):
    (folder / "train.py").write_text("""
import time, torch, lightning as L
from fate import tick
class Net(L.LightningModule):
    def __init__(self):
        super().__init__(); self.net = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        tick(); time.steps += 1
        return self.net(batch).sum()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
trainer = L.Trainer(max_time={"seconds": 7}, max_epochs=9, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(5, 1)))
print("RESULT", trainer.global_step)
""")
    job = command("python", "train.py", every=1, env=["FATE=3n", f"PYTHONPATH={stepped}"])
    assert result_in(terminal.succeeds(job).logs()) == "7" and "Resuming from" in job.logs()


def test_an_explicit_loops_budget_goes_on(folder, stepped):
    (folder / "train.py").write_text("""
import time, fate, jupyter_preempt as preempt
deadline = time.time() + 7
def main():
    began, rows = time.monotonic(), []
    for i in preempt.loop(range(99), rows=rows):
        if time.time() >= deadline: break
        fate.tick(); time.steps += 1; rows.append(time.monotonic() - began)
    print("RESULT", rows)
main()
""")
    job = command("env", "python", "train.py", every=1, env=["FATE=3n 2n", f"PYTHONPATH={stepped}"])
    assert ast.literal_eval(result_in(terminal.succeeds(job).logs())) == [1, 2, 3, 4, 5, 6, 7]
    assert job.logs().count("Resuming from") == 2
