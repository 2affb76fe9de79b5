"""Several processes, with gloo. A job's own uninterrupted run is what it is compared with."""

import re

import psutil
import pytest
from rigs import terminal
from rigs.bundles import result_in
from rigs.fate import digest
from rigs.jobs import command, configure, queue
from rigs.killing import kill_thrice

from jupyter_preempt import PreemptError
from jupyter_preempt.runner.system import proc

DDP = """
import time, torch, torch.distributed as dist
from fate import digest
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("gloo")
rank = dist.get_rank()
assert isinstance(dist.distributed_c10d._get_default_store()._underlying_non_prefix_store, dist.FileStore)
torch.manual_seed(0)
data = torch.randn(48 * dist.get_world_size(), 64)
layers = [torch.nn.Linear(64, 64), torch.nn.Dropout(), torch.nn.Linear(64, 64)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=0.01)
opt = torch.optim.Adam(model.parameters())
torch.manual_seed(rank)
loader = DataLoader(data, 8, sampler=DistributedSampler(data))
for epoch in range(5):
    loader.sampler.set_epoch(epoch)
    for x in loader:
        opt.zero_grad(); (model(x) - x).square().mean().backward(); opt.step()
        time.sleep(0.03)
    if rank == 0:
        for n in range(2):
            print(epoch, n, file=open("only-rank-0.txt", "a"), flush=True)
    dist.barrier()
print("RESULT", rank, digest(model.state_dict()), digest(torch.rand(1)), repr(open("only-rank-0.txt").read()))
dist.destroy_process_group()
"""


def results(job, count):
    terminal.succeeds(job)
    assert not job.status()["warnings"]
    return [result_in(terminal.preempt("logs", job.id, "--rank", n)) for n in range(count)]


def last_rank(pid):
    def rank(process):
        try:
            own = process.environ().get("JUPYTER_PREEMPT_TEAM") == team
            return int(process.environ()["RANK"]) if own else -1
        except psutil.Error:
            return -1

    team = psutil.Process(pid).environ()["JUPYTER_PREEMPT_TEAM"]
    return max(psutil.process_iter(), key=rank).pid


@pytest.mark.soak
def test_three_ranks_resume_exactly_when_one_is_killed():
    plain = results(queue(DDP, name="plain", ranks=3), 3)
    job = queue(DDP, ranks=3, every=4)
    kill_thrice(job, 40, seed=1, victim=last_rank)
    assert results(job, 3) == plain and len(set(plain)) == 3
    assert len(re.findall(r"Resuming from step [1-9]", job.logs())) >= 2
    model = job.pull("model")["model"]
    assert model(model.module[0].weight).shape == (64, 64)


@pytest.mark.confined
def test_two_nodes_resume_exactly(cluster, folder):
    configure('default = "slurm"', "[profiles.slurm]")
    (folder / "train.py").write_text(DDP)
    plain = results(command("python", "train.py", nodes=2), 2)
    job = command("python", "train.py", nodes=2, every=4)
    kill_thrice(job, 40, seed=2, victim=last_rank)
    assert results(job, 2) == plain
    assert len(re.findall(r"Resuming from step [1-9]", job.logs())) >= 2


def test_one_ranks_error_fails_the_job_and_is_named():
    job = queue(
        "import os, time\nfor n in range(999):\n    1 / ((n, os.environ['RANK']) != (3, '1'))\n    time.sleep(0.1)",
        ranks=2,
    )
    assert job.wait(60) == "failed"
    assert "Rank 1: ZeroDivisionError" in job.status()["message"]


def test_ranks_that_never_talk_are_saved_together(cells):
    job = cells.bundle(
        "import os, time\nresult = []\nfor n in range(9):\n    tick(); result.append(n)"
        "\n    time.sleep(0.01 + 0.02 * int(os.environ['RANK']))",
        ranks=2,
    )
    assert result_in(job.finish("2n 4")) == str(list(range(9)))
    assert result_in((job.run / "attempts/3/rank-1.log").read_text()) == str(list(range(9)))
    assert len(job.resumed_at) == 2


def test_nodes_are_refused_where_there_is_one():
    with pytest.raises(PreemptError, match="one machine for each job"):
        queue(DDP, nodes=2)


LIBRARIES = {
    "Trainer": """
import torch, transformers as t
from fate import digest
torch.manual_seed(0)
model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (160, 6))]
t.Trainer(model, t.TrainingArguments("out", use_cpu=True), train_dataset=rows).train()
""",
    "Lightning": """
import torch, lightning as L
from fate import digest
L.seed_everything(0)
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 4))
    def training_step(self, x):
        return (self.net(x) - x).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
model = Net()
L.Trainer(max_epochs=3, devices=2, strategy="ddp").fit(model, torch.utils.data.DataLoader(torch.randn(160, 4), 8))
""",
}


@pytest.mark.soak
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_librarys_ranks_resume_exactly(name):
    code = LIBRARIES[name] + "print('\\nRESULT', digest(model.state_dict()))"
    plain = results(queue(code, name="plain", ranks=2), 2)
    job = queue(code, ranks=2, every=3)
    kill_thrice(job, 30, seed=name)
    assert results(job, 2) == plain and plain[0] == plain[1]
    assert len(re.findall(r"Resuming from step [1-9]", job.logs())) == 3


@pytest.mark.soak
def test_sharded_state_resumes_exactly_and_is_pulled_whole():
    wrapped = "torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=0.01)"
    code = DDP.replace(
        wrapped, "fully_shard(torch.nn.Sequential(fully_shard(layers[0]), *layers[1:]))"
    )
    code = code.replace("model.state_dict()", "[p.full_tensor() for p in model.parameters()]")
    code = f"from torch.distributed.fsdp import fully_shard\n{code}"
    plain = results(queue(code, name="plain", ranks=2), 2)
    job = queue(code, ranks=2, every=4)
    kill_thrice(job, 40, seed=3, victim=last_rank)
    assert results(job, 2) == plain
    assert len(re.findall(r"Resuming from step [1-9]", job.logs())) == 3
    pulled = job.pull("model", "opt")
    assert digest(list(pulled["model"].values())) in plain[0]
    assert pulled["opt"]["state"]["0.weight"]["exp_avg"].shape == (64, 64)


def test_code_that_joins_ranks_only_under_a_launcher_runs_as_a_plain_process(cells):
    job = cells.bundle("""
        import os
        result = int(os.environ.get("RANK", -1))
        if result != -1:
            import torch
            torch.distributed.init_process_group("nccl")
    """)
    assert "RESULT -1" in job.finish()


MEETS = """
import os, psutil, torch, torch.distributed as dist
for again in range(2):
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    ports = [end.laddr.port for end in psutil.Process().net_connections() if end.status == "LISTEN"]
    is_open = int(os.environ["MASTER_PORT"]) in ports
    dist.destroy_process_group()
print("RESULT", total.item(), is_open)
"""


@pytest.mark.soak
def test_ranks_meet_without_opening_torchs_port():
    assert results(queue(MEETS, ranks=2), 2) == ["2.0 False"] * 2


@pytest.mark.parametrize(
    ("mount", "is_shared"),
    [
        ("nfs4 rw,local_lock=none", True),
        ("nfs rw,nolock,local_lock=all", False),
        ("lustre rw,flock", True),
        ("lustre rw,localflock", False),
        ("fuse.gcsfuse rw", False),
    ],
)
def test_nodes_meet_in_a_file_only_where_they_share_its_locks(mount, is_shared, monkeypatch):
    monkeypatch.setattr(proc, "_read", lambda _: f"disk / ext4 rw 0 0\nfar /home {mount} 0 0")
    assert proc.shares_locks_between_hosts("/home/me/job") == is_shared
