"""An object's own pickle is not trusted: what it leaves out is saved too, or is named."""

import pytest
from rigs import forgetful
from rigs.bundles import result_in

from jupyter_preempt.runner.state.packing import Packer, Packing

BROKEN_REDUCER = """
import os
from jupyter_preempt.runner.state import registry
class Meter:
    def __init__(self): self.total, self.history = 0, []
if "JUPYTER_PREEMPT_ATTEMPT" in os.environ:
    registry.reduces(Meter)(lambda packer, meter: (Meter, ()))
"""


def test_what_a_pickle_leaves_out_or_resets_comes_back(cells):
    cells.assert_exact(
        """
        import collections, random, numpy as np, forgetful
        class Resetting:
            __slots__ = ("count", "draws")
            def __init__(self): self.count, self.draws = 0, random.Random(1)
            def __getstate__(self): return (None, {"count": self.count, "draws": self.draws})
            def __setstate__(self, state): self.__init__()
        class Rounding:
            def __init__(self): self.weights = np.zeros(3)
            def __getstate__(self): return {"weights": self.weights.astype("float16")}
        class Refusing:
            total = 0
            def __getstate__(self): raise RuntimeError("use state_dict()")
        class Tagged(np.ndarray): pass
        class Counts(collections.Counter): pass
        class Late(Exception):
            def __init__(self, step, by): super().__init__(f"{step}"); self.by = by
        late = Late(1, by=2)
        walker, service = forgetful.Restarting("w"), forgetful.Connected()
        resetting, rounding, refusing = Resetting(), Rounding(), Refusing()
        tagged, counts = np.zeros(2).view(Tagged), Counts()
        tagged.seen = counts.seen = 0
        shared, result = walker.visits, []
        for i in range(4):
            resetting.count += 1; rounding.weights += 0.1; refusing.total += i
            tagged.seen += 1; counts.seen += 1
            result += [walker.move(i), service.use(), resetting.draws.random(), resetting.count]
            result += [rounding.weights[0].item(), refusing.total, tagged.seen, counts.seen, len(shared)]
            result += [late.args, late.by]
            tick()
    """,
        fate="2n 1n",
    )


def test_a_file_that_a_pickle_would_open_again_keeps_its_lines(cells):
    cells.assert_exact(
        """
        class Journal:
            def __init__(self): self.file = open("journal.txt", "w")
            def __reduce__(self): return Journal, ()
        journal = Journal()
        for i in range(4):
            print(i, file=journal.file); tick()
        journal.file.close()
        result = open("journal.txt").read()
    """,
        fate="2n",
    )


def test_a_credential_that_a_pickle_leaves_out_is_in_no_checkpoint(cells, monkeypatch):
    monkeypatch.setenv("SERVICE", "correct-horse-battery")
    job = cells.assert_exact(
        """
        import forgetful
        service = forgetful.Connected()
        for i in range(3):
            result = service.use(), len(service.api_key); tick()
    """,
        fate="2n",
    )
    files = [path for path in job.run.parent.rglob("*") if path.is_file()]
    assert files and not [path for path in files if b"correct-horse" in path.read_bytes()]


def test_an_environment_and_a_parametrized_layer_resume(cells):
    pytest.importorskip("gymnasium")
    cells.assert_exact(
        """
        import gymnasium as gym, torch
        class Drift(gym.Env, gym.utils.EzPickle):
            def __init__(self):
                gym.utils.EzPickle.__init__(self); self.place = 0.0
            def step(self, action):
                self.place += action + self.np_random.normal()
                return self.place
        torch.manual_seed(0)
        env = Drift(); env.reset(seed=1)
        layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4))
        square = torch.nn.utils.parametrizations.orthogonal(torch.nn.Linear(4, 4))
        weights = [*layer.parameters(), *square.parameters()]
        for step in range(5):
            loss = square(layer(torch.randn(8, 4))).pow(2).mean()
            for weight, slope in zip(weights, torch.autograd.grad(loss, weights)):
                weight.data -= 0.01 * slope
            result = env.step(loss.item()); tick()
    """,
        fate="3n",
    )


def test_what_cannot_be_carried_is_named_with_its_line_at_the_submit_and_in_the_job(kernel):
    kernel.run("import forgetful\nworlds = [forgetful.Simulator()]")
    job = kernel.finish("for i in range(3):\n    result = worlds[0].step()")
    status = job.status()
    start = "`worlds` (cell 2, line 2) holds a forgetful.Simulator that leaves out `world`"
    assert [text for text in status["notes"] if text.startswith(start)]
    assert [text for text in status["warnings"] if text.startswith(start)]


def test_what_the_kernel_has_changed_in_such_an_object_reaches_the_job(kernel):
    kernel.run("import forgetful\nwalker = forgetful.Restarting('w')\nwalker.move(5)")
    job = kernel.assert_same("for i in range(3):\n    result = walker.move(i); tick()", fate="2n")
    assert not job.status()["notes"] and not job.status()["warnings"]
    assert (
        kernel.value(f"__import__('jupyter_preempt').job('{job.id}').pull()['walker'].place") == 8
    )


def test_a_pickle_that_does_not_load_is_done_without(kernel):
    kernel.run(
        """
        class Stubborn:
            def __init__(self, size): self.size = size
            def __reduce__(self): return Stubborn, ()
        thing = Stubborn(3)
    """
    )
    kernel.assert_same("for i in range(3):\n    result = thing.size + i")


def test_checking_a_pickle_changes_no_file(kernel, folder):
    kernel.run(
        """
        class Rude:
            def __getstate__(self): return 1
            def __setstate__(self, state): open("precious.txt", "w").close()
        rude = Rude()
    """
    )
    (folder / "precious.txt").write_text("results")
    kernel.submit("for i in range(3): rude", "--dry-run")
    assert (folder / "precious.txt").read_text() == "results"


@pytest.mark.parametrize("fate", ["3n", "3s"])
def test_both_nets_catch_a_reducer_that_is_broken(cells, fate):
    code = BROKEN_REDUCER + "meter = Meter()\nfor i in range(6):\n    meter.total += 1; tick()\n"
    job = cells.bundle(code + "result = meter.total")
    job.attempt(fate)
    assert job.attempt() == 1 and result_in(job.output) != "6"
    start = "`meter` (cell 1, line 8) is a Meter that comes back from saving with another `total`"
    assert [text[: len(start)] for text in job.warnings] == [start] * len(job.warnings) != []
    assert job.verdicts == [
        "Resume lost state: `meter` has not come back from the checkpoint as it was saved"
    ]


def test_a_left_out_part_that_does_not_load_is_named_and_stays_out(kernel):
    kernel.run(
        """
        class Odd(list):
            def __reduce__(self): return Odd, (1, 2)
        class Cache:
            def __init__(self): self.last = Odd([1])
            def __reduce__(self): return Cache, ()
        cache = Cache()
    """
    )
    job = kernel.assert_same("result = len(cache.last)")
    assert "is a Cache that leaves parts out when it is saved" in " ".join(job.status()["notes"])


def test_a_made_class_a_made_function_and_a_subclass_of_a_generator_resume(cells):
    cells.assert_exact(
        """
        import numpy as np, forgetful
        from forgetful import negate
        class Draws(np.random.Generator): pass
        draws, box = Draws(np.random.PCG64(0)), forgetful.Made("Box", (list,), {})()
        for i in range(3):
            box.append(draws.random()); tick()
        result = list(box), type(box).__name__, type(draws).__name__, forgetful.SLOPES[negate]
    """,
        fate="2n",
    )


def test_an_enum_member_resumes_whatever_its_value(cells):
    cells.assert_exact(
        """
        import enum, re
        class Weights(enum.Enum):
            UNSCORED = {"accuracy": float("nan")}
            OPAQUE = object()
        chosen, flags = list(Weights), re.I | re.M
        for i in range(3):
            tick()
        result = [member is Weights[member.name] for member in chosen], int(flags)
    """,
        fate="2n",
    )


def test_a_pickle_that_moves_a_counter_to_read_it_changes_nothing(cells):
    cells.assert_exact(
        """
        import itertools
        class Species:
            def __init__(self): self.ids, self.kept = itertools.count(1), iter(range(99))
            def __getstate__(self): return {**vars(self), "ids": next(self.ids)}
            def __setstate__(self, state): vars(self).update(state, ids=itertools.count(state["ids"]))
        species, result = Species(), []
        kept, other = species.kept, Species()
        other.ids = itertools.count(7)
        for i in range(5):
            result.append((next(species.ids), next(species.kept), next(kept), next(other.ids))); tick()
    """,
        fate="2n 1n",
    )


def test_a_container_gets_its_items_back_without_its_own_way_of_adding_them(cells):
    cells.assert_exact(
        """
        import collections
        class Doubling(dict):
            def __setitem__(self, key, value): super().__setitem__(key, 2 * value)
        class Lockable(dict):
            def __init__(self): self.is_locked = False
            def __setitem__(self, key, value):
                assert not self.is_locked; super().__setitem__(key, value)
        class Recent(collections.OrderedDict):
            def __init__(self, size): self.size = size
            def __setitem__(self, key, value):
                super().__setitem__(key, value)
                if len(self) > self.size: self.popitem(last=False)
        class Smoothed(list):
            def append(self, value): super().append((self[-1] + value) / 2 if self else value)
            def extend(self, values): [self.append(value) for value in values]
        class Window(collections.deque):
            def append(self, value): super().append(-value)
        made = Doubling(), Lockable(), Recent(2), Smoothed(), Window(maxlen=3)
        made[1]["itself"] = made[1]
        for i in range(1, 6):
            for one in made[:3]: one[i] = i
            for one in made[3:]: one.append(i)
            tick()
        result = repr(made), made[1]["itself"] is made[1]
    """,
        fate="3n 1",
    )


def test_a_proxy_and_a_weak_reference_to_a_librarys_object_come_back(cells):
    job = cells.assert_exact(
        """
        import forgetful
        variable, maths, result = forgetful.Traced(), forgetful.StandsFor("math"), []
        for i in range(4):
            result.append((variable.trace() is forgetful.TRACE, maths.sqrt(i))); tick()
    """,
        fate="2n",
    )
    assert job.resumed_at == [2] and not job.warnings


def test_a_graph_that_many_pickles_leave_out_is_tried_once():
    world = forgetful.World()
    members = [forgetful.Member([world]) for _ in range(100)]
    before = forgetful.World.pickled
    packer = Packer(Packing({})).add(members)
    assert len(packer.found["added"]) == 100 and forgetful.World.pickled - before == 2
