"""Streams and webcams: how they are written, and what they are called in records, messages and file names."""

import functools
import hmac
import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from pipeline.files import cache_dir

SCHEMES = ("rtsp://", "rtsps://", "rtmp://", "rtmps://", "srt://", "tcp://", "udp://", "http://", "https://")
HIDDEN = "***"
TAG_DIGITS = 12
KEY_BYTES = 32

# `pathlib` takes one slash from a URL. That form counts only with a stream's scheme, so that "C:/" stays a path.
_ONE_SLASH = "|".join(scheme.removesuffix("/") for scheme in SCHEMES)
_SCHEME = re.compile(rf"(?<![a-z])([a-z][a-z0-9+.-]*://|{_ONE_SLASH})", re.I)
# "user:password@" after a scheme whose "://" is mistyped, or after none. A glob is none.
_ANY_STREAM = "|".join(scheme.removesuffix("://") for scheme in SCHEMES)
_STRAY_LOGIN = re.compile(rf"(({_ANY_STREAM})[:;/\\]+)?[^:/\\]+:[^/\\]+@(?=[^*]+\Z)", re.I)
_PARTS = re.compile(r"(?P<host>[^/?#]*)(?P<path>[^?#]*)(?P<query>\?[^#]*)?(?P<fragment>#.*)?", re.DOTALL)
_HOST = re.compile(r"(?P<name>\[[^\]@/]+\]|[\w.%-]*)(?P<port>:\d{1,5})?(?=[/?#]|\Z)")
_MACHINE_ADDRESS = re.compile(r"\d+(\.\d+){3}|\[.*\]|localhost")
# The places after a host where an "@" is usual: in a parameter's value, and in a file's name.
_PLAIN_AT_SIGN = re.compile(r"[^@]*[?;][\w.-]+=.*|/[^@?]*@[^/?]*\.(ts|mp4|m3u8|mkv|mov|webm|avi|flv)([?;#].*)?", re.I)

# Parameters that tell one camera of a recorder from the next.
_CAMERA_PARAMETER = re.compile(
    r"(action|cam(era)?|ch(annel|n)?|codec|fps|profile|resolution|src|stream|subtype)=[\w.-]*", re.I
)
_NAMED_PARAMETER = re.compile(r"([A-Za-z_][\w.-]{0,31})=[^=].*", re.DOTALL)
_PASSWORD_IN_PATH = re.compile(r"(pass(?:word|wd)?|pwd|token|key)=[^&]+", re.I)  # its value may hold a "/"
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
_LONG_RUN = re.compile(r"[A-Za-z0-9]{16,}")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")

_first_logins: dict[str, str] = {}  # an address -> the tag of the first URL with which this process asked for it


def is_webcam(source: str) -> bool:
    """Whether this is /dev/videoN, or N alone."""
    return source.removeprefix("/dev/video").isdecimal()


def is_live(source: str) -> bool:
    """Whether this is a webcam or a stream: it sets its own pace, and cannot be read twice."""
    return source[:8].lower().startswith(SCHEMES) or is_webcam(source)


def holds_url(source: str) -> bool:
    """Whether this is a URL, also a misspelt one: after other words, or without a proper "://". A file is none."""
    if ":" not in source:
        return False
    return bool(_SCHEME.search(source) or _STRAY_LOGIN.match(source)) and not os.path.lexists(source)


def public_name(source: str) -> str:
    """A source without what may be secret in a URL. A path is returned as it is.

    The user and password are left out. Parameters, a stream key and what looks like a token become "***", and the name
    then ends in "#" and a tag, so that different URLs never share a name. A login does not rename a camera: it adds a
    tag only if this process has met the same address with another login.
    """
    if ":" not in source:
        return source
    found = _SCHEME.search(source)
    if found is None:
        stray = _STRAY_LOGIN.match(source)
        if stray is None or os.path.lexists(source):
            return source
        return f"{HIDDEN}@{_hide_secrets(SCHEMES[0], source[stray.end() :])}"
    if found.start() or not found[0].endswith("//"):
        if os.path.lexists(source):
            return source
        mended = found[0].rstrip("/") + "//"
        return source[: found.end()] + public_name(mended + source[found.end() :]).removeprefix(mended)
    scheme = found[0]
    rest = source[found.end() :]
    login, address = _split_login(rest)
    shown = _hide_secrets(scheme, address)
    if re.search(r"[/?#]", login):  # then what follows it may not be the host
        shown = f"{HIDDEN}@{shown}"

    name = scheme + shown
    if shown != address:
        name += "#" + _tag(scheme + address)
    if login and _first_logins.setdefault(name, _tag(source)) != _tag(source):
        return f"{scheme}{shown}#{_tag(source)}"
    return name


def _split_login(rest: str) -> tuple[str, str]:
    """Split "user:password@host/path" after its "@". People paste passwords unescaped, so one may hold "@/?#"."""
    start = 0
    while "@" in rest[start:] and not _starts_with_host(rest[start:], after_login=start > 0):
        start = rest.index("@", start) + 1
    return rest[:start], rest[start:]


def _starts_with_host(text: str, after_login: bool) -> bool:
    """Whether text that holds an "@" starts with the host, and not with a user or the rest of a password."""
    host = _HOST.match(text)
    if host is None:
        return False
    if _MACHINE_ADDRESS.fullmatch(host["name"]) or _PLAIN_AT_SIGN.fullmatch(text, host.end()):
        return True
    # "admin:123/456@camera" starts like a host with a port.
    return not after_login and (host["port"] is None or "." in host["name"])


def _hide_secrets(scheme: str, address: str) -> str:
    parts = _PARTS.fullmatch(address)
    assert parts is not None  # every group may be empty
    host, path, query, fragment = parts.groups("")
    if not _HOST.match(host):  # a login without its "@", or options after a space
        host = HIDDEN
    if scheme.lower().startswith("rtmp"):
        return host + _hide_stream_key(path + query + fragment)
    if is_live(scheme):  # the path of an object store names files, and holds no secret
        path = _PASSWORD_IN_PATH.sub(rf"\1={HIDDEN}", path)
        path = re.sub(r"(?<=;)[^/;&]+|(?<=[/&])[^/;&]*=[^/;&]*", _hide_parameter, path)
        path = re.sub(r"[^/;&]+", _hide_token, path)
    return host + path + re.sub(r"[^?&]+", _hide_parameter, query)


def _hide_stream_key(path: str) -> str:
    """An RTMP path is /application/key, and whoever knows the key can publish."""
    if path in ("", "/"):
        return path
    application = re.match(r"/[\w-]+/", path)
    if application is None or _looks_random(application[0]):
        return f"/{HIDDEN}"
    return application[0] + HIDDEN


def _hide_parameter(parameter: re.Match[str]) -> str:
    text = parameter[0]
    if _CAMERA_PARAMETER.fullmatch(text) and not _looks_random(text):
        return text
    named = _NAMED_PARAMETER.fullmatch(text)
    if named is None or _looks_random(named[1]):
        return HIDDEN
    return f"{named[1]}={HIDDEN}"


def _hide_token(segment: re.Match[str]) -> str:
    return HIDDEN if _looks_random(segment[0]) else segment[0]


def _looks_random(text: str) -> bool:
    """Whether text holds a UUID, or a long run that changes between digits and cases more often than names do."""
    return bool(_UUID.search(text)) or any(len(_WORD.findall(run)) >= 5 for run in _LONG_RUN.findall(text))


def _tag(url: str) -> str:
    """A keyed hash. From a plain one, whoever reads the records could find a short secret by trying them all."""
    return hmac.digest(_key(), os.fsencode(url), "sha256").hex()[:TAG_DIGITS]


@functools.cache
def _key() -> bytes:
    """This user's random key. Where none can be stored, tags last as long as the process."""
    key = secrets.token_bytes(KEY_BYTES)
    with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home folder
        path = cache_dir() / "url-key"
        if not path.exists():
            _store_once(path, key)
        stored = path.read_bytes()
        if len(stored) == KEY_BYTES:
            return stored
    return key


def _store_once(path: Path, key: bytes) -> None:
    """Write a file that only its owner can read. Of several processes, the first wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft, suppress(FileExistsError):
        draft.write(key)
        os.link(draft.name, path)
