"""A checkpoint costs what has changed on the device, in bytes moved and in memory."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rigs import gpus
from rigs.bundles import result_in
from rigs.jobs import folder_of, queue
from rigs.rebuilds import job_after
from rigs.terminal import succeeds

import jupyter_preempt as preempt
from jupyter_preempt.formats.event_log import events_of_kind
from jupyter_preempt.formats.events import Saved
from jupyter_preempt.runner.system.host_memory import left_in_group

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
FROZEN = 80 << 20

SET_UP = f"""
import torch
from fate import digest
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
base = torch.nn.Embedding({FROZEN} // 4 // 512, 512).requires_grad_(False).to(device)
head = torch.nn.Linear(512, 1).to(device)
opt = torch.optim.Adam(head.parameters())
"""
TRAIN = """
for step in range(12):
    opt.zero_grad(); head(base.weight[step : step + 8]).square().mean().backward(); opt.step()
    {more}
    print("PEAK", torch.cuda.max_memory_allocated(), flush=True)
    tick()
result = digest([head.weight.detach(), base.weight.sum(0)])
"""


def changed(events):
    return [event["copied"] for event in events if event["name"] != "final"]


def peaks_by_attempt(output):
    attempts = re.split(r"Resuming from step", output)
    return [max(map(int, re.findall(r"PEAK (\d+)", attempt))) for attempt in attempts]


def test_frozen_weights_leave_the_device_once_and_are_restored_in_place(cells):
    job = cells.assert_exact(SET_UP + TRAIN.format(more=""), fate="5n 4n")
    first, *later = changed(job.events("checkpoint"))
    assert first >= FROZEN and len(later) > 8 and max(later) < 1 << 20
    uninterrupted, *resumed = peaks_by_attempt(job.output)
    assert len(resumed) == 2 and max(resumed) <= 1.1 * uninterrupted < 1.3 * FROZEN + (100 << 20)


@gpus.simulated_only
@pytest.mark.soak
def test_the_devices_own_count_of_bytes_agrees(cells):
    count = "\nimport simulated_gpu; print('TO HOST', simulated_gpu.counters()['to_host'])"
    output = cells.bundle(SET_UP + TRAIN.format(more="") + count).finish()
    assert FROZEN < int(re.search(r"TO HOST (\d+)", output)[1]) < 1.05 * FROZEN


def test_a_write_that_neither_a_version_nor_a_gradient_shows_is_saved(cells):
    more = "base.weight.data[-1, step] += 1 if step == 3 else 0"
    job = cells.assert_exact(SET_UP + TRAIN.format(more=more), fate="6n")
    large = [size for size in changed(job.events("checkpoint"))[1:] if size > 1 << 20]
    assert len(large) == 1 and large[0] <= 32 << 20


FULL = """
import torch
from fate import tick
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(12)]).to(device)
opt = torch.optim.Adam(model.parameters(), foreach=False)
data = {"rows": (rows := torch.randn(8192, 512).to(device))}
def step():
    opt.zero_grad(); model(rows[:2]).sum().backward(); opt.step()
"""
STEPS = """
for number in range(6):
    step(); tick()
result = torch.cuda.max_memory_allocated() if device == "cuda" else 0
print("PEAK", result)
"""


def assert_at_most_a_tenth_more(job, cells):
    (peak,) = re.findall(r"PEAK (\d+)", succeeds(job).logs())
    assert 0 < int(peak) <= 1.1 * int(cells.plainly(FULL + STEPS))


def test_a_trials_optimizer_state_is_on_the_device_once(new_kernel, cells):
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(FULL, "step(); opt.zero_grad()")
    kernel.submit(STEPS, gpus.options())
    assert_at_most_a_tenth_more(preempt.jobs()[0], cells)


@pytest.mark.soak
def test_so_it_is_on_a_resume_from_a_cpu(cells):
    def env(variables):
        return [f"{name}={value}" for name, value in variables.items()]

    job = queue(FULL + STEPS, every=2, max_restarts=0, env=env({**gpus.NONE, "FATE": "4s"}))
    assert job.wait(120) != "succeeded"
    job.resume(gpus=1, env=env({**gpus.environment(), "FATE": ""}))
    assert_at_most_a_tenth_more(job, cells)
    assert "Resuming from step" in job.logs()


@pytest.mark.soak
def test_a_model_from_the_kernel_is_on_the_device_once_after_a_resume(new_kernel):
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(SET_UP)
    kernel.submit(TRAIN.format(more=""), f"--every 2 {gpus.options(FATE='7n')}")
    uninterrupted, resumed = peaks_by_attempt(succeeds(preempt.jobs()[0]).logs())
    assert FROZEN < resumed <= 1.1 * uninterrupted


@pytest.mark.soak
def test_a_trainers_model_is_on_the_device_once_after_a_resume(cells):
    job = cells.assert_exact(
        """
        import peft, torch, transformers as t
        from fate import digest
        torch.manual_seed(0)
        model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=9, n_positions=300_000, n_embd=64, n_layer=1, n_head=1))
        model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True))
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(9, (64, 4))]
        class Ticks(t.TrainerCallback):
            def on_step_end(self, *args, **options):
                print("PEAK", torch.cuda.max_memory_allocated(), flush=True); tick()
        arguments = t.TrainingArguments("out", num_train_epochs=1, save_strategy="no")
        t.Trainer(model, arguments, train_dataset=rows, callbacks=[Ticks()]).train()
        result = digest([p.detach() for p in model.parameters() if p.requires_grad])
        """,
        fate="4n",
    )
    uninterrupted, resumed = peaks_by_attempt(job.output)
    assert 70 << 20 < resumed <= 1.1 * uninterrupted
    assert sum(changed(job.events("checkpoint"))) < 2.1 * 300_000 * 64 * 4


def test_with_no_room_on_the_host_it_streams(cells, monkeypatch):
    """The limit leaves room for a few pieces. A simulated GPU's memory counts as the host's."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(1 << 20))  # So that what it frees does not.
    job = cells.bundle(
        """
        import os, psutil, re, torch
        os.environ["SLURM_MEM_PER_NODE"] = "1"  # So that no earlier checkpoint leaves a copy.
        state = [torch.empty(1 << 23, device="cuda").fill_(n) for n in range(12)]
        torch.stack([part.add_(1).sum() for part in state]).cpu()
        before = psutil.Process().memory_info().rss
        os.environ["SLURM_MEM_PER_NODE"] = str((before >> 20) + 200)
        for step in range(3):
            torch._foreach_add_(state, 20); tick()
        peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
        result = (int(peak) * 1024 - before) >> 20
        del state
        """
    )
    assert int(result_in(job.finish())) < 200
    # On a slow machine, the comprehension has a checkpoint too.
    saves = [save for save in job.events("checkpoint") if save["step"]]
    assert saves[0]["bytes"] > 380 << 20 and saves[0]["stall"] == saves[0]["seconds"]


def test_pinned_memory_counts_against_a_control_group(tmp_path):
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "memory.stat").write_text("anon 100\nfile 700\nshmem 300\n")
    assert left_in_group(tmp_path) == 600


@pytest.mark.soak
def test_a_notice_overtakes_the_write_in_flight(cells, site_packages):
    """Each piece takes long to store, so the second checkpoint is unfinished at the notice."""
    (site_packages / "slow_disk.py").write_text(
        "import os, time\nreal = os.fsync\n"
        "def fsync(file):\n    time.sleep(0.5 * (os.fstat(file).st_size > 1 << 20)); real(file)\n"
        "os.fsync = fsync\n"
    )
    code = """
        import slow_disk, torch
        state = [torch.full((1 << 19,), float(n), device="cuda") for n in range(80)]
        for step in range(3):
            torch._foreach_add_(state, 100); tick()
        result = [part.mean().item() for part in state]
        del state
        """
    job = cells.assert_exact(code, fate="2n", every=1)
    saved, begun = ([e["step"] for e in job.events(kind)] for kind in ("checkpoint", "saving"))
    assert begun[:2] == [1, 2] and saved[0] == 2 and job.resumed_at == [2]


@gpus.simulated_only
@pytest.mark.soak
def test_ddps_ranks_share_the_saving_of_what_they_have_in_common():
    code = """
import os, simulated_gpu, torch, torch.distributed as dist
from fate import report, tick
dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
torch.manual_seed(0)
model = torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(8)]).cuda()
model = torch.nn.parallel.DistributedDataParallel(model)
opt = torch.optim.SGD(model.parameters(), 1e-3)
torch.manual_seed(dist.get_rank())
for step in range(6):
    model(torch.randn(2, 512, device="cuda")).sum().backward(); opt.step(); opt.zero_grad(); tick()
report(model.state_dict())
"""
    env = [f"{name}={value}" for name, value in gpus.environment(2).items()]
    plain = succeeds(queue(code, name="plain", gpus=2, every=1, env=env))
    job = succeeds(queue(code, gpus=2, every=1, env=[*env, "FATE=4n"]))
    assert "Resuming from step 4" in job.logs()
    assert gpus.reported(job.logs()) == gpus.reported(plain.logs())
    weights = 8 * 512 * 512 * 4
    of_rank_0 = changed(
        e._asdict() for e in events_of_kind(folder_of(plain).layout.events(1), Saved)
    )
    assert of_rank_0 and all(0.4 * weights < size < 0.6 * weights for size in of_rank_0)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 70_000), st.data())
def test_the_checksum_sees_any_bit_and_any_swap(size, data):
    import torch

    from jupyter_preempt.runner.adapters.torch.device_memory import sums_of

    device = "cuda" if gpus.IS_REAL else "cpu"
    generator = torch.Generator().manual_seed(size)
    content = torch.randint(256, (size,), dtype=torch.uint8, generator=generator)
    one, other = (data.draw(st.integers(0, size - 1)) for _ in range(2))
    flipped, swapped = content.clone(), content.clone()
    flipped[one] ^= 1 << data.draw(st.integers(0, 7))
    swapped[[one, other]] = content[[other, one]]
    sums = sums_of([part.to(device) for part in (content, flipped, swapped)])
    assert sums[0] == sums_of([content])[0] != sums[1]
    assert (sums[0] == sums[2]) == content.equal(swapped)


def test_a_spawned_worker_that_needs_nothing_of_the_notebook_takes_no_device_memory(new_kernel):
    module = """%%writefile rows.py
import torch
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return torch.cuda.memory_allocated()
"""
    cell = """
loader = torch.utils.data.DataLoader(Rows(), None, num_workers=1, multiprocessing_context="spawn")
report(list(loader), head.weight.device.type)
"""
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, module, "from rows import Rows" + SET_UP.replace(str(FROZEN), "4096"))
    job, _ = job_after(kernel, cell)
    assert gpus.reported(job.logs())[1] == [0, 0, "cuda"]
