"""Data is drawn on the device, so the CPU's generator is elsewhere than in the kernel from then on."""
# %%
import torch
from torch import nn
from torch.utils.data import DataLoader
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(5)
# %%
noise = torch.randn(8, 4, device=device)
data = torch.randn(40, 4)
loader = DataLoader(data, 8, shuffle=True, pin_memory=device == "cuda")
# %%
peek = next(iter(loader))
# %%
model = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).to(device)
print(model(peek.to(device)).shape)
opt = torch.optim.Adam(model.parameters())
# %%
for epoch in range(4):
    for x in loader:
        opt.zero_grad(); (model(x.to(device) + noise)).square().mean().backward(); opt.step(); tick()
report(model.state_dict(), noise, noise.device.type)
