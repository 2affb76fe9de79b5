"""A long container is saved in columns, and comes back as the same graph of objects."""

import collections
import dataclasses
import random
import threading
import weakref

import numpy as np
import pytest
import torch

from jupyter_preempt.formats.secrets import Secrets
from jupyter_preempt.runner.state import groups, loose_packs, tables
from jupyter_preempt.runner.state.attributes import attributes_of, items_of
from jupyter_preempt.runner.state.fingerprint import fingerprint
from jupyter_preempt.runner.state.packing import ATOMS, Packer, Packing
from jupyter_preempt.runner.state.registry import UnsaveableError
from jupyter_preempt.runner.state.unpacking import Purpose, Unpacking

Step = collections.namedtuple("Step", "state action reward after done")


@dataclasses.dataclass(eq=False)
class Record:
    state: object
    after: object


@dataclasses.dataclass(eq=False, slots=True)
class Slotted:
    state: object
    after: object


class Summed:
    """Reads its items as it is loaded."""

    def __init__(self, items):
        self.items = items

    def __setstate__(self, state):
        self.items, self.total = state["items"], len(state["items"])


def restored(value, packing=None, **options):
    pack = loose_packs.take(Packer(packing or Packing({})).add(value))
    return loose_packs.reader(Unpacking({}, Purpose.RESUME, **options), pack).load()


def outline(root):
    """All that can be seen of a graph: its values, and which of its objects are the same."""
    words, numbers, waiting = [], {}, collections.deque([root])
    while waiting:
        value = waiting.popleft()
        kind = type(value)
        if kind in ATOMS or isinstance(value, np.generic):
            words.append((kind, repr(value)))
        elif id(value) in numbers:
            words.append(numbers[id(value)][0])
        else:
            numbers[id(value)] = len(numbers), value
            parts = [*items_of(value), *(p for pair in attributes_of(value).items() for p in pair)]
            words.append((kind, len(parts), getattr(value, "maxlen", None)))
            if kind is np.ndarray:
                words.append((value.dtype.char, value.dtype.str, value.flags.writeable))
                words.append((value.shape, repr(value.tolist())))
            if kind is torch.Tensor:
                words.append((value.dtype, value.stride(), value.requires_grad, value.tolist()))
            waiting += parts
    return words


def replay_buffer(count, state, row):
    states = [state(n) for n in range(count + 1)]
    rows = (row(states[n], n % 3, np.float64(n), states[n + 1], n % 9 == 0) for n in range(count))
    return collections.deque(rows, count)


STATES = {
    "arrays": lambda n: np.full(4, n, "float32"),
    "views": lambda n: np.full((1, n % 3 + 1), n)[0],
    "tensors": lambda n: torch.full((4,), float(n)).unsqueeze(0) if n % 7 else None,
    "lists": lambda n: [n, f"{n}", [0.5] * (n % 40)],
}
ROWS = {
    "tuples": lambda *parts: parts,
    "named": Step,
    "dicts": lambda *parts: dict(zip(Step._fields, parts, strict=True)),
    "records": lambda *parts: Record(parts[0], parts[3]),
    "slots": lambda *parts: Slotted(parts[0], parts[3]),
}


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("row", ROWS)
def test_a_replay_buffer_comes_back_whole_with_no_call_for_each_object(state, row):
    class Counting(Packer):
        calls = 0

        def persistent_id(self, value):
            self.calls += 1
            return super().persistent_id(value)

    small, large = (replay_buffer(n, STATES[state], ROWS[row]) for n in (400, 1200))
    given = small[5], small, small[7], small
    assert outline(restored(given)) == outline(given)
    calls = [Counting(Packing({})).add(buffer).calls for buffer in (small, large)]
    assert calls[1] < calls[0] + 100


def random_graph(draw):
    containers = [[], collections.deque(), {}, []]
    made = list(containers)

    def part(depth):
        if draw.random() < 0.08:
            return draw.choice(made)
        kind = draw.choice(sorts[depth])
        value = kind(*(part(depth + 1) for _ in range(2 if kind in holders else 0)))
        made.append(value)
        return value

    holders = [lambda *p: p, lambda *p: [*p], lambda a, b: {"a": a, 1: b}, Record, Slotted]
    holders += [lambda *p: collections.deque(p), lambda a, b: {(1, 2): a}, lambda a, b: (a, b, a)]
    leaves = [draw.random, tuple, list, lambda: str(draw.random()), lambda: np.int8(3)]
    leaves += [lambda: np.zeros(2, draw.choice("lf")), lambda: np.array(draw.random())]
    leaves += [lambda: np.ones((2, 2), ">f4").T, lambda: torch.ones(2, requires_grad=True)]
    leaves += [lambda: torch.tensor(draw.random()), lambda: np.frombuffer(draw.randbytes(2), "u1")]
    sorts = [draw.sample(holders, 2), draw.sample(holders + leaves, 3), draw.sample(leaves, 2)]
    for container in containers:
        items = [part(0) for _ in range(40)]
        container.update(enumerate(items)) if type(container) is dict else container.extend(items)
    for value in draw.sample(made, 40):  # Cycles, and references to later objects.
        if type(value) in (Record, Slotted):
            value.after = draw.choice(made)
        elif type(value) is list:
            value.append(draw.choice(made))
    return draw.sample(made, 2), containers, draw.sample(made, 5)


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(1000), marks=pytest.mark.soak)])
def test_shared_objects_and_cycles_come_back_as_they_were(monkeypatch, seeds):
    monkeypatch.setattr(tables, "SHORTEST", 8)
    monkeypatch.setattr(tables, "_FEWEST", 2)
    for seed in seeds:
        graph = random_graph(random.Random(seed))
        assert outline(restored(graph)) == outline(graph), seed


@pytest.mark.parametrize("container", [list, tuple, collections.deque])
@pytest.mark.parametrize("size", [70, 300, 20_000])
def test_a_tuple_of_numbers_stays_one_object_with_one_id(container, size):
    rows = container((n, n / 7) for n in range(size))
    packing = Packing({})
    for _ in range(2):  # The second pack finds the first one's blob.
        before, back, after = restored((rows[3], rows, [rows[9]]), packing)
        assert back == rows and back[3] is before and back[9] is after[0]
    back, half = restored((rows, list(rows)[::2]), packing)
    assert all(back[2 * n] is row for n, row in enumerate(half))
    back, priorities = restored((rows, {id(rows[5]): 0.5}), packing)
    assert priorities == {id(back[5]): 0.5}


def test_an_unchanged_list_of_tuples_is_not_pickled_again():
    rows, packing = [(n, f"row {n}") for n in range(20_000)], Packing({})
    packs = [Packer(packing).add((rows, rows[7])) for _ in range(2)]
    assert packs[0].flat[id(rows)][2] is packs[1].flat[id(rows)][2]


def test_arrays_that_share_memory_share_it_again():
    series, whole = np.arange(400.0), torch.arange(8.0)
    arrays, tensors = [np.zeros(2) for _ in range(300)], [torch.zeros(8) for _ in range(300)]
    tensors[9] = whole.detach()
    windows = [series[n : n + 50] for n in range(300)]
    given = arrays[3][1:], torch.from_numpy(arrays[4]), arrays, tensors, whole, tensors[5].numpy()
    view, tensor, arrays, tensors, whole, array, windows = restored((*given, windows))
    for value in (view, tensor, whole, array, windows[10]):
        value[:] = 7
    assert [n for n, one in enumerate(arrays) if one.any()] == [3, 4]
    assert [n for n, one in enumerate(tensors) if one.any()] == [5, 9]
    assert windows[0].tolist() == [*range(10), *[7] * 40]
    assert Packer(Packing({})).add(windows).size() < 50 * 300 * 8 / 10


def test_variables_that_share_a_member_or_its_memory_are_one_group():
    rows = [(np.zeros(2), [n]) for n in range(300)]
    variables = {"rows": rows, "view": rows[1][0][1:], "inner": rows[2][1], "other": np.zeros(2)}
    packers = {name: Packer(Packing({})).add(value) for name, value in variables.items()}
    assert groups.groups_of(groups.memory_of(packers)) == [["rows", "view", "inner"], ["other"]]


def test_a_member_keeps_its_id_its_weak_references_and_its_other_state():
    rows = [Record(torch.zeros(1), None) for _ in range(300)]
    rows[1].state.note, rows[2].state.grad = "kept", torch.ones(1)
    ids, weak = {id(row): n for n, row in enumerate(rows)}, weakref.ref(rows[3])
    summed, ids, weak = restored((Summed(rows), ids, weak))
    rows = summed.items
    assert summed.total == 300 and ids == {id(row): n for n, row in enumerate(rows)}
    assert weak() is rows[3] and rows[1].state.note == "kept" and rows[2].state.grad == 1


def test_columns_hide_secrets_move_paths_and_refer_to_named_variables():
    rows = [{"file": f"/old/work/{n}", "key": "hunter2" * (n == 5)} for n in range(300)]
    secrets = Secrets({"KEY": "hunter2"})
    packing = Packing({}, secrets, named={id(rows[9]): "ninth"}, work="/old/work")
    pack = loose_packs.take(Packer(packing).add(rows))
    assert not any(b"hunter2" in piece for part in pack for piece in part)
    unpacking = Unpacking({"ninth": (ninth := {})}, Purpose.RESUME, secrets, work="/new")
    loaded = loose_packs.reader(unpacking, pack).load()
    assert loaded[5] == {"file": "/new/5", "key": "hunter2"} and loaded[9] is ninth


def test_one_item_that_cannot_be_saved_is_refused():
    rows = [(n, np.zeros(2)) for n in range(300)]
    rows[200] = 200, (n for n in threading.enumerate())
    next(rows[200][1])
    with pytest.raises(UnsaveableError, match="generator"):
        Packer(Packing({})).add(rows)


def test_a_buffers_fingerprint_is_the_one_that_earlier_releases_have_stored():
    buffers = [replay_buffer(20, state, Step) for state in STATES.values()]
    buffers += [replay_buffer(20, STATES["arrays"], row) for row in ROWS.values()]
    assert fingerprint(buffers, Packing({})) == "256e6b849f3eeac19dad2106bd97827e"


def test_a_job_with_a_replay_buffer_resumes_exactly(cells):
    code = """
    import collections, random, numpy as np
    from fate import digest
    random.seed(0)
    Step = collections.namedtuple("Step", "state reward after")
    buffer, state = collections.deque(maxlen=400), np.zeros(3)
    for step in range(8):
        state += 1  # It is the last row's too.
        while len(buffer) < 400 or random.random() < 0.9:
            buffer.append(Step(state, random.random(), state := state + 1))
        for row in (batch := random.sample(buffer, 4)):
            row.after[0] += row.state[1]
        tick()
    result = digest(list(buffer))
    """
    cells.assert_exact(code, fate="3n 3n", every=1000)
