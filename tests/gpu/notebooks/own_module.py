"""The device comes from the user's module, and is a dataclass's default."""
# %%
# %%writefile helpers.py
import torch
def pick_device():
    return torch.device("cuda") if torch.cuda.is_available() else torch.device("cpu")
def prepare(net, device):
    net.to(device)
    with torch.no_grad():
        net[0].bias.data.fill_(0.5)
# %%
import torch
from dataclasses import dataclass
from torch import nn
from helpers import pick_device, prepare
@dataclass
class Config:
    width: int = 8
    device: torch.device = pick_device()
# %%
config = Config()
torch.manual_seed(1)
net = nn.Sequential(nn.Linear(4, config.width), nn.Dropout(0.2), nn.Linear(config.width, 4))
opt = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
prepare(net, config.device)
# %%
for step in range(20):
    x = torch.randn(16, 4, device=Config().device)
    opt.zero_grad(); (net(x) - x).square().mean().backward(); opt.step(); tick()
report(net.state_dict(), net[0].weight.device.type)
