"""The queue's scheduling, with a stand-in for the model whose batches end when the test says so."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue

import pytest

from pipeline import ImageError, InternalError, OutOfMemoryError, PipelineError, batching
from pipeline.batching import BatchQueue
from pipeline.errors import QueueFullError

PATIENCE = 20  # seconds after which a test has hung


class HeldModel:
    """Answers each piece with itself, once its batch is released."""

    def __init__(self):
        self._started = SimpleQueue()

    def __call__(self, pieces, alone):
        release = threading.Event()
        self._started.put((pieces, release))
        assert release.wait(PATIENCE)
        return pieces

    def next_batch(self, timeout=PATIENCE):
        return self._started.get(timeout=timeout)


@pytest.fixture
def busy(monkeypatch):
    """A queue with a lone piece running, its model, and the event that ends that piece."""
    monkeypatch.setattr(batching, "MAX_WAIT_SECONDS", 10 * PATIENCE)
    model = HeldModel()
    queue = BatchQueue(model, full=4, most=6, workers=3)
    queue.submit("a", 1)
    pieces, release = model.next_batch()
    assert pieces == ["a"]  # it waited for nobody
    yield queue, model, release
    release.set()


def test_a_lone_call_runs_on_its_own_thread():
    queue = BatchQueue(lambda pieces, alone: [(threading.current_thread(), alone)], full=4, most=4, workers=2)
    assert queue.call("a", 1) == (threading.current_thread(), True)
    assert queue.submit("b", 1).result(PATIENCE)[0] is not threading.current_thread()
    assert queue.call("c", 1) == (threading.current_thread(), True)


def test_pieces_that_arrive_behind_a_running_batch_share_the_next(busy):
    queue, model, first = busy
    futures = [queue.submit(name, 1) for name in "cde"]
    with pytest.raises(Empty):
        model.next_batch(timeout=0.05)
    first.set()
    pieces, release = model.next_batch()
    release.set()
    assert pieces == [future.result(PATIENCE) for future in futures] == list("cde")


def test_a_full_batch_starts_at_once_and_splits_no_piece(busy):
    queue, model, _ = busy
    queue.submit("c", 3)
    queue.submit("d", 4)  # which does not fit beside it, and is a full batch by itself
    for name in "cd":
        pieces, release = model.next_batch()
        release.set()
        assert pieces == [name]


def test_a_slow_batch_holds_a_piece_up_only_for_a_moment(busy, monkeypatch):
    queue, model, _ = busy
    monkeypatch.setattr(batching, "MAX_WAIT_SECONDS", 0.01)
    queue.submit("c", 1)
    pieces, release = model.next_batch()
    release.set()
    assert pieces == ["c"]


def test_a_cancelled_piece_is_not_run(busy):
    queue, model, first = busy
    assert queue.submit("c", 1).cancel()
    queue.submit("d", 1)
    first.set()
    pieces, release = model.next_batch()
    release.set()
    assert pieces == ["d"]


def test_copies_take_room_until_they_have_run_or_been_cancelled(busy, monkeypatch):
    queue, model, first = busy
    monkeypatch.setattr(batching, "MAX_COPIED_BYTES", 100)
    assert queue.submit("c", 1, copied_bytes=99).cancel()
    future = queue.submit("d", 1, copied_bytes=500)  # one piece may be larger than all the room
    first.set()
    _, release = model.next_batch()
    with pytest.raises(QueueFullError):
        queue.submit("e", 1, block=False, copied_bytes=1)
    release.set()
    future.result(PATIENCE)
    for name in "fg":
        queue.submit(name, 4, block=False, copied_bytes=99)
    for _ in "fg":
        model.next_batch()[1].set()


def test_an_interrupted_caller_leaves_nobody_asleep(busy, monkeypatch):
    queue, model, first = busy
    monkeypatch.setattr(batching, "WOKEN_AT_ONCE", 1)

    def call_when_others_wait(name, others):
        while queue.stats().waiting < others:
            time.sleep(0.001)
        return queue.call(name, 1)

    def interrupt_the_first():
        while queue.stats().waiting < 3:
            time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(3) as threads:
        later = [threads.submit(call_when_others_wait, name, place) for place, name in enumerate("de", 1)]
        threads.submit(interrupt_the_first)
        with pytest.raises(KeyboardInterrupt):
            queue.call("c", 1)
        signal.signal(signal.SIGINT, previous)
        first.set()
        pieces, release = model.next_batch()
        release.set()
        assert pieces == list("cde")
        assert [future.result(PATIENCE) for future in later] == list("de")


def test_a_full_queue_blocks_until_it_is_closed():
    release = threading.Event()
    started = threading.Event()

    def model(pieces, alone):
        started.set()
        assert release.wait(PATIENCE)
        return pieces

    queue = BatchQueue(model, full=1, most=1, workers=1)
    futures = [queue.submit(0, 1)]
    assert started.wait(PATIENCE)
    futures += [queue.submit(number + 1, 1) for number in range(queue.capacity)]
    with pytest.raises(QueueFullError):
        queue.submit("at once", 1, block=False)
    assert queue.stats() == (queue.capacity, queue.capacity, 0, 0)
    with ThreadPoolExecutor(2) as threads:
        blocked = threads.submit(queue.submit, "too many", 1)
        time.sleep(0.05)
        assert not blocked.done()
        threads.submit(queue.close)
        with pytest.raises(PipelineError, match="closed"):
            blocked.result(PATIENCE)
        release.set()
    assert [future.result(0) for future in futures] == list(range(queue.capacity + 1))


@pytest.mark.parametrize(
    ("raised", "expected"),
    [(MemoryError(), OutOfMemoryError), (KeyError("bug"), InternalError), (PipelineError("as it is"), PipelineError)],
)
def test_a_failed_batch_gives_a_typed_error_and_the_next_one_runs(raised, expected):
    def model(pieces, alone):
        if pieces == ["bad"]:
            raise raised
        return pieces

    queue = BatchQueue(model, full=1, most=1, workers=1)
    assert type(queue.submit("bad", 1).exception(PATIENCE)) is expected
    with pytest.raises(expected):
        queue.call("bad", 1)
    assert queue.submit("good", 1).result(PATIENCE) == "good"


def test_a_callback_may_call_submit_and_close(busy):
    queue, model, first = busy
    outcome = SimpleQueue()

    def callback(_):
        called = queue.call("called", 1)
        futures = [queue.submit(number, 1) for number in range(2 * queue.capacity)]
        queue.close()
        outcome.put((called, [future.result(PATIENCE) for future in futures]))

    queue.submit("c", 1).add_done_callback(callback)
    first.set()
    deadline = time.monotonic() + PATIENCE
    while outcome.empty() and time.monotonic() < deadline:
        try:
            model.next_batch(timeout=0.01)[1].set()
        except Empty:
            continue
    assert outcome.get_nowait() == ("called", list(range(2 * queue.capacity)))


@pytest.mark.parametrize("seed", range(30))
def test_under_random_arrivals_failures_and_closes_each_piece_gets_its_own_answer_once(seed):
    chance = random.Random(seed)
    full = chance.choice([1, 4, 16])
    most = full * chance.choice([1, 2])
    workers = chance.choice([1, 2, 6])
    close_after = chance.choice([10, 100, 10_000])
    batches = []
    running = []
    peaks = []
    enough = threading.Event()

    def model(pieces, alone):
        running.append(None)
        peaks.append(len(running))
        batches.append(pieces)
        if sum(map(len, batches)) >= close_after:
            enough.set()
        time.sleep(max(piece["seconds"] for piece in pieces))
        running.pop()
        if any(piece["fate"] == "fails its batch" for piece in pieces):
            for piece in pieces:
                piece["failed"] = True
            raise MemoryError
        return [ImageError(piece["name"]) if piece["fate"] == "bad" else piece["name"] for piece in pieces]

    queue = BatchQueue(model, full=full, most=most, workers=workers)

    def answer(wait):
        try:
            return wait()
        except PipelineError as error:
            return error

    def caller(number):
        own = random.Random(100 * seed + number)
        asked = []
        for count in range(30):
            fate = own.choices(["good", "bad", "fails its batch"], [20, 2, 1])[0]
            piece = {"name": f"{number}/{count}", "size": own.randint(1, full), "fate": fate}
            piece["seconds"] = own.choice([0, 0, 0.001])
            time.sleep(own.choice([0, 0, 0.001]))
            method = own.choice([queue.call, queue.submit])
            asked.append((piece, answer(lambda method=method, piece=piece: method(piece, piece["size"]))))
        return asked

    with ThreadPoolExecutor(9) as threads:
        closing = threads.submit(lambda: enough.wait(PATIENCE) and queue.close())
        asked = [pair for pairs in threads.map(caller, range(8), timeout=PATIENCE) for pair in pairs]
        enough.set()
        closing.result(PATIENCE)

    were_run = [piece["name"] for batch in batches for piece in batch]
    assert len(were_run) == len(set(were_run)) >= min(close_after, len(asked))
    assert max(sum(piece["size"] for piece in batch) for batch in batches) <= most
    assert queue.stats()[2:] == (len(batches), sum(piece["size"] for batch in batches for piece in batch))
    assert max(peaks) <= workers + 1  # one lone call may run on its own thread
    for piece, given in asked:
        if hasattr(given, "result"):
            given = answer(lambda future=given: future.result(0))  # closing has waited for it
        if piece["name"] not in were_run:
            assert type(given) is PipelineError and "closed" in str(given)
        elif piece.get("failed"):
            assert type(given) is OutOfMemoryError
        elif piece["fate"] == "bad":
            assert type(given) is ImageError and str(given) == piece["name"]
        else:
            assert given == piece["name"]
