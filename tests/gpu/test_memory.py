"""Recycled device memory."""

import gc
import weakref

import pytest


def test_a_lease_in_a_reference_cycle_gives_back_memory_that_is_still_there(monkeypatch):
    pytest.importorskip("cuda.bindings.driver")
    from pipeline.gpu import memory

    freed = []

    class Buffer:
        """Frees itself as the real one does."""

        def __init__(self, gpu, size):
            self.pointer = id(self)
            weakref.finalize(self, freed.append, self.pointer)

    monkeypatch.setattr(memory, "Buffer", Buffer)
    pool = memory.BufferPool(None)
    cycle = [pool.borrow(100)]  # as an exception's traceback holds a frame of a camera that was lost
    pointer = cycle[0].pointer
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert pool.borrow(100).pointer == pointer
    assert freed == []
    del pool
    assert freed == [pointer]
