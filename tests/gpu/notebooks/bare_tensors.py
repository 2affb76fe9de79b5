"""No module and no optimizer. It trains in the kernel, with a hidden state that is carried on."""
# %%
import torch
device = "cuda" if torch.cuda.is_available() else "cpu"
g = torch.Generator().manual_seed(2147483647)
W, U, V = (0.3 * torch.randn(shape, generator=g).to(device) for shape in ((3, 5), (5, 5), (5, 3)))
parameters = [W, U, V]
for p in parameters:
    p.requires_grad = True
series = torch.randn(40, 3, generator=g).to(device)
hidden, at = torch.zeros(5, device=device), 0
# %%
for i in range(4):
    hidden = torch.tanh(series[at] @ W + hidden.detach() @ U); at += 1
    (hidden @ V - series[at]).square().sum().backward()
    for p in parameters:
        p.data -= 0.05 * p.grad; p.grad = None
# %%
for i in range(16):
    hidden = torch.tanh(series[at] @ W + hidden.detach() @ U); at += 1
    (hidden @ V - series[at]).square().sum().backward()
    for p in parameters:
        p.data -= 0.05 * p.grad; p.grad = None
    tick()
report(parameters, hidden, parameters[0] is W, W.device.type)
