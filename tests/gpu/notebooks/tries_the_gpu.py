"""Nothing is asked: the notebook tries the GPU, and takes the CPU if that fails."""
# %%
import torch
from torch import nn
try:
    torch.zeros(1).cuda()
    device = "cuda"
except Exception:
    device = "cpu"
torch.manual_seed(11)
# %%
class Regressor:
    def __init__(self, device):
        self.device, self.net = device, nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.1), nn.Linear(4, 1)).to(device)
    def fit(self, x, y, steps=16):
        x, y = (torch.as_tensor(part, device=self.device) for part in (x, y))
        opt = torch.optim.NAdam(self.net.parameters())
        for _ in range(steps):
            opt.zero_grad(); (self.net(x) - y).square().mean().backward(); opt.step(); tick()
        return self
regressor = Regressor(device)
x = torch.randn(12, 3).numpy()
# %%
regressor.fit(x, x.sum(1, keepdims=True))
report(regressor.net.state_dict(), regressor.net[0].weight.device.type)
