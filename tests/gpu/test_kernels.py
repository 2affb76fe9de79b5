"""Other kernels, and what a kernel has done before it submits to a GPU."""

import re

import pytest
from rigs import gpus
from rigs.terminal import succeeds

import jupyter_preempt as preempt

pytestmark = pytest.mark.gpu

SET_UP = """
import torch
from torch import nn
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
x = torch.randn(8, 4).to(device)
model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
opt = torch.optim.Adam(model.parameters(), 1e-2)
_ = model.to(device)
"""
TRAIN = """
for step in range(8):
    opt.zero_grad(); (model(x) - x).square().mean().backward(); opt.step(); tick()
"""
REPORT = "report(model.state_dict(), model[0].weight.device.type)"
DRAW = "\nreport(model.state_dict(), torch.rand(3, device=device), x.device.type)"


def reported(kernel, cell, options=""):
    kernel.submit(cell, f"--every 2 {gpus.options(FATE='5')} {options}")
    job = succeeds(preempt.jobs()[0])
    assert "Resuming from" in job.logs() and not job.status()["warnings"]
    return gpus.reported(job.logs())


@pytest.mark.parametrize(
    "kind",
    [pytest.param("mps", marks=gpus.simulated_only), pytest.param("cuda", marks=pytest.mark.soak)],
    ids=["Apple", "CUDA"],
)
def test_from_a_kernel_that_has_trained_on_a_device_of_its_own(kind, new_kernel):
    kernel = new_kernel(env={"SIMULATED_GPUS": "mps"} if kind == "mps" else gpus.environment())
    kernel.run(gpus.START, SET_UP, TRAIN)
    assert kernel.value("model[0].weight.device.type") == kind
    assert re.search(r"model .* on the GPU", kernel.submit(TRAIN, "--dry-run --gpus 1").text)
    gpus.assert_same(reported(kernel, TRAIN + DRAW), gpus.plainly(SET_UP, TRAIN, TRAIN + DRAW))
    kernel.run(f"%preempt pull {preempt.jobs()[0].id} model")
    assert kernel.value("model(x.to(model[0].weight.device)).isfinite().all().item()")


@pytest.mark.soak
def test_a_pulled_model_trains_on_in_the_kernel_and_on_the_gpu(new_kernel):
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, SET_UP)
    kernel.submit(TRAIN, f"--name first {gpus.options()}")
    succeeds(preempt.job("first"))
    kernel.run("%preempt pull first model opt", TRAIN)
    assert kernel.value("model[0].weight.device.type") == "cpu"
    plain = gpus.plainly(SET_UP, TRAIN, TRAIN, TRAIN + REPORT)
    gpus.assert_same(reported(kernel, TRAIN + REPORT), plain, exactly=False)


@pytest.mark.soak
def test_what_cannot_be_made_again_comes_from_the_kernel(new_kernel):
    kernel = new_kernel(env=gpus.NONE)
    made = "model = load().to(device)\nopt = torch.optim.SGD(model.parameters(), 0.1)"
    load = "def load():\n    assert {}, 'no network'\n    return nn.Linear(4, 4)"
    only_here = load.format("not torch.cuda.is_available()")
    cell = TRAIN + "report(model.state_dict(), model.weight.device.type)"
    kernel.run(gpus.START, SET_UP, only_here, made)
    kernel.submit(cell, gpus.options())
    job = succeeds(preempt.jobs()[0])
    gpus.assert_same(gpus.reported(job.logs()), gpus.plainly(SET_UP, load.format(1), made, cell))
    (warning,) = job.status()["warnings"]
    assert "no network" in warning and "takes `model`, `opt` from the kernel" in warning


@pytest.mark.soak
def test_what_is_sent_keeps_its_numbers_and_still_moves(new_kernel):
    kernel = new_kernel(env=gpus.NONE)
    noise = "noise = torch.rand(4, device=device)"
    kernel.run(gpus.START, SET_UP, noise)
    got = reported(kernel, TRAIN + "report(noise, noise.device.type)", "--send noise")
    assert got[1] == [kernel.value("noise.double().sum().item()"), "cuda"]


@pytest.mark.soak
def test_each_member_of_a_sweep_is_set_up_on_its_gpu(new_kernel):
    kernel = new_kernel(env=gpus.NONE)
    set_up = SET_UP.replace("manual_seed(0)", "manual_seed(seed)")
    kernel.run(gpus.START, "seed = 1", set_up)
    kernel.submit(TRAIN + DRAW, f"--name both --sweep seed=1,2 {gpus.options()}")
    members = preempt.sweep("both").jobs
    got = [gpus.reported(succeeds(member).logs()) for member in members]
    assert got == [gpus.plainly(f"seed = {seed}", set_up, TRAIN + DRAW) for seed in (1, 2)]


LORA = """
import argparse, inspect, peft, torch, transformers as t
t.set_seed(0)
tokenizer = t.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
model = t.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.05, fan_in_fan_out=True, task_type="CAUSAL_LM"))
rows = [tokenizer(line.strip()) for line in inspect.getsource(argparse).split("\\n") if len(line) > 70][:16]
class Ticks(t.TrainerCallback):
    def on_step_end(self, *args, **options):
        tick()
def new_trainer(steps):
    arguments = t.TrainingArguments(
        "out", max_steps=steps, per_device_train_batch_size=2, learning_rate=2e-3, save_strategy="no"
    )
    collator = t.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return t.Trainer(model, arguments, collator, rows, callbacks=[Ticks()])
def adapter():
    return [p.detach() for p in model.parameters() if p.requires_grad]
trainer = new_trainer(8)
"""


@pytest.mark.downloads
@pytest.mark.timeout(900)
def test_lora_on_distilgpt2_is_pulled_and_trained_on(new_kernel):
    cell = "loss = trainer.train().training_loss\nreport(adapter(), loss, model.device.type)"
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, LORA)
    got = reported(kernel, cell + "\nweights = digest(adapter())", "--name lora")
    gpus.assert_same(got, gpus.plainly(LORA, cell))
    assert got[1][-1] == "cuda"
    kernel.run("%preempt pull lora model weights")
    assert kernel.value("digest(adapter()) == weights and model.device.type") == "cpu"
    kernel.run("later = new_trainer(8).train().training_loss")
    assert kernel.value("later") < got[1][-2]


def test_training_that_drew_on_the_cpu_is_named_until_the_next_seed(new_kernel):
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, SET_UP, TRAIN)
    assert "drew random" not in kernel.submit(TRAIN, "--dry-run --gpus 1").text
    # After a training, even a look at the gradients is not repeated.
    trial = "nn.Dropout()(model(x)).sum().backward(); opt.zero_grad()"
    kernel.run(trial)
    assert re.search(
        r"training in cell \d+, line 1 is not repeated, and drew random numbers on the CPU",
        kernel.submit(TRAIN, "--dry-run --gpus 1").text,
    )
    kernel.run("torch.manual_seed(1)")
    assert "drew random" not in kernel.submit(TRAIN, "--dry-run --gpus 1").text
    plain = gpus.plainly(SET_UP, TRAIN, trial, "torch.manual_seed(1)", TRAIN + DRAW)
    gpus.assert_same(reported(kernel, TRAIN + DRAW), plain, exactly=False)
