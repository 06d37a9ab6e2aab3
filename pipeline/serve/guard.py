"""Who may use the server.

On loopback, the threat is a web page in a browser on the same machine. It can post here, which its `Origin` header
gives away, or point a name of its own at 127.0.0.1, which `Host` gives away. On any other address a key is needed.
"""

import hmac
import ipaddress
import os
import re
from collections.abc import Iterable
from functools import lru_cache

from starlette.types import Scope

from pipeline.errors import PipelineError, option
from pipeline.serve.options import KEY_VARIABLE
from pipeline.serve.replies import Headers, Refusal

ANY_HOST = "*"

_NAME = r"\[[0-9a-f:.]+\]|[a-z0-9._-]+"
_AUTHORITY = re.compile(rf"(?P<name>{_NAME})(:\d+)?")
_KEY = re.compile(r"[!-~]+")  # what a header carries unchanged


def read_key() -> str | None:
    """The API key in the environment. One that is empty counts as none."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if key and not _KEY.fullmatch(key):
        raise PipelineError(f"{KEY_VARIABLE} may hold only ASCII letters, digits and punctuation. Choose another key.")
    return key or None


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    """Whether a name or an address stands for this machine alone. Nothing is looked up."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Guard:
    """Checks each request against the address on which it came in, so that it also holds in a mounted application.

    Args:
        allow_host: more names that `Host` and `Origin` may have on loopback. With a key, `ANY_HOST` stands for all.
    """

    def __init__(self, allow_host: Iterable[str] = ()) -> None:
        key = read_key()
        self._key = key.encode() if key else None
        if isinstance(allow_host, str):
            allow_host = [allow_host]
        self._allowed = {name.lower() for name in allow_host}
        for name in self._allowed:
            if name == ANY_HOST and not key:
                raise PipelineError(f"any host can be allowed only with a key. Set {KEY_VARIABLE}, or name the hosts.")
            if name != ANY_HOST and not re.fullmatch(_NAME, name):
                raise PipelineError(f"{option('allow_host')} takes a name without scheme or port, not {name!r}")
        self._foreign_header = lru_cache(maxsize=64)(self._find_foreign_header)

    @property
    def has_key(self) -> bool:
        return self._key is not None

    def check(self, scope: Scope, headers: Headers, needs_key: bool) -> None:
        """Raise a `Refusal` unless the request may go on."""
        address, port = scope.get("server") or ("", None)
        if port is None or is_loopback(address):  # a Unix socket has no port
            foreign = self._foreign_header(headers.get(b"host"), headers.get(b"origin"))
            if foreign:
                fix = f"Use localhost, or start the server with {option('allow_host')} for this name"
                raise Refusal(403, f"the {foreign} header names another site. {fix}")
        elif self._key is None:
            raise Refusal(403, f"without a key, this server answers on loopback only. Start it with {KEY_VARIABLE} set")

        if needs_key and self._key is not None:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), self._key):
                message = "the API key is missing or wrong. Send it in the header `Authorization: Bearer KEY`"
                raise Refusal(401, message, (b"www-authenticate", b"Bearer"))

    def _find_foreign_header(self, host: bytes | None, origin: bytes | None) -> str | None:
        if ANY_HOST in self._allowed:
            return None
        if host is not None:  # every browser sends one, and some health checks do not
            name = _name_in(host)
            if not is_loopback(name) and name not in self._allowed:
                return "Host"
        if origin is not None:
            _, _, authority = origin.partition(b"://")
            if authority != host and _name_in(authority) not in self._allowed:
                return "Origin"
        return None


def _name_in(authority: bytes) -> str:
    """The name in `name:port`. Empty for anything else."""
    match = _AUTHORITY.fullmatch(authority.decode("latin-1").lower())
    return match["name"] if match else ""
