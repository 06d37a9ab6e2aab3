"""Damage that a video's packets show. NVDEC conceals errors without a word, so neither decoder is relied on for it."""

from collections import deque
from typing import Any, NamedTuple

import av

MAX_GROUP_BYTES = 64 << 20  # of the packets since a keyframe, which are kept in case they have to be checked
MAX_CHECKED_GROUPS = 20  # each costs a decoding on the CPU
LONGEST_LOSS = 60.0  # seconds; a clock that jumps further where two files are joined belongs to another recording
_FLAG_LEAD = 2  # FFmpeg may flag a packet this many before the one that follows a break
_RECENT_STEPS = 4
_ZEROS = bytes(16)
_START_CODE = b"\0\0\x01"


class _KeptPacket(NamedTuple):
    data: bytes
    is_leading: bool  # shown before its keyframe, so it may need frames of the group before


class PacketCheck:
    """Give `add` a video's packets in stored order, from a keyframe on, and then call `finish` and read `damaged`.

    Some signs are certain. Others also occur in whole files, so the frames around them are decoded on the CPU.
    """

    def __init__(self, stream: av.VideoStream, format_name: str, interval: float, is_file: bool) -> None:
        self.damaged = False
        self.possible_joins: list[int] = []  # the offsets of a transport stream's keyframes that follow no loss
        self.gaps: list[range] = []  # the spans of a transport stream's bytes across which its clock skips frames
        codec = stream.codec_context
        self._decoder_name = codec.name
        self._extradata = codec.extradata
        self._options = dict(codec.options)
        self._units = None
        if codec.codec.canonical_name in ("h264", "hevc"):
            self._units = _UnitCheck(codec.codec.canonical_name == "hevc", codec.extradata or b"")
        self._is_transport = format_name == "mpegts"
        self._is_file = is_file
        self._tick = float(stream.time_base or interval)
        self._interval = interval
        self._last_dts: int | None = None
        self._last_offset = 0
        self._steps: deque[float] = deque(maxlen=_RECENT_STEPS)  # seconds between the latest packets
        self._since_flag: int | None = None  # packets since one that FFmpeg flagged and no keyframe has explained
        self._group: list[_KeptPacket] = []
        self._group_pts: int | None = None
        self._group_bytes = 0
        self._group_is_suspect = False
        self._checked_groups = 0

    def add(self, packet: av.Packet) -> None:
        data = bytes(packet)
        if self._is_transport:
            self._follow_transport(packet)
        elif packet.is_corrupt:
            self.damaged = True
        if self._is_transport or self._units is not None:
            self._keep(packet, data)
        if self._units is not None:
            self.damaged |= self._units.is_broken(data)
            if _ZEROS in data:  # a lost disk sector or piece of a download, or only padding
                self.damaged |= self._units.has_zeroed_slice(data)
                self._group_is_suspect = True

    def finish(self) -> None:
        if self._since_flag is not None:
            self.damaged = True
        self._end_group()

    def is_partial(self, last: av.Packet) -> bool:
        """Whether a transport stream's last packet, not yet added, lacks its end. The format gives no length."""
        if not self._is_transport or self._group_bytes > MAX_GROUP_BYTES:
            return False
        decoder = self._new_decoder(strict=True)
        for kept in self._group:
            _decodes_cleanly(decoder, kept.data)
        try:
            decoder.decode(av.Packet(bytes(last)))
        except av.FFmpegError:
            return True
        return False

    def _follow_transport(self, packet: av.Packet) -> None:
        step = self._step_to(packet)
        usual_step = max([self._interval, *self._steps])
        self._steps.append(min(max(step, 0.0), 2 * usual_step))
        follows_gap = step > 1.5 * usual_step
        may_follow_loss = follows_gap and step < LONGEST_LOSS
        if self._is_file and packet.pos is not None:  # for a camera, the lists would grow without end
            if may_follow_loss:
                self.gaps.append(range(self._last_offset, packet.pos))
            elif packet.is_keyframe:
                self.possible_joins.append(packet.pos)
            self._last_offset = packet.pos

        # FFmpeg flags most jumps of the continuity counter. Between joined files, a keyframe follows without a gap.
        if self._since_flag is not None:
            self._since_flag += 1
            if may_follow_loss or (self._since_flag >= _FLAG_LEAD and not packet.is_keyframe):
                self.damaged = True
            if packet.is_keyframe:
                self._since_flag = None
        if packet.is_corrupt and self._since_flag is None:
            self._since_flag = 0

        # The counter has four bits, so losing 16 packets leaves only a gap in time, as when a camera skips a frame.
        if step > 1.5 * self._interval or packet.is_corrupt:
            self._group_is_suspect = True

    def _step_to(self, packet: av.Packet) -> float:
        previous = self._last_dts
        self._last_dts = packet.dts
        if previous is None or packet.dts is None:
            return self._interval
        return (packet.dts - previous) * self._tick

    def _keep(self, packet: av.Packet, data: bytes) -> None:
        if packet.is_keyframe:
            self._end_group()
            self._group_pts = packet.pts
        self._group_bytes += len(data)
        if self._group_bytes <= MAX_GROUP_BYTES:
            is_leading = packet.pts is not None and self._group_pts is not None and packet.pts < self._group_pts
            self._group.append(_KeptPacket(data, is_leading))

    def _end_group(self) -> None:
        # Transport streams of other codecs never go to NVDEC, so the CPU decodes all their frames anyway.
        needs_check = self._group_is_suspect and self._units is not None and not self.damaged
        if needs_check and self._checked_groups < MAX_CHECKED_GROUPS:
            self._checked_groups += 1
            # Only H.264's decoder marks the frames that it has patched, so HEVC's is told to fail.
            decoder = self._new_decoder(strict=self._decoder_name != "h264")
            packets = [kept.data for kept in self._group if not kept.is_leading]
            self.damaged = not all(_decodes_cleanly(decoder, data) for data in [*packets, None])
        self._group = []
        self._group_bytes = 0
        self._group_is_suspect = False

    def _new_decoder(self, strict: bool) -> Any:
        decoder = av.CodecContext.create(self._decoder_name, "r")
        decoder.extradata = self._extradata
        decoder.thread_count = 1  # threads may hide an error
        decoder.options = {**self._options, "err_detect": "explode" if strict else "0"}
        return decoder


def _decodes_cleanly(decoder: Any, data: bytes | None) -> bool:
    """Give the decoder a packet, or None at the end."""
    try:
        frames = decoder.decode(None if data is None else av.Packet(data))
    except av.FFmpegError:
        return False
    return not any(frame.is_corrupt for frame in frames)


class SkipCheck:
    """Notices a frame that the CPU's decoder left out without an error. `interval` is a frame's length in ticks."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._recent_pts: deque[int] = deque(maxlen=64)
        self._shown_pts: int | None = None

    def note_packet(self, packet: av.Packet) -> None:
        if packet.pts is not None:
            self._recent_pts.append(packet.pts)

    def follows_skipped_frame(self, frame: av.VideoFrame, pts: int | None) -> bool:
        """Whether a packet lies in a gap between this frame and the one before. Interlaced frames may have two."""
        previous = self._shown_pts
        self._shown_pts = pts
        if previous is None or pts is None or frame.interlaced_frame:
            return False
        if pts - previous <= 1.5 * self._interval:
            return False
        return any(previous < stored < pts for stored in self._recent_pts)


class _UnitCheck:
    """Checks the NAL units that make up a packet of H.264 or HEVC."""

    def __init__(self, is_hevc: bool, extradata: bytes) -> None:
        self._is_hevc = is_hevc
        # MP4 and its kin put a length before each unit, and give its width here. Other formats put a start code.
        self._length_bytes = 0
        width_offset = 21 if is_hevc else 4
        if len(extradata) > width_offset and extradata[0] == 1:
            self._length_bytes = (extradata[width_offset] & 3) + 1

    def is_broken(self, data: bytes) -> bool:
        """Whether a packet cannot be split into units. Some cameras put start codes into an MP4."""
        if data.startswith(b"\0" + _START_CODE):
            return False
        if self._length_bytes:
            return self._split_by_lengths(data) is None
        return _START_CODE not in data

    def has_zeroed_slice(self, data: bytes) -> bool:
        """Whether a slice holds a run of zeros, which an encoder would have escaped. Zeros may pad its end."""
        units = self._split_by_lengths(data) or data.split(_START_CODE)
        return any(self._is_slice(unit) and _ZEROS in unit.rstrip(b"\0") for unit in units)

    def _split_by_lengths(self, data: bytes) -> list[bytes] | None:
        if not self._length_bytes or data.startswith(_ZEROS):
            return None
        units = []
        offset = 0
        while offset + self._length_bytes < len(data):
            start = offset + self._length_bytes
            offset = start + int.from_bytes(data[offset:start], "big")
            if offset > len(data):
                return None
            units.append(data[start:offset])
        return units

    def _is_slice(self, unit: bytes) -> bool:
        if not unit:
            return False
        return (unit[0] >> 1) < 32 if self._is_hevc else (unit[0] & 0x1F) <= 5
