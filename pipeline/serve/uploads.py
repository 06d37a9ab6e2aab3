"""Taking a request's body in, within the limits, and finding the image in it. Nothing goes to disk."""

from typing import Any, NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import FormParser, parse_options_header
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from pipeline.errors import ImageError
from pipeline.images import jpeg
from pipeline.images.decode import damage_reported
from pipeline.images.formats import identify
from pipeline.serve.deadline import Deadline
from pipeline.serve.options import Limits
from pipeline.serve.replies import Headers, Refusal, try_later

FIELD = "file"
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
        return _file_in_form(body, content_type)
    return await run_in_threadpool(_file_in_form, body, content_type)


def _file_in_form(body: bytes, content_type: bytes) -> Upload:
    uploads: list[Upload] = []

    def take(field: bytes | None, upload: Upload) -> None:
        if field != FIELD.encode() or uploads:
            fix = "Send one image in each request, and put conf and classes in the URL"
            raise Refusal(400, f"the form may have one field, named `{FIELD}`, and no other. {fix}")
        uploads.append(upload)

    def on_field(part: Any) -> None:
        take(part.field_name, Upload(part.value or b""))

    def on_file(part: Any) -> None:
        take(part.field_name, Upload(part.file_object.getvalue(), part.file_name.decode(errors="replace") or None))

    try:
        _, parameters = parse_options_header(content_type)
        in_memory = {"MAX_MEMORY_FILE_SIZE": len(body)}
        parser = FormParser(
            "multipart/form-data", on_field, on_file, None, parameters.get(b"boundary"), None, in_memory
        )
        parser.write(body)
        parser.finalize()
    except (FormParserError, ValueError) as error:
        raise Refusal(400, f"the multipart form is malformed ({error}). Send the image as the body instead") from error
    if not uploads:
        raise Refusal(400, f"the form has no complete field named `{FIELD}`. Put the image there")
    return uploads[0]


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
