"""A setup cell builds the model from settings that the kernel has worked out."""
# %%
import types, torch
from torch import nn
args = types.SimpleNamespace(device="cuda" if torch.cuda.is_available() else "cpu", width=6)
args.dtype = torch.float64 if args.device == "cuda" else torch.float32
torch.manual_seed(4)
X = torch.arange(24.0).reshape(4, 6).to(args.device, args.dtype)
X /= 24
# %%
# %%preempt_setup
model = nn.Sequential(nn.Linear(args.width, 3), nn.Dropout()).to(args.device, args.dtype)
opt = torch.optim.Adam(model.parameters())
# %%
for step in range(20):
    opt.zero_grad(); model(X).square().mean().backward(); opt.step(); tick()
report(model.state_dict(), X, str(X.dtype), X.device.type)
