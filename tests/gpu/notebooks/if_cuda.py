"""The old style, with `.cuda()` behind a flag. It trains in the kernel, with a scaler and a schedule."""
# %%
import copy, torch
from torch import nn
use_cuda = torch.cuda.is_available()
torch.manual_seed(2)
X = torch.randn(32, 5)
# %%
model = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 5))
opt = torch.optim.Adam(model.parameters(), 1e-2)
if use_cuda:
    model.cuda()
    X = X.cuda()
scaler = torch.amp.GradScaler(enabled=use_cuda)
sched = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
losses = []
def train(steps):
    global best
    for _ in range(steps):
        opt.zero_grad()
        loss = (model(X) - X).square().mean()
        scaler.scale(loss).backward(); scaler.step(opt); scaler.update(); sched.step()
        losses.append(loss.detach()); best = copy.deepcopy(model.state_dict()); tick()
# %%
train(3)
# %%
drift = sum((best[k] - v).abs().sum() for k, v in model.state_dict().items())
train(20)
report(model.state_dict(), torch.stack(losses), drift, scaler.is_enabled(), X.device.type)
