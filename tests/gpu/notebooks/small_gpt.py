"""A second name for the moved model, tied weights, a context chosen by device, and a sample first."""
# %%
import contextlib, torch
from torch import nn
from torch.nn import functional as F
device = "cpu"
if torch.cuda.is_available():
    device = "cuda"
elif torch.backends.mps.is_available():
    device = "mps"
ctx = torch.autocast("cuda", torch.bfloat16) if device == "cuda" else contextlib.nullcontext()
torch.manual_seed(1337)
text = torch.randint(12, (200,))
def get_batch():
    starts = torch.randint(len(text) - 5, (4,))
    rows = torch.stack([text[i : i + 5] for i in starts]).to(device)
    return rows[:, :-1], rows[:, 1:]
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head, self.drop = nn.Embedding(12, 8), nn.Linear(8, 12, bias=False), nn.Dropout(0.1)
        self.head.weight = self.tokens.weight
        self.register_buffer("tril", torch.tril(torch.ones(4, 4)))
    def forward(self, idx):
        return self.head(self.drop(self.tril @ self.tokens(idx)))
# %%
model = Model()
m = model.to(device)
print(sum(p.numel() for p in m.parameters()), "parameters")
# %%
xb, yb = get_batch()
print(torch.multinomial(m(xb)[:, -1].softmax(-1), 1).tolist())
# %%
optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=device == "cuda")
# %%
for step in range(16):
    xb, yb = get_batch()
    with ctx:
        loss = F.cross_entropy(m(xb).flatten(0, 1), yb.flatten())
    optimizer.zero_grad(set_to_none=True); loss.backward(); optimizer.step(); tick()
report(model.state_dict(), m is model, model.head.weight is model.tokens.weight, model.tril.device.type)
