"""It trains in the kernel, and then draws one layer anew on the device and replaces another."""
# %%
import torch
from torch import nn
torch.manual_seed(14)
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(16, 4).to(device)
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 4)).to(device)
opt = torch.optim.SGD(model.parameters(), 0.1)
# %%
for step in range(3):
    opt.zero_grad(); (model(x) - x).square().mean().backward(); opt.step()
# %%
model[1].reset_parameters()
model[1].weight.data *= 0.5
model[2] = nn.Linear(8, 4, device=device)
opt = torch.optim.SGD(model.parameters(), 0.1)
# %%
for step in range(16):
    opt.zero_grad(); (model(x + torch.randn_like(x)) - x).square().mean().backward(); opt.step(); tick()
report(model.state_dict(), x.device.type)
