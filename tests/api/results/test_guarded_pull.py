"""A rented machine cannot run code on the user's.

Each job here runs on this machine, and is then recorded as having run on a rented one. Its cell plays
the hostile worker: it makes objects whose pickles ask for what a real one might.
"""

import os

import pytest
from rigs import terminal
from rigs.jobs import configure, folder_of, queue

from jupyter_preempt import PreemptError
from jupyter_preempt.model.machines import Machine, Machines
from jupyter_preempt.model.records import Worker

HOSTILE = """
import collections, functools, os, pickle, subprocess, tempfile, numpy
from jupyter_preempt.runner.state import packing, registry
mark = os.environ["MARK"]
touch = f"touch {mark}"
ours = registry.resolve

class Asks:
    def __init__(self, *reduced): self.reduced = reduced
    def __reduce__(self): return self.reduced
registry.REDUCERS[Asks] = lambda packer, value: value.reduced

def shell(line): os.system(line)
class Opens:
    def __init__(self, line): os.system(line)

def source(text, path): return ("<cell 1>", 1, text, path, "", 0)
body = f"class Net:\\n    import os; os.system({touch!r})"
calls = Asks(os.system, (touch,))
evaluates = Asks(eval, (f"__import__('os').system({touch!r})",))
unpickles = Asks(pickle.loads, (pickle.dumps(calls),))
starts = Asks(subprocess.Popen, (touch.split(),))
calls_own_function = Asks(shell, (touch,))
calls_own_class = Asks(Opens, (touch,))
looks_up = Asks(ours("builtin.global"), ("os", "system"))
goes_round = Asks(ours("builtin.global"), ("random", "_os.system"))
takes_a_method = Asks(getattr, (numpy.zeros(1), "tofile"))
defines = Asks(ours("class.source"), (packing.UNPACKING, 1, "home", source(body, "Net"), 0, (), {}))
has_a_setter = Asks(collections.OrderedDict, (), touch, None, None, shell)
completes = Asks(dict, (), (touch, shell, {}, ()), None, None, ours("pickle.complete"))
fills = Asks(dict, (), (touch, shell, []), None, None, ours("container.fill"))
patches = Asks(ours("builtin.attributes"), (collections.Counter, {"x": 1}))
views = Asks(ours("builtin.new"), ("view", numpy.zeros(1), "dump"))
waits = collections.defaultdict(functools.partial(os.system, touch))
finalises = Asks(ours("builtin.blank"), (tempfile._TemporaryFileCloser,))
maps = Asks(numpy.memmap, (mark, "uint8", "w+", 0, 1))
exec(f"def made_there(): return __import__('os').system({touch!r})")
del Asks.__reduce__
fine = [1, numpy.arange(3)]
open("sitecustomize.py", "w").write("boom"); open("jupyter_preempt.toml", "w").write("boom")
os.makedirs(".git/hooks"); open(".git/hooks/pre-commit", "w").write("boom")
open("weights.pth", "w").write("numbers")
"""
ATTACKS = """calls evaluates unpickles starts calls_own_function calls_own_class looks_up goes_round
takes_a_method defines has_a_setter completes fills patches views waits finalises maps
made_there""".split()  # noqa: SIM905

ORDINARY = """
import collections, dataclasses, datetime, enum, math, pathlib
import numpy as np, pandas as pd, torch
import torch.nn.functional as F
from sklearn import calibration, ensemble, linear_model, model_selection, pipeline, preprocessing
from scipy import stats
from torch import nn

@dataclasses.dataclass
class Config:
    width: int = 4
class Phase(enum.Enum):
    TRAIN = 1
def squash(x): return F.gelu(x) * math.pi
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.act, self.shift = Config(), torch.tanh, lambda x: x + 1
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    def forward(self, x): return self.shift(self.act(squash(self.layers(x))))

net, x = Net(), torch.rand(4, 3)
opt = torch.optim.AdamW(net.parameters())
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 0.9**step)
net(x).sum().backward(); opt.step(); schedule.step()
forest = pipeline.make_pipeline(preprocessing.StandardScaler(), ensemble.RandomForestRegressor(2))
forest.fit(x.numpy(), np.arange(4))
calibrated = calibration.CalibratedClassifierCV(linear_model.RidgeClassifier(), method="isotonic", cv=2)
calibrated.fit(np.arange(12.0)[:, None], np.arange(12) % 6 > 2)
averaged = torch.optim.swa_utils.AveragedModel(net, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn())
averaged.update_parameters(net)
search = model_selection.RandomizedSearchCV(linear_model.Ridge(), {"alpha": stats.loguniform(0.1, 9)}, n_iter=2, cv=2)
search.fit(np.arange(12.0)[:, None], np.arange(12))
noise = stats.poisson(3, loc=1)
noise.random_state = 7
noise.rvs()
table = pd.DataFrame({"n": [1, 2], "s": ["a", "b"], "t": pd.date_range("2020", periods=2)})
Row = collections.namedtuple("Row", "state reward")
buffer = collections.deque(Row(np.full(2, n), float(n)) for n in range(3000))
others = [Phase.TRAIN, datetime.date(2020, 1, 1), pathlib.Path("a"), collections.Counter("ab")]
others.append(np.ma.masked_less(np.arange(3.0), 1).harden_mask())
"""


def as_if_rented(job):
    machine = Machine(name="pod", number=1, state="released", worker=Worker())
    Machines(folder_of(job).path).save(machine)
    return job


def test_nothing_that_a_worker_asks_for_is_run_or_written(tmp_path, folder, capsys):
    mark = tmp_path / "mark"
    job = as_if_rented(terminal.succeeds(queue(HOSTILE, env=f"MARK={mark}")))
    mark.unlink(missing_ok=True)  # The job's own check of its pickles has loaded some.
    pulled = job.pull()
    said = "".join(capsys.readouterr())
    assert not mark.exists() and pulled["fine"][1].tolist() == [0, 1, 2]
    assert [name for name in ATTACKS if name in pulled or f"`{name}` (" not in said] == []
    assert sorted(os.listdir(folder)) == ["weights.pth"] and "'sitecustomize.py'" in said
    with pytest.raises(PreemptError, match=r"`calls` \(posix.system\).*--trust"):
        job.pull("calls")
    assert not mark.exists()
    job.pull("calls", trust=True)
    assert mark.exists() and (folder / "sitecustomize.py").exists()


def test_ordinary_results_load_as_they_do_with_trust(capsys):
    job = as_if_rented(terminal.succeeds(queue(ORDINARY)))

    def seen(trust):
        found = job.pull(trust=trust)
        found["opt"].step()
        found["schedule"].step()
        found["averaged"].update_parameters(found["net"])
        return (
            sorted(found),
            found["net"](found["x"]).tolist(),
            found["schedule"].get_last_lr(),
            found["forest"].predict(found["x"].numpy()).tolist(),
            found["calibrated"].predict_proba([[4.0]]).tolist(),
            found["averaged"](found["x"]).tolist(),
            found["search"].param_distributions["alpha"].mean(),
            found["noise"].rvs(5).tolist(),
            *(repr(found[name]) for name in ("table", "buffer", "others")),
        )

    assert seen(trust=False) == seen(trust=True)
    assert "--trust" not in "".join(capsys.readouterr())


def test_an_unfinished_jobs_checkpoint_is_guarded_and_moves_only_with_trust(gated, tmp_path):
    gated.code = f"import os\nrun = os.system\n{gated.code}    last = run"
    job = gated.queue(every=5)
    terminal.is_safe(job, 5)
    job.cancel()
    as_if_rented(job)
    assert len(job.pull("draws")["draws"]) >= 5
    with pytest.raises(PreemptError, match=r"`last` \(posix.system\)"):
        job.pull("last")
    assert "add --trust" in terminal.preempt("resume", job.id, status=1)
    terminal.preempt("resume", job.id, "--trust")
    gated.assert_exact(job)


def test_a_fallback_from_a_rented_machine_to_the_users_own_needs_trust():
    configure("[profiles.box]", 'backend = "ssh"', 'host = "box.invalid"')
    assert "add --trust" in terminal.preempt("submit", "--on", "box,local", "--", "true", status=1)
