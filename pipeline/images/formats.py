"""Each file format's way to its pixels: first a header, so that the size is checked before memory is spent.

Formats are told by content, never by name. Each goes to a library that reports damage instead of painting over it.
"""

import io
import re
import struct
import zlib
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from pipeline.errors import ImageError
from pipeline.images import jpeg

if TYPE_CHECKING:
    from PIL import Image

FORMATS = "JPEG, PNG, WebP, TIFF, BMP, GIF, PNM, AVIF, HEIC or JPEG 2000"
_PILLOW_FORMATS = ("WEBP", "BMP", "GIF", "AVIF", "JPEG2000")
_PNM = re.compile(rb"P([1-6])" + rb"(?:\s|#[^\n\r]*[\n\r])+(\d{1,10})" * 2 + rb"(?:(?:\s|#[^\n\r]*[\n\r])+(\d{1,5}))?")
_SURPLUS = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")
_SUBFILE, _ORIENTATION, _DNG = 254, 274, 50706  # TIFF tags
_INVERT = bytes(range(255, -1, -1))
_PLAIN_TIFF = "Save it as PNG, or as a plain grey or RGB TIFF"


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
            if tidy and (not _harmless(str(error)) or jpeg.has_hole(data, 0, len(data))):
                raise
    return from_pillow(open_with_pillow("JPEG", io.BytesIO(data)))


def _harmless(complaint: str) -> bool:
    """Some cameras pad the image data, and some use sampling factors that only simplejpeg has no name for."""
    surplus = _SURPLUS.search(complaint)
    return int(surplus[1]) <= 8 if surplus else "subsampling" in complaint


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
            chunks.append(chunk)
    if not _intact(chunks):
        raise ValueError("a PNG checksum is wrong")
    if data[12:16] != b"IHDR":
        raise ValueError("the PNG header is missing")
    width, height = struct.unpack_from(">II", data, 16)
    return Encoded(width, height, lambda: _opencv(b"".join([view[:8], *chunks])), orientation)


def _intact(chunks: list[memoryview]) -> bool:
    """Check a PNG's hundreds of CRCs in one call, since each call hands the interpreter's lock to other threads.

    A CRC's register ends at zero if the data is followed by its inverted CRC, lowest byte first. From zero,
    inverting the next four bytes is the same as starting afresh.
    """
    parts: list[bytes | memoryview] = []
    for chunk in chunks:
        parts += bytes(chunk[4:8]).translate(_INVERT), chunk[8:-4], bytes(chunk[-4:])[::-1].translate(_INVERT)
    return zlib.crc32(b"".join(parts), 0xFFFFFFFF) == 0xFFFFFFFF  # zlib inverts the register on the way in and out


def _tiff(data: bytes) -> Encoded:
    from PIL import Image
    from PIL import TiffImagePlugin as tiff

    if data.startswith(b"MM\0+"):
        raise ImageError(f"big-endian BigTIFF is not supported. {_PLAIN_TIFF}")
    tags = tiff.ImageFileDirectory_v2(data[: 16 if data.startswith(b"II+") else 8])
    if (tags.next or 0) >= len(data):
        raise ValueError("the TIFF data stops before its directory")
    file = io.BytesIO(data)
    file.seek(tags.next or 0)
    tags.load(file)
    starts = tags.get(tiff.STRIPOFFSETS) or tags.get(tiff.TILEOFFSETS)
    lengths = tags.get(tiff.STRIPBYTECOUNTS) or tags.get(tiff.TILEBYTECOUNTS, ())
    if not starts or any(start + length > len(data) for start, length in zip(starts, lengths, strict=False)):
        raise ValueError("the TIFF data stops before its last row")
    if _DNG in tags or tags.get(_SUBFILE, 0) & 1 or data.startswith(b"CR", 8):
        raise ImageError(f"it is a camera raw file, or starts with a preview. {_PLAIN_TIFF}")

    width, height = int(tags.get(tiff.IMAGEWIDTH, 0)), int(tags.get(tiff.IMAGELENGTH, 0))
    bits, bands = max(tags.get(tiff.BITSPERSAMPLE, (1,))), tags.get(tiff.SAMPLESPERPIXEL, 1)
    colours, floating = tags.get(tiff.PHOTOMETRIC_INTERPRETATION, 1), 3 in tags.get(tiff.SAMPLEFORMAT, ())
    if bands > 2 and colours in (0, 1):
        raise ImageError(f"it has {bands} bands and does not say which are red, green and blue. {_PLAIN_TIFF}")
    # Pillow cuts deep colour to 8 bits and has a pixel limit of its own. Both libraries apply the orientation.
    if bits <= 8 and width * height <= (Image.MAX_IMAGE_PIXELS or jpeg.MAX_PIXELS):
        return Encoded(width, height, lambda: from_pillow(open_with_pillow("TIFF", io.BytesIO(data))))
    # OpenCV misreads some of these without a word.
    for kind, applies in {
        "separate colour planes": bands > 1 and tags.get(tiff.PLANAR_CONFIGURATION) == 2,
        "inverted grey, CMYK or Lab colours": colours not in (1, 2),
        "half-precision numbers": floating and bits == 16,
    }.items():
        if applies and bits > 8:
            raise ImageError(f"{bits}-bit TIFF with {kind} is not supported. {_PLAIN_TIFF}")
    return Encoded(width, height, lambda: _opencv(data))


def _pnm(data: bytes, header: re.Match[bytes]) -> Encoded:
    kind, width, height = header[1], int(header[2]), int(header[3])
    white = 1 if kind in b"14" else int(header[4] or 0)

    def load() -> np.ndarray:
        if white < 255:
            return from_pillow(open_with_pillow("PPM", io.BytesIO(data)))
        if len(data) <= header.end() + width * height * (3 if kind in b"36" else 1) * (2 if white > 255 else 1):
            raise ValueError("the data stops before its last row")
        samples = _opencv(data)
        return samples if white in (255, 65535) else samples / np.float32(white)

    return Encoded(width, height, load)


def _heic(data: bytes) -> Encoded:
    import pi_heif

    image = pi_heif.open_heif(io.BytesIO(data), bgr_mode=True)  # libheif applies the orientation
    return Encoded(image.size[0], image.size[1], lambda: np.array(image))


def _other(data: bytes) -> Encoded:
    name = next((name for name in _PILLOW_FORMATS if _plugins()[name][1](data[:16]) is True), None)
    if name is None:
        start = "; it looks like a web page" if data[:64].lstrip().startswith(b"<") else ""
        raise ImageError(f"it is not a {FORMATS} image{start}. Convert it, or copy or download it again")
    image = open_with_pillow(name, io.BytesIO(data))
    return Encoded(*image.size, lambda: from_pillow(image), pillow_orientation(image))


@cache
def _plugins() -> dict:
    from PIL import Image

    Image.init()
    return Image.OPEN


def open_with_pillow(name: str, file: BinaryIO) -> "Image.Image":
    """Not through `Image.open`, whose pixel limit is a setting of the whole process."""
    return _plugins()[name][0](file)


def pillow_orientation(image: "Image.Image") -> int:
    try:
        value = image.getexif().get(_ORIENTATION, 1)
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
