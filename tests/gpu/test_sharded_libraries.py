"""`Trainer` and Lightning under FSDP and DeepSpeed, compared with the job's own uninterrupted run."""

import os
import re

import pytest
from rigs import gpus, parts
from rigs.jobs import queue
from rigs.terminal import succeeds

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
RANKS = 1 if gpus.IS_REAL else 2

TRAINER = """
import torch, transformers as t
from fate import report, tick
torch.manual_seed(0)
model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=1))
rows = [{{"input_ids": row, "labels": row}} for row in torch.randint(20, (80, 6))]
class Ticks(t.TrainerCallback):
    def on_step_end(self, *args, **options):
        tick()
arguments = t.TrainingArguments(
    "out", max_steps=14, learning_rate=1e-2, logging_steps=1, save_steps=5, report_to=[], {}
)
trainer = t.Trainer(model, arguments, train_dataset=rows, callbacks=[Ticks()])
trainer.train()
report([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
"""
LIGHTNING = """
import torch, lightning as L
from lightning.pytorch import strategies
from fate import report, tick
L.seed_everything(0)
losses = []
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 4))
    def training_step(self, x):
        tick()
        loss = (self.net(x) - x).square().mean()
        losses.append(loss.item())
        return loss
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)
model = Net()
trainer = L.Trainer(max_steps=14, strategy={}, enable_checkpointing=False, logger=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(80, 4), 8))
report(losses)
"""
# An evaluation comes first and last, and leaves the weights of `fully_shard` gathered.
VALIDATED = (
    LIGHTNING.replace(
        "    def configure_optimizers",
        """    def configure_model(self):
        torch.distributed.fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
    def validation_step(self, x):
        self.net(x)
    def configure_optimizers""",
    )
    .replace("max_steps=14", "max_epochs=2")
    .replace("torch.randn(80, 4), 8))", "torch.randn(80, 4), 8), [torch.ones(2, 4)])")
)
# A later checkpoint is never the best, so the Trainer ends by loading its first.
BEST = """eval_strategy="steps", eval_steps=5, load_best_model_at_end=True,
    metric_for_best_model="step", greater_is_better=False, """
WITH_A_BEST_MODEL = TRAINER.replace(
    "trainer = t.Trainer(model, arguments,",
    """class Trainer(t.Trainer):
    def evaluate(self, *given, **named):
        return {{"eval_step": self.state.global_step}}
trainer = Trainer(model, arguments, eval_dataset=rows,""",
)
EVALUATED = TRAINER.replace("train_dataset=rows,", "train_dataset=rows, eval_dataset=rows[:16],")
# Under ZeRO 3 such a model is sharded as it is made, and a LoRA's weights when the training begins.
WITH_A_LORA = TRAINER.replace(
    "trainer = t.Trainer(model,",
    """import peft
base = t.AutoModelForCausalLM.from_config(model.config)
model = peft.get_peft_model(base, peft.LoraConfig(r=2, fan_in_fan_out=True))
trainer = t.Trainer(model,""",
)
ZERO = (
    'deepspeed={{"zero_optimization": {{"stage": {}}}, "train_micro_batch_size_per_gpu": "auto"}}'
)
CASES = {
    "Trainer, FSDP 2": TRAINER.format('fsdp=True, fsdp_config={"version": 2}'),
    "Trainer, FSDP 1": TRAINER.format('fsdp=True, fsdp_config={"version": 1}'),
    "Trainer, FSDP 1, evaluated": EVALUATED.format(
        'fsdp=True, fsdp_config={"version": 1}, eval_strategy="steps", eval_steps=3'
    ),
    "Trainer, ZeRO 2": TRAINER.format(ZERO.format(2)),
    "Trainer, ZeRO 3": TRAINER.format(ZERO.format(3)),
    "Trainer, ZeRO 3, LoRA": WITH_A_LORA.format(ZERO.format(3)),
    "Lightning, FSDP": LIGHTNING.format(
        "strategies.FSDPStrategy(auto_wrap_policy={torch.nn.Linear})"
    ),
    "Trainer, ZeRO 2, the best model": WITH_A_BEST_MODEL.format(BEST + ZERO.format(2)),
    "Lightning, fully_shard": VALIDATED.format(f"strategies.ModelParallelStrategy({RANKS}, 1)"),
    "Lightning, FSDP, adding up gradients": LIGHTNING.format("'fsdp', accumulate_grad_batches=4"),
    "Lightning, ZeRO 2": LIGHTNING.format("'deepspeed_stage_2'"),
    "Lightning, ZeRO 3": LIGHTNING.format("'deepspeed_stage_3'"),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n == "Lightning, FSDP" else [pytest.mark.soak]) for n in CASES],
)
def test_it_resumes_exactly_and_its_model_is_pulled_whole(name):
    env = gpus.environment(RANKS)
    if "ZeRO" in name:
        env["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], *parts.library("deepspeed")])
    given = {"gpus": RANKS, "env": [f"{key}={value}" for key, value in env.items()], "every": 3}
    plain = succeeds(queue(CASES[name], name="plain", **given), 400)
    given["env"].append("FATE=8")
    job = succeeds(queue(CASES[name], **given), 400)
    assert re.search(r"Resuming from step [36] ", job.logs())
    assert gpus.reported(job.logs()) == gpus.reported(plain.logs())
    assert not job.status()["warnings"]
    weights = [each.pull("model")["model"] for each in (plain, job)]
    first, second = (w if isinstance(w, dict) else w.state_dict() for w in weights)
    assert first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)
    assert next(iter(first.values())).shape in ((20, 8), (8, 4))
