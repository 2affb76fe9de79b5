"""A number that is the id of a saved object comes back as the id of the restored one."""

from jupyter_preempt.formats.pieces import Pieces
from jupyter_preempt.runner.state import object_ids
from jupyter_preempt.runner.state.memory import data_of
from jupyter_preempt.runner.state.packing import Packer, Packing
from jupyter_preempt.runner.state.unpacking import Purpose, Unpacker, Unpacking


def restored(folder, *values):
    packer, pieces = Packer(Packing({})), Pieces(folder)
    for value in values:
        packer.add(value)
    pack = [[pieces.put(data_of(part))] for part in packer.parts()]
    unpacker = Unpacker(Unpacking({}, Purpose.RESUME), pieces, pack)
    return [unpacker.load() for _ in values], packer.found.get("warning", [])


def test_ids_follow_their_objects_and_other_numbers_stay(tmp_path):
    early, late, millis = [], list(range(99)), 1_800_000_000_000
    given = {id(early): millis}, [(id(late), 0)] * 99, {id(late)}, late
    (early, (table, pairs, seen, late), again), warnings = restored(tmp_path, early, given, late)
    assert (table, pairs, seen) == ({id(early): millis}, [(id(late), 0)] * 99, {id(late)})
    assert again is late and not warnings


def test_a_chain_of_ids_that_is_too_long_is_saved_with_a_warning(tmp_path):
    chain = [[] for _ in range(20_000)]
    for number in range(len(chain) - 1):
        chain[number].append(id(chain[number + 1]))
    (loaded,), warnings = restored(tmp_path, chain)
    assert loaded == chain and warnings == [object_ids.NOT_CARRIED]
