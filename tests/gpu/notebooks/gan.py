"""Two nets are given their first weights after the move, and the fixed noise is drawn there."""
# %%
import torch
from torch import nn
torch.manual_seed(999)
ngpu = 1
device = torch.device("cuda:0" if (torch.cuda.is_available() and ngpu > 0) else "cpu")
def first_weights(layer):
    if "Linear" in type(layer).__name__:
        nn.init.normal_(layer.weight.data, 0.0, 0.2)
real = torch.randn(80, 6) + 2
# %%
netG = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 6)).to(device)
netG.apply(first_weights)
print(netG)
# %%
netD = nn.Sequential(nn.Linear(6, 8), nn.LeakyReLU(), nn.Linear(8, 1)).to(device)
netD.apply(first_weights)
# %%
criterion = nn.BCEWithLogitsLoss()
fixed_noise = torch.randn(4, 3, device=device)
optD, optG = (torch.optim.Adam(net.parameters(), 2e-3, (0.5, 0.999)) for net in (netD, netG))
# %%
samples = []
for rows in real.split(5):
    ones, fake = torch.ones(5, 1, device=device), netG(torch.randn(5, 3, device=device))
    netD.zero_grad()
    (criterion(netD(rows.to(device)), ones) + criterion(netD(fake.detach()), 0 * ones)).backward()
    optD.step()
    netG.zero_grad(); criterion(netD(fake), ones).backward(); optG.step()
    with torch.no_grad():
        samples.append(netG(fixed_noise).cpu())
    tick()
report(netG.state_dict(), samples, fixed_noise.device.type)
