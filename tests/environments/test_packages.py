"""Which packages a job gets."""

import importlib
import sys

import pytest
from rigs.torches import add_models, add_torch
from rigs.wheels import add_wheel, install

from jupyter_preempt.environments import wanted
from jupyter_preempt.environments.loaded import loaded_libraries
from jupyter_preempt.formats.bundle import BundleManifest
from jupyter_preempt.model.spec import Gpus, Spec

POD = Spec(backend="ssh", gpus=Gpus(count=1))


def for_job(*imports, loaded=None, spec=POD):
    return wanted.for_job(
        spec, BundleManifest({}, imports=list(imports), loaded=loaded or {}), list
    )


def names(pins):
    return [line.partition("=")[0] for line in pins.splitlines()]


@pytest.fixture
def only(tmp_path, monkeypatch):
    """Makes these wheels all that is installed."""

    def use(*wheels):
        for wheel in wheels:
            install(wheel, tmp_path / "site-packages")
        standard = [path for path in sys.path if path.startswith(sys.base_prefix)]
        standard = [path for path in standard if "-packages" not in path]
        monkeypatch.setattr(sys, "path", [str(tmp_path / "site-packages"), *standard])

    return use


def test_transformers_brings_torch_although_the_kernel_has_loaded_neither():
    packages = for_job("transformers")
    assert set(names(packages.requirements)) - {"numpy"} == {"torch", "transformers"}
    assert {"accelerate", "peft"} <= set(names(packages.optional))
    assert not {"pytest", "ruff", "jax", "wandb", "ipython"} & set(names(packages.optional))
    assert packages.other_builds and packages.on_card


def test_a_library_that_can_merely_talk_to_torch_does_not_bring_it():
    packages = for_job("datasets", "sklearn", loaded={"torch": [], "jax": []})
    everything = names(packages.requirements + packages.optional + packages.constraints)
    assert "datasets" in everything and not {"torch", "jax"} & set(everything)


def test_torch_is_chosen_for_a_library_that_requires_it_or_has_loaded_it():
    assert "torch===" in for_job("lightning").requirements
    assert "torch" not in for_job("keras").requirements
    assert "torch===" in for_job("keras", loaded={"torch": ["keras"]}).requirements


def test_the_optional_packages_of_a_library_that_is_built_on_torch(index, only):
    extras = ['pieces; extra == "pieces"', 'absent; extra == "pieces"', 'linter; extra == "dev"']
    extras += ['sounds; extra == "audio"', 'absent; extra == "audio"']
    imports = "import torch\ndef load():\n    import quantizer, tracker, plots"
    only(
        add_models(index, extras, imports),
        add_torch(index, "2.13.0+cpu", cuda=None),
        *(add_wheel(index, name, "1.0", requires=["torch"]) for name in ("quantizer", "unrelated")),
        *(add_wheel(index, n, "1.0") for n in ("pieces", "sounds", "linter", "tracker", "plots")),
    )
    assert names(for_job("models").optional) == ["pieces", "quantizer"]
    loaded = {name: [] for name in ("sounds", "linter", "tracker", "unrelated")}
    optional = for_job("models", loaded=loaded).optional
    assert names(optional) == ["pieces", "quantizer", "sounds", "tracker"]


def test_what_only_jupyter_has_loaded_stays_behind(index, only, monkeypatch):
    extras = [f'{name}; extra == "{name}"' for name in ("sockets", "arrows", "IPython")]
    only(
        add_wheel(index, "tables", "1.0", "import IPython\nfrom speedups import add", extras),
        add_wheel(index, "ipykernel", "1.0", requires=["sockets"]),
        add_wheel(index, "speedups", "1.0", "def add(): pass"),
        *(add_wheel(index, name, "1.0") for name in ("IPython", "sockets", "arrows", "plots")),
    )
    before = set(sys.modules)
    for name in ("tables", "sockets", "arrows", "plots"):
        importlib.import_module(name)
    loaded = loaded_libraries(["tables"])
    for name in set(sys.modules) - before:
        del sys.modules[name]
    assert names(for_job("tables", loaded=loaded).optional) == ["arrows", "speedups"]


def test_looking_at_the_kernel_wakes_no_lazy_module(monkeypatch):
    class Lazy(type(sys)):
        def __getattribute__(self, name):
            touched.append(name)
            return super().__getattribute__(name)

    touched, library = [], type(sys)("library")
    library.part = Lazy("lazy")
    monkeypatch.setitem(sys.modules, "library", library)
    monkeypatch.setitem(sys.modules, "lazy", library.part)
    touched.clear()
    assert loaded_libraries(["library", "lazy"])["lazy"] == ["library"] and not touched


def test_a_kernel_with_no_torch_at_all_is_told(index, only):
    only(add_models(index))
    (note,) = for_job("models").notes
    assert "compute with torch, which is not installed here" in note
    assert not for_job("models", spec=Spec(backend="ssh")).notes


def test_only_a_module_that_is_really_missing_gets_a_note(runpod, kernel):
    kernel.run("import numpy as np; generator = np.random.default_rng(0)")
    cell = "generator.random()\ntry: import not_there\nexcept ImportError: pass"
    said = kernel.submit(cell, "--dry-run").text
    assert "numpy==" in said and "optional packages" not in said
    assert said.count("is not an installed package") == 1 and "`not_there` is not" in said
