"""The optimizer is made before the model is moved, and the move's result is thrown away."""
# %%
import torch
from torch import nn
torch.manual_seed(0)
X = torch.randn(64, 6); Y = (X.sum(1) > 0).long()
# %%
model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 2))
opt = torch.optim.AdamW(model.parameters(), 1e-2)
sched = torch.optim.lr_scheduler.StepLR(opt, 5)
# %%
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_ = model.to(device)
# %%
for step in range(20):
    opt.zero_grad()
    nn.functional.cross_entropy(model(X.to(device)), Y.to(device)).backward()
    opt.step(); sched.step(); tick()
report(*model.parameters(), next(model.parameters()).device.type)
