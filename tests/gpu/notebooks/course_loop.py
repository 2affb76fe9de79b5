"""A text classifier's loop by hand: the optimizer and its schedule come before the move."""
# %%
import torch
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification, get_scheduler, set_seed
set_seed(3)
rows = [{"input_ids": torch.randint(30, (6,)), "labels": n % 2} for n in range(32)]
train_loader = DataLoader(rows, shuffle=True, batch_size=4)
config = BertConfig(vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
model = BertForSequenceClassification(config)
# %%
for batch in train_loader:
    break
{k: v.shape for k, v in batch.items()}
# %%
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
schedule = get_scheduler("linear", optimizer, num_warmup_steps=2, num_training_steps=2 * len(train_loader))
# %%
device = torch.device("cuda") if torch.cuda.is_available() else torch.device("cpu")
model.to(device)
device
# %%
model.train()
for epoch in range(2):
    for batch in train_loader:
        batch = {k: v.to(device) for k, v in batch.items()}
        model(**batch).loss.backward()
        optimizer.step(); schedule.step(); optimizer.zero_grad(); tick()
report(model.state_dict(), model.device.type)
