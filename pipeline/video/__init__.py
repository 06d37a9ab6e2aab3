"""Video files, network streams and webcams. This module stays light: it is asked about every image path."""

import re

SUFFIXES = (
    *(".3g2", ".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"),
    *(".mxf", ".ogv", ".ts", ".webm", ".wmv", ".264", ".265", ".h264", ".h265", ".hevc"),
)
SCHEMES = ("rtsp://", "rtsps://", "rtmp://", "rtmps://", "srt://", "tcp://", "udp://", "http://", "https://")
# Parameters that tell one camera of a recorder from the next.
_PLAIN = re.compile(r"(?i)(action|cam(era)?|ch(annel|n)?|codec|fps|profile|resolution|src|stream|subtype)=[\w.-]*")


def is_webcam(source: str) -> bool:
    """Whether this is /dev/videoN, or N alone."""
    return source.removeprefix("/dev/video").isdecimal()


def is_live(source: str) -> bool:
    """Whether this is a webcam or a stream: it sets its own pace, and cannot be read twice."""
    return source[:8].lower().startswith(SCHEMES) or is_webcam(source)


def is_video(source: str) -> bool:
    """Whether this names a video file, a stream or a webcam. Only the name is looked at."""
    return source[-5:].lower().endswith(SUFFIXES) or is_live(source)


def public_name(source: str) -> str:
    """A source without what may be secret in a URL: the user, the password and all but a few plain parameters."""
    if not source[:8].lower().startswith(SCHEMES):
        return source
    scheme, rest = source.split("://", 1)
    # People paste passwords unescaped, so one may hold any of "@/?#". An "@" after "?name=" is the query's.
    rest = re.sub(r"^(?:(?!/[^@]*\?\w+=).)*@", "", rest)
    path, mark, query = rest.partition("?")
    path = re.sub(r"(?i)(user(?:name)?|pass(?:word|wd)?|pwd|token|key)=[^&/]*", r"\1=***", path)
    query = "&".join(
        word if _PLAIN.fullmatch(word) else re.sub(r"(=|^(?!.*=)).*", r"\1***", word, count=1)
        for word in query.split("&")
        if word
    )
    return f"{scheme}://{path}{mark}{query}"
