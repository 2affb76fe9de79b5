import re

from rigs.kernel import submitting

import jupyter_preempt as preempt

REFUSED = [
    ("x = 1\nfor i in range(3) pass", "", r"SyntaxError in cell \d+, line 3"),
    ("print(modle)", "", r"`modle` \(cell \d+, line 2\) is not defined. Did you mean `model`\?"),
    ("train()", "", r"`learning_rate` \(cell 2, line 3\) is not defined"),
    ("import no_such_library", "", "No module named `no_such_library`"),
    ("%timeit x = 1", "", "%timeit .* needs IPython"),
    ("# nothing", "", "has no code"),
    ("x = 1", "--nmae a", "Did you mean.*--name"),
    ("x = 1", "--mem 16", "16G, 16GB, 16Gi"),
    ("x = 1", "--time 90", "2h, 90m"),
    ("x = 1", "--on locl", "Did you mean `local`"),
    ("x = 1", "--partition gpu", "--partition means nothing to profile `local`"),
    ("x = 1", "--send modl", "Did you mean `model`"),
    ("x = 1", "--after nothing", "There is no job `nothing`"),
    ("x = 1", "--name {modle}", "Cannot fill in {modle}.*Did you mean `model`"),
    ("x = 1", "--name Ada's", "quote .* is not closed"),
    ("x = 1", "--python /no/python", "no such program"),
    ("x = 1", "stray", "unexpected extra argument"),
]


def test_a_method_is_not_called_by_an_unrelated_class_that_has_one_of_its_name(kernel):
    kernel.run("""
    class Actor:
        def reset(self): return limit
    class Critic:
        def __init__(self): self.reset()
        def reset(self): pass
    class Twin(Actor):
        def __init__(self): self.reset()
    """)
    assert "fails if `reset` is called" in kernel.submit("Actor(), Critic()", "--dry-run").text
    assert "`limit` (cell 2, line 2) is not defined" in kernel.refuses(submitting("Twin()"))


def test_mistakes_are_reported_before_anything_is_queued(kernel):
    kernel.run("model = 1\ndef train():\n    return learning_rate")
    for cell, options, message in REFUSED:
        assert re.search(message, kernel.refuses(submitting(cell, options)))
    assert preempt.jobs() == []


def test_names_that_only_look_undefined_are_accepted(kernel):
    kernel.run("debug = False")
    kernel.assert_same("""
        try:
            start = earlier_run
        except NameError:
            start = 0
        if debug:
            print(never_defined)
        def later(): return defined_below
        for i in range(2):
            if i > 0: result = previous, later(), [y for y in range(start, 2)]
            previous = defined_below = i
    """)


def test_a_thread_that_stays_in_the_kernel_is_named(kernel):
    kernel.run(
        """
        import threading, time
        rows = []
        def fill():
            while True: rows.append(1); time.sleep(0.5)
        threading.Thread(target=fill, daemon=True).start()
    """
    )
    said = kernel.submit("for i in range(3): print(len(rows))", "--dry-run").text
    assert "`rows` as it is now, without the thread that cell 2, line 5 has started" in said
