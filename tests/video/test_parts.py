"""A file in parts, on several decoders, gives exactly the frames that one decoder gives."""

from pathlib import Path

import av
import numpy as np
import pytest

from pipeline.images.pictures import DeviceImage
from pipeline.video.bitstream import Bitstream
from pipeline.video.container import Video
from pipeline.video.parts import runs
from tests.video.clips import cut, read, split, stamps, write

FRAMES = 200
X265 = "log-level=none:keyint=20:scenecut=0"
# By file name: the settings, and whether it can be cut. In an open group, frames after a keyframe refer back.
KINDS = {
    "a.mp4": ({}, True),
    "a.ts": ({}, True),
    "a.avi": ({}, True),
    "no-b-frames.mkv": ({"options": {"bf": "0"}}, True),
    "edit-list.mp4": ({"rate": 25, "times": np.arange(-5, FRAMES - 5) / 25}, True),
    "one-group.mp4": ({"options": {"g": "1000"}}, False),
    "open-groups.mp4": ({"options": {"g": "20", "x264-params": "b-adapt=0:scenecut=0:open-gop=1"}}, False),
    "hevc.mp4": ({"codec": "libx265", "options": {"x265-params": f"{X265}:open-gop=0"}}, True),
    "hevc-open-groups.mkv": ({"codec": "libx265", "options": {"x265-params": f"{X265}:open-gop=1"}}, False),
}


@pytest.fixture(scope="module", params=KINDS)
def clip(request, tmp_path_factory):
    settings, _ = KINDS[request.param]
    return write(tmp_path_factory.mktemp("parts") / request.param, FRAMES, **settings)


def planes_in(path):
    with av.open(path, options={"ignore_editlist": "1"} if "edit" in Path(path).name else {}) as video:
        return [frame.to_ndarray(format="nv12") for frame in video.decode(video=0)]


def test_each_part_decodes_on_a_decoder_that_has_seen_nothing(clip):
    planes = []
    used = set()
    with Video(clip) as video:
        name = video.stream.codec_context.name
        codec = av.CodecContext.create(name, "r")
        for run in runs(Bitstream(video), decoders=3):
            used.add(run.decoder)
            frames = [frame for packet in run.packets for frame in codec.decode(av.Packet(bytes(packet)))]
            if run.flush:
                frames += codec.decode(None)
                codec = av.CodecContext.create(name, "r")
            planes += [frame.to_ndarray(format="nv12") for frame in frames]
    _, can_be_cut = KINDS[Path(clip).name]
    assert used == ({0, 1, 2} if can_be_cut else {0})
    assert len(planes) == FRAMES
    assert np.array_equal(planes, planes_in(clip))


def test_one_decoder_is_flushed_only_at_the_end(clip):
    with Video(clip) as video:
        flushes = [run.flush for run in runs(Bitstream(video), decoders=1)]
    assert flushes.index(True) == len(flushes) - 1


@pytest.fixture(params=[1, 3])
def engines(request, monkeypatch):
    monkeypatch.setattr("pipeline.video.nvdec.engine_count", lambda _: request.param)


@pytest.mark.gpu
@pytest.mark.usefixtures("engines")
def test_nvdec_gives_the_cpus_pixels_and_times(gpu, clip):
    from pipeline.gpu.cuda import call, driver

    frames = list(read(clip, gpu=gpu))
    assert stamps(frames) == stamps(read(clip))
    with gpu.current():
        for frame, planes in zip(frames, planes_in(clip)[-len(frames) :], strict=True):
            found = np.empty_like(planes)
            call(driver.cuMemcpyDtoH, found.ctypes.data, frame.pixels.pointer, found.nbytes)
            assert np.array_equal(found, planes)


@pytest.mark.gpu
@pytest.mark.usefixtures("engines")
def test_nvdec_gives_the_cpus_times_for_files_that_are_joined_and_cut(gpu, tmp_path):
    joined = tmp_path / "joined.ts"
    joined.write_bytes(Path(write(tmp_path / "a.ts", 100)).read_bytes() * 2)
    for path in (cut(str(joined), 170), cut(write(tmp_path / "a.mkv", FRAMES), 150)):
        results = list(read(path, gpu=gpu, stride=3))
        assert stamps(results) == stamps(read(path, stride=3))
        assert all(isinstance(frame.pixels, DeviceImage) for frame in split(results)[0])


@pytest.mark.gpu
def test_the_engines_are_counted_as_nvidias_library_counts_them(gpu):
    from pipeline.video import nvdec

    nvc = nvdec.import_library()
    chroma = nvc.cudaVideoChromaFormat(1)
    capabilities = nvc.GetDecoderCaps(gpuid=0, codec=nvc.cudaVideoCodec.H264, chromaformat=chroma, bitdepth=8)
    assert nvdec.engine_count(gpu) == capabilities["num_decoder_engines"] > 0
