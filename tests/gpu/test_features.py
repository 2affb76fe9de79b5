"""What only GPU users run. Each job is evicted twice, and compared with a plain run."""

import os

import pytest
from rigs import gpus, parts

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

START = """
import torch
from torch import nn
from fate import digest
torch.manual_seed(0)
x = torch.randn(16, 64, device="cuda")
model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 64)).cuda()
"""
END = "\nresult = digest([p.detach() for p in model.parameters()])"
CASES = {
    "a checkpoint between the scaler's calls": """
opt, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(growth_interval=2)
for step in range(6):
    with torch.autocast("cuda"):
        loss = (model(x) - x).square().mean() * (1e6 if step == 2 else 1)
    opt.zero_grad(); scaler.scale(loss).backward()
    for before_unscaling in range(2):
        tick()
    scaler.unscale_(opt)
    for after_unscaling in range(2):
        tick()
    scaler.step(opt); scaler.update()
model[0].bias.data += scaler.get_scale()
""",
    "autocast around the whole loop, which keeps its first casts": """
opt = torch.optim.SGD(model.parameters(), 0.1)
with torch.autocast("cuda"):
    for step in range(8):
        opt.zero_grad(); (model(x) - x).square().mean().backward()
        for before_the_step in range(5 if step == 0 else 2):
            tick()
        opt.step()
""",
    "a side stream": """
opt, side = torch.optim.Adam(model.parameters(), fused=True), torch.cuda.Stream()
host, ready = torch.zeros(16, 64).pin_memory(), torch.cuda.Event()
for step in range(16):
    if step:
        ready.synchronize()
    batch = x + host.cuda()
    opt.zero_grad(); (model(batch) - batch).square().mean().backward(); opt.step()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.no_grad():
        if torch.version.cuda:
            torch.cuda._sleep(10**8)
        host.copy_(model[0](x), non_blocking=True)
        ready.record(side)
    torch.cuda.current_stream().wait_stream(side)
    tick()
""",
    "a CUDA graph": """
opt, static = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), x.clone()
side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for warm_up in range(3):
        opt.zero_grad(set_to_none=True); (model(static) - static).square().mean().backward(); opt.step()
torch.cuda.current_stream().wait_stream(side)
graph, losses = torch.cuda.CUDAGraph(), []
opt.zero_grad(set_to_none=True)
with torch.cuda.graph(graph):
    loss = (model(static) - static).square().mean()
    loss.backward(); opt.step()
for step in range(16):
    static.copy_(torch.randn_like(x))
    graph.replay(); losses.append(loss.item()); tick()
model[0].bias.data += sum(losses)
""",
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.soak] if "stream" in n else []) for n in CASES]
)
def test_it_resumes_exactly(name, cells):
    cells.assert_exact(START + CASES[name] + END, fate="5n 6n")


@pytest.mark.soak
def test_graphed_callables_resume_exactly(cells):
    loop = """
model = torch.cuda.make_graphed_callables(model, (x,))
opt = torch.optim.Adam(model.parameters())
for step in range(16):
    opt.zero_grad(); (model(torch.randn_like(x)) - x).square().mean().backward(); opt.step(); tick()
"""
    cells.assert_exact(START + loop + END, fate="5n 6n")


# The simulated GPU has no managed memory. This checks that what is prefetched is from `get_paged`.
MANAGED_MEMORY = """
import bitsandbytes.functional as F, torch
pages = []
def get_paged(*shape, dtype=torch.float32, device=torch.device("cuda", 0)):
    pages.append(torch.empty(shape, dtype=dtype, device=device))
    pages[-1].is_paged, pages[-1].page_deviceid = True, device.index
    return pages[-1]
def prefetch_tensor(tensor, to_cpu=False):
    assert any(tensor.data_ptr() == page.data_ptr() for page in pages), "not managed memory"
F.get_paged, F.prefetch_tensor, F.fill = get_paged, prefetch_tensor, lambda t, value: t.fill_(value)
"""
QLORA = """
import bitsandbytes as bnb, peft
{prepare}
model = nn.Sequential(bnb.nn.Linear4bit(64, 2048, quant_type="nf4"), bnb.nn.Linear4bit(2048, 64)).cuda()
model.is_loaded_in_4bit = True
model = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules=["0", "1"], lora_dropout=0.1))
opt = bnb.optim.{optimizer}([p for p in model.parameters() if p.requires_grad], 1e-2)
for step in range(12):
    opt.zero_grad(); (model(x) - x).square().mean().backward(); opt.step(); tick()
model = model.merge_and_unload()
result = digest(model(x).detach()), type(model[0].weight).__name__, any(
    getattr(state["state1"], "is_paged", False) for state in opt.state.values()
)
"""


@pytest.mark.parametrize("optimizer", ["AdamW8bit", "PagedAdamW8bit"])
@pytest.mark.soak
def test_qlora_resumes_exactly(optimizer, cells, site_packages, monkeypatch):
    for path in parts.library("bitsandbytes"):
        monkeypatch.setenv("PYTHONPATH", path, prepend=os.pathsep)
        monkeypatch.syspath_prepend(path)
    (site_packages / "managed_memory.py").write_text(MANAGED_MEMORY)
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # Its plain kernels take minutes to compile.
    prepare = "" if gpus.IS_REAL else "import managed_memory"
    job = cells.assert_exact(START + QLORA.format(prepare=prepare, optimizer=optimizer), "5n 4n")
    assert f"'Params4bit', {optimizer.startswith('Paged')})" in job.output


def test_sharded_jax_arrays_keep_their_sharding(cells, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=4")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    job = cells.assert_exact(
        """
        import jax, numpy
        from fate import digest
        mesh = jax.sharding.Mesh(numpy.array(jax.devices("cpu")).reshape(2, 2), ("rows", "columns"))
        split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows", None))
        sharded = jax.device_put(jax.random.normal(jax.random.key(0), (256, 256)), split)
        whole = jax.random.normal(jax.random.key(1), (256, 256))
        update = jax.jit(lambda w: jax.numpy.tanh(w + w.mean()))
        for step in range(8):
            sharded, whole = update(sharded), update(whole); tick()
        result = digest([sharded, whole]), [shard.data.shape for shard in sharded.addressable_shards]
        """,
        fate="3n 3n",
    )
    assert job.output.count("(128, 256)") == 4


def test_a_trainer_inside_an_autocast_block_resumes_exactly(cells):
    code = """
from transformers import Trainer, TrainerCallback, TrainingArguments
class Net(nn.Module):
    def __init__(self):
        super().__init__(); self.layers = model
    def forward(self, rows):
        return {"loss": (self.layers(rows) - rows).square().mean()}
class Tick(TrainerCallback):
    def on_step_end(self, *given, **named): tick()
settings = TrainingArguments(
    "out", max_steps=12, learning_rate=0.01, save_strategy="no", report_to=[], disable_tqdm=True
)
trainer = Trainer(Net(), settings, train_dataset=[{"rows": r} for r in x.cpu()], callbacks=[Tick()])
with torch.autocast("cuda"):
    trainer.train()
"""
    cells.assert_exact(START + code + END, fate="5n")
