"""Each file format's way to its pixels: first a header, so that the size is checked before memory is spent.

Formats are told by content, never by name. Each goes to a library that reports damage instead of painting over it.
"""

import io
import re
import struct
import zlib
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pipeline.errors import ImageError
from pipeline.media import jpeg

if TYPE_CHECKING:
    from PIL import Image

FORMATS = "JPEG, PNG, WebP, TIFF, BMP, GIF, PNM, AVIF, HEIC or JPEG 2000"
_PILLOW_FORMATS = ("WEBP", "BMP", "GIF", "AVIF", "JPEG2000")
_PNM = re.compile(rb"P([1-6])" + rb"(?:\s|#[^\n\r]*[\n\r])+(\d{1,10})" * 2 + rb"(?:(?:\s|#[^\n\r]*[\n\r])+(\d{1,5}))?")
_SURPLUS = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")
_ORIENTATION = 0x0112


class Encoded(NamedTuple):
    width: int
    height: int
    load: Callable[[], np.ndarray]  # grey, BGR or BGRA, of any sample type
    orientation: int = 1  # what remains to be applied after `load`


def identify(data: bytes) -> Encoded:
    """Damage shows as any exception, here or in `load`; its text is the cause."""
    if data.startswith(jpeg.START):
        return _jpeg(data)
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        return _png(data)
    if data.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return _tiff(data)
    if header := _PNM.match(data, 0, 4096):
        return _pnm(data, header)
    brands = data[8 : min(int.from_bytes(data[:4], "big"), 256)] if data.startswith(b"ftyp", 4) else b""
    if any(brand in brands for brand in (b"heic", b"heix", b"heim", b"heis", b"hevc")):
        return _heic(data)
    return _other(data)


def _jpeg(data: bytes) -> Encoded:
    found = jpeg.layout(data)
    if found is None:
        raise ValueError("the JPEG header is incomplete")
    if found.precision != 8:
        raise ImageError(f"{found.precision}-bit JPEG is not supported. Convert it to 16-bit PNG or TIFF")
    return Encoded(*found.header[:2], lambda: _jpeg_pixels(data, found), found.header.orientation)


def _jpeg_pixels(data: bytes, found: jpeg.Layout) -> np.ndarray:
    import simplejpeg  # the same libjpeg-turbo as in OpenCV, but its warnings are raised, not printed

    if data.rfind(jpeg.END, found.segments[-1][2]) < 0:
        raise ValueError("the JPEG data stops before its end marker")
    inks = len(found.components) == 12
    for tidy in (False, True):
        data = jpeg.tidied(data, found) if tidy else data
        try:
            if not inks:
                return simplejpeg.decode_jpeg(data, "BGR")
            simplejpeg.decode_jpeg(data, "CMYK")  # only as a check
            break
        except ValueError as error:
            if tidy and not _harmless(str(error), data):
                raise
    return from_pillow(_pillow("JPEG", data))


def _harmless(complaint: str, data: bytes) -> bool:
    """Some cameras pad the image data, and some use sampling factors that only simplejpeg has no name for."""
    if surplus := _SURPLUS.search(complaint):
        count, end = int(surplus[1]), data.rfind(jpeg.END)
        return count <= 8 or not data[end - count + 8 : end].strip(b"\0")
    return "subsampling" in complaint


def _png(data: bytes) -> Encoded:
    """libpng prints its complaints, so OpenCV gets only the chunks that make the picture, and only intact ones."""
    view, at, kind, orientation = memoryview(data), 8, b"", 1
    chunks = []
    while kind != b"IEND":
        length, kind = struct.unpack(">I4s", data[at : at + 8].ljust(8))
        chunk = view[at : at + length + 12]
        at += length + 12
        if at > len(data):
            raise ValueError("the PNG data stops before its end marker")
        if kind == b"eXIf":
            orientation = jpeg.exif_orientation(bytes(chunk[8:-4]))
        elif kind in (b"IHDR", b"PLTE", b"IDAT", b"IEND"):
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:], "big"):
                raise ValueError("a PNG checksum is wrong")
            chunks.append(chunk)
    if data[12:16] != b"IHDR":
        raise ValueError("the PNG header is missing")
    width, height = struct.unpack_from(">II", data, 16)
    return Encoded(width, height, lambda: _opencv(b"".join([view[:8], *chunks])), orientation)


def _tiff(data: bytes) -> Encoded:
    from PIL import Image, TiffImagePlugin

    tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if b"+" in data[2:4] else 8])
    file = io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    if 256 not in tags or 257 not in tags:
        raise ValueError("the TIFF directory is missing")
    if 50706 in tags or tags.get(254, 0) & 1 or data.startswith(b"CR", 8):
        raise ImageError("it is a camera raw file, or starts with a preview. Export it as JPEG, PNG or plain TIFF")
    width, height, bits = int(tags[256]), int(tags[257]), max(tags.get(258, (1,)))
    # Pillow cuts deep colour to 8 bits and has a pixel limit of its own. Both libraries apply the orientation.
    if bits > 8 or width * height > (Image.MAX_IMAGE_PIXELS or jpeg.MAX_PIXELS):
        return Encoded(width, height, lambda: _opencv(data))
    return Encoded(width, height, lambda: from_pillow(_pillow("TIFF", data)))


def _pnm(data: bytes, header: re.Match[bytes]) -> Encoded:
    white = 255 if header[1] in b"14" else int(header[4] or 0)

    def load() -> np.ndarray:
        if white < 255:
            return from_pillow(_pillow("PPM", data))
        samples = _opencv(data)
        return samples if white in (255, 65535) else samples / np.float32(white)

    return Encoded(int(header[2]), int(header[3]), load)


def _heic(data: bytes) -> Encoded:
    import pi_heif

    image = pi_heif.open_heif(io.BytesIO(data), bgr_mode=True)  # libheif applies the orientation
    return Encoded(*image.size, lambda: np.array(image))


def _other(data: bytes) -> Encoded:
    for name in _PILLOW_FORMATS:
        _, accepts = _plugins()[name]
        if accepts(data[:16]) is True:
            image = _pillow(name, data)
            return Encoded(*image.size, lambda: from_pillow(image), pillow_orientation(image))  # noqa: B023
    raise ImageError(f"it is not a {FORMATS} image: it starts with {data[:16]!r}. Convert or remove it")


@cache
def _plugins() -> dict:
    from PIL import Image

    Image.init()
    return Image.OPEN


def _pillow(name: str, data: bytes) -> "Image.Image":
    """Not through `Image.open`, whose pixel limit is a setting of the whole process."""
    return _plugins()[name][0](io.BytesIO(data))


def pillow_orientation(image: "Image.Image") -> int:
    try:
        value = image.getexif().get(_ORIENTATION)
    except (SyntaxError, ValueError, struct.error):  # damaged metadata leaves the picture as it is
        return 1
    return int(value) if value in range(1, 9) else 1


def from_pillow(image: "Image.Image") -> np.ndarray:
    """Grey or BGR samples, as stored."""
    image.load()
    if image.mode in ("L", "I", "F") or image.mode.startswith("I;"):
        return np.asarray(image)
    if image.mode in ("P", "PA", "RGBa"):
        image = image.convert("RGBA")  # straight to RGB, Pillow warns of the lost transparency
    if image.mode != "RGB":
        image = image.convert("RGB")
    return np.frombuffer(bytearray(image.tobytes("raw", "BGR")), np.uint8).reshape(image.height, image.width, 3)


def _opencv(data: bytes) -> np.ndarray:
    import cv2

    samples = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise ValueError("its pixels cannot be decoded")
    return samples
