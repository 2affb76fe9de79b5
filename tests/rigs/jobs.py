"""Jobs that need no kernel, and one that runs for as long as a test needs it to."""

import contextlib
import random

import psutil
import pytest
from rigs import terminal

from jupyter_preempt.api.lifecycle.refresh import read_supervised
from jupyter_preempt.api.submit import prepare
from jupyter_preempt.api.sweep import store_of
from jupyter_preempt.formats.checkpoints import parse_manifest
from jupyter_preempt.model.options import parse_options
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.reports import Reports

# It runs until the test lets it end, and then as many steps as it had by then, rounded up.
_GATED = """
import os, random, time
import jupyter_preempt as preempt
random.seed(3)
draws = []
while not draws or len(draws) % 50 or not os.path.exists({gate}):
    draws.append(random.random()); preempt.log(count=len(draws)); time.sleep(0.01)
"""


def configure(*lines):
    """Add to the last profile in the notebook's folder."""
    with open("jupyter_preempt.toml", "a") as config:
        config.write("".join(f"{line}\n" for line in lines))


def command(*words, on=None, **options):
    submit_options = prepare.SubmitOptions(parse_options(options), name="job", profile=on)
    return prepare.prepare_command(submit_options, list(words)).queue()[0]


def queue(code, name="job", on=None, **options):
    submit_options = prepare.SubmitOptions(parse_options(options), name=name, profile=on)
    return prepare.prepare_text(submit_options, code, "<cell 1>").queue()[0]


def folder_of(job):
    """The job's `JobFolder`: its `path`, `layout`, `bundle` and `checkpoints`."""
    return store_of(job).folder(job.id)


def record_of(job):
    """The job's record as it is now. Like any look at an active job, this starts the supervisor."""
    return read_supervised(store_of(job), job.id)


def reports_of(job):
    return Reports(folder_of(job))


class Gated:
    def __init__(self, gate):
        self.gate = gate
        self.code = _GATED.format(gate=repr(str(gate)))
        self.open = lambda job: gate.touch()

    def move_into_the_job(self, touch):
        """For a worker that sees none of the test's files."""
        self.code = _GATED.format(gate="os.environ['JUPYTER_PREEMPT_RUN'] + '/gate'")
        self.open = touch

    def end_in_attempt(self, number):
        """For one whose files do not last either."""
        gate = f"'/' * (int(os.environ['JUPYTER_PREEMPT_ATTEMPT']) >= {number})"
        self.code, self.open = _GATED.format(gate=gate), lambda job: None

    def queue(self, **options):
        return queue(self.code, **options)

    def assert_exact(self, job):
        """Let the job end, and return its attempts."""
        self.open(job)
        draws = terminal.succeeds(job).pull("draws")["draws"]
        generator = random.Random(3)
        assert draws and draws == [generator.random() for _ in draws]
        assert [row["count"] for row in job.metrics()] == list(range(1, len(draws) + 1))
        return job.status()["attempts"]


def newest_stored_step(s3, job, machine):
    """The step of the newest checkpoint that one of a job's machines has put in its bucket."""
    folder = f"{Store().read(job.id).worker.storage}/{machine}/checkpoints"
    names = s3.glob(f"{folder}/{machine:04}-*.json")
    try:
        return parse_manifest(s3.cat_file(max(names))).step if names else 0
    except FileNotFoundError:  # A newer one has taken its place.
        return 0


def on_backends(*names, soak=()):
    """For a test that suits only some of the `backend` fixture's values."""
    values = [pytest.param(n, marks=[pytest.mark.confined] * (n != "local")) for n in names]
    slow = [pytest.mark.confined, pytest.mark.soak, pytest.mark.timeout(900)]
    values += [pytest.param(n, marks=slow) for n in soak]
    return pytest.mark.parametrize("backend", values, indirect=True)


def shut_the_laptop():
    """End the supervisor. The next command starts another."""
    for process in psutil.process_iter(["cmdline"]):  # A second one may be starting up.
        if (process.info["cmdline"] or [])[-2:] == [
            "jupyter_preempt.supervisor",
            str(Store().root),
        ]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
