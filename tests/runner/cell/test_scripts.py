"""Loops in the user's own scripts and modules."""

import os
import subprocess
import sys

import pytest
from rigs import terminal
from rigs.bundles import result_in
from rigs.jobs import command, record_of

import jupyter_preempt as preempt
from jupyter_preempt.runner.state.sentinels import is_installed

MODULE = """
import random
from fate import tick

calls = 0

def run(steps, log):
    global calls
    def noise():
        while True:
            yield random.random()
    total, source = 0.0, noise()
    for step in range(steps):
        tick()
        calls += 1
        total = total / 2 + next(source)
        print(step, total, file=log)
    return total
"""
SCRIPT = '''
"""Trains."""
from __future__ import annotations
import argparse, os, random
import work
from work import run as go

def main(args: Unknown):
    random.seed(args.seed)
    with open("log.txt", "w") as log:
        return [go(4, log) for _ in range(2)]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int)
    totals = main(parser.parse_args())
    print("RESULT", totals, work.calls, __doc__, os.path.basename(__file__), repr(open("log.txt").read()))
'''


@pytest.mark.parametrize("words", [["-u", "train.py"], ["-m", "train"]])
def test_a_script_resumes_like_a_cell(folder, words):
    (folder / "work.py").write_text(MODULE)
    (folder / "train.py").write_text(SCRIPT)
    job = command("python", *words, "--seed", "3", every=1, env=["FATE=3n 2n 3"])
    assert not job._record().notes
    terminal.succeeds(job)
    plain = subprocess.check_output([sys.executable, *words, "--seed", "3"], text=True)
    assert result_in(job.logs()) == result_in(plain)
    assert job.logs().count("Resuming from") == 3
    assert not job.status()["warnings"]


ELSEWHERE = """
import itertools
TICKETS, SLOPES = itertools.count(), {}
def primitive(function):
    def wrapped(x): return function(x) * SLOPES[wrapped]
    return wrapped
double = primitive(abs)
SLOPES[double] = 2
"""
USES_IT = """
from elsewhere import double
from fate import tick
import elsewhere
result = []
for step in range(5):
    result.append(%s); tick()
print("RESULT", result)
"""


@pytest.fixture
def elsewhere(tmp_path_factory, monkeypatch):
    """A folder on `PYTHONPATH`, outside the script's, with the module `elsewhere`."""
    folder = tmp_path_factory.mktemp("modules")
    (folder / "elsewhere.py").write_text(ELSEWHERE)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return folder


def assert_resumes(script, text):
    script.write_text(text)
    job = terminal.succeeds(command("python", script.name, every=1, env=["FATE=2n 1n"]))
    plain = subprocess.check_output([sys.executable, script], text=True)
    assert result_in(job.logs()) == result_in(plain)
    assert job.logs().count("Resuming from") == 2 and not job.status()["warnings"]


def test_the_state_of_a_module_outside_the_scripts_folder_is_saved(folder, elsewhere):
    assert_resumes(folder / "train.py", USES_IT % "double(next(elsewhere.TICKETS))")


def test_a_package_in_a_target_folder_is_a_library(folder, elsewhere, monkeypatch):
    (elsewhere / "elsewhere-1.dist-info").mkdir()
    (elsewhere / "elsewhere-1.dist-info/RECORD").write_text("elsewhere.py,,\n")
    assert_resumes(folder / "train.py", USES_IT % "double(step)")
    monkeypatch.syspath_prepend(elsewhere)
    assert is_installed(str(elsewhere / "elsewhere.py"))
    assert not is_installed(str(elsewhere / "mine.py"))


def test_a_script_that_is_one_long_call_resumes_inside_it(folder):
    (folder / "tune.py").write_text(
        "import random\nfrom slow_library import until, work\n"
        "random.seed(1)\nprint('RESULT', until(work, 40))"
    )
    job = terminal.succeeds(command("python", "tune.py", every="1s", env=["FATE=2n"]))
    plain = subprocess.check_output([sys.executable, "tune.py"], text=True)
    assert result_in(job.logs()) == result_in(plain) and job.logs().count("WORK") == 40
    assert len(job.status()["attempts"]) == 2 and "until" in record_of(job).protection
    (folder / "launch.py").write_text(
        "import subprocess\ndef main(): subprocess.run(['true'])\nmain()"
    )
    assert "runs again from its start" in record_of(command("python", "launch.py")).notes[0]


def test_a_script_keeps_its_exit_status_and_its_own_handling_of_signals(folder):
    (folder / "fails.py").write_text("import sys\nfor n in range(3): pass\nsys.exit(7)")
    job = command("python", "fails.py")
    assert job.wait(60) == "failed" and "status 7" in job.status()["message"]
    (folder / "own.py").write_text(
        "import signal\nsignal.signal(signal.SIGTERM, print)\nfor n in 'ab': pass"
    )
    assert "runs again from its start" in command("python", "own.py")._record().notes[0]


def test_a_crash_in_a_module_is_mended_with_from(kernel, folder):
    broken = "def fit(seen):\n    for n in range(6):\n        seen.append(n)\n    return seen / 2\n"
    (folder / "library.py").write_text(broken)
    kernel.submit("import library\nresult = library.fit([])", "--name first")
    assert preempt.job("first").wait(60) == "failed"
    assert "library.py, line 4" in preempt.job("first").status()["message"]
    (folder / "library.py").write_text(broken.replace(" / 2", "[-2:]"))
    job = kernel.finish("import library\nresult = library.fit([])", "--from first")
    assert result_in(job.logs()) == "[4, 5]" and "Resuming from step 6" in job.logs()
