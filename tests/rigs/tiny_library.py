"""A small library with a training loop, which registers an adapter."""

import contextlib

from jupyter_preempt.runner.checkpointing import load_adapters

LIBRARY = """
import random
from fate import tick

class Model:
    def __init__(self):
        self.weights = [0.0]
    def fit(self, rounds, callback=None):
        self.run(range(rounds), callback)
        return self.weights[0]
    def run(self, rounds, callback):
        weights = self.weights
        for n in rounds:
            tick()
            weights[0] = weights[0] / 2 + random.random()
            if callback: callback(n)

def twice(model):
    return [model.fit(3), model.fit(3)]
"""
ADAPTER = """
import jupyter_preempt as preempt
import tinylib

def install():
    real = tinylib.Model.run
    def run(model, rounds, callback):
        with preempt.training("tinylib") as training:
            def stepping():
                for n in rounds[training.place or 0:]:
                    training.step(n)
                    yield n
                    training.log({"n": n})
            training.total = len(rounds)
            training.anchor(model, callback)
            real(model, stepping(), callback)
    tinylib.Model.run = run
"""


@contextlib.contextmanager
def installed(tmp_path, site_packages, monkeypatch):
    packages = tmp_path / "site-packages"
    (packages / "tinylib-1.dist-info").mkdir(parents=True)
    (packages / "tinylib-1.dist-info/METADATA").write_text("Name: tinylib\nVersion: 1\n")
    (packages / "tinylib-1.dist-info/entry_points.txt").write_text(
        "[jupyter_preempt.adapters]\ntinylib = tinyadapter:install\n"
    )
    (packages / "tinylib.py").write_text(LIBRARY)
    (packages / "tinyadapter.py").write_text(ADAPTER)
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setenv("PYTHONPATH", f"{packages}:{site_packages}")
    load_adapters.registered.cache_clear()
    yield
    load_adapters.registered.cache_clear()
