import ast
import subprocess
import sys
from pathlib import Path

import jupyter_preempt


def test_loading_the_extension_imports_nothing_heavy(kernel):
    heavy = {"torch", "cryptography", "pandas", "numpy", "pydantic", "ipywidgets"}
    assert not heavy & set(kernel.value("list(__import__('sys').modules)"))


def test_the_runner_needs_only_the_standard_library(cells):
    job = cells.bundle("result = 0\nfor i in range(3):\n    result += i")
    output = subprocess.check_output([sys.executable, "-S", *job.command[1:]], text=True)
    assert "RESULT 3" in output


def test_the_runner_is_python_3_9():
    root = Path(jupyter_preempt.__file__).parent
    files = [root / "__init__.py", *root.glob("formats/*.py"), *(root / "runner").rglob("*.py")]
    assert len([ast.parse(file.read_text(), feature_version=(3, 9)) for file in files]) > 50


def test_on_windows_the_import_points_to_wsl():
    code = "import sys; sys.platform = 'win32'; import jupyter_preempt.commands"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert said.splitlines()[-1].startswith("ImportError: jupyter-preempt does not run on Windows")
    assert "WSL" in said.splitlines()[-1]
