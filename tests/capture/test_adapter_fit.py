"""The submit notices a version of a library that its adapter does not fit."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from jupyter_preempt.runner.system import library_versions


@pytest.mark.parametrize(
    "package", ["transformers", "lightning", "accelerate", "keras", "xgboost", "lightgbm"]
)
def test_the_installed_version_fits(package):
    assert importlib.util.find_spec(package) and library_versions.misfit(package) is None


def test_a_changed_signature_is_named_at_submit(kernel, tmp_path):
    """Lightning 2.0 had this one."""
    real = Path(importlib.util.find_spec("lightning").origin).parent
    copy = shutil.copytree(real, tmp_path / "site-packages" / "lightning")
    loop = copy / "pytorch/loops/training_epoch_loop.py"
    now = "def on_advance_end(self, data_fetcher: _DataFetcher)"
    loop.write_text(loop.read_text().replace(now, "def on_advance_end(self)"))
    kernel.run(f"import sys; sys.path.insert(0, {str(copy.parent)!r})")
    said = kernel.submit("import lightning\nlightning.Trainer().fit(None)", "--dry-run").text
    assert "lightning has no `_TrainingEpochLoop.on_advance_end(data_fetcher)`" in said


def test_a_function_that_the_trainer_imports_by_another_name_is_a_misfit(tmp_path, monkeypatch):
    real = Path(importlib.util.find_spec("transformers").origin).parent
    (copy := tmp_path / "transformers").mkdir()
    for name in ("__init__.py", "trainer_callback.py"):
        shutil.copy(real / name, copy)
    name = "compare_trainer_and_checkpoint_args"
    text = (real / "trainer.py").read_text()
    (copy / "trainer.py").write_text(text.replace(f"    {name},", f"    {name} as compare,"))
    monkeypatch.delitem(sys.modules, "transformers", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert library_versions.misfit.__wrapped__("transformers") == name


def test_a_librarys_trainer_with_a_loop_of_its_own_is_named(kernel, site_packages):
    (site_packages / "own_loop.py").write_text(
        "import transformers\nclass PolicyTrainer(transformers.Trainer):\n    def train(self): pass"
    )
    kernel.run("import transformers\nfrom own_loop import PolicyTrainer")
    said = kernel.submit("PolicyTrainer(transformers.GPT2Model).train()", "--dry-run").text
    assert "`PolicyTrainer.train` has a loop of its own" in said
