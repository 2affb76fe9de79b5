"""A class of settings, which a later cell edits. It trains in the kernel, and notes its best loss there."""
# %%
import torch
from torch import nn
class CFG:
    lr = 1e-1
    best = 9.0
    device = "cuda" if torch.cuda.is_available() else "cpu"
    workers = 2 if device == "cuda" else 0
# %%
CFG.lr = 1e-2
torch.manual_seed(0)
X = torch.randn(64, 6); Y = (X.sum(1) > 0).long()
model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).to(CFG.device)
opt = torch.optim.Adam(model.parameters(), CFG.lr)
def one_step():
    opt.zero_grad()
    loss = nn.functional.cross_entropy(model(X.to(CFG.device)), Y.to(CFG.device))
    loss.backward(); opt.step()
    return loss.item()
# %%
model.eval()
# %%
for _ in range(3):
    model.train()
    CFG.best = min(CFG.best, one_step())
# %%
first = CFG.best
for step in range(20):
    one_step(); tick()
report(model.state_dict(), first, CFG.lr, CFG.workers, next(model.parameters()).device.type)
