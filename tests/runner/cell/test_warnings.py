"""State that a checkpoint or a resume has to leave out is reported, and nothing else is."""

import sys

import pytest

from jupyter_preempt.runner.cell.imports import Imports, import_again

LOOP = "\nresult = 0\nfor step in range(4):\n    tick(); result += step"


@pytest.fixture
def library(tmp_path, site_packages, monkeypatch):
    """Installs a module for this test's jobs, and returns its file."""
    folder = tmp_path / "more" / "site-packages"
    folder.mkdir(parents=True)
    monkeypatch.setenv("PYTHONPATH", f"{folder}:{site_packages}")

    def install(name, code):
        (folder / f"{name}.py").write_text(code)
        return folder / f"{name}.py"

    return install


@pytest.mark.parametrize("getter", ["lambda self: 1 / 0", "None"])
def test_a_module_attribute_that_cannot_be_read_back_is_reported(cells, library, getter):
    library(
        "knobs",
        f"class Flags:\n    fast = property({getter}, lambda self, value: None)\nflags = Flags()",
    )
    job = cells.bundle("knobs = __import__('knobs')\nknobs.flags.fast = True" + LOOP)
    job.finish()
    (warning,) = job.warnings
    assert "The job sets `knobs.flags.fast`, which cannot be read back" in warning


def test_a_module_attribute_that_is_set_only_after_the_loop_is_not_reported(cells):
    cells.assert_exact("import json" + LOOP + "\njson.extra = json.JSONEncoder()\njson.extra.x = 1")


def test_an_import_that_fails_on_resume_is_reported(cells, library):
    file = library("seeding", "import random\nrandom.seed(1)")
    job = cells.bundle("__import__('seeding')" + LOOP)
    job.attempt("2n")
    file.unlink()
    job.finish()
    (warning,) = job.warnings
    assert "The job had imported `seeding`, which cannot be imported on resume" in warning


def test_modules_that_never_were_importable_are_not_reported(cells):
    cells.assert_exact(
        "import importlib.util, json, sys, types\n"
        "sys.modules['alias'] = json\n"
        "sys.modules['in_memory'] = types.ModuleType('in_memory')\n"
        "sys.modules['blocked'] = None\n"
        "spec = importlib.util.spec_from_file_location('by_path', json.scanner.__file__)\n"
        "sys.modules['by_path'] = importlib.util.module_from_spec(spec)\n"
        "del spec" + LOOP
    )


def test_the_runners_own_modules_are_not_noted(monkeypatch):
    imports = Imports()
    monkeypatch.setitem(sys.modules, "jupyter_preempt.runner.new", sys)
    assert imports.since_the_start() == ([], [])


def test_of_an_older_checkpoints_modules_only_one_that_raises_is_reported(folder, monkeypatch):
    (folder / "raising.py").write_text("raise OSError('no driver')")
    monkeypatch.syspath_prepend(folder)
    warnings = []
    import_again(["jupyter_preempt.runner.state.memento", "an_alias"], None, warnings.append)
    assert not warnings
    import_again(["raising"], None, warnings.append)
    assert "`raising`" in warnings[0] and "OSError: no driver" in warnings[0]


@pytest.mark.parametrize(
    "loop", [LOOP, "\nresult = __import__('training').run(state)"], ids=["tracked", "explicit"]
)
@pytest.mark.parametrize("holds_its_objects", [True, False])
def test_a_library_that_is_saved_without_its_adapter_is_reported(
    cells, library, holds_its_objects, loop
):
    library("jax", "class Array: pass")
    library(
        "training",
        "from jupyter_preempt import loop\n"
        "def run(state):\n    for step in loop(range(4), state=state): pass",
    )
    value = "__import__('jax').Array()" if holds_its_objects else "__import__('jax').__name__"

    job = cells.bundle(f"state = [{value}]" + loop)
    job.finish()
    if holds_its_objects:
        (warning,) = job.warnings
        assert "This version of jax" in warning and "its own pickling" in warning
    else:
        assert not job.warnings
