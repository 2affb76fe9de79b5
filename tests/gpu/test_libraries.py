"""A kernel that sees no GPU submits to one. The job is compared with its own uninterrupted run."""

import re

import pytest
from rigs.bundles import result_in
from rigs.killing import kill_thrice
from rigs.terminal import succeeds

import jupyter_preempt as preempt

pytestmark = [pytest.mark.gpu, pytest.mark.real, pytest.mark.timeout(560)]

START = """
import time, torch
from fate import digest
from torch import nn
torch.use_deterministic_algorithms(True)
device = "cuda" if torch.cuda.is_available() else "cpu"
"""
NET = """
x = torch.randn(256, 32, device=device)
model = nn.Sequential(nn.Linear(32, 256), nn.BatchNorm1d(256), nn.Dropout(), nn.Linear(256, 32)).to(device)
"""
LOOP = """
for step in range(40):
    with torch.autocast(device):
        loss = (forward(x + torch.randn_like(x)) - x).square().mean()
    opt.zero_grad(); scaler.scale(loss).backward(); scaler.step(opt); scaler.update(); time.sleep(0.02)
assert scaler.get_scale() > 2**16 and all(s["exp_avg"].is_cuda for s in opt.state.values())
where = x.device.type
"""
AMP = (
    NET
    + "opt = torch.optim.Adam(model.parameters())\nscaler = torch.amp.GradScaler(growth_interval=9)\n"
)
CASES = {
    "scaler": (AMP + "forward = model", LOOP),
    "compiled above": (AMP + "forward = torch.compile(model)", LOOP),
    "compiled in the cell": (AMP, "forward = torch.compile(lambda x: model(x).tanh())" + LOOP),
    "NCCL": (
        AMP,
        "import torch.distributed as dist\n"
        "dist.init_process_group('nccl', 'tcp://127.0.0.1:29500', world_size=1, rank=0)\n"
        "forward = nn.parallel.DistributedDataParallel(model)" + LOOP,
    ),
    "FSDP": (
        NET + "scaler = torch.amp.GradScaler(growth_interval=9)",
        "import torch.distributed as dist\nfrom torch.distributed.fsdp import fully_shard\n"
        "dist.init_process_group('nccl', 'tcp://127.0.0.1:29600', world_size=1, rank=0)\n"
        "forward = fully_shard(model)\nopt = torch.optim.Adam(model.parameters())" + LOOP,
    ),
    "Trainer": (
        """
import peft, transformers as t
model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2))
model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.1, fan_in_fan_out=True))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (120, 16))]
trainer = t.Trainer(model, t.TrainingArguments("out", fp16=torch.cuda.is_available()), train_dataset=rows)
""",
        "trainer.train()\nassert trainer.accelerator.scaler\nwhere = model.device.type",
    ),
    "Accelerate": (
        NET + "import accelerate\naccelerator = accelerate.Accelerator(mixed_precision='bf16')\n"
        "model, opt, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), "
        "torch.utils.data.DataLoader(torch.randn(160, 32), 8, shuffle=True))",
        "for epoch in range(2):\n    for rows in loader:\n"
        "        accelerator.backward(model(rows).square().mean()); opt.step(); opt.zero_grad()\n"
        "        time.sleep(0.02)\nwhere = rows.device.type",
    ),
    "Lightning": (
        """
import lightning as L
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Dropout(), nn.Linear(4, 4))
    def training_step(self, x):
        global where
        where = x.device.type; time.sleep(0.02)
        return (self.net(x) - x).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
model, trainer = Net(), L.Trainer(max_epochs=4, precision="16-mixed")
loader = torch.utils.data.DataLoader(torch.randn(80, 4), 8, shuffle=True)
""",
        "trainer.fit(model, loader)",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_trains_on_the_gpu_resumes_exactly_and_comes_back(name, new_kernel):
    setup, cell = CASES[name]
    cell += "\nweights = [getattr(p, 'to_local', p.detach)().detach() for p in model.parameters()]"
    cell += "\nprint('\\nRESULT', where, digest(weights), digest(torch.rand(1, device='cuda')))"
    kernel = new_kernel(env={"CUDA_VISIBLE_DEVICES": ""})
    kernel.run(START, "torch.manual_seed(0)", setup)
    assert kernel.value("device") == "cpu"
    options = "--env CUDA_VISIBLE_DEVICES=0 --env CUBLAS_WORKSPACE_CONFIG=:4096:8 --every 3"
    kernel.submit(cell, f"--name plain {options}")
    plain = result_in(succeeds(preempt.job("plain")).logs())
    kernel.submit(cell, f"--name killed {options}")
    job = preempt.job("killed")
    kill_thrice(job, 40, seed=name)
    assert result_in(succeeds(job).logs()) == plain and plain.startswith("cuda")
    assert len(re.findall(r"Resuming from step [1-9]", job.logs())) == 3
    assert not job.status()["warnings"]
    kernel.run("%preempt pull killed weights model")
    assert kernel.value("weights[0].device.type") == "cpu"
    assert kernel.value("digest(weights)") == plain.split()[1]
