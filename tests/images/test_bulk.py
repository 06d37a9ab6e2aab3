import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pipeline.images import bulk


def gathered(files, limit=1 << 30):
    """The bytes that arrive for each file, in a buffer that moves whenever it grows."""
    buffer = np.full(1, 7, np.uint8)

    def reserve(size):
        nonlocal buffer
        buffer = np.concatenate([buffer, np.full(size + 1 - len(buffer), 7, np.uint8)])
        return buffer

    spans = bulk.gather(files, limit, reserve)
    assert buffer[-1] == 7
    return [buffer[start : start + size].tobytes() for start, size in spans]


@pytest.fixture(params=["together", "one by one"])
def gather(request, monkeypatch):
    if request.param == "one by one":
        monkeypatch.setattr(bulk, "_CALLS", None)
    return gathered


def write(folder, count):
    random = np.random.default_rng(0)
    contents = [random.bytes(size) for size in random.integers(1, 300_000, count)]
    for number, content in enumerate(contents):
        (folder / f"{number} é.jpg").write_bytes(content)
    return [str(folder / f"{number} é.jpg") for number in range(count)], contents


def test_paths_and_contents_arrive_whole_on_many_threads_and_no_file_stays_open(gather, tmp_path):
    files, contents = write(tmp_path, 2 * bulk.AT_ONCE + 1)
    files[3], before = contents[3], len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    with ThreadPoolExecutor(6) as threads:
        assert all(found == contents for found in threads.map(lambda _: gather(files), range(12)))
    assert len(os.listdir("/proc/self/fd")) == before  # noqa: PTH208


@pytest.mark.parametrize("longest_row", [1 << 30, 700_000])
def test_contents_alone_arrive_whole(gather, tmp_path, monkeypatch, longest_row):
    monkeypatch.setattr(bulk, "_OPENCV_ROW", longest_row)
    _, contents = write(tmp_path, bulk.AT_ONCE + 9)
    contents[2] = b""
    assert gather(contents) == contents


def test_only_ordinary_files_are_read(gather, tmp_path):
    files, contents = write(tmp_path, 2)
    os.mkfifo(tmp_path / "pipe")
    others = [str(tmp_path / name) for name in ("pipe", "", "missing", "nul\0")] + ["/dev/zero"]
    assert gather([files[0], *others, files[1]]) == [contents[0], *[b""] * len(others), contents[1]]


@pytest.mark.parametrize("fitting", [3, bulk.AT_ONCE, bulk.AT_ONCE + 3])
def test_reading_stops_at_the_limit_and_passes_over_a_file_that_would_never_fit(gather, tmp_path, fitting):
    files, contents = write(tmp_path, 2 * bulk.AT_ONCE + 1)
    contents[1] = b""
    limit = sum(map(len, contents[:fitting]))
    os.truncate(files[1], limit + 1)
    assert gather(files, limit) == contents[:fitting]


def test_a_file_that_shrinks_after_its_size_was_taken_costs_no_other(gather, tmp_path, monkeypatch):
    files, contents = write(tmp_path, 3)
    sizes = bulk._sizes

    def sizes_before_shrinking(sources):
        taken = list(sizes(sources))
        os.truncate(files[1], len(contents[1]) - 1)
        return taken

    monkeypatch.setattr(bulk, "_sizes", sizes_before_shrinking)
    assert gather(files) == [contents[0], b"", contents[2]]


def test_descriptors_between_those_of_a_batch_stay_open(tmp_path):
    files, contents = write(tmp_path, 8)
    descriptors = [os.open(file, os.O_RDONLY) for file in files]
    for gap in descriptors[::2]:
        os.close(gap)
    assert gathered(files) == contents
    for descriptor, content in zip(descriptors[1::2], contents[1::2], strict=True):
        with os.fdopen(descriptor, "rb") as file:
            assert file.read() == content


def test_the_kernel_reads_a_batch_in_one_call(tmp_path, monkeypatch):
    files, contents = write(tmp_path, 5)
    monkeypatch.delattr(os, "fdopen")  # which reading one by one needs
    assert gathered(files) == contents
