"""The image in a multipart form.

A form has one field, which is cut out in a single search. The library's parser takes twice as long, and its own forms
would spill the image to disk.
"""

import re

from python_multipart.multipart import parse_options_header

from pipeline.serve.replies import Refusal

FIELD = "file"

_MAX_HEAD_BYTES = 8192  # before the field's content
_DISPOSITION = re.compile(rb"\r\ncontent-disposition:([^\r\n]*)", re.IGNORECASE)


def file_in_form(body: bytes, content_type: bytes) -> tuple[bytes, str | None]:
    """The content and the file name of a form's only field. Raises a `Refusal` for any other form."""
    boundary = _parameters(content_type).get(b"boundary")
    if not boundary:
        raise _malformed("its Content-Type names no boundary")
    opening = body.find(b"--" + boundary, 0, _MAX_HEAD_BYTES)
    if opening < 0:
        raise _malformed("it does not start with its boundary")

    delimiter = b"\r\n--" + boundary
    headers_end = body.find(b"\r\n\r\n", opening, _MAX_HEAD_BYTES)
    start = headers_end + 4
    end = body.find(delimiter, start)
    if headers_end < 0 or end < 0:
        raise Refusal(400, f"the form has no complete field named `{FIELD}`. Put the image there")

    disposition = _DISPOSITION.search(body, opening, headers_end)
    parameters = _parameters(disposition[1]) if disposition else {}
    is_last = body.startswith(b"--", end + len(delimiter))
    if parameters.get(b"name") != FIELD.encode() or not is_last:
        fix = "Send one image in each request, and put conf and classes in the URL"
        raise Refusal(400, f"the form may have one field, named `{FIELD}`, and no other. {fix}")
    return body[start:end], parameters.get(b"filename", b"").decode(errors="replace") or None


def _parameters(header: bytes) -> dict[bytes, bytes]:
    try:
        return parse_options_header(header)[1]
    except ValueError as error:
        raise _malformed(str(error)) from None


def _malformed(cause: str) -> Refusal:
    return Refusal(400, f"the multipart form is malformed ({cause}). Send the image as the body instead")
