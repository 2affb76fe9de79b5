"""What DataLoader workers keep from epoch to epoch survives an eviction."""

import pytest

DATA = """
import collections, random
import numpy as np, torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from fate import digest
torch.manual_seed(0); random.seed(0); np.random.seed(0)
served = 0

class Remembering(Dataset):
    '''It keeps state of many kinds in each worker.'''
    def __init__(self):
        self.cache, self.recent = {}, collections.deque(maxlen=3)
        self.visits, self.table = torch.zeros(8), np.zeros(1 << 18)
        self.rngs = [np.random.default_rng(n) for n in range(100)]
        self.ticket, self.names = self.tickets(), np.array([""] * 8, object)
    def tickets(self):
        while True: yield random.random()
    def __len__(self):
        return 8
    def __getitem__(self, i):
        global served
        served += 1; self.visits[i] += 1; self.table[100_000 + i] += i; self.names[i] += "x"
        self.recent.append(self.cache.setdefault(i, random.random()))
        return torch.tensor([
            sum(self.recent) + len(self.names[i]), served, self.visits[i], self.table.sum(), self.rngs[99].random(), next(self.ticket),
        ]).float()
"""
LOADERS = """
import webdataset as wds
from torchdata.stateful_dataloader import StatefulDataLoader
with wds.TarWriter("shard.tar") as tar:
    [tar.write({"__key__": str(i), "cls": i}) for i in range(8)]
lasting = dict(batch_size=2, num_workers=1, persistent_workers=True)
pipe = wds.DataPipeline(
    wds.SimpleShardList("shard.tar"), wds.tarfile_to_samples(), wds.detshuffle(8, 4), wds.decode(), wds.to_tuple("cls")
)
loaders = [
    DataLoader(Remembering(), shuffle=True, **lasting),
    wds.WebLoader(pipe, **lasting),
    StatefulDataLoader(Remembering(), 2, shuffle=True, num_workers=1),
    StatefulDataLoader(Remembering(), shuffle=True, **lasting),
]
endless = iter(wds.WebLoader(pipe, **lasting).repeat())
seen = []
for epoch in range(5):
    for batches in zip(*loaders):
        seen.append([batches, next(endless)]); tick()
    seen.append([loader.state_dict()["_snapshot"]["_snapshot_step"] for loader in loaders[2:]])
    for pause in range(1): tick()
result = [digest([row[0][n] for row in seen if type(row[0]) is tuple]) for n in range(4)], digest(seen)
"""


@pytest.mark.parametrize(
    "fate", ["7n 8n", pytest.param("2n 3n 4n 3n 1n 6n", marks=pytest.mark.soak)]
)
def test_workers_go_on_with_what_they_had_changed(cells, fate):
    cells.assert_exact(DATA + LOADERS, fate=fate, every=1000)


FED = """
import queue, threading
from concurrent.futures import ThreadPoolExecutor
class Fed(IterableDataset):
    '''It has a thread for each epoch, one for the whole job, and a pool.'''
    def __init__(self):
        self.noise, self.pool = queue.Queue(2), ThreadPoolExecutor(1)
        self.ahead = self.pool.submit(abs, 0)
        threading.Thread(target=self.make_noise, daemon=True).start()
    def make_noise(self):
        generator = random.Random(0)
        while True: self.noise.put(generator.random())
    def fill(self):
        for n in range(8): self.rows.put(n)
        self.rows.put(None)
    def __iter__(self):
        self.rows = queue.Queue(2)
        self.thread = threading.Thread(target=self.fill); self.thread.start()
        while (n := self.rows.get()) is not None:
            last, self.ahead = self.ahead.result(), self.pool.submit(abs, -n)
            yield torch.tensor([n, last, self.noise.get(), 0, 0, 0])
        self.thread.join()
"""
LIGHTNING = """
import lightning as L
seen = []
class Model(L.LightningModule):
    def __init__(self):
        super().__init__(); self.layer = torch.nn.Linear(6, 1)
    def training_step(self, batch, number):
        seen.append(batch.tolist()); tick()
        return self.layer(batch).mean()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.01)
loaders = [DataLoader(Remembering(), 2, shuffle=True, num_workers=2, persistent_workers=True), DataLoader(Fed(), 2)]
class Both(Model):
    def training_step(self, batches, number): return super().training_step(torch.cat(batches), number)
L.Trainer(max_epochs=4, logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(Both(), loaders)
result = seen
"""
TRAINER = """
import datasets, transformers as t
seen = []
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__(); self.layer = torch.nn.Linear(6, 1)
    def forward(self, x):
        seen.append(x.tolist()); tick()
        return {{"loss": self.layer(x).mean()}}
def collate(rows): return {{"x": torch.stack([torch.tensor(r["x"]) if type(r) is dict else r for r in rows])}}
stream = datasets.Dataset.from_dict({{"x": [[float(n)] * 6 for n in range(8)]}}).to_iterable_dataset(2)
arguments = t.TrainingArguments(
    "out", max_steps=16, per_device_train_batch_size=2, save_strategy="no", remove_unused_columns=False, {options}
)
t.Trainer(Model(), arguments, collate, {data}).train()
result = seen
"""
LASTING = "dataloader_num_workers=1, dataloader_persistent_workers=True"
SHUFFLED = "stream.shuffle(seed=0, buffer_size=4)"
TRAINERS = [
    TRAINER.format(data="Remembering()", options=LASTING),
    TRAINER.format(data="Fed()", options=""),
    TRAINER.format(data=SHUFFLED, options=LASTING),
]


@pytest.mark.soak
def test_a_stream_with_threads_goes_on_behind_accelerates_loader(cells):
    loop = """
from accelerate.data_loader import prepare_data_loader
from accelerate import PartialState
class Reseeded(Fed):
    def set_epoch(self, epoch): self.random = random.Random(epoch)
PartialState(); data = Reseeded(); result = []
loader = prepare_data_loader(DataLoader(data, 2), torch.device("cpu"), put_on_device=True, dispatch_batches=True)
for epoch in range(3):
    for batch in loader:
        result.append((batch.tolist(), data.random.random(), loader.end_of_dataloader)); tick()
"""
    cells.assert_exact(DATA + FED + loop, fate="3n 5n", every=1000)


@pytest.mark.soak
def test_workers_and_threads_go_on_inside_lightning(cells):
    cells.assert_exact(DATA + FED + LIGHTNING, fate="6n", every=1000)


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_workers_threads_and_streams_go_on_inside_the_trainer(cells):
    code = DATA + FED + "seen = []" + "".join(TRAINERS).replace("seen = []", "")
    job = cells.assert_exact(code, fate="6n 16n 16n", every=1000)
    assert len(job.resumed_at) == 3  # One in each training.
