"""Taking a request's body in, within the limits, and finding the image in it. Nothing goes to disk."""

from typing import NamedTuple

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from pipeline.errors import ImageError
from pipeline.images import jpeg
from pipeline.images.decode import damage_reported
from pipeline.images.formats import identify
from pipeline.serve.deadline import Deadline
from pipeline.serve.forms import FIELD, file_in_form
from pipeline.serve.options import Limits
from pipeline.serve.replies import Headers, Refusal, try_later

_SMALL_FORM_BYTES = 1_000_000  # a larger form could hold the event loop up while it is parsed


class Upload(NamedTuple):
    data: bytes
    name: str | None = None  # what the client calls it: a label, never a path to open


class BodyReader:
    """Reads bodies, and keeps count of the memory that they hold. A slow client holds only what it has sent."""

    def __init__(self, limits: Limits) -> None:
        self.held_bytes = 0
        self._limits = limits
        self._max_bytes = limits.max_bytes
        self._max_held_bytes = limits.max_held_bytes

    def check_announced_size(self, headers: Headers) -> None:
        """Refuse a body that says that it is too large, before any of it is read."""
        if int(headers.get(b"content-length", 0)) > self._max_bytes:
            raise self._too_large()

    async def read(self, receive: Receive) -> bytes:
        """A whole body, which counts as held until it is given to `release`.

        Raises:
            Refusal: it is too large or too slow, or too much is held already.
            ClientDisconnect: the client has gone.
        """
        chunks = []
        size = 0
        try:
            with Deadline(self._limits.upload_seconds):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    chunk = message.get("body", b"")
                    chunks.append(chunk)
                    size += len(chunk)
                    self.held_bytes += len(chunk)
                    if size > self._max_bytes:
                        raise self._too_large()
                    if self.held_bytes > self._max_held_bytes:
                        raise try_later("the server holds as many uploads as it may")
                    if not message.get("more_body"):
                        return b"".join(chunks)  # a single chunk is not copied
            raise Refusal(408, f"the body did not arrive within {self._limits.upload_seconds:g} s. Send it again")
        except BaseException:
            self.held_bytes -= size
            raise

    def release(self, body: bytes) -> None:
        self.held_bytes -= len(body)

    def _too_large(self) -> Refusal:
        limit = f"{self._limits.max_megabytes:g} MB"
        return Refusal(413, f"the body is over the limit of {limit}. Scale the image down, or save it as JPEG")


async def find_upload(body: bytes, headers: Headers) -> Upload:
    """The image in a body: the field `file` of a multipart form, or else the body itself, whatever its stated type."""
    content_type = headers.get(b"content-type", b"")
    if content_type[:10].lower() != b"multipart/":
        return Upload(body)
    if len(body) <= _SMALL_FORM_BYTES:
        return Upload(*file_in_form(body, content_type))
    return Upload(*await run_in_threadpool(file_in_form, body, content_type))


async def check_picture(data: bytes, limits: Limits) -> None:
    """Read an image's header, and refuse one with too many pixels. Raises `ImageError` if there is no header."""
    layout = jpeg.layout(data) if data.startswith(jpeg.START) else None
    if layout:
        width = layout.header.width
        height = layout.header.height
    else:
        width, height = await run_in_threadpool(_size, data)  # other formats may be read to their end for it
    if width * height > limits.max_pixels:
        limit = f"{limits.max_megapixels:g} megapixels"
        raise Refusal(413, f"it has {width}x{height} pixels, over the limit of {limit}. Scale it down")


def _size(data: bytes) -> tuple[int, int]:
    if not data:
        raise ImageError(f"it is empty. Send an image as the body, or as the multipart field `{FIELD}`")
    with damage_reported():
        encoded = identify(data)
    return encoded.width, encoded.height
