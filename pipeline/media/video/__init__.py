"""Video files, network streams and webcams. This module stays light: it is asked about every image path."""

SUFFIXES = (
    *(".3g2", ".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"),
    *(".mxf", ".ogv", ".ts", ".webm", ".wmv", ".264", ".265", ".h264", ".h265", ".hevc"),
)
SCHEMES = ("rtsp://", "rtsps://", "rtmp://", "rtmps://", "srt://", "tcp://", "udp://", "http://", "https://")


def is_webcam(source: str) -> bool:
    """Whether this is /dev/videoN, or N alone."""
    return source.removeprefix("/dev/video").isdecimal()


def is_live(source: str) -> bool:
    """Whether this is a webcam or a stream: it sets its own pace, and cannot be read twice."""
    return source[:8].lower().startswith(SCHEMES) or is_webcam(source)


def is_video(source: str) -> bool:
    """Whether this names a video file, a stream or a webcam. Only the name is looked at."""
    return source[-5:].lower().endswith(SUFFIXES) or is_live(source)
