import os

from rigs import terminal
from rigs.kernel import submitting

import jupyter_preempt as preempt


def test_running_a_cell_again_shows_its_job_and_queues_no_duplicate(kernel, gated):
    kernel.run("rate = 1")
    cell = f"{gated.code}\nprint(rate)"
    kernel.submit(cell)
    (job,) = preempt.jobs()
    again = kernel.submit(cell)
    assert f"This is job {job.id}" in again.text
    assert job.id in again.shown[0]["text/plain"]
    assert preempt.jobs() == [job]
    kernel.run("rate = 2")
    assert "`rate` is 2, and was 1" in kernel.refuses(submitting(cell))
    kernel.submit(cell, "--beside")
    assert len(preempt.jobs()) == 2


def test_interrupting_wait_leaves_the_job_running(kernel, gated):
    request = kernel.send(submitting(f"print('begun')\n{gated.code}", "--wait"))
    kernel.collect(request, stop_at="begun")
    kernel.manager.interrupt_kernel()
    assert "Fetch the results later" in kernel.collect(request).error
    assert len(gated.assert_exact(preempt.jobs()[0])) == 1


def test_wait_pulls_and_options_take_variables(kernel):
    kernel.run("total, label = 0, 'two words'")
    kernel.submit("for i in range(4):\n    total += i", "--wait --name {label}-{1 + 1}")
    assert kernel.value("total, _.name, _.state") == (6, "two words-2", "succeeded")
    assert "two words-2" in kernel.run("%preempt list").text


def test_mistakes_on_the_line_have_no_traceback(kernel):
    kernel.run("label = 'a'")
    assert "--name" in kernel.refuses(submitting("x = 1", "--nmae a"))
    assert "Did you mean `label`?" in kernel.refuses(submitting("x = 1", "--name {lable}"))
    assert "not closed" in kernel.refuses(submitting("x = 1", "--name Ada's"))
    assert "There is no job" in kernel.refuses("%preempt show nothing")
    assert preempt.jobs() == []


def test_a_shell_cell(kernel):
    kernel.submit('echo "$A" $((1 + 2))', "--shell --env A=sum")
    assert terminal.succeeds(preempt.jobs()[0]).logs() == "sum 3\n"


def test_tab_completes_commands_options_profiles_and_jobs(kernel, folder):
    (folder / "jupyter_preempt.toml").write_text('[profiles.big-pod]\nbackend = "local"\n')
    kernel.submit("x = 1", "--name 'fine tune'")

    def completed(typed):
        reply = kernel.client.complete(typed, reply=True, timeout=60)["content"]
        return [typed[: reply["cursor_start"]] + match for match in reply["matches"]]

    assert completed("%preempt pu") == ["%preempt pull"]
    assert completed("%preempt pull fi") == ["%preempt pull 'fine tune'"]
    assert completed("%%preempt_submit --max-re") == ["%%preempt_submit --max-restarts"]
    assert completed("%%preempt_submit --on big-") == ["%%preempt_submit --on big-pod"]
    assert completed("%%preempt_submit --on=b") == ["%%preempt_submit --on=big-pod"]
    assert completed("%%preempt_submit --after ") == ["%%preempt_submit --after 'fine tune'"]
    assert "%%preempt_submit\nprint" in completed("%%preempt_submit\nprin")
    bash = {
        "_PREEMPT_COMPLETE": "bash_complete",
        "COMP_WORDS": "preempt logs fi",
        "COMP_CWORD": "2",
    }
    assert terminal.preempt(env={**os.environ, **bash}) == "plain,fine tune\n"


def test_a_slow_submit_shows_what_it_is_doing(kernel, tmp_path):
    """The variable cannot be pickled until the test has seen the line."""
    kernel.run(f"""
        import os, time
        class Slow:
            def __reduce__(self):
                while not os.path.exists({str(tmp_path / "seen")!r}): time.sleep(0.01)
                return list, ()
        replay = Slow()
    """)
    request = kernel.send(submitting("print(replay)", "--dry-run"))
    assert "\rSubmitting, " in kernel.collect(request, stop_at="looking through replay").text
    (tmp_path / "seen").touch()
    rest = kernel.collect(request)
    assert not rest.error and " \r" in rest.text  # The line is wiped.
