"""Opening a source with FFmpeg: a file never leads elsewhere, nothing waits for ever, and no error quotes a URL."""

import ssl
import stat
import warnings
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from pipeline.errors import ImageError
from pipeline.video.urls import is_live, is_webcam

# Seconds, for streams and webcams.
OPEN_TIMEOUT = 10.0
READ_TIMEOUT = 5.0
PLAYLIST_READ_TIMEOUT = 30.0  # nothing arrives between two segments, which last up to 10 s

PLAYLIST_FORMATS = ("hls", "dash")

# FFmpeg goes by content, not by suffix. None of these formats can name another file or an address.
_FILE_FORMATS = (
    *("mov", "matroska", "avi", "mpegts", "mpeg", "flv", "asf", "mxf", "ogg", "ivf", "dhav", "dv", "gif"),
    *("mpegvideo", "h264", "hevc", "m4v", "mjpeg", "mpjpeg", "jpeg_pipe", "yuv4mpegpipe"),
)
_NETWORK_PROTOCOLS = "tcp,udp,tls,rtp,srtp,http,https,httpproxy,crypto,rtmp,rtmps,srt"
_PYAV_VERSION = int(av.__version__.split(".")[0])
# An older PyAV's time-out takes the GIL at every read of a socket: some 80 times for a 1080p frame over RTSP.
_HAS_COSTLY_TIMEOUT = _PYAV_VERSION < 19
# Before version 19, which has no such argument, PyAV refuses a video whose title or other tag is not UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if _PYAV_VERSION < 19 else {}

# Every stream gets the options of all protocols, since a redirect or a playlist may lead to any of them.
warnings.filterwarnings("ignore", "The demuxer did not use", module=__name__)


def open_container(source: str, among_many: bool = False) -> InputContainer:
    """Open a file, a stream or a webcam, or raise ImageError. `among_many` is for one of many cameras."""
    try:
        if is_webcam(source):
            return _open_webcam(source)
        if is_live(source):
            return _open_stream(source, among_many)
        return _open_file(source)
    except (av.FFmpegError, OSError, ValueError) as error:
        if is_live(source) or isinstance(error, OSError):
            message = f"cannot open the video: {describe(error)}"
        else:
            message = "not a video, or one whose index is missing, as after an interrupted recording"
    raise ImageError(message)  # outside the handler, so that FFmpeg's error is not kept as its context


def describe(error: Exception) -> str:
    """The cause of an error. Its own text would quote the URL, password included."""
    if isinstance(error, av.error.ExitError):
        return "no answer in time"
    if isinstance(error, av.error.ProtocolNotFoundError):
        return "this PyAV lacks the protocol. Use another, or build PyAV on an FFmpeg that has it"
    return getattr(error, "strerror", None) or type(error).__name__


def video_stream(container: InputContainer) -> av.VideoStream | None:
    """The stream that a player would show. The cover of a song is none."""
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.disposition & av.stream.Disposition.attached_pic:
        return None
    return stream


def lacks_video(path: str) -> bool:
    """Whether a file opens and has no video. One that does not open may be a broken video, which has to be reported."""
    try:
        with open_container(path) as container:
            return video_stream(container) is None
    except ImageError:
        return False


def _open_webcam(source: str) -> InputContainer:
    device = "/dev/video" + source.removeprefix("/dev/video")
    return av.open(device, format="v4l2", timeout=(OPEN_TIMEOUT, READ_TIMEOUT))


def _open_stream(url: str, among_many: bool) -> InputContainer:
    if among_many and _HAS_COSTLY_TIMEOUT and url.lower().startswith("rtsp"):
        # FFmpeg's own time-out is less strict: it also counts a camera's reports as signs of life.
        return _connect(url, None, timeout=str(round(READ_TIMEOUT * 1e6)))
    container = _connect(url, READ_TIMEOUT)
    if container.format.name not in PLAYLIST_FORMATS:
        return container
    container.close()  # an open container's time-out cannot be changed
    return _connect(url, PLAYLIST_READ_TIMEOUT)


def _connect(url: str, read_timeout: float | None, **more_options: str) -> InputContainer:
    """Without a `read_timeout`, PyAV does not time the opening either."""
    timeout = None if read_timeout is None else (OPEN_TIMEOUT, read_timeout)
    options = {
        "protocol_whitelist": _NETWORK_PROTOCOLS,
        "rtsp_flags": "prefer_tcp",  # UDP loses packets, and so smears frames
        "analyzeduration": "1000000",
        "live_start_index": "-1",  # a live playlist's newest segment; after an outage, older ones would come twice
        "tls_verify": "1",
        **more_options,
    }
    authorities = ssl.get_default_verify_paths().cafile
    if authorities:  # PyAV's wheel looks where its build machine has them
        options["ca_file"] = authorities
    scheme, rest = url.split("://", 1)
    address = f"{scheme.lower()}://{rest}"
    return av.open(address, container_options=options, timeout=timeout, **_ANY_TAGS)


def _open_file(path: str) -> InputContainer:
    if not stat.S_ISREG(Path(path).stat().st_mode):  # FFmpeg would wait for ever on a pipe
        raise ImageError("not a regular file, but a pipe, a device or a folder. Save the video as a file")
    options = {"protocol_whitelist": "file", "format_whitelist": ",".join(_FILE_FORMATS)}
    container = av.open(f"file:{path}", container_options=options, **_ANY_TAGS)
    if container.format.name != "mpjpeg":
        return container
    # A camera's multipart answer, saved. Its own demuxer fails at a closing boundary; this one skips them all.
    container.close()
    return av.open(f"file:{path}", format="mjpeg", container_options=options)
