"""It trains in the kernel a new head on frozen layers, and then thaws them for the job."""
# %%
import torch
from torch import nn
torch.manual_seed(9)
device = "cuda" if torch.cuda.device_count() else "cpu"
x, y = torch.randn(24, 5), torch.randint(3, (24,))
model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 10))
for p in model.parameters():
    p.requires_grad = False
model[3] = nn.Linear(8, 3)
model = model.to(device)
criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 0.5]).to(device))
opt = torch.optim.Adam(model[3].parameters(), 1e-2)
# %%
for step in range(4):
    opt.zero_grad(); criterion(model(x.to(device)), y.to(device)).backward(); opt.step()
# %%
for p in model[:3].parameters():
    p.requires_grad = True
opt.add_param_group({"params": model[:3].parameters(), "lr": 1e-3})
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 16)
# %%
for step in range(16):
    opt.zero_grad(); criterion(model(x.to(device)), y.to(device)).backward(); opt.step()
    schedule.step(); tick()
report(model.state_dict(), model[0].weight.device.type)
