"""Parameters and layers that a library keeps in variables of its own stay the job's."""

import textwrap

import pytest

pytest.importorskip("torch")

STORES = """
import torch
class Store:
    def __init__(self): self.values, self.scales = {}, {}
STORE, SHELF, UNRELATED = Store(), {}, []
PAIRS = {}
class Neuron(torch.nn.Module):
    instances = []
    def __init__(self):
        super().__init__()
        self.register_buffer("charge", torch.ones(1))
        Neuron.instances.append(self)
"""
INTERFACE = """
import torch
from .stores import PAIRS, SHELF, STORE, UNRELATED, Neuron
def param(name, scale):
    STORE.values.setdefault(name, torch.ones(1, requires_grad=True))
    return STORE.values[name], STORE.scales.setdefault(name, scale)
def shelved(name): return SHELF.setdefault(name, torch.ones(1, requires_grad=True))
def paired(name): return PAIRS.setdefault(name, (torch.ones(1, requires_grad=True), "real"))[0]
def leak():
    for neuron in Neuron.instances: neuron.charge = neuron.charge / 2
def clear(): STORE.values, STORE.scales = {}, {}
"""
SET_UP = "import keeper\nneuron, result = keeper.Neuron(), []\nkeeper.param('w', 7)[0].data += 1\n"
LOOP = """
for i in range(6):
    weight, scale = keeper.param("w", i)
    weight.data += scale; keeper.shelved("b").data += 1; keeper.leak()
    result.append((weight.item(), keeper.stores.SHELF["b"].item(), neuron.charge.item()))
    keeper.paired("c").data += 1; result.append(keeper.paired("c").item())
    del weight
    if i == 2: keeper.clear()
    tick()
"""


@pytest.fixture(autouse=True)
def keeper(site_packages):
    folder = site_packages / "keeper"
    folder.mkdir(exist_ok=True)
    (folder / "stores.py").write_text(textwrap.dedent(STORES))
    (folder / "__init__.py").write_text(textwrap.dedent(INTERFACE))


def test_they_survive_a_resume(cells):
    cells.assert_exact(SET_UP + LOOP, fate="2n 1n 1n")


def test_they_go_from_the_kernel_to_the_job(kernel):
    kernel.run(SET_UP)
    job = kernel.assert_same(LOOP, fate="1n 2n")
    assert not job.status()["warnings"]
