"""What a statement has done to a library is done on the worker too, and again on a resume."""

import pytest

REAL = """
import gymnasium as gym, pandas as pd
from tqdm import tqdm
class Walk(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None): return 0, {}
gym.register("Walk-v0", entry_point=Walk)
tqdm.pandas(disable=True)
"""
USES_REAL = """
result = []
for i in range(3):
    result += [gym.make("Walk-v0").reset()[0], int(pd.Series([i]).progress_apply(abs)[0])]; tick()
"""
UNKNOWN = """
import forgetful
def prepare(): forgetful.offer(abs)
prepare()
forgetful.configure(scale=3)
forgetful.KINDS["negative"] = lambda x: -x
forgetful.KINDS.update(text=str)
"""
USES_UNKNOWN = """
result = []
for i in range(3):
    result += [forgetful.apply(kind, i) for kind in sorted(forgetful.KINDS)]; tick()
"""


def test_the_kernels_set_up_is_repeated(kernel):
    pytest.importorskip("gymnasium")
    kernel.run(REAL, UNKNOWN, "by = 2\n@forgetful.offer\ndef double(x): return by * x")
    kernel.assert_same(USES_REAL + "first = result" + USES_UNKNOWN + "result += first")


def test_the_cells_own_set_up_is_repeated_on_a_resume(cells):
    pytest.importorskip("gymnasium")
    cells.assert_exact(REAL + USES_REAL, fate="2n")
    cells.assert_exact(UNKNOWN + USES_UNKNOWN, fate="1n 1n")


def test_submodules_and_plugins_are_imported(kernel, site_packages):
    (site_packages / "plugin.py").write_text(
        "import forgetful\n@forgetful.offer\ndef half(x): return x / 2"
    )
    kernel.run("import logging, logging.handlers, xml.etree.ElementTree, forgetful, plugin")
    kernel.assert_same(
        "result = logging.handlers.__name__, xml.etree.ElementTree.XML('<a/>').tag, "
        "forgetful.apply('half', 3)"
    )


def test_a_call_that_does_more_than_set_up_is_not_repeated(kernel, folder):
    kernel.run(
        f"""
        import forgetful
        seen = []
        def note(): forgetful.configure(1); seen.append(1)
        def save(): forgetful.configure(2); open({str(folder.parent / "log")!r}, "a").write("x")
        note()
        save()
    """
    )
    kernel.assert_same("result = seen, forgetful.KINDS")
    assert (folder.parent / "log").read_text() == "x"


def test_code_that_a_library_has_generated_does_not_break_a_statement(kernel, site_packages):
    (site_packages / "generating.py").write_text(
        "space = {'made': []}\nexec('def make(): made.append(1)', space)\nmake = space['make']"
    )
    kernel.run("import generating", "generating.make()")
    kernel.assert_same("generating.make(); result = 1")


def test_a_fault_in_the_watch_does_not_reach_the_users_code(kernel, site_packages):
    (site_packages / "touchy.py").write_text(
        "class Meta(type):\n    def __hash__(cls): raise RuntimeError\n"
        "class Odd(metaclass=Meta): pass\ndef take(kind): pass"
    )
    kernel.run("import touchy", "touchy.take(touchy.Odd)")
