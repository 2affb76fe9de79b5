"""A job that is fine is neither refused nor warned of."""

import pytest
from rigs import terminal
from rigs.jobs import folder_of


def test_widgets_give_their_values(kernel):
    kernel.run(
        """
        import ipywidgets as W
        slider, choice = W.IntSlider(value=3, max=500), W.Dropdown(options=[("a", 1), ("b", 2)])
        form = W.VBox([slider, choice, W.Text("x"), W.Button(), W.Output(), W.SelectMultiple(options="ab")])
        display(form)
        choice.value, slider.value = 2, 300
    """
    )
    cell = "for i in range(3):\n    result = slider.value, choice.value, form.children[2].value; tick()"
    job = kernel.assert_same(cell, fate="2n")
    assert not job.status()["notes"] and not job.status()["warnings"]


def test_a_replayed_value_may_have_a_new_identity(kernel):
    kernel.run(
        """
        import socket, time, uuid
        class Link:
            def __init__(self): self.id, self.made, self.socket = uuid.uuid4().hex, time.time(), socket.socket()
        link = Link()
    """
    )
    kernel.assert_same("result = len(link.id)")


def test_a_helper_that_opens_a_file_does_not_hold_up_the_next_submit(kernel):
    kernel.run("def log(x):\n    with open('log.txt', 'a') as f:\n        print(x, file=f)")
    kernel.submit("for i in range(3):\n    log(i)", "--name one")
    kernel.finish("for j in range(4):\n    result = log(j)", "--name two")
    kernel.finish("for k in range(5):\n    result = log(k)", "--name three")


def test_no_module_that_a_library_has_made_is_asked_for(kernel):
    kernel.run("import numpy as np\nrng = np.random.default_rng(0)")
    job = kernel.finish("result = rng.random()")
    assert [n for n in folder_of(job).bundle.manifest().imports if "cython" in n] == []


LOOP = "def work():\n    for i in range(3): tick()\n    return 1\n"


@pytest.mark.parametrize(
    "code",
    [
        f"import functools\n@functools.lru_cache\n{LOOP}for epoch in range(3):\n    work()",
        f"{LOOP}for epoch in range(3):\n    assert sum(work() for _ in range(2))",
        f"import typing\n@typing.no_type_check\n{LOOP}work()",
        "class A:\n    def go(self):\n        for i in range(3): tick()\nclass B:\n    def go(self): pass\nA().go()",
        "try:\n    for i in range(3): tick()\nfinally:\n    for file in []: file.close()",
    ],
    ids=["cached helper", "helper in an expression", "decorator", "namesake", "tidying up"],
)
def test_no_note_denies_a_checkpoint_that_is_taken(cells, code):
    job = cells.bundle(f"{code}\nresult = 0")
    job.finish("2n")
    assert job.resumed_at and not job.notes


def test_a_training_that_is_out_of_reach_is_still_noted(cells):
    code = "def work():\n    for i in range(3): opt.step()\nopt = 0\nfor epoch in range(3): assert work()"
    assert "inside the call to `work`" in cells.bundle(f"{code}\nresult = 0", ranks=2).notes[-1]


@pytest.mark.parametrize(
    ("line", "is_noted"),
    [
        ("from game.plain import net", False),
        ("from game.other import net", True),
        ("import game.relay", True),
        ("import game.plain.wrapper", False),
        ("import game, importlib; importlib.import_module('game.other.net')", True),
    ],
)
def test_only_the_modules_that_a_script_imports_are_warned_of(folder, line, is_noted):
    for kind, code in {"plain": "", "other": "import tensorflow\nmodel.fit()"}.items():
        (folder / "game" / kind).mkdir(parents=True)
        (folder / "game" / kind / "net.py").write_text(code)
    (folder / "game/plain/wrapper.py").write_text("from .net import *")
    (folder / "game/relay.py").write_text("from .other import net")
    (folder / "train.py").write_text(f"{line}\nfor i in range(3): pass")
    told = terminal.preempt("submit", "--json", "--", "python", "train.py")
    assert ("Keras resumes" in told) == is_noted
