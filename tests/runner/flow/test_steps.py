"""A step is what the user would call one."""

from rigs.bundles import result_in

from jupyter_preempt.formats import events
from jupyter_preempt.formats.attempt_report import AttemptReport

HELPERS = """
import sys
def visit(node, out):
    for child in node:
        visit(child, out)
    out.append(len(node))
def tokens(text):
    found = []
    for word in text.split():
        found.append(len(word))
    return found, sys._getframe().f_code is tokens.__code__
def grow(depth):
    return [grow(depth - 1), grow(depth - 1)] if depth else []
tree, total = grow(6), 0
for step in range(40):
    out = []
    visit(tree, out)
    words, is_as_written = tokens("a bb ccc " * 100)
    total += sum(out) + sum(words); tick()
result = total, is_as_written
"""


def test_a_helpers_loops_are_not_counted_or_rewritten(cells):
    job = cells.bundle(HELPERS, every="1s")
    assert result_in(job.finish("20n")) == cells.plainly(HELPERS)
    assert job.resumed_at == [20] and job.events("progress")[-1]["step"] == 40
    assert not job.doubts


def test_a_comprehension_over_a_helper_is_a_part_of_its_step(cells):
    code = """
        def tokens(text):
            found = []
            for word in text.split():
                found.append(len(word))
            return found
        def encode(texts):
            return {text: [tokens(part) for part in text.split(",")] for text in texts}
        result = []
        for step in range(30):
            result.append([tokens(text) for text in ["a bb"] * step if tokens(text)])
            result.append(encode(["a, bb", "c" * step])); tick()
    """
    job = cells.bundle(code, every="1s")
    assert result_in(job.finish("20n")) == cells.plainly(code)
    assert job.resumed_at == [20] and job.events("progress")[-1]["step"] == 30


def test_a_loop_that_trains_in_a_function_has_its_steps(cells):
    code = """
        import time
        def train():
            for batch in range(5):
                time.sleep(0)
        for result in range(4):
            train()
    """
    job = cells.bundle(code, every="1s")
    job.finish()
    assert job.events("progress")[-1]["step"] == 20


def test_training_and_validating_show_a_total_that_never_drops(cells):
    code = """
        import sys
        attempt = sys.modules["jupyter_preempt.runner.checkpointing.attempt"].current()
        result = []
        for epoch in range(3):
            for batch in range(10):
                result.append(attempt.total())
            result.append(attempt.total())
            for batch in range(2):
                result.append(attempt.total())
    """
    totals = eval(result_in(cells.bundle(code, every="1h").finish()))
    assert totals == [30] * 10 + [None] + [36] * 28


def test_the_rate_leaves_out_the_warm_up():
    report = AttemptReport(1)
    report._note_progress(events.Running(step=0, logged=0), 0.0)
    for step in range(1, 21):
        report._note_progress(events.Progress(step=step), 300.0 + step)
    assert report.rate == 1
