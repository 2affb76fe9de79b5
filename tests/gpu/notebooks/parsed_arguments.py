"""A script that was pasted into cells: parsed arguments, and weights from a file."""
# %%
import argparse, torch
from torch import nn
parser = argparse.ArgumentParser()
parser.add_argument("--no-cuda", action="store_true")
parser.add_argument("--seed", type=int, default=1)
args = parser.parse_args([])
args.cuda = not args.no_cuda and torch.cuda.is_available()
args.device = torch.device("cuda" if args.cuda else "cpu")
torch.manual_seed(args.seed)
loading = {"batch_size": 4}
if args.cuda:
    loading.update(shuffle=True, pin_memory=True)
# %%
def make():
    return nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.25), nn.Linear(6, 4))
torch.save(make().state_dict(), "start.pt")
# %%
loader = torch.utils.data.DataLoader(torch.randn(32, 4), **loading)
model = make().to(args.device)
model.load_state_dict(torch.load("start.pt", map_location=args.device))
opt = torch.optim.Adadelta(model.parameters())
# %%
for epoch in range(1, 3):
    for x in loader:
        x = x.to(args.device)
        opt.zero_grad(); (model(x) - x).abs().mean().backward(); opt.step(); tick()
report(model.state_dict(), x.device.type)
