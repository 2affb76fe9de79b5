"""Models in a dict are moved in a loop. It trains in the kernel only one of them."""
# %%
import torch
from torch import nn
torch.manual_seed(10)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
x = torch.randn(16, 3)
runs = {width: {"model": nn.Sequential(nn.Linear(3, width), nn.Linear(width, 3))} for width in (2, 4)}
# %%
for run in runs.values():
    run["opt"] = torch.optim.Adam(run["model"].parameters(), 1e-2)
    run["model"].to(device)
    run["losses"] = []
x = x.to(device)
def step(run):
    loss = (run["model"](x) - x).square().mean()
    run["opt"].zero_grad(); loss.backward(); run["opt"].step(); run["losses"].append(loss.item())
# %%
step(runs[2]); step(runs[2])
# %%
for width, run in runs.items():
    for _ in range(8):
        step(run); tick()
report([(run["model"].state_dict(), run["losses"]) for run in runs.values()], runs[4]["model"][0].weight.device.type)
