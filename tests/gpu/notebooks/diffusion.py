"""Tables and a generator on the device, in a plain object, and an averaged copy of the model."""
# %%
import copy, torch
from torch import nn
DEVICE = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"
torch.manual_seed(5)
class Noiser:
    def __init__(self, steps=10, device=DEVICE):
        self.kept = torch.cumprod(1 - torch.linspace(1e-2, 0.2, steps).to(device), 0)
        self.generator = torch.Generator(device).manual_seed(7)
    def __call__(self, x):
        t = torch.randint(len(self.kept), (len(x),), generator=self.generator, device=x.device)
        noise = torch.randn(x.shape, generator=self.generator, device=x.device)
        return self.kept[t, None].sqrt() * x + (1 - self.kept[t, None]).sqrt() * noise, noise
# %%
points = torch.randn(32, 2).to(DEVICE)
noiser = Noiser()
noisy, _ = noiser(points)
print(noisy.std().item())
# %%
net = nn.Sequential(nn.Linear(2, 8), nn.SiLU(), nn.Linear(8, 2)).to(DEVICE)
ema = copy.deepcopy(net).eval().requires_grad_(False)
opt = torch.optim.Adam(net.parameters(), 1e-2)
# %%
for step in range(16):
    noisy, noise = noiser(points)
    opt.zero_grad(); (net(noisy) - noise).square().mean().backward(); opt.step()
    for mean, now in zip(ema.parameters(), net.parameters()):
        mean.data.lerp_(now.data, 0.1)
    tick()
report(ema.state_dict(), ema[0].weight.device.type)
