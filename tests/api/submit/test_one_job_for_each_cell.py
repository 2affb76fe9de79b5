"""Running a submitted cell again never starts a second copy in silence."""

import subprocess
import sys

import pytest
from rigs import lab, terminal
from rigs.jobs import queue

import jupyter_preempt as preempt

LOOP = "for step in range(10**6):\n    weights[0] += lr; time.sleep(0.05)"
SET_UP = "import random, time\nlr = 0.1\nweights = [1.0]"


def cell(options="", body=LOOP):
    return f"%%preempt_submit {options}\n{body}"


def active():
    return [job for job in preempt.jobs() if job.state not in ("cancelled", "failed")]


def test_a_rerun_shows_the_job_and_a_difference_is_refused_or_asked_about(new_kernel):
    kernel = new_kernel()
    kernel.run(SET_UP)
    assert not kernel.in_cell("c", cell()).error
    (first,) = preempt.jobs()

    kernel.run(SET_UP)
    again = kernel.in_cell("c", cell("# go", f"# A comment.\n{LOOP}"))
    assert f"This is job {first.id}" in again.text and not again.error
    for options, set_up, body, said in [
        ("--every 7", SET_UP, LOOP, "--every is 7, and was none"),
        ("", "lr = 0.2", LOOP, "`lr` is 0.2, and was 0.1"),
        ("", f"{SET_UP}\nweights = [random.random()] * 5000", LOOP, "`weights` is list #"),
        ("", SET_UP, LOOP.replace("+=", "-="), "the cell has changed"),
    ]:
        kernel.run(set_up)
        reply = kernel.in_cell("c", cell(options, body))
        assert said in reply.error and "--replace" in reply.error and "--beside" in reply.error
        assert first.id in reply.shown[0]["text/plain"] and "Traceback" not in reply.error
    assert preempt.jobs() == [first]

    kernel.shut_down()
    kernel = new_kernel()  # Restart and Run All.
    kernel.run(SET_UP, "lr = 0.3")
    reply, questions = kernel.answering(cell(), "what?", "", cell_id="c")
    assert "replace" in questions[0][0] and "`lr` is 0.3" in reply.text and active() == [first]
    kernel.answering(cell(), "r", cell_id="c")
    (second,) = active()
    assert first.state == "cancelled" and second != first

    assert not kernel.in_cell("c", cell("--beside --every 9")).error
    assert len(active()) == 2
    assert f"`preempt cancel {second.id}` ends that one" in kernel.run("%preempt cancel job").text
    assert not kernel.in_cell("c", cell("--replace --every 11")).error
    assert len(active()) == 1 and second.state == "cancelled"


def test_a_value_inside_a_class_or_a_function_is_a_difference(new_kernel):
    kernel = new_kernel()
    set_up = (
        "import time\nA, B, C = {}\nclass CFG:\n    lr = A\ndef f(x=B, *, y=C): return x + y"
    ).format
    body = "for step in range(10**6):\n    total = CFG.lr * f(); time.sleep(0.05)"
    for said in ("", "This is job"):
        kernel.run(set_up("1, 1, 1"))
        reply = kernel.in_cell("c", cell(body=body))
        assert said in reply.text and not reply.error
    for values, name in [("2, 1, 1", "CFG.lr"), ("1, 2, 1", "s__.0"), ("1, 1, 2", "s__.y")]:
        kernel.run(set_up(values))
        assert f"{name}` is 2, and was 1" in kernel.in_cell("c", cell(body=body)).error


def test_two_submits_at_once_make_one_job(folder):
    lab.write_notebook(folder / "train.ipynb", SET_UP, LOOP)
    words = [sys.executable, "-m", "jupyter_preempt", "submit", "train.ipynb"]
    assert [p.wait() for p in [subprocess.Popen(words) for _ in range(3)]] == [0, 0, 0]
    assert len(preempt.jobs()) == 1


def test_a_failed_job_leads_to_its_line_and_on_from_its_checkpoint(new_kernel):
    body = (
        "for step in range(10**6):\n    total += 1 / (step - 25)\n    time.sleep(0.3 * (step > 30))"
    )
    kernel = new_kernel()
    kernel.run("import time\ntotal = 0")
    said = kernel.refuses(cell("--name bug --every 10 --wait", body))
    failed = preempt.job("bug")
    assert "\n> total += 1 / (step - 25)\nZeroDivisionError" in said
    assert f"from step 20 with the mended code, submit it with --from {failed.id}" in said

    mended = body.replace("25", "25.5")
    assert "This job starts from step 0" in kernel.in_cell("c", cell("--name bug", mended)).text
    terminal.preempt("rm", "--force", "bug")
    assert not kernel.in_cell("c", cell("--name bug --from bug", mended)).error
    child = preempt.job("bug")
    again = kernel.in_cell("c", cell("--name bug --from bug", mended))
    assert f"This is job {child.id}" in again.text and not again.error
    terminal.reaches(child, 25)
    assert child.status()["attempts"][0]["first_step"] == 20


def test_a_short_word_is_never_the_start_of_an_id():
    job = terminal.succeeds(queue("x = 1"))
    with pytest.raises(preempt.PreemptError, match="needs 4 characters"):
        preempt.job(job.id[:2])
    assert preempt.job(job.id[:4]) == job
