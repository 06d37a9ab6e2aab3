from pathlib import Path

import av
import numpy as np
import pytest

from pipeline.outputs.drawing.video import VideoDrawer
from pipeline.results import Detections, Failure
from tests.video.clips import NTSC, awkward, cut, number_in, numbered, read, resized, write

NOTHING = (np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32))


def fill(drawer, source, stride=1, found=NOTHING):
    for frame in read(source, stride=stride, keep_frames=True):
        if not isinstance(frame, Failure):
            height, width = frame.image.shape[:2]
            where = {"frame": frame.number, "time": frame.time, "image": frame.image}
            drawer.add(Detections(*found, ("thing",), width, height, frame.source, **where))
    return drawer


def draw(source, target, stride=1, found=NOTHING):
    """The written video's stream facts, frame times and pictures, as FFmpeg reads them."""
    fill(VideoDrawer(target, stride), source, stride, found).close()
    with av.open(str(target)) as video:
        stream = video.streams.video[0]
        frames = list(video.decode(stream))
        facts = {
            "seconds": float(stream.duration * stream.time_base),
            "rate": stream.average_rate,
            "format": (stream.codec_context.name, stream.pix_fmt, frames[0].colorspace, frames[0].color_range),
            "rotation": frames[0].rotation,
        }
        return facts, [frame.time for frame in frames], [frame.to_ndarray(format="bgr24") for frame in frames]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return awkward(tmp_path_factory.mktemp("clips"))


def test_29_97_frames_a_second_stay_exact(clips, tmp_path):
    facts, _, _ = draw(clips["a.mp4"][0], tmp_path / "out.mp4")
    assert facts == {"seconds": 1.001, "rate": NTSC, "format": ("h264", "yuv420p", 1, 1), "rotation": 0}


@pytest.mark.parametrize("stride", [1, 7, 100])
@pytest.mark.parametrize(
    ("name", "seconds"),
    [("a.mp4", 1.001), ("a.mkv", 1.001), ("a.avi", 1.001), ("edit list", 1), ("joined", 2.002), ("late start", None)],
)
def test_times_and_length_are_kept(clips, tmp_path, name, seconds, stride):
    source, numbers, times = clips[name]
    facts, shown_at, pictures = draw(source, tmp_path / "out.mp4", stride)
    assert [number_in(picture) for picture in pictures] == list(numbers)[::stride]
    assert shown_at == pytest.approx(times[::stride], abs=1e-3)
    assert facts["seconds"] == pytest.approx(seconds or times[-1] + 1 / NTSC, abs=2e-3)


def test_a_phone_video_is_written_upright_in_its_colours(tmp_path):
    image = np.full((64, 96, 3), (40, 220, 40), np.uint8)
    image[:, 48:] = (40, 40, 220)
    facts, _, (picture,) = draw(write(tmp_path / "a.mp4", [image], turn=(-90, False)), tmp_path / "out.mp4")
    assert (facts["rotation"], picture.shape) == (0, (96, 64, 3))
    assert abs(picture[24::48, 32].astype(int) - [(40, 220, 40), (40, 40, 220)]).max() <= 6


def test_boxes_are_drawn(tmp_path):
    source = write(tmp_path / "a.mp4", [np.zeros((240, 320, 3), np.uint8)])
    box = (np.float32([[100, 100, 200, 200]]), np.float32([0.9]), np.int32([0]))
    _, _, (picture,) = draw(source, tmp_path / "out.mp4", found=box)
    assert picture[197:203, 150].max() > 80 > picture[220:].max()


def test_odd_and_changing_sizes(tmp_path):
    odd = write(tmp_path / "odd.mp4", [numbered(5, 161, 121)], pixels="yuv444p")
    assert [(p.shape, number_in(p)) for p in draw(odd, tmp_path / "out.mp4")[2]] == [((122, 162, 3), 5)]
    assert [p.shape for p in draw(resized(tmp_path), tmp_path / "out.mp4")[2]] == [(240, 320, 3)] * 24


def test_a_truncated_video_is_as_long_as_its_good_frames(tmp_path):
    facts, times, _ = draw(cut(write(tmp_path / "a.mkv", rate=25)), tmp_path / "out.mp4")
    assert facts["seconds"] == pytest.approx(len(times) / 25)


def test_the_file_appears_whole_or_not_at_all(clips, tmp_path):
    target = tmp_path / "out.mp4"
    target.write_bytes(b"earlier")
    drawer = fill(VideoDrawer(target), clips["joined"][0])
    assert target.read_bytes() == b"earlier"
    drawer.discard()
    VideoDrawer(Path(tmp_path, "no frames.mp4")).close()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]
