"""Defaults that a branch may override, by a flag, a missing file or the device."""
# %%
import torch
from torch import nn
torch.manual_seed(13)
device = "cuda" if torch.cuda.is_available() else "cpu"
resume, start, steps, scaler, best = False, 0, 16, None, 9.0
x = torch.randn(8, 4).to(device)
net = nn.Linear(4, 4).to(device)
# %%
if device == "cpu":
    steps = 2
else:
    net = nn.DataParallel(net)
    noise = torch.rand(4, device=device)
if resume:
    x = torch.zeros(8, 4)
if resume:
    saved = torch.load("last.pt", map_location=device)
    net.load_state_dict(saved["net"]); start = saved["step"]
try:
    best = torch.load("best.pt", map_location=device)["loss"]
except FileNotFoundError:
    print("No best model yet.")
if torch.cuda.device_count() > 1:
    scaler = torch.amp.GradScaler()
opt = torch.optim.SGD(net.parameters(), 0.1)
# %%
for step in range(start, steps):
    opt.zero_grad(); (net(x + noise) - x).square().mean().backward(); opt.step(); tick()
report(net.state_dict(), best, scaler is None, x.device.type)
