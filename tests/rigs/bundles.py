"""Runs a bundle by hand, as after `preempt export`: no kernel, store or supervisor."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap

from rigs.waiting import until

from jupyter_preempt.api.submit import prepare
from jupyter_preempt.formats.checkpoints import Checkpoints
from jupyter_preempt.formats.exits import LEFT_ON_NOTICE
from jupyter_preempt.model.options import parse_options

SHOW = "\nprint('RESULT', repr(result))"


def result_in(output):
    found = re.findall(r"^RESULT (.*)", output, re.MULTILINE)
    assert found, output
    return found[-1]


class Bundle:
    def __init__(self, folder, code, python=sys.executable, **options):
        submission = prepare.prepare_text(
            prepare.SubmitOptions(parse_options(options)), code, "<cell 1>"
        )
        submission.captured.draft.write(folder)
        submission.record.run_settings([]).write(folder / "run.json")
        self.notes = submission.record.notes
        self.command = [python, str(folder / "job.py")]
        self.run = folder / "run"
        self.work = self.run / "work"
        self.output = ""

    def attempt(self, fate=""):
        done = subprocess.run(
            self.command,
            env={**os.environ, "FATE": fate},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=200,
        )
        self.output += done.stdout
        return done.returncode

    def finish(self, fate=""):
        for _ in range(100):
            if (status := self.attempt(fate)) != LEFT_ON_NOTICE:
                assert status == 0, self.output
                return self.output
        raise AssertionError(f"the job does not advance:\n{self.output[-2000:]}")

    def events(self, kind):
        paths = sorted(self.run.glob("attempts/*/events.jsonl"), key=lambda p: int(p.parent.name))
        events = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
        return [event for event in events if event["event"] == kind]

    @property
    def resumed_at(self):
        return [int(step) for step in re.findall(r"Resuming from step (\d+)", self.output)]

    @property
    def verdicts(self):
        """What the log says of each resume."""
        return re.findall(r"^\[preempt\] (Resume (?:verified|not|lost).*)\.$", self.output, re.M)

    @property
    def doubts(self):
        """The checks of resumes that have found a difference."""
        harmless = ("verified", "unverified")
        return [event for event in self.events("checked") if event["outcome"] not in harmless]

    @property
    def warnings(self):
        return [event["text"] for event in self.events("warning")]


class Cells:
    """Each cell can call `tick()`, and leaves what is to be compared in `result`."""

    def __init__(self, root):
        self._root = root
        self._count = 0
        self.plain_output = ""  # Of the latest plain run.

    def _folder(self, name):
        self._count += 1
        return self._root / f"{name}-{self._count}"

    @staticmethod
    def _complete(code):
        return f"from fate import tick; pass\n{textwrap.dedent(code).strip(chr(10))}{SHOW}"

    def bundle(self, code, **options):
        return Bundle(self._folder("bundle"), self._complete(code), **{"every": 1, **options})

    def plainly(self, code, python=sys.executable):
        return result_in(self.output_of(code, python))

    def output_of(self, code, python=sys.executable):
        folder = self._folder("plain")
        folder.mkdir()
        (folder / "cell.py").write_text(self._complete(code))
        done = subprocess.run([python, "cell.py"], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        self.plain_output = done.stdout
        return done.stdout

    def assert_exact(self, code, fate="1n ...", python=sys.executable, **options):
        """By default the job is evicted after every single step."""
        job = self.bundle(code, python=python, **options)
        assert result_in(job.finish(fate)) == self.plainly(code, python)
        assert job.resumed_at, f"it never resumed, so this shows nothing:\n{job.output}"
        if fate == "1n ...":
            assert len(job.resumed_at) > 1
        assert not job.warnings and not job.doubts
        return job


@contextlib.contextmanager
def started(job):
    with subprocess.Popen(job.command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_an_old_attempt_cannot_commit(cells):
    job = cells.bundle(
        """
        import os, time
        for result in range(200):
            time.sleep(0.02 if os.environ["JUPYTER_PREEMPT_ATTEMPT"] == "1" else 0)
    """,
        every=5,
    )
    stored = Checkpoints(job.run / "checkpoints", [job.run.parent / "pieces"])

    def manifests():
        return {path.name: path.read_bytes() for path in stored.folder.glob("*.json")}

    with started(job) as old:
        until(lambda: stored.names())
        worker = job.events("process")[0]["pid"]
        os.kill(worker, signal.SIGSTOP)
        os.kill(old.pid, signal.SIGSTOP)
        job.finish()
        written = manifests()
        events = job.run / "attempts/1/events.jsonl"
        seen = len(events.read_text())
        os.kill(worker, signal.SIGCONT)
        # It tries again and again, unless it succeeds.
        until(lambda: events.read_text()[seen:].count('"name": "final"') > 1)
    assert manifests() == written, "the old attempt has committed"
    assert stored.finished()
