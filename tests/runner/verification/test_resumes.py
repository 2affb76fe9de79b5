"""Each resume is compared with the attempt before it, and the verdict is right."""

import pytest
from rigs import jobs, terminal

import jupyter_preempt as preempt


def run(cells, body, fate="7s", before=""):
    """Seven steps, with a checkpoint after the first, then a kill and a resume."""
    code = f"import os, random, time, forgetful\nrandom.seed(0); total = 0.0\n{before}\n"
    job = cells.bundle(f"{code}for i in range(20):\n    {body}; tick()\nresult = total", every=50)
    assert job.attempt(fate) == 75
    return job, job.attempt(fate)


def test_repeated_steps_that_agree_verify_a_resume(cells):
    job, status = run(cells, "total += random.random()")
    assert (job.verdicts, status) == (["Resume verified: 5 repeated steps agree"], 0)


def test_a_resume_after_notice_is_verified_by_its_state(cells):
    job, _ = run(cells, "total += random.random()", fate="7n")
    assert job.verdicts == ["Resume verified: the restored state equals the saved one"]


def test_timings_beside_results_are_left_out(cells):
    job, _ = run(cells, "t0 = time.time(); total += random.random(); dt = time.time() - t0")
    assert job.verdicts[0].startswith("Resume verified: 5 repeated steps agree, apart from timings")
    assert job.resumed_at == [1]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("total += time.time() % 1", "its steps give only timings, such as `total`"),
        ("total += random.SystemRandom().random()", "so the job is not deterministic"),
        ("total += os.environ['JUPYTER_PREEMPT_ATTEMPT'] == '1'", "`total` comes from outside"),
    ],
)
def test_what_differs_by_right_is_not_verified_and_still_succeeds(cells, body, reason):
    job, status = run(cells, body)
    (verdict,) = job.verdicts
    assert verdict.startswith("Resume not verified") and reason in verdict and status == 0


def test_a_branch_on_the_clock_is_no_proof_of_lost_state(cells):
    before = "def check():\n    global total\n    for _ in 'x':\n        if time.time() < end: total += 1"
    end = "end = time.time() + 1000 * (os.environ['JUPYTER_PREEMPT_ATTEMPT'] == '1')"
    job, status = run(cells, f"{end}; [check()]; del end", before=before)
    assert "`if time.time() < end` depends on something outside" in job.verdicts[0] and status == 0


def test_a_library_that_keeps_state_is_proven_and_the_results_can_be_pulled(folder, capsys):
    code = "import forgetful\nfrom fate import tick\ntotal = 0\nfor i in range(20):\n"
    code += "    loss = 1 / forgetful.count(); total += 1; tick()\nopen('out.txt', 'w').write('x')"
    job = jobs.queue(code, every=50, env={"FATE": "7s"})
    assert job.wait() == "failed"
    status = job.status()
    assert [a["reason"] for a in status["attempts"]] == ["evicted", "rechecked", "succeeded"]
    verdict = "resume lost state: at step 2, `loss` is 1 and was 0.5. Two resumes agree"
    assert status["resumes"] == [status["resume"]] and status["resume"]["text"].startswith(verdict)
    assert verdict in terminal.preempt("show", job.id)
    assert job.pull("total") == {"total": 20}
    assert "lost state" in capsys.readouterr().err
    terminal.preempt("pull", job.id)
    assert (folder / "out.txt").exists()
    with pytest.raises(preempt.PreemptError, match="has finished"):
        job.resume()


def test_a_value_that_an_explicit_loop_was_not_given_is_proven_lost(folder):
    (folder / "train.py").write_text(
        "import jupyter_preempt as preempt, fate\nseen, total = [], 0\n"
        "for i in preempt.loop(range(20), seen=seen):\n    total += i + 1; seen.append(i); fate.tick()\n"
    )
    job = jobs.command("env", "python", "train.py", every=5, env={"FATE": "9s"})
    job.wait()
    assert "at step 6, `total` is 6 and was 21" in job.status()["resume"]["text"]


def test_a_resume_that_does_nothing_is_stopped_with_its_stack():
    code = "import forgetful, threading\nfrom fate import tick\nfor i in range(9):\n    tick()\n"
    code += "    if forgetful.count() <= i: threading.Event().wait()"
    job = jobs.queue(code, env={"FATE": "3n"}, max_idle="2s")
    assert job.wait() == "failed"
    message = job.status()["message"]
    assert message.startswith("The resumed job hangs") and "in cell 1, line 5" in message
