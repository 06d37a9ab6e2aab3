"""What is handed to NVDEC. It is made with PyAV alone, so a decoder on the CPU can stand at the receiving end."""

import ctypes

import av
import pytest

from pipeline.video.bitstream import Bitstream, UnsupportedError
from pipeline.video.container import Video
from tests.video.clips import number_in, resized, write


@pytest.mark.parametrize(
    ("name", "encoder", "decoder", "nvidia_name"),
    [
        ("a.mp4", "libx264", "h264", "H264"),
        ("a.ts", "libx264", "h264", "H264"),
        ("a.mkv", "libx265", "hevc", "HEVC"),
        ("a.webm", "libvpx-vp9", "vp9", "VP9"),
    ],
)
def test_the_bytes_at_the_packets_addresses_decode_without_their_container(
    tmp_path, name, encoder, decoder, nvidia_name
):
    codec = av.CodecContext.create(decoder, "r")
    frames = []
    with Video(write(tmp_path / name, codec=encoder)) as video:
        bitstream = Bitstream(video)
        for packet in bitstream:
            frames += codec.decode(av.Packet(ctypes.string_at(packet.buffer_ptr, packet.size)))
        frames += codec.decode(None)
        assert video.fault is None
    assert bitstream.codec == nvidia_name
    shown = [number_in(frame.to_ndarray(format="bgr24")) for frame in [bitstream.first_frame, *frames]]
    assert shown == [0, *range(30)]
    assert bytes(bitstream.first_frame.planes[0])[:320] == bytes(frames[0].planes[0])[:320]


@pytest.mark.parametrize(
    ("settings", "cause"), [({"codec": "mpeg4"}, "the codec is mpeg4"), ({"pixels": "yuv444p"}, "format is yuv444p")]
)
def test_what_nvdec_cannot_take_is_known_from_the_start(tmp_path, settings, cause):
    with Video(write(tmp_path / "a.mp4", 3, **settings)) as video, pytest.raises(UnsupportedError, match=cause):
        Bitstream(video)


def test_no_packet_of_another_size_is_handed_over(tmp_path):
    handed_over = []
    with Video(resized(tmp_path)) as video, pytest.raises(UnsupportedError, match="changes midway"):
        for packet in Bitstream(video):
            handed_over.append(packet)
    assert len(handed_over) == 12
