"""A resume late in an epoch fetches few items again, and still gives the same ones."""

import collections
import itertools

import pytest
from rigs.bundles import result_in

from jupyter_preempt.runner.flow import iterators
from jupyter_preempt.runner.state import loose_packs
from jupyter_preempt.runner.state.packing import Packer, Packing
from jupyter_preempt.runner.state.unpacking import Purpose, Unpacking

# Each source notes what is fetched from it in the output, which no resume rolls back.
START = """
import collections.abc, functools, itertools, os, random, sys
import numpy as np, torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from tqdm import tqdm
from fate import digest
torch.manual_seed(0); random.seed(0); np.random.seed(0)
def fetched(source):
    if ours := sys.modules.get("jupyter_preempt.runner.adapters.torch.worker_bookmarks"):
        vars(ours)["SHARE"] = 1e9  # As many bookmarks as if fetching were slow.
    os.write(1, f"\\nFETCHED {source}\\n".encode())
class Listed(collections.abc.Sequence):
    def __len__(self): return 2000
    def __getitem__(self, i):
        fetched("sequence")
        return range(2000)[i]
"""
RUN = """
seen = []
for epoch in range({epochs}):
    for batches in zip(*loaders, enumerate(tqdm(itertools.islice(Listed(), 0, None, 2), disable=True))):
        seen.append([*map(digest, batches), random.random()]); tick()
result = len(seen), [*map(digest, zip(*seen))]
"""


def fetches(output):
    lines = (line.split() for line in output.splitlines() if line.startswith("FETCHED "))
    return collections.Counter(words[1] for words in lines)


def fetched_again(cells, code, fate, epochs=1):
    """For each source, how many more items a job with these evictions fetches than a plain run."""
    code = START + code + RUN.format(epochs=epochs)
    job = cells.bundle(code, every=100_000)
    output, plain = job.finish(fate), cells.output_of(code)
    assert result_in(output) == result_in(plain)
    assert len(job.resumed_at) == len(fate.split()) and not job.warnings and not job.doubts
    return {name: count - fetches(plain)[name] for name, count in fetches(output).items()}


LOADERS = """
served = 0
@functools.lru_cache(None)
def noise(n): return random.random()
class Rows(Dataset):
    '''What it gives depends on state of several kinds in each worker.'''
    calls = 0
    def __init__(self, name): self.name, self.rng, self.visits = name, np.random.default_rng(0), np.zeros(7)
    def __len__(self): return 300
    def __getitem__(self, i):
        global served
        fetched(self.name); served += 1; type(self).calls += 1; self.visits[i % 7] += 1
        rare = self.calls % 50 == 0, served % 60 == 0, noise(i % 40) * (served % 30 == 0)
        return torch.tensor([i, torch.rand(()), self.rng.random(), self.visits[0], *rare])
class Hidden(Rows):
    '''It counts in a library's module, which no bookmark has.'''
    def __getitem__(self, i):
        fetched(self.name)
        return len(vars(collections).setdefault("log", []).append(i) or collections.log)
class Lines(IterableDataset):
    '''Its first worker runs out early.'''
    def __iter__(self):
        total = 0
        for n in range(280 if get_worker_info().id else 20):
            fetched("stream"); total += random.random()
            yield total
class Plain(Dataset):
    def __len__(self): return 300
    def __getitem__(self, i):
        fetched("alone")
        return i + random.random()
loaders = [
    DataLoader(Plain(), 2, shuffle=True),
    DataLoader(Rows("workers"), 2, shuffle=True, num_workers=2),
    DataLoader(Rows("persistent"), 2, shuffle=True, num_workers=1, persistent_workers=True),
    DataLoader(Hidden("hidden"), 2, num_workers=1),
    DataLoader(Lines(), 2, num_workers=2),
]
"""


@pytest.mark.parametrize(
    ("fate", "epochs"),
    [("121n", 1), pytest.param("121n 1n 28n 140n 9n", 3, marks=pytest.mark.soak)],
)
def test_loaders_and_sequences_go_on_without_fetching_the_epoch_again(cells, fate, epochs):
    again = fetched_again(cells, LOADERS, fate, epochs)
    assert again.pop("hidden") > 240  # Its bookmarks give other batches, so it starts over.
    assert again.pop("alone") == again.pop("sequence") == 0
    assert max(again.values()) <= 50 * len(fate.split()), again


STREAMS = """
import datasets
table = datasets.Dataset.from_dict({"n": range(700)})
def noted(name, row):
    fetched(name)
    return {"n": row["n"] + random.random()}
def stream(name):
    return table.to_iterable_dataset(4).map(functools.partial(noted, name))
def transform(batch):
    fetched("table")
    return batch
plain = stream("stream").filter(lambda row: int(row["n"]) % 9)
loaders = [
    plain,
    table.with_transform(transform),
    DataLoader(stream("loader"), None),
    DataLoader(stream("workers"), None, num_workers=2),
    table.to_iterable_dataset(4).shuffle(0, buffer_size=20).map(functools.partial(noted, "shuffled")),
    iter(lambda: digest(plain.state_dict()), None),
]
"""


@pytest.mark.soak
def test_data_sets_and_streams_go_on_without_fetching_the_epoch_again(cells):
    fate = "300n 1n 200n 500n"
    again = fetched_again(cells, STREAMS, fate, epochs=2)
    assert again.pop("shuffled") >= 500  # Its `state_dict` lacks the buffer.
    assert max(again.values()) <= 80 * len(fate.split()), again


FETCHED = []


def noted(row):
    FETCHED.append(row)
    return row


def numbered(row, number):
    return {**noted(row), "number": number}


def doubled(batch):
    return {"n": [n for n in batch["n"] for _ in range(2)]}


def sources_of(datasets):
    table = datasets.Dataset.from_dict({"n": range(600)})

    def stream():
        return table.to_iterable_dataset(3)

    mixed = datasets.interleave_datasets([stream(), stream()], [0.3, 0.7], seed=0)
    return {
        "rows": table.with_transform(noted),
        "shuffled rows": table.shuffle(0).with_transform(noted),
        "numbered": stream().map(numbered, with_indices=True),
        "batched": stream().map(doubled, batched=True, batch_size=7).map(noted),
        "cut": stream().skip(30).take(550).map(noted),
        "mixed": mixed.map(noted),
        "shuffled stream": stream().shuffle(0, buffer_size=20).map(noted),
    }


def test_a_saved_iterator_over_datasets_skips_to_its_item_if_that_is_exact():
    import datasets

    skipped = []
    for name, source in sources_of(datasets).items():
        iterator = iterators.iterate(source)
        list(itertools.islice(iterator, 500))
        pack = loose_packs.take(Packer(Packing({})).add(iterator))
        unpacking = Unpacking({}, Purpose.RESUME, warn=pytest.fail)
        restored = loose_packs.reader(unpacking, pack).load()
        FETCHED.clear()
        unpacking.finish()
        skipped += [name] * (len(FETCHED) < 70)
        assert list(restored) == list(iterator), name
    assert skipped == ["rows", "shuffled rows", "numbered", "batched", "cut"]
