"""Corners of the libraries that the tutorials do not reach."""

import pytest

TRAINER = """
import torch, transformers as t
from fate import digest
torch.manual_seed(0)
model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (40, 6))]
class Tick(t.TrainerCallback):
    def on_step_end(self, *args, **keywords): tick()
"""
CORNERS = {
    "a stream": """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for n in torch.randperm(40): yield rows[n]
t.Trainer(model, t.TrainingArguments("out", max_steps=12), train_dataset=Stream(), callbacks=[Tick]).train()
""",
    "its own checkpoint": """
t.Trainer(model, t.TrainingArguments("out", max_steps=2), train_dataset=rows).train()
t.Trainer(model, t.TrainingArguments("out", max_steps=14), train_dataset=rows, callbacks=[Tick]).train(True)
""",
    "epochs that end early": """
class Short(Tick):
    def on_step_end(self, args, state, control, **keywords):
        tick(); control.should_epoch_stop = state.global_step % 4 == 0
t.Trainer(model, t.TrainingArguments("out"), train_dataset=rows, callbacks=[Short]).train()
""",
}


@pytest.mark.soak
@pytest.mark.parametrize("name", CORNERS)
def test_the_trainer(cells, name):
    cells.assert_exact(f"{TRAINER}{CORNERS[name]}result = digest(model.state_dict())", fate="2n 5n")


@pytest.mark.soak
def test_lightgbm_trains_twice_on_one_data_set_with_a_schedule(cells):
    cells.assert_exact(
        """
        import lightgbm as lgb, numpy as np
        x = np.random.default_rng(0).normal(size=(300, 4))
        data, params, result = lgb.Dataset(x, x[:, 0]), {"verbose": -1, "num_leaves": 4}, []
        for column in (1, 2):
            schedule = lgb.reset_parameter(learning_rate=lambda n: 0.5 / (n + 1))
            result.append(lgb.train(params, data, 5, callbacks=[schedule, lambda env: tick()]).predict(x[:9]).tolist())
            data.set_label(x[:, column])
        """,
        fate="3n 4n",
    )
