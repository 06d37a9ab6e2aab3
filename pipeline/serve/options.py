"""What can be set on a server."""

from dataclasses import dataclass, fields

from pipeline.errors import PipelineError, option
from pipeline.images.jpeg import MAX_PIXELS

HOST = "127.0.0.1"
PORT = 8000
KEY_VARIABLE = "PIPELINE_API_KEY"

_LEAST_HELD_BYTES = 512_000_000


@dataclass(frozen=True)
class Limits:
    """What a server takes on. Past a limit, it refuses at once.

    Attributes:
        max_megabytes: of a request's body.
        max_megapixels: of a picture.
        max_queue: images that have been accepted and not yet answered.
        upload_seconds: the time that a client has to send its body.
    """

    max_megabytes: float = 32
    max_megapixels: float = 100
    max_queue: int = 512
    upload_seconds: float = 30

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not 0 < value < float("inf"):
                raise PipelineError(f"{option(field.name)} must be a number above 0, not {value}")
        if self.max_pixels > MAX_PIXELS:
            raise PipelineError(f"{option('max_megapixels')} can be at most {MAX_PIXELS // 10**6}, as for all images")

    @property
    def max_bytes(self) -> int:
        return round(self.max_megabytes * 1e6)

    @property
    def max_pixels(self) -> int:
        return round(self.max_megapixels * 1e6)

    @property
    def max_held_bytes(self) -> int:
        """The limit on all bodies that are in memory together."""
        return max(_LEAST_HELD_BYTES, 2 * self.max_bytes)
