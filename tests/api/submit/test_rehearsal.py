from rigs import terminal

import jupyter_preempt as preempt

LOOP = "total = 0\nfor n in range(30):\n    total += n\n"


def test_an_exact_resume_is_reported_and_the_real_job_is_queued(kernel):
    said = kernel.submit(LOOP, "--rehearse").text
    for part in ("A step takes", "Peak memory", "A checkpoint:", "The resume was exact, at step 8"):
        assert part in said
    (job,) = preempt.jobs()
    assert terminal.succeeds(job).pull("total") == {"total": 435}


def test_nondeterminism_is_named_and_does_not_stop_the_job(kernel):
    said = kernel.submit(f"import os\n{LOOP}    noise = os.urandom(9)", "--rehearse").text
    assert "Not deterministic: `noise`." in said and "exact in all else" in said
    assert [job.name for job in preempt.jobs()] == ["job"]


def test_the_real_job_finds_nothing_of_what_the_rehearsal_wrote(kernel, tmp_path):
    append = f"print(n, file=open('{tmp_path}/rows', 'a'), flush=True)"
    kernel.submit(f"for n in range(12):\n    {append}", "--rehearse")
    assert preempt.jobs()[0].wait(100) == "succeeded"
    assert (tmp_path / "rows").read_text().split() == [str(n) for n in range(12)]


def test_a_faulty_resume_is_named_and_nothing_is_queued(kernel, site_packages):
    (site_packages / "hoarder.py").write_text(
        "import itertools\ntake = lambda c=itertools.count(): next(c)"
    )
    error = kernel.refuses(
        f"%%preempt_submit --rehearse\nimport hoarder\n{LOOP}    got = hoarder.take()"
    )
    assert "The resume is faulty: `got` came out" in error
    assert [job.name for job in preempt.jobs()] == ["rehearsal of job"]


def test_a_cell_that_fails_or_has_no_loop_is_not_queued(kernel):
    assert "ZeroDivisionError" in kernel.refuses(f"%%preempt_submit --rehearse\n{LOOP}    1 / 0")
    assert "took no checkpoint" in kernel.refuses("%%preempt_submit --rehearse\nx = 1")
    assert "needs a cell or a Python script" in kernel.refuses(
        "%%preempt_submit --rehearse --shell\nls"
    )
