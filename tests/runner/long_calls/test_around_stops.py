"""What goes with a checkpoint inside a long call: its check, its limits, edits and the status."""

import time

from rigs import jobs, parts
from rigs.bundles import result_in
from rigs.long_calls import HEAD, work_in
from rigs.waiting import until

import jupyter_preempt as preempt
from jupyter_preempt.api.status import describe, status_text
from jupyter_preempt.formats import restart_limits
from jupyter_preempt.formats.attempt_report import read_attempts
from jupyter_preempt.formats.exits import LEFT_ON_NOTICE
from jupyter_preempt.formats.run_layout import RunLayout

EACH = HEAD + "result = lib.each(work, range(30))"


def test_the_next_turn_verifies_a_resume(cells):
    job = cells.bundle(HEAD + "result = lib.until(work, 30)", every="0.4s")
    assert result_in(job.finish("5s")) == cells.plainly(HEAD + "result = lib.until(work, 30)")
    assert job.verdicts[-1] == "Resume verified: a repeated iteration in `until` agrees"


def test_the_next_turn_shows_state_that_no_checkpoint_has(cells):
    job = cells.bundle(HEAD + "result = lib.with_hidden_state(work, 30)", every="0.4s")
    job.finish("5s")
    (doubt,) = job.doubts
    assert doubt["detail"].startswith("in `with_hidden_state`, `total` is ")


def test_time_away_does_not_count_against_a_librarys_budget(cells):
    job = cells.bundle(HEAD + "result = len(lib.for_seconds(work, 20, 6))", every="0.4s")
    assert job.attempt("2n") == LEFT_ON_NOTICE
    time.sleep(6)
    assert result_in(job.finish()) == "20" and job.resumed_at


def test_a_long_statement_in_compiled_code_is_not_run_again(cells):
    code = "slow(); time.sleep(0.5)\ntime.sleep(0.5)\nresult = lib.each(work, range(9))"
    job = cells.bundle(HEAD + code, every="0.4s")
    job.finish("1s")
    assert job.resumed_at and work_in(job.output) == 1 + 1 + 9


def test_evictions_inside_one_call_are_not_taken_for_a_crash_at_one_step(cells):
    job = cells.bundle(HEAD + "result = lib.each(work, range(99))", every="0.4s")
    for _ in range(restart_limits.SAME_STEP_DEATHS):
        assert job.attempt("1n ...") == LEFT_ON_NOTICE
    attempts = read_attempts(RunLayout(job.run))
    for attempt in attempts:
        attempt.exit = None
    assert {attempt.step for attempt in attempts} == {0}
    assert restart_limits.reached(attempts * 4, None, ()) is None


def test_a_call_that_goes_on_finds_no_file_from_after_its_checkpoint(cells):
    code = HEAD + "result = lib.keeping_each(lambda n: (work(n), time.sleep(0.25)), 24)"
    job = cells.bundle(code, every="2s")
    assert job.attempt("1n ...") == LEFT_ON_NOTICE
    assert job.attempt("1n 5") != 0
    assert result_in(job.finish()) == str(list(range(24))) and not job.warnings


def test_another_python_is_refused_and_the_call_can_be_started_again(cells, monkeypatch):
    job = cells.bundle(
        HEAD + "for n in range(3): pass\nresult = lib.each(work, range(30))", every="0.4s"
    )
    assert job.attempt("2n") == job.attempt("2n 2n") == job.attempt("2n ...") == LEFT_ON_NOTICE
    job.command[0] = parts.tool("python3.14")
    assert job.attempt() == 1
    assert "only the same version of Python" in job.output and "Traceback" not in job.output
    monkeypatch.setenv("JUPYTER_PREEMPT_LONG_CALLS", "restart")
    job.output = ""
    assert result_in(job.finish()) == cells.plainly(EACH)
    assert job.resumed_at == [3] and work_in(job.output) == 30


def test_a_call_that_cannot_be_saved_starts_again_and_says_what_is_at_risk(monkeypatch):
    job = jobs.queue(HEAD + "result = lib.with_a_socket(slow, 3000)", every="0.4s")
    monkeypatch.setattr(describe, "_WORTH_A_WARNING", 2)
    status = until(lambda: (status := job.status())["unprotected"] and status)
    assert "of work is at risk" in status["unprotected"] and status["protection"] is None
    assert "inside `lib.with_a_socket` (cell 1, line 5)" in status["unprotected"]
    assert "socket" in status["unprotected"].partition("line 5)")[2]
    assert status["unprotected"] in status_text.as_text(status)
    assert status["checkpoint"]["safe"] is None
    job.cancel()


def test_the_submit_and_the_status_say_where_it_resumes(kernel):
    kernel.run(HEAD)
    cell = "x = lib.train(1)\nfor n in range(3):\n    print(n)\ny = [work(n) for n in x]\nprint(y)"
    said = "Resumes at each step of the loop (line 3), `lib.train` (line 2) and the comprehension (line 5)."
    assert said in kernel.submit(cell, "--dry-run").text
    assert "runs again from its start" in kernel.submit("x = 1 + 1", "--dry-run").text
    kernel.submit("print('x')\nresult = lib.each(slow, range(3000))", "--name long --every 0.4s")
    job = preempt.job("long")
    assert job.status()["protection"].startswith("Resumes at each step of `lib.each` (")
    until(lambda: "(cell" in job.status()["protection"])
    job.cancel()


def test_from_mends_the_line_after_a_long_call(kernel):
    kernel.run(HEAD)
    call = "found = lib.each(slow, range(25))\n"
    kernel.submit(call + "result = sum(found) / 0", "--name typo --every 0.4s")
    until(lambda: preempt.job("typo").status()["state"] == "failed")
    refusal = kernel.refuses(f"%%preempt_submit --from typo\n{call.replace('25', '26')}")
    assert "which has been edited" in refusal
    mended = "for n in range(2):\n    found.append(n)\nresult = sum(found)"
    logs = kernel.finish(call + mended, "--from typo").logs()
    assert result_in(logs) == str(sum(n * n for n in range(25)) + 1)
    assert work_in(logs) < 15


def test_from_goes_on_inside_a_call_in_an_edited_function(kernel):
    main = (
        "def main():\n    for fold in range(1):\n        found = lib.each(slow, range(25))\n    {}"
    )
    kernel.run(HEAD, main.format("return found, 1 / 0"))
    kernel.submit("result = main()", "--name typo --every 0.4s")
    until(lambda: preempt.job("typo").status()["state"] == "failed")
    for manifest in jobs.folder_of(preempt.job("typo")).checkpoints.folder.glob("*.json"):
        if '"stop"' not in manifest.read_text():
            manifest.unlink()
    kernel.run(main.format("extra = 5\n    return sum(found) + extra"))
    logs = kernel.finish("result = main()", "--from typo").logs()
    assert result_in(logs) == str(sum(n * n for n in range(25)) + 5) and work_in(logs) < 15


def test_a_job_inside_a_call_can_be_pulled(kernel):
    kernel.run(HEAD)
    kernel.submit(
        "seen = []\nlib.through_generators(lambda n: seen.append(slow(n)), 3000)", "--name long"
    )
    job = preempt.job("long")
    until(lambda: job.status()["checkpoint"]["safe"])
    seen = job.pull("seen")["seen"]
    assert seen and seen == [n * n for n in range(len(seen))]
    job.cancel()


def test_no_checkpoint_is_taken_under_compiled_code_that_has_state_of_its_own(cells):
    code = """
def add(total, n):
    return total + sum(lib.each(work, range(6)))
fold = functools.partial(functools.reduce, add)
result = [fold(range(3))]"""
    job = cells.bundle(HEAD + code, every="0.4s")
    assert result_in(job.finish("1n")) == cells.plainly(HEAD + code)
    assert not job.resumed_at


def test_a_call_that_uses_what_a_pickle_leaves_out_starts_again(cells):
    job = cells.bundle(HEAD + "result = lib.Lazy().run(work, 8)", every="0.4s")
    assert result_in(job.finish("1n")) == cells.plainly(HEAD + "result = lib.Lazy().run(work, 8)")
    assert not job.resumed_at
