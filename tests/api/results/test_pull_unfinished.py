"""`pull` of a job that has not succeeded."""

import pytest
from rigs import terminal
from rigs.fate import digest
from rigs.jobs import queue

import jupyter_preempt as preempt

# For each: the cells before, the call that crashes part way, and what is then compared.
LIBRARIES = {
    "Trainer": (
        """
import torch, transformers as t
model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (40, 6))]
class Show(t.TrainerCallback):
    def on_step_end(self, *args, model, **keywords): show(model.state_dict())
""",
        "t.Trainer(model, t.TrainingArguments('out'), train_dataset=rows, callbacks=[Show]).train()",
        "model.state_dict()",
    ),
    "Lightning": (
        """
import torch, lightning as L
class Net(L.LightningModule):
    def __init__(self):
        super().__init__(); self.layer = torch.nn.Linear(4, 1)
    def training_step(self, x): return self.layer(x).square().mean()
    def configure_optimizers(self): return torch.optim.Adam(self.parameters())
    def on_train_batch_end(self, *args): show(self.state_dict())
model, loader = Net(), torch.utils.data.DataLoader(torch.randn(40, 4), 4)
""",
        "trainer = L.Trainer(max_epochs=2, logger=False); trainer.fit(model, loader)",
        "model.state_dict()",
    ),
    "Keras": (
        """
import os; os.environ["KERAS_BACKEND"] = "jax"
import keras, numpy as np
x = np.random.normal(size=(40, 4))
model = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization(), keras.layers.Dense(1)])
model.compile("adam", "mse")
class Show(keras.callbacks.Callback):
    def on_epoch_end(self, *args): show(self.model.get_weights())
""",
        "model.fit(x, x[:, 0], batch_size=40, epochs=9, callbacks=[Show()])",
        "model.get_weights()",
    ),
    "XGBoost": (
        """
import numpy as np, xgboost as xgb
x = np.random.normal(size=(99, 4))
class Show(xgb.callback.TrainingCallback):
    def after_iteration(self, model, *args): show(model.get_dump())
""",
        "xgb.train({}, xgb.DMatrix(x, x[:, 0]), 9, callbacks=[Show()])",
        "booster.get_dump()",
    ),
    "LightGBM": (
        "import numpy as np, lightgbm as lgb\nx = np.random.normal(size=(300, 4))",
        "lgb.train({}, lgb.Dataset(x, x[:, 0]), 9, callbacks=[lambda env: show(env.model.predict(x))])",
        "booster.predict(x)",
    ),
}
SHOW = """
from fate import digest
shown = []
def show(state):
    shown.append(digest(state)); print("\\nSTATE", len(shown), shown[-1])
    assert len(shown) < 6, "crash"
"""


def test_a_running_job_gives_its_safe_checkpoint_and_goes_on(gated, capsys):
    job = gated.queue(every=5)
    terminal.is_safe(job, 10)
    draws = job.pull("draws")["draws"]
    assert f"last safe checkpoint, of step {len(draws)}." in capsys.readouterr().err
    assert len(gated.assert_exact(job)) == 1
    assert job.pull("draws")["draws"][: len(draws)] == draws


def test_before_its_first_checkpoint_there_is_nothing():
    job = queue("1 / 0")
    job.wait(60)
    assert "no safe checkpoint" in terminal.preempt("pull", job.id, status=1)


def test_a_crash_can_be_looked_into_even_inside_a_function(folder):
    job = queue(
        "def train():\n    seen = []\n    for step in range(9):\n        seen.append(step)\n"
        "        print(step, file=open('log.txt', 'w'), flush=True); 1 / (5 - step)\n"
        "rate = 0.5\ntrain()",
        every=1,
    )
    assert job.wait(60) == "failed"
    assert digest(job.pull("seen", "rate")) == digest({"rate": 0.5, "seen": [0, 1, 2, 3, 4]})
    assert (folder / "log.txt").read_text() == "4\n"
    with pytest.raises(preempt.PreemptError, match=r"no variable `sen`.*Did you mean"):
        job.pull("sen")


@pytest.mark.soak
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_half_trained_model_comes_out_of_a_librarys_loop(name, kernel):
    before, call, state = LIBRARIES[name]
    kernel.run(SHOW, before)
    kernel.submit(call, "--every 1")
    job = preempt.jobs()[0]
    assert job.wait(200) == "failed" and "crash" in job.status()["message"], job.logs()
    kernel.run(f"%preempt pull {job.id}")
    step = job.status()["checkpoint"]["safe"]["step"]
    assert step >= 3 and f"STATE {step} {kernel.value(f'digest({state})')}" in job.logs()
