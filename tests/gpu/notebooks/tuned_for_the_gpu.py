"""Settings and a seed that only a machine with a GPU gets, and a counter inside a placed object."""
# %%
import torch
from torch import nn
from torch.backends import cudnn
torch.manual_seed(12)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
cudnn.benchmark = cudnn.deterministic = device.type == "cuda"
def tune():
    if device.type == "cuda":
        torch.cuda.manual_seed_all(99)
        torch.set_float32_matmul_precision("high")
        torch.set_default_dtype(torch.float64)
tune()
cudnn.benchmark = False
# %%
class Batches:
    def __init__(self):
        self.rows, self.at = torch.arange(120.0).reshape(40, 3).div(99).to(device), 0
    def __call__(self):
        self.at += 2
        return self.rows[self.at - 2 : self.at]
batches = Batches()
@torch.no_grad()
def look():
    print(batches().shape)
look()
net = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 3))
# %%
opt = torch.optim.SGD(net.to(device).parameters(), 0.1)
for step in range(16):
    x = batches()
    opt.zero_grad(); (net(x) - x).square().mean().backward(); opt.step(); tick()
report(net.state_dict(), batches.at, x.dtype, cudnn.benchmark, cudnn.deterministic, torch.get_float32_matmul_precision(), x.device.type)
