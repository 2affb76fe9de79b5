"""Accelerate prepares everything. It trains in the kernel, for one epoch."""
# %%
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
set_seed(8)
accelerator = Accelerator(gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4))
opt = torch.optim.AdamW(model.parameters(), 1e-2)
loader = torch.utils.data.DataLoader(torch.randn(32, 4), 4, shuffle=True)
schedule = torch.optim.lr_scheduler.StepLR(opt, 3, 0.5)
# %%
model, opt, loader, schedule = accelerator.prepare(model, opt, loader, schedule)
def epoch():
    for x in loader:
        with accelerator.accumulate(model):
            accelerator.backward((model(x) - x).square().mean())
            opt.step(); schedule.step(); opt.zero_grad()
        tick()
# %%
epoch()
# %%
for _ in range(2):
    epoch()
report(model.state_dict(), schedule.get_last_lr(), model[0].weight.device.type)
