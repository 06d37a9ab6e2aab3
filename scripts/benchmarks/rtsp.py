"""As much of RTSP and RTP as it takes to play a camera that sends H.264 over TCP."""

import base64
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import av

TICKS_PER_SECOND = 90_000

Picture = list[bytes]  # its H.264 units, without start codes

_DESCRIPTION = b"v=0\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"
_PAYLOAD_TYPE = 96
_MAX_PAYLOAD_BYTES = 1400
_FRAGMENT = 28  # the unit type FU-A of RFC 6184


def pictures_in(path: str | Path) -> list[Picture]:
    """The pictures of a raw H.264 file."""
    with av.open(str(path)) as source:
        return [re.split(b"\0?\0\0\x01", bytes(packet))[1:] for packet in source.demux() if packet.size]


def answer(request: bytes, login: bytes | None = None, units: Sequence[bytes] = ()) -> bytes:
    """The response to a request. With a `login`, in Base64, one that lacks it is refused.

    `units` are H.264's parameter sets, for a camera that gives them in its description.
    """
    status = b"200 OK"
    headers = b"Session: 1\r\n"
    body = b""
    if login and b"Basic " + login not in request:
        status = b"401 Unauthorized"
        headers = b'WWW-Authenticate: Basic realm="camera"\r\n'
    elif request.startswith(b"DESCRIBE"):
        body = _DESCRIPTION
        if units:
            body += b"a=fmtp:96 sprop-parameter-sets=%s\r\n" % b",".join(map(base64.b64encode, units))
        headers = b"Content-Length: %d\r\n" % len(body)
    elif request.startswith(b"SETUP"):
        headers += b"Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
    (sequence,) = re.findall(rb"CSeq.*\n", request)
    return b"RTSP/1.0 %s\r\n%s%s\r\n%s" % (status, sequence, headers, body)


class Packetizer:
    """Turns the pictures of one connection into RTP packets, framed for its TCP stream."""

    def __init__(self, fps: float) -> None:
        self._ticks_per_picture = round(TICKS_PER_SECOND / fps)
        self._ticks = 0
        self._sequence = 0

    def pack(self, picture: Picture) -> bytes:
        self._ticks = (self._ticks + self._ticks_per_picture) % 2**32
        payloads = [payload for unit in picture for payload in _payloads(unit)]
        pieces = []
        for number, payload in enumerate(payloads, 1):
            self._sequence = (self._sequence + 1) % 2**16
            marker = 0x80 if number == len(payloads) else 0
            header = struct.pack(">BBHII", 0x80, marker | _PAYLOAD_TYPE, self._sequence, self._ticks, 1)
            pieces += [struct.pack(">cBH", b"$", 0, len(header) + len(payload)), header, payload]
        return b"".join(pieces)


def _payloads(unit: bytes) -> Iterator[bytes]:
    """A small unit as it is, and a large one in fragments."""
    if len(unit) <= _MAX_PAYLOAD_BYTES:
        yield unit
        return
    for start in range(1, len(unit), _MAX_PAYLOAD_BYTES):
        end = start + _MAX_PAYLOAD_BYTES
        flags = (start == 1) << 7 | (end >= len(unit)) << 6
        yield bytes([unit[0] & 0xE0 | _FRAGMENT, flags | unit[0] & 0x1F]) + unit[start:end]
