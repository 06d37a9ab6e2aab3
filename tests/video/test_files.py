import os
import socket
import threading
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pytest

from pipeline.results import Failure
from pipeline.video import is_live, is_video, public_name, recorded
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
    ("source", "video", "live"),
    [
        ("a/clip.MP4", True, False),
        ("clip.h264", True, False),
        ("0", True, True),
        ("/dev/video12", True, True),
        ("RTSP://camera/1", True, True),
        ("0.jpg", False, False),
        ("clip.mp4/1.png", False, False),
        ("", False, False),
    ],
)
def test_sources_are_told_apart_by_name(source, video, live):
    assert (is_video(source), is_live(source)) == (video, live)


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("rtsp://admin:secret@camera:554/1", "rtsp://camera:554/1"),
        ("rtsp://admin:s@e/c?r#et@camera/1", "rtsp://camera/1"),
        ("rtsp://me:secret@nvr/live?channel=2&subtype=0", "rtsp://nvr/live?channel=2&subtype=0"),
        ("http://camera/feed?user=me@home&pwd=secret&secret", "http://camera/feed?user=***&pwd=***&***"),
        ("rtsp://camera/user=me&password=secret&channel=1", "rtsp://camera/user=***&password=***&channel=1"),
        ("mail@home/what?.mp4", "mail@home/what?.mp4"),
    ],
)
def test_public_names_hold_no_credentials(source, shown):
    assert public_name(source) == shown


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


@pytest.mark.parametrize("packet", [12, 19, 20, 21, 29])
@pytest.mark.parametrize(
    ("name", "flags"),
    [("a.mp4", "faststart"), ("a.mp4", "frag_keyframe+empty_moov"), ("a.mkv", ""), ("a.ts", ""), ("a.avi", "")],
)
def test_a_truncated_video_gives_its_good_frames_and_then_a_failure(tmp_path, name, flags, packet):
    path = write(tmp_path / name, container={"movflags": flags} if flags else None)
    whole = list(read(path))
    frames, error = split(read(cut(path, packet)))
    assert "cut short" in error
    assert packet - 3 <= len(frames) <= packet
    for found, wanted in zip(frames, whole, strict=False):
        assert (found.number, found.time) == (wanted.number, wanted.time)
        assert np.array_equal(found.pixels, wanted.pixels)


def test_a_transport_stream_cut_between_its_packets_fails_only_inside_a_frame(tmp_path):
    path = Path(write(tmp_path / "a.ts", options={"bf": "0"}))
    data, whole = path.read_bytes(), list(read(path))
    with av.open(str(path)) as source:
        starts = [packet.pos for packet in source.demux(video=0) if packet.size]
    for index in range(10, 30):
        path.write_bytes(data[: starts[index]])
        assert [frame.number for frame in read(path)] == list(range(index))
        if len(data[starts[index] : (starts[index + 1 :] or [None])[0]]) > 3 * 188:
            path.write_bytes(data[: starts[index] + 188])
            frames, error = split(read(path))
            assert (len(frames), "cut short" in error) == (index, True)
            assert np.array_equal(frames[-1].pixels, whole[index - 1].pixels)


def test_a_trailer_after_the_video_is_no_truncation(tmp_path):
    path = Path(write(tmp_path / "a.mp4", 5))
    path.write_bytes(path.read_bytes() + b"notes that a camera appends")
    assert [frame.number for frame in read(path)] == [0, 1, 2, 3, 4]


def test_damage_midway_is_reported_after_the_rest_of_the_video(tmp_path):
    path = Path(write(tmp_path / "a.mp4"))
    with av.open(str(path)) as source:
        packet = list(source.demux(video=0))[4]
    data = bytearray(path.read_bytes())
    data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(data)
    frames, error = split(read(path))
    assert "damaged" in error
    assert (number_in(frames[-1].pixels), frames[-1].time) == (29, pytest.approx(29 * 1001 / 30000))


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
