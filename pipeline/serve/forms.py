"""The image in a multipart form. The parser's own forms would spill it to disk."""

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from pipeline.serve.replies import Refusal

FIELD = "file"


def file_in_form(body: bytes, content_type: bytes) -> tuple[bytes, str | None]:
    """The content and the file name of a form's only field. Raises a `Refusal` for any other form."""
    part = _OnlyPart()
    try:
        _, parameters = parse_options_header(content_type)
        if not parameters.get(b"boundary"):
            raise ValueError("its Content-Type names no boundary")
        parser = MultipartParser(
            parameters[b"boundary"],
            {
                "on_header_field": part.on_header_name,
                "on_header_value": part.on_header_value,
                "on_header_end": part.on_header_end,
                "on_headers_finished": part.on_headers_finished,
                "on_part_data": part.on_data,
                "on_part_end": part.on_end,
            },
        )
        parser.write(body)
    except (FormParserError, ValueError) as error:
        raise Refusal(400, f"the multipart form is malformed ({error}). Send the image as the body instead") from None
    if not part.is_whole:
        raise Refusal(400, f"the form has no complete field named `{FIELD}`. Put the image there")
    return b"".join(part.chunks), part.file_name


class _OnlyPart:
    """Gathers what the parser finds."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.file_name: str | None = None
        self.is_whole = False
        self._header_name = b""
        self._header_value = b""
        self._disposition = b""

    def on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = b""
        self._header_value = b""

    def on_headers_finished(self) -> None:
        _, parameters = parse_options_header(self._disposition)
        if self.is_whole or parameters.get(b"name") != FIELD.encode():
            fix = "Send one image in each request, and put conf and classes in the URL"
            raise Refusal(400, f"the form may have one field, named `{FIELD}`, and no other. {fix}")
        self.file_name = parameters.get(b"filename", b"").decode(errors="replace") or None

    def on_data(self, data: bytes, start: int, end: int) -> None:
        self.chunks.append(data[start:end])

    def on_end(self) -> None:
        self.is_whole = True
