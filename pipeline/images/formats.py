"""Which format a file has, and the reader for it.

Formats are told by content, never by name. Each goes to a library that reports damage instead of painting over it.
"""

import io
import re
from functools import partial

import numpy as np

from pipeline.errors import ImageError
from pipeline.images import jpeg, jpeg_repair, pillow, png, tiff
from pipeline.images.encoded import Encoded, load_with_opencv

FORMATS = "JPEG, PNG, WebP, TIFF, BMP, GIF, PNM, AVIF, HEIC or JPEG 2000"
_PILLOW_FORMATS = ("WEBP", "BMP", "GIF", "AVIF", "JPEG2000")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc")
_PNM_GAP = rb"(?:\s|#[^\n\r]*[\n\r])+"  # white space and comments
_PNM_HEADER = re.compile(
    rb"P(?P<kind>[1-6])%s(?P<width>\d{1,10})%s(?P<height>\d{1,10})(?:%s(?P<white>\d{1,5}))?" % ((_PNM_GAP,) * 3)
)


def identify(data: bytes) -> Encoded:
    """Read a file's header.

    Damage shows as an exception of any type, here or in the result's `load`; its text is the cause.
    """
    if data.startswith(jpeg.START):
        return _jpeg(data)
    if data.startswith(png.SIGNATURE):
        return png.identify(data)
    if data.startswith(tiff.SIGNATURES):
        return tiff.identify(data)
    pnm_header = _PNM_HEADER.match(data, 0, 4096)
    if pnm_header:
        return _pnm(data, pnm_header)
    if any(brand in brands(data) for brand in _HEIC_BRANDS):
        return _heic(data)
    for kind in _PILLOW_FORMATS:
        if pillow.is_format(kind, data):
            image = pillow.open_image(kind, io.BytesIO(data))
            return Encoded(image.width, image.height, partial(pillow.samples, image), pillow.orientation(image))
    hint = "; it looks like a web page" if data[:64].lstrip().startswith(b"<") else ""
    raise ImageError(f"it is not a {FORMATS} image{hint}. Convert it, or copy or download it again")


def brands(data: bytes) -> bytes:
    """The four-letter names by which a HEIC or AVIF file says what it holds. Empty for other files."""
    if not data.startswith(b"ftyp", 4):
        return b""
    box_size = int.from_bytes(data[:4], "big")
    return data[8 : min(box_size, 256)]


def _jpeg(data: bytes) -> Encoded:
    layout = jpeg.layout(data)
    if layout is None:
        raise ValueError("the JPEG header is incomplete")
    if layout.precision != 8:
        raise ImageError(f"{layout.precision}-bit JPEG is not supported. Convert it to 16-bit PNG or TIFF")
    header = layout.header
    return Encoded(header.width, header.height, partial(jpeg_repair.decode, data, layout), header.orientation)


def _pnm(data: bytes, header: re.Match[bytes]) -> Encoded:
    width = int(header["width"])
    height = int(header["height"])
    is_bitmap = header["kind"] in (b"1", b"4")
    white = 1 if is_bitmap else int(header["white"] or 0)
    channels = 3 if header["kind"] in (b"3", b"6") else 1
    sample_size = 2 if white > 255 else 1

    def load() -> np.ndarray:
        if white < 255:
            return pillow.samples(pillow.open_image("PPM", io.BytesIO(data)))
        if len(data) <= header.end() + width * height * channels * sample_size:
            raise ValueError("the data stops before its last row")
        samples = load_with_opencv(data)
        if white in (255, 65535):
            return samples
        return samples / np.float32(white)

    return Encoded(width, height, load)


def _heic(data: bytes) -> Encoded:
    import pi_heif

    image = pi_heif.open_heif(io.BytesIO(data), bgr_mode=True)  # libheif applies the orientation
    width, height = image.size
    return Encoded(width, height, partial(np.array, image), premultiplied=image.premultiplied_alpha)
