"""A helper moves anything, and a wrapper moves each batch. It trains in the kernel, by `fit`."""
# %%
import torch
from torch import nn
torch.manual_seed(6)
torch.backends.mkldnn.enabled = False  # So that the CPU rounds a convolution as the simulated GPU does.
def default_device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
def to_device(data, device):
    if isinstance(data, (list, tuple)):
        return [to_device(part, device) for part in data]
    return data.to(device, non_blocking=True)
class DeviceLoader:
    def __init__(self, loader, device):
        self.loader, self.device = loader, device
    def __iter__(self):
        for batch in self.loader:
            yield to_device(batch, self.device)
def fit(epochs, lr, model, loader):
    opt, history = torch.optim.SGD(model.parameters(), lr), []
    for epoch in range(epochs):
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward(); opt.step(); opt.zero_grad(); tick()
        history.append({"loss": loss.item()})
    return history
# %%
data = torch.utils.data.TensorDataset(torch.randn(32, 1, 6, 6), torch.randint(3, (32,)))
train_dl = torch.utils.data.DataLoader(data, 8, shuffle=True)
model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3))
# %%
device = default_device()
train_dl = DeviceLoader(train_dl, device)
to_device(model, device);
# %%
history = fit(1, 0.1, model, train_dl)
# %%
history += fit(4, 0.05, model, train_dl)
report(model.state_dict(), history, model[0].weight.device.type)
