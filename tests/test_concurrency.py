from concurrent.futures import Future

import pytest

from pipeline import OutOfMemoryError
from pipeline.concurrency import ResourcePool, look_ahead


class Lazy(Future):
    """A future that is never done until its result is asked for."""

    def __init__(self, value):
        super().__init__()
        self.value = value

    def result(self, timeout=None):
        return self.value


def test_look_ahead_keeps_order_and_depth_and_cancels_the_rest():
    taken = []
    results = look_ahead((taken.append(Lazy(number)) or taken[-1] for number in range(100)), depth=3)
    assert [next(results) for _ in range(5)] == [0, 1, 2, 3, 4]
    results.close()
    assert [future.cancelled() for future in taken] == [False] * 5 + [True] * 3


def test_look_ahead_yields_what_it_has_taken_before_an_error():
    def futures():
        yield from map(Lazy, range(4))
        raise OSError("gone")

    results = look_ahead(futures(), depth=10)
    assert [next(results) for _ in range(4)] == [0, 1, 2, 3]
    with pytest.raises(OSError, match="gone"):
        next(results)


def test_a_pool_makes_do_with_what_memory_allows():
    made = []

    def make():
        if len(made) == 2:
            raise OutOfMemoryError("full")
        made.append(len(made))
        return made[-1]

    pool = ResourcePool(make, limit=4)
    with pool.lend(), pool.lend():
        assert made == [0, 1]
    assert sorted(pool.fill()) == [0, 1]


def test_a_look_ahead_that_is_kept_full_starts_later_work_before_it_yields():
    started = []

    def finished(number):
        started.append(number)
        future = Future()
        future.set_result(number)
        return future

    seen = [(number, len(started)) for number in look_ahead(map(finished, range(5)), 2, keep_full=True)]
    assert seen == [(0, 3), (1, 4), (2, 5), (3, 5), (4, 5)]
