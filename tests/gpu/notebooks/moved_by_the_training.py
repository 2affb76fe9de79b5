"""The function that trains also moves the model. It trains in the kernel, and then gets a new head."""
# %%
import torch
from torch import nn
device = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"
torch.manual_seed(3)
X = torch.randn(32, 5)
def fit(model, opt, steps):
    model.to(device)
    for _ in range(steps):
        opt.zero_grad(); model(X.to(device)).square().mean().backward(); opt.step()
    return model
# %%
model = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))
model = fit(model, torch.optim.Adam(model.parameters()), 4)
# %%
model[2] = nn.Linear(6, 3).to(device)
opt = torch.optim.Adam(model.parameters())
features = model[0](X.to(device)).detach()
# %%
for step in range(20):
    opt.zero_grad(); model(X.to(device)).square().mean().backward(); opt.step(); tick()
report(model.state_dict(), features, features.device.type)
