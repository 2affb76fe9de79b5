"""No `.to` anywhere: the default device is set once."""
# %%
import torch
from torch import nn
if torch.cuda.is_available():
    torch.set_default_device("cuda")
torch.manual_seed(0)
# %%
t = torch.linspace(0, 1, 20).reshape(-1, 1).requires_grad_()
net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(net.parameters(), 1e-2)
# %%
for step in range(16):
    u = net(t)
    (slope,) = torch.autograd.grad(u, t, torch.ones_like(u), create_graph=True)
    loss = (slope + u).square().mean() + (net(torch.zeros(1, 1)) - 1).square().sum()
    opt.zero_grad(); loss.backward(); opt.step(); tick()
report(net.state_dict(), u.device.type)
