"""Videos that are cut short or damaged are reported, by both decoders, and whole ones are not."""

from pathlib import Path

import av
import numpy as np
import pytest

from pipeline.video import transport
from pipeline.video.container import Video
from tests.video.clips import cut, number_in, numbered, read, split, write

FRAMES = 36
PLACES = 20


def small_clip(path, codec="libx264", **settings):
    images = [numbered(index, 192, 160) for index in range(FRAMES)]
    return Path(write(path, images, codec=codec, **{"options": {"g": "12"}, **settings}))


def packet_offsets(path):
    with av.open(str(path)) as source:
        return [packet.pos for packet in source.demux(video=0) if packet.size]


def fault_without_decoding(path):
    """What the packets alone show, which is all that is known on NVDEC."""
    with Video(str(path)) as video:
        list(video.packets())
        return video.fault


def assert_reported(path, data, gpu, place):
    path.write_bytes(data)
    assert split(read(path, gpu=gpu))[1], place
    assert fault_without_decoding(path), place


def video_packets(data):
    """The offsets of a transport stream's packets of video, as FFmpeg writes it."""
    return [at for at in range(0, len(data), 188) if int.from_bytes(data[at + 1 : at + 3], "big") & 0x1FFF == 0x100]


def with_error_flag(data, at):
    return data[: at + 1] + bytes([data[at + 1] | 0x80]) + data[at + 2 :]


TRANSPORT_DAMAGE = {
    "a lost packet": lambda data, at: data[:at] + data[at + 188 :],
    "a lost datagram": lambda data, at: data[:at] + data[at + 7 * 188 :],
    "lost bytes": lambda data, at: data[: at + 50] + data[at + 550 :],
    "zeros": lambda data, at: data[: at + 50] + bytes(512) + data[at + 562 :],
    "noise": lambda data, at: data[: at + 50] + np.random.default_rng(at).bytes(512) + data[at + 562 :],
    "an error flag": with_error_flag,
}


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("damage", TRANSPORT_DAMAGE)
def test_damage_anywhere_in_a_transport_stream_is_reported(tmp_path, decoder_gpu, monkeypatch, codec, damage):
    monkeypatch.setattr(transport, "_PACKETS_PER_READ", 13)
    path = small_clip(tmp_path / "a.ts", codec)
    data = path.read_bytes()
    assert split(read(path, gpu=decoder_gpu))[1] is None
    offsets = video_packets(data)[1:-8]
    for index in np.linspace(0, len(offsets) - 1, 6 if decoder_gpu else PLACES).astype(int):
        assert_reported(path, TRANSPORT_DAMAGE[damage](data, offsets[index]), decoder_gpu, offsets[index])


@pytest.mark.parametrize("count", [1, 12])
def test_whole_frames_lost_from_a_transport_stream_are_reported(tmp_path, decoder_gpu, count):
    path = small_clip(tmp_path / "a.ts")
    data = path.read_bytes()
    starts = packet_offsets(path)
    for index in range(1, FRAMES - count, 3 if decoder_gpu else 1):
        assert_reported(path, data[: starts[index]] + data[starts[index + count] :], decoder_gpu, index)


def test_a_loss_that_the_videos_counter_misses_is_reported(tmp_path, decoder_gpu):
    path = small_clip(tmp_path / "a.ts")
    data = path.read_bytes()
    offsets = video_packets(data)
    for index in range(1, len(offsets) - 64, 9):
        assert_reported(path, data[: offsets[index]] + data[offsets[index + 48] :], decoder_gpu, index)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mp4", "libx265"), ("a.mkv", "libx264"), ("a.avi", "libx264"), ("a.flv", "libx264")],
)
def test_a_zeroed_sector_anywhere_in_other_containers_is_reported(tmp_path, decoder_gpu, name, codec):
    path = small_clip(tmp_path / name, codec)
    data = path.read_bytes()
    starts = packet_offsets(path)
    for at in np.linspace(starts[1], starts[-1] - 512, 6 if decoder_gpu else PLACES).astype(int):
        assert_reported(path, data[:at] + bytes(512) + data[at + 512 :], decoder_gpu, at)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.ts", {}),
        ("a.ts", {"codec": "libx265"}),
        ("a.ts", {"options": {"g": "12", "x264-params": "open-gop=1:b-adapt=0:bframes=3:keyint=10"}}),
        ("a.ts", {"options": {"b": "2M", "maxrate": "2M", "bufsize": "1M", "x264-params": "nal-hrd=cbr"}}),
        ("a.ts", {"container": {"muxrate": "2000000"}}),
        ("a.ts", {"codec": "mpeg4", "options": {"bf": "2"}}),
        ("a.m2ts", {}),
        ("a.mkv", {}),
        ("a.mkv", {"container": {"live": "1"}}),
        ("a.flv", {}),
        ("a.avi", {}),
        ("a.mp4", {"codec": "libx265"}),
    ],
)
def test_a_camera_that_skips_frames_is_no_damage(tmp_path, decoder_gpu, name, settings):
    times = np.delete(np.arange(FRAMES + 6), [7, 18, 19, 20, 28, 35]) / 25
    path = small_clip(tmp_path / name, rate=25, times=times, **settings)
    frames, error = split(read(path, gpu=decoder_gpu))
    assert (len(frames), error) == (FRAMES, None)


@pytest.mark.parametrize("second_start", [0, FRAMES / 25, 7200])
def test_joined_transport_streams_are_no_damage(tmp_path, decoder_gpu, second_start):
    times = np.arange(FRAMES) / 25
    parts = [
        small_clip(tmp_path / "a.ts", rate=25, times=1 + start + times).read_bytes() for start in (0, second_start)
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    frames, error = split(read(tmp_path / "a.ts", gpu=decoder_gpu))
    assert (len(frames), error) == (2 * FRAMES, None)


def test_a_capture_that_begins_anywhere_is_no_damage(tmp_path):
    path = small_clip(tmp_path / "a.ts")
    path.write_bytes(path.read_bytes()[packet_offsets(path)[5] + 77 :])
    frames, error = split(read(path))
    assert ([number_in(frame.pixels) for frame in frames], error) == (list(range(12, FRAMES)), None)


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
