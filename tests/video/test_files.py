import os
import socket
import struct
import threading
import tracemalloc
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from pipeline.results import Failure
from pipeline.video import recorded
from tests.video.clips import awkward, cut, number_in, numbered, read, resized, split, write

COLOURS = np.array([[[40, 40, 220], [40, 220, 40]], [[220, 40, 40], [20, 20, 20]]], np.uint8)


def patches(width, height):
    return COLOURS.repeat(height // 2, axis=0).repeat(width // 2, axis=1)


def corners(image):
    height, width = image.shape[:2]
    return image[height // 4 :: height // 2, width // 4 :: width // 2].astype(int)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return awkward(tmp_path_factory.mktemp("clips"))


@pytest.mark.parametrize(
    "name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.h264", "variable", "late start", "edit list", "joined"]
)
def test_every_frame_has_its_number_and_true_time(clips, name):
    path, pictures, times = clips[name]
    frames, error = split(read(path))
    assert error is None
    assert [(frame.number, number_in(frame.pixels)) for frame in frames] == list(enumerate(pictures))
    assert [frame.time for frame in frames] == pytest.approx(times, abs=6e-4 if "mkv" in name else 1e-6)


def test_a_stride_keeps_numbers_and_times(clips):
    path, _, times = clips["variable"]
    found = [(frame.number, frame.time, number_in(frame.image)) for frame in read(path, stride=7, keep_frames=True)]
    assert found == [(index, times[index], index) for index in range(0, 30, 7)]


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("matrix", ["601", "709", "2020"])
def test_colours_follow_the_tags(tmp_path, matrix, full, bits):
    (frame,) = read(write(tmp_path / "a.mp4", [patches(64, 64)], matrix=matrix, full=full, bits=bits))
    assert abs(corners(frame.pixels) - COLOURS).max() <= 4


@pytest.mark.parametrize(("size", "matrix"), [((720, 576), "601"), ((480, 640), "601"), ((1280, 544), "709")])
def test_untagged_colours_follow_the_size(tmp_path, size, matrix):
    (frame,) = read(write(tmp_path / "a.mp4", [patches(*size)], matrix=matrix, tagged=False))
    assert abs(corners(frame.pixels) - COLOURS).max() <= 4


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_upright(tmp_path, degrees, mirrored):
    stored = patches(96, 64)
    wanted = np.rot90(stored, degrees // 90)[:, :: -1 if mirrored else 1]
    for frame in read(write(tmp_path / "a.mp4", [stored] * 2, turn=(degrees, mirrored))):
        assert frame.pixels.shape == wanted.shape
        assert abs(corners(frame.pixels) - corners(wanted)).max() <= 4


def test_the_size_may_change_midway(tmp_path):
    frames, error = split(read(resized(tmp_path)))
    assert error is None
    found = [(number_in(frame.pixels), frame.pixels.shape[1]) for frame in frames]
    assert found == [(index, 320 if index < 12 else 480) for index in range(24)]


@pytest.mark.parametrize(
    ("name", "degrees", "upright"),
    [("a.mp4", 0, 2), ("a.mp4", 90, 0.5), ("a.mp4", 180, 2), ("a.mkv", 0, 2), ("a.ts", 0, 2), ("a.h264", 0, 2)],
)
def test_frames_carry_the_shape_of_their_upright_pixels(tmp_path, decoder_gpu, name, degrees, upright):
    path = write(tmp_path / name, 3, pixel_aspect=Fraction(2), turn=(degrees, False))
    assert [frame.pixel_aspect for frame in read(path, gpu=decoder_gpu)] == [upright] * 3


def test_the_containers_pixel_aspect_overrules_the_codecs(tmp_path, decoder_gpu):
    path = Path(write(tmp_path / "a.mp4", 14, pixel_aspect=Fraction(2)))
    path.write_bytes(path.read_bytes().replace(b"pasp" + struct.pack(">II", 2, 1), b"pasp" + struct.pack(">II", 3, 4)))
    assert [frame.pixel_aspect for frame in read(path, gpu=decoder_gpu)] == [0.75] * 14


def test_the_pixel_aspect_may_change_midway(tmp_path, decoder_gpu):
    parts = [write(tmp_path / f"{ratio}.ts", 12, pixel_aspect=Fraction(ratio)) for ratio in (1, 2)]
    (tmp_path / "both.ts").write_bytes(b"".join(Path(part).read_bytes() for part in parts))
    assert [frame.pixel_aspect for frame in read(tmp_path / "both.ts", gpu=decoder_gpu)] == [1] * 12 + [2] * 12


def test_bad_files_fail_in_their_places(tmp_path):
    good = write(tmp_path / os.fsdecode(b"pipe:1 \xff%d.mp4"), 2)
    (tmp_path / "empty.mp4").touch()
    bad = [str(tmp_path / "missing.mp4"), str(tmp_path / "empty.mp4"), cut(write(tmp_path / "no index.mp4"))]
    results = list(read(good, *bad, good))
    assert [result.source for result in results] == [good, good, *bad, good, good]
    assert "No such file" in results[2].error
    assert "not a video" in results[3].error
    assert "index is missing" in results[4].error


def test_a_file_cannot_lead_to_another_file_or_the_network(tmp_path):
    write(tmp_path / "other.ts", 2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for text in ("ffconcat version 1.0\nfile other.ts\n", playlist.format("other.ts"), playlist.format(url)):
            (tmp_path / "list.mp4").write_text(text)
            assert [type(result) for result in read(tmp_path / "list.mp4")] == [Failure]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_files_share_batches_and_come_out_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(recorded, "MAX_LEAD", 10)
    lengths = [200, 150, 1, 70, *[3] * 12]
    paths = [write(tmp_path / f"{n}.mp4", [numbered(i, 64, 32) for i in range(size)]) for n, size in enumerate(lengths)]
    batches = []
    found = [(frame.source, frame.number, number_in(frame.pixels)) for frame in read(*paths, batch=16, seen=batches)]
    assert found == [(path, i, i) for path, size in zip(paths, lengths, strict=True) for i in range(size)]
    assert {len(batch) for batch in batches[:-1]} == {16}
    assert any(len({frame.source for frame in batch}) > 1 for batch in batches[:10])


def test_results_that_wait_are_not_kept_in_memory(tmp_path):
    path = write(tmp_path / "a.mp4", [numbered(index % 256, 64, 48) for index in range(1500)])
    tracemalloc.start()
    count = sum(1 for _ in read(path, path, path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4500
    assert peak < 1500 * 64 * 48 * 3 / 3


def test_large_frames_make_smaller_batches(clips, monkeypatch):
    monkeypatch.setattr(recorded, "BATCH_BYTES", 3 * 320 * 240 * 3)
    batches = []
    list(read(clips["a.mp4"][0], batch=32, seen=batches))
    assert [len(batch) for batch in batches] == [3] * 10


def test_closing_stops_every_thread(clips):
    results = read(*[clips["joined"][0]] * 20)
    next(results)
    assert sum(thread.name == "pipeline-video" for thread in threading.enumerate()) == 8
    results.close()
    assert not any(thread.name == "pipeline-video" for thread in threading.enumerate())
