import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from rigs import parts

ROOT = Path(__file__).parents[2]


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo_with_no_torch(source, tmp_path, monkeypatch):
    git, copy = parts.program("git"), tmp_path / "copy"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist", "node_modules")
    )
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", copy)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
            run(git, *words, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement)
    shutil.rmtree(copy)
    monkeypatch.delenv("PYTHONPATH")
    said = run(tmp_path / "venv/bin/preempt", "demo")
    assert said.count("Evicted at step") == 2 and "The same result, bit for bit" in said
    assert not list((tmp_path / "venv").glob("lib/*/site-packages/torch"))
