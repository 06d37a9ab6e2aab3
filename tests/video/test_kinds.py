"""Which files are video, and that each kind gives all its frames."""

import io
import os
import shutil
import sys
import zipfile
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from pipeline import sources
from pipeline.errors import PipelineError
from pipeline.video import is_live, is_video, kinds, needs_pyav
from tests.support import data
from tests.video.clips import animation, number_in, numbered, read, split, write

FORMATS = {
    "mp4": {},
    "mov": {},
    "matroska": {},
    "avi": {},
    "mpegts": {},
    "flv": {},
    "h264": {},
    "hevc": {"codec": "libx265"},
    "asf": {"codec": "wmv2"},
    "vob": {"codec": "mpeg2video"},
    "mpeg2video": {"codec": "mpeg2video"},
    "mjpeg": {"codec": "mjpeg", "pixels": "yuvj420p", "tagged": False},
    "dv": {"codec": "dvvideo"},
    "yuv4mpegpipe": {"codec": "rawvideo"},
}


def jpeg(index=0):
    buffer = io.BytesIO()
    Image.fromarray(numbered(index)).save(buffer, "JPEG")
    return buffer.getvalue()


def write_sound(path, muxer):
    with av.open(str(path), "w", muxer) as output:
        stream = output.add_stream("flac" if muxer == "ogg" else "aac", 44100, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 44100), np.int16), format="s16", layout="mono")
        frame.sample_rate = 44100
        frame.pts = 0
        output.mux([*stream.encode(frame), *stream.encode()])


@pytest.mark.parametrize(
    ("source", "video", "live"),
    [
        ("a/clip.MP4", True, False),
        ("clip.h264", True, False),
        ("clip.mjpeg", True, False),
        ("0", True, True),
        ("/dev/video12", True, True),
        ("RTSP://camera/1", True, True),
        ("0.jpg", False, False),
        ("clip.mp4/1.JPEG", False, False),
        ("labels/1.txt", False, False),
    ],
)
def test_usual_names_are_told_apart_without_a_system_call(source, video, live, monkeypatch):
    monkeypatch.setattr(kinds, "os", None)
    assert (is_video(source), is_live(source)) == (video, live)


@pytest.mark.parametrize("muxer", FORMATS)
def test_a_video_without_a_suffix_gives_every_frame(tmp_path, muxer):
    images = [numbered(index, 720, 576) for index in range(5)]
    path = write(tmp_path / "recording", images, rate=25, muxer=muxer, **FORMATS[muxer])
    assert is_video(path)
    frames, error = split(read(path))
    assert error is None
    assert [number_in(frame.pixels) for frame in frames] == [0, 1, 2, 3, 4]
    assert [frame.time for frame in frames] == pytest.approx([0, 0.04, 0.08, 0.12, 0.16])


def test_a_tag_that_is_not_utf_8_does_not_matter(tmp_path):
    path = Path(write(tmp_path / "clip.avi", 5))
    content = path.read_bytes()
    assert b"Lavf" in content  # the name of the program that wrote it
    path.write_bytes(content.replace(b"Lavf", "Café".encode("cp1252")))
    frames, error = split(read(path))
    assert (len(frames), error) == (5, None)


@pytest.mark.parametrize(("name", "count"), [("cam.dav", 50), ("cam.mjpeg", 5)])
def test_recordings_of_cameras(tmp_path, name, count):
    for path in (str(data("cases", name)), str(shutil.copy(data("cases", name), tmp_path / "export.bin"))):
        assert is_video(path)
        assert [frame.number for frame in read(path)] == list(range(count))


@pytest.mark.parametrize("count", [1, 2, 30])
@pytest.mark.parametrize("separator", [b"", b"\r\n--frame\r\nContent-Type: image/jpeg\r\n\r\n"])
def test_motion_jpeg_as_cameras_send_it(tmp_path, count, separator):
    path = tmp_path / "cam.mjpg"
    path.write_bytes(b"".join(separator + jpeg(index) for index in range(count)).lstrip() + b"\r\n--frame--\r\n")
    assert [number_in(frame.pixels) for frame in read(path)] == list(range(count))


def test_motion_jpeg_that_is_cut_short(tmp_path):
    path = tmp_path / "cam.mjpeg"
    path.write_bytes(jpeg(0) + jpeg(1) + jpeg(2)[:-2000])
    frames, error = split(read(path))
    assert len(frames) == 2
    assert "cut short" in error


def test_a_folder_search_takes_only_video_for_video(tmp_path):
    videos = [write(tmp_path / name, 2, muxer="mp4") for name in ("clip", "clip.bak")]
    (tmp_path / "photo").write_bytes(jpeg())
    image = Image.fromarray(numbered(0))
    image.save(tmp_path / "stereo", "MPO", save_all=True, append_images=[image])
    image.save(tmp_path / "still", "AVIF")
    image.save(tmp_path / "still.gif")
    for muxer in ("mp4", "matroska", "ogg", "mpegts"):
        write_sound(tmp_path / f"song-{muxer}", muxer)
    with zipfile.ZipFile(tmp_path / "clips.zip", "w") as archive:
        archive.write(videos[0])
    (tmp_path / "labels").write_text("0 0.5 0.5 0.1 0.1\n" * 99)
    (tmp_path / "list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nclip\n#EXT-X-ENDLIST\n")
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")
    assert sorted(filter(is_video, map(str, tmp_path.iterdir()))) == videos
    assert list(filter(is_video, sources.find([tmp_path]).inputs)) == videos
    assert not any(map(is_video, ["", "a\0b", str(tmp_path), str(tmp_path / "missing")]))


def test_a_file_is_looked_into_once_until_it_changes(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(kinds, "open", lambda *words: opened.append(words) or open(*words), raising=False)  # noqa: PTH123, SIM115
    path = write(tmp_path / "download", 2, muxer="mp4")
    assert [is_video(path) for _ in range(3)] == [True] * 3
    assert len(opened) == 1
    Path(path).write_bytes(jpeg())
    assert not is_video(path)


def test_a_pipe_named_like_a_video_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    failure, frame = read(tmp_path / "pipe.mp4", write(tmp_path / "a.mp4", 1))
    assert "not a regular file" in failure.error
    assert frame.number == 0


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png", "a.avif", "a.tif"])
def test_animations_and_pages_give_every_frame_without_pyav(tmp_path, name, monkeypatch):
    path = animation(tmp_path / name, 5)
    monkeypatch.setitem(sys.modules, "av", None)
    assert (is_video(path), needs_pyav(path)) == (True, False)
    step = 1 if name == "a.tif" else 0.04
    found = [(frame.number, frame.time, number_in(frame.image)) for frame in read(path, stride=2, keep_frames=True)]
    assert found == [(index, pytest.approx(index * step), index) for index in (0, 2, 4)]
    with pytest.raises(PipelineError, match="pip install"):
        list(read("a.mp4"))


def test_animations_and_videos_keep_their_order(tmp_path):
    gif = animation(tmp_path / "a.gif", 2)
    video = write(tmp_path / "a.mp4", 3)
    assert [frame.source for frame in read(gif, video, gif)] == [gif] * 2 + [video] * 3 + [gif] * 2
