import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pipeline.images import bulk


@pytest.fixture(params=["together", "one by one"])
def gather(request, monkeypatch):
    """gather(files, sizes): the bytes that arrive for each, or None."""
    if request.param == "one by one":
        monkeypatch.setattr(bulk, "_CALLS", None)

    def run(files, sizes):
        buffer, starts = np.full(sum(sizes) + 1, 7, np.uint8), np.cumsum([0, *sizes]).tolist()
        jobs = list(map(bulk.Read, files, starts, sizes))
        whole = bulk.gather(buffer, jobs)
        assert buffer[-1] == 7
        return [buffer[at : at + size].tobytes() if ok else None for (_, at, size), ok in zip(jobs, whole, strict=True)]

    return run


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
        assert all(found == contents for found in threads.map(lambda _: gather(files, bulk.sizes(files)), range(12)))
    assert len(os.listdir("/proc/self/fd")) == before  # noqa: PTH208


@pytest.mark.parametrize("longest_row", [1 << 30, 700_000])
def test_contents_alone_arrive_whole(gather, tmp_path, monkeypatch, longest_row):
    monkeypatch.setattr(bulk, "_OPENCV_ROW", longest_row)
    _, contents = write(tmp_path, 9)
    assert gather(contents, bulk.sizes(contents)) == contents


def test_only_ordinary_files_have_a_size(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert bulk.sizes([str(tmp_path / name) for name in ("pipe", "", "missing", "nul\0")]) == [0, 0, 0, 0]


def test_a_file_that_changes_after_its_size_was_taken_costs_no_other(gather, tmp_path):
    files, contents = write(tmp_path, 6)
    sizes, (gone, short, pipe, folder) = bulk.sizes(files), (tmp_path / f"{number} é.jpg" for number in range(1, 5))
    for path in (gone, pipe, folder):
        path.unlink()
    short.write_bytes(contents[2][:-1])
    os.mkfifo(pipe)
    folder.mkdir()
    assert gather(files, sizes) == [contents[0], None, None, None, None, contents[5]]


def test_the_kernel_reads_a_batch_in_one_call(tmp_path, monkeypatch):
    files, contents = write(tmp_path, 5)
    monkeypatch.delattr(os, "fdopen")  # which reading one by one needs
    sizes = bulk.sizes(files)
    jobs = list(map(bulk.Read, files, np.cumsum([0, *sizes]).tolist(), sizes))
    assert all(bulk.gather(buffer := np.zeros(sum(sizes), np.uint8), jobs)) and buffer.tobytes() == b"".join(contents)
