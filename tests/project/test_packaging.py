import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from rigs import parts
from rigs.server import Server

ROOT = Path(__file__).parents[2]


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.soak)])
def test_an_installed_copy_runs_the_demo_with_no_torch(source, tmp_path, monkeypatch):
    git, copy = parts.program("git"), tmp_path / "copy"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist", "node_modules")
    )
    if source == "wheel":
        # The front end has been built, by the install that these tests run in. Nothing has Node.
        (tmp_path / "bin").mkdir()
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", copy)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    else:
        shutil.rmtree(copy / "jupyter_preempt/static")
        author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
            run(git, *words, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement)
    shutil.rmtree(copy)
    monkeypatch.delenv("PYTHONPATH")
    (extension,) = tmp_path.glob(
        "venv/share/jupyter/labextensions/jupyter-preempt/static/remote*.js"
    )
    (widget,) = tmp_path.glob("venv/lib/*/site-packages/jupyter_preempt/static/widget.js")
    assert extension.stat().st_size and widget.stat().st_size
    assert os.access(widget.parents[1] / "transport/ssh/askpass.sh", os.X_OK)
    assert (widget.parents[1] / "server/sandbox.js").exists()
    with Server(Path.cwd(), python=python) as server:
        assert server.api.get("jobs").json() == []
    said = run(tmp_path / "venv/bin/preempt", "demo")
    assert said.count("Evicted at step") == 2 and "The same result, bit for bit" in said
    assert not list((tmp_path / "venv").glob("lib/*/site-packages/torch"))
