"""After a pull, the kernel draws what it would have drawn had the cell run there."""

import random

from rigs.terminal import succeeds

import jupyter_preempt as preempt
from jupyter_preempt.api.results.random_states import states_to_go_on_from
from jupyter_preempt.formats.bundle import Bundle, BundleManifest
from jupyter_preempt.runner.state import rng
from jupyter_preempt.runner.state.fingerprint import fingerprint
from jupyter_preempt.runner.state.packing import Packing


def test_the_generators_go_on_from_the_jobs_unless_only_a_figure_is_pulled_or_they_are_used(kernel):
    expected = random.Random(0)
    first, second = expected.random(), expected.random()
    kernel.run("import random\nrandom.seed(0)")
    kernel.submit("drawn = random.random()")
    pull = f"%preempt pull {succeeds(preempt.jobs()[0]).id}"
    kernel.run(pull)
    assert kernel.value("drawn, random.random()") == (first, second)
    kernel.run("random.seed(0)", f"{pull} drawn")
    assert kernel.value("random.random()") == first
    kernel.run("random.seed(5)", pull)
    assert kernel.value("random.random()") == random.Random(5).random()


def test_a_state_that_no_generator_accepts_is_left_out(tmp_path):
    before = rng.capture()
    digests = {name: fingerprint(state, Packing({})) for name, state in before.items()}
    Bundle(tmp_path).write_manifest(BundleManifest({}, random=digests))
    given = {"python": (3, b"short", None), "cuda": "text", "unknown": 1}
    assert states_to_go_on_from(given, Bundle(tmp_path)) == {} and rng.capture() == before
    good = {"python": before["python"]}
    assert states_to_go_on_from(good, Bundle(tmp_path)) == good
