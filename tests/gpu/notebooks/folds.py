"""A competition's style: one seeding function, mixed precision, and a new model for each fold."""
# %%
import os, random, numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
class CFG:
    seed, folds, epochs = 42, 2, 2
    apex = torch.cuda.is_available()
    device = torch.device("cuda" if apex else "cpu")
    batch_size = 8 if apex else 2
def seed_everything(seed):
    random.seed(seed); os.environ["PYTHONHASHSEED"] = str(seed); np.random.seed(seed)
    torch.manual_seed(seed); torch.cuda.manual_seed_all(seed)
    torch.backends.cudnn.deterministic = True
seed_everything(CFG.seed)
# %%
features = np.random.randn(64, 5).astype("float32")
data = TensorDataset(torch.from_numpy(features), torch.from_numpy(features.sum(1, keepdims=True)))
loaders = [DataLoader(torch.utils.data.Subset(data, range(k, 64, 2)), CFG.batch_size, shuffle=True) for k in range(CFG.folds)]
def run_fold(fold):
    model = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.1), nn.Linear(8, 1)).to(CFG.device)
    opt, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(enabled=CFG.apex)
    for epoch in range(CFG.epochs):
        for x, y in loaders[fold]:
            with torch.autocast("cuda", enabled=CFG.apex):
                loss = nn.functional.mse_loss(model(x.to(CFG.device)), y.to(CFG.device))
            scaler.scale(loss).backward(); scaler.step(opt); scaler.update(); opt.zero_grad(); tick()
    return model
# %%
models = []
for fold in range(CFG.folds):
    models.append(run_fold(fold))
report([m.state_dict() for m in models], loaders[0].batch_size, models[0][0].weight.device.type)
