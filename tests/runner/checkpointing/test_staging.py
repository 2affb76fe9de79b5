"""Memory that has changed is stored again, however the change came about."""

import ctypes
import mmap
import os

import pytest
from rigs import parts

from jupyter_preempt.formats.pieces import Pieces
from jupyter_preempt.runner.checkpointing.staging import Staging, all_chunks, store_all
from jupyter_preempt.runner.state.memory import Live
from jupyter_preempt.runner.system.dirty_pages import PAGE, PageWatch

SIZE, MIDDLE = 2 << 20, 1 << 20
LIBC = ctypes.CDLL(None)
LIBC.mmap.restype = LIBC.mremap.restype = ctypes.c_void_p
_FIXED, _MOVE_TO = 0x10, 3


class Checkpoints:
    def __init__(self, folder):
        self._pieces = Pieces(folder)
        self._staging = Staging(self._pieces)

    def take(self, *stretches):
        """Check that each stretch is stored as it is. Returns how many bytes were copied."""
        packs = [[Live(address, size, True, [])] for address, size in stretches]
        staged = self._staging.stage(packs, copy=True, together=False)
        store_all(staged.own, self._pieces, lambda: None)
        for pack, stretch in zip(staged.packs, stretches, strict=True):
            is_current = self._pieces.read(
                c.digest for c in all_chunks([pack])
            ) == ctypes.string_at(*stretch)
            assert is_current
        return staged.copied


@pytest.fixture
def checkpoints(tmp_path):
    if not PageWatch().available:
        parts.missing("userfaultfd's write protection (Linux 6.7) is not available")
    (tmp_path / "pieces").mkdir()
    return Checkpoints(tmp_path / "pieces")


def filled(byte=b"a", flags=mmap.MAP_PRIVATE):
    memory = mmap.mmap(-1, SIZE, flags=flags)
    memory[:] = byte * SIZE
    return memory


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def in_a_child(change):
    if not (child := os.fork()):
        change()
        os._exit(0)
    os.waitpid(child, 0)


def write(memory):
    memory[MIDDLE] = 0


def by_the_kernel(memory):
    with open("/dev/zero", "rb", buffering=0) as zeros:
        zeros.readinto(memoryview(memory)[MIDDLE : MIDDLE + 1])


def through_proc(memory):
    with open("/proc/self/mem", "r+b", buffering=0) as own:
        os.pwrite(own.fileno(), b"b", address_of(memory) + MIDDLE)


def map_again(memory):
    start, size = ctypes.c_void_p(address_of(memory) + MIDDLE), ctypes.c_size_t(PAGE)
    LIBC.mmap(start, size, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _FIXED, -1, ctypes.c_long(0))


def after_a_fork(memory):
    in_a_child(lambda: None)
    write(memory)


CHANGES = {
    "a write": write,
    "read()": by_the_kernel,
    "/proc/self/mem": through_proc,
    "MADV_DONTNEED": lambda memory: memory.madvise(mmap.MADV_DONTNEED, MIDDLE, PAGE),
    "a new mapping": map_again,
    "a write after a fork": after_a_fork,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(checkpoints, name):
    memory = filled()
    stretch = address_of(memory), SIZE
    assert [checkpoints.take(stretch) for _ in range(2)] == [SIZE, 0]
    CHANGES[name](memory)
    assert memory[:].count(b"a") < SIZE
    assert checkpoints.take(stretch) == SIZE


def test_a_change_in_a_partial_page_at_an_end_is_seen(checkpoints):
    memory = filled()
    stretch = address_of(memory) + 8, SIZE - 16
    for place in (8, SIZE - 9):
        for _ in range(3):
            checkpoints.take(stretch)
        assert not checkpoints.take(stretch)
        memory[place] = 0
        assert checkpoints.take(stretch)


def test_watched_memory_that_is_moved_over_other_memory_is_seen(checkpoints):
    one, other = filled(b"a"), filled(b"b")
    source, target = ctypes.c_void_p(address_of(other)), ctypes.c_void_p(address_of(one))
    checkpoints.take((target.value, SIZE), (source.value, SIZE))
    size, keeps_the_source = ctypes.c_size_t(SIZE), 4
    assert LIBC.mremap(source, size, size, _MOVE_TO | keeps_the_source, target) == target.value
    checkpoints.take((target.value, SIZE), (source.value, SIZE))


@pytest.mark.parametrize("is_mapped", [True, False])
def test_a_childs_write_to_shared_memory_is_seen(checkpoints, is_mapped):
    memory = filled(flags=mmap.MAP_SHARED)
    checkpoints.take((address_of(memory), SIZE))
    if not is_mapped:  # As when the system reclaims the pages.
        memory.madvise(mmap.MADV_DONTNEED)
    in_a_child(lambda: write(memory))
    checkpoints.take((address_of(memory), SIZE))


def test_a_change_is_seen_although_another_pack_begins_to_watch_the_same_memory(checkpoints):
    memory = filled()
    stretch = address_of(memory), SIZE
    checkpoints.take(stretch)
    write(memory)
    checkpoints.take((address_of(memory), SIZE - PAGE), stretch)
