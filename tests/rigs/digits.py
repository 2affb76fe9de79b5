"""An ordinary PyTorch notebook."""

CELLS = [
    """
    import hashlib
    import torch
    from sklearn.datasets import load_digits
    from torch import nn
    from torch.utils.data import DataLoader, Dataset

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    """,
    """
    class Digits(Dataset):
        def __init__(self):
            data = load_digits()
            self.x = torch.tensor(data.data / 16, dtype=torch.float32)
            self.y = torch.tensor(data.target)

        def __len__(self):
            return len(self.y)

        def __getitem__(self, index):
            return self.x[index] + 0.05 * torch.randn(64), self.y[index]

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))

        def forward(self, x):
            return self.layers(x)
    """,
    """
    loader = DataLoader(Digits(), batch_size=16, shuffle=True)
    model = Net().to(device)
    opt = torch.optim.Adam(model.parameters(), lr=0.003)
    scheduler = torch.optim.lr_scheduler.StepLR(opt, step_size=10, gamma=0.5)
    loss_fn = nn.CrossEntropyLoss()
    losses = []
    """,
]
TRAINING = """
for epoch in range(60):
    for x, y in loader:
        opt.zero_grad()
        loss = loss_fn(model(x.to(device)), y.to(device))
        loss.backward()
        opt.step()
        losses.append(loss.item())
    scheduler.step()
    print(f"epoch {epoch}: loss {losses[-1]:.4f}")
"""
STEPS = 60 * 113
BITS = "[p.detach().numpy().tobytes() for p in model.parameters()], losses"
