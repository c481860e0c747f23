import os
from dataclasses import replace

import numpy as np
import pytest

from workers.columns.buffers import Arena, Block, Recycler, fresh
from workers.common import machine
from workers.protocol import shared_memory

needs_buffers = pytest.mark.skipif(not shared_memory.SUPPORTED, reason="segments need Linux")


def test_a_block_is_lent_again_only_when_its_last_view_is_gone():
    recycler = Recycler(Block, keep=8)
    block, memory = recycler.lend(1000)
    view = memory[8:72].view("int64").reshape(2, 4)[1]
    del memory
    other = recycler.lend(1000)
    assert other[0] is not block
    del view
    assert recycler.lend(1000)[0] is block


def test_a_retired_block_is_never_lent_again():
    recycler = Recycler(Block, keep=8)
    block = recycler.lend(1000)[0]
    recycler.retire(block)
    assert recycler.lend(1000)[0] is not block


def test_an_arena_aligns_and_then_overflows_to_fresh_memory():
    arena = Arena(fresh(400)[3:])
    inside = [arena.allocate(size) for size in (1, 70, 64)]
    assert [array.ctypes.data % 64 for array in inside] == [0, 0, 0]
    assert None not in map(arena.offset_of, inside)
    assert arena.offset_of(arena.allocate(200)) is None


def test_memory_is_trimmed_only_once_more_than_the_slack_is_unaccounted_for(monkeypatch):
    trims, trimmer, size = [], machine.Trimmer(), 64 << 20
    trimmer.trim(0, 0)
    monkeypatch.setattr(machine, "return_free_memory", lambda: trims.append(True))
    held = np.ones(size, np.uint8)
    trimmer.trim(held.nbytes, size // 2)
    assert not trims
    trimmer.trim(0, size // 2)
    assert trims


@needs_buffers
def test_a_borrowed_buffer_is_the_same_memory():
    buffer = shared_memory.SharedBuffer(4096)
    shared_memory.BorrowedBuffers().open(buffer.address)[:3] = [1, 2, 3]
    assert buffer.memory[:3].tolist() == [1, 2, 3]


@needs_buffers
def test_a_recycled_descriptor_is_not_mistaken_for_the_buffer(tmp_path):
    stale = shared_memory.SharedBuffer(4096).address
    successor = shared_memory.SharedBuffer(4096)
    assert successor.address.descriptor == stale.descriptor
    assert shared_memory.BorrowedBuffers().open(stale) is None
    with open(tmp_path / "mine", "wb") as file:
        assert shared_memory.BorrowedBuffers().open(replace(stale, descriptor=file.fileno())) is None
    assert os.path.getsize(tmp_path / "mine") == 0


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "1000", "memory.stat": "anon 600\nfile 350\nshmem 100"},
        {
            "memory/memory.limit_in_bytes": "1000",
            "memory/memory.stat": "rss 5\ntotal_rss 600\ntotal_shmem 100",
        },
    ],
)
def test_a_containers_available_memory_leaves_out_only_what_cannot_be_dropped(tmp_path, monkeypatch, files):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    assert machine.memory_available() == 300
