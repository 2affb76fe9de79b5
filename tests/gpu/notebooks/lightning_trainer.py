"""Lightning chooses the device, in a trainer that the kernel has made."""
# %%
import lightning as L, torch
from torch import nn
L.seed_everything(4)
class Coder(L.LightningModule):
    def __init__(self, width=6):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.2), nn.Linear(width, 4))
    def training_step(self, x):
        self.trained_on = x.device.type; tick()
        return (self.net(x) - x).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)
# %%
model = Coder()
loader = torch.utils.data.DataLoader(torch.randn(64, 4), 8, shuffle=True)
trainer = L.Trainer(max_epochs=2, accelerator="auto", devices=1, logger=False, enable_checkpointing=False)
# %%
trainer.fit(model, loader)
report(model.state_dict(), model.trained_on)
