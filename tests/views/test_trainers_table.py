import pytest
from rigs.jobs import folder_of, reports_of

from jupyter_preempt.views.displays import Displays

SET_UP = """
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
class Net(torch.nn.Linear):
    def forward(self, x): return {"loss": super().forward(x).pow(2).mean()}
class Tick(TrainerCallback):
    def on_step_end(self, *given, **more): tick()
torch.manual_seed(0)
rows = [{"x": torch.randn(3)} for _ in range(40)]
args = TrainingArguments("out", max_steps=40, logging_steps=10, save_strategy="no", report_to=[])
trainer = Trainer(Net(3, 1), args, train_dataset=rows, callbacks=[Tick()])
"""


@pytest.mark.soak
def test_trainer_has_one_table_after_a_resume_and_its_log_has_text(new_kernel):
    kernel = new_kernel()
    kernel.run(SET_UP)
    job = kernel.finish("trainer.train()\nresult = 1", fate="25n")
    (output,) = Displays(folder_of(job).layout, reports_of(job)).news()["changed"]
    html = output["forms"]["text/html"]
    assert '<progress value="40" max="40"' in html and "Training Loss" in html
    assert "<" not in job.logs().replace(" < ", "") and job.logs().count("Training Loss") <= 3
    assert [step for step in (10, 20, 30, 40) if f"<td>{step}</td>" not in html] == []
