"""One picture in the many forms that files take, whole or damaged."""

import io
import struct
import zlib

import cv2
import numpy as np
from PIL import Image

from tests.support import data

# What is stored so that an EXIF orientation shows the picture upright.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def scene(height=96, width=128):
    """Smooth BGR colours without any symmetry, from black to white."""
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    image = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
    image[:16, :16], image[-16:, -16:] = 255, 0
    return image


def saved(bgr, kind, mode="RGB", orientation=None, **options):
    """Encoded by Pillow."""
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
        bgr = STORED[orientation](bgr)
    file = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(bgr[..., ::-1])).convert(mode).save(file, kind, **options)
    return file.getvalue()


def encoded(samples, suffix, *options):
    """Encoded by OpenCV, which also writes deep colour."""
    return cv2.imencode(suffix, samples, options)[1].tobytes()


def deep(bgr, bits):
    return np.rint(bgr / 255 * (2**bits - 1)).astype(np.uint16)


def by_opencv(file):
    return cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def black_png(width, height):
    """A small file for any size: one bit per pixel."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    rows = zlib.compress(bytes(((width + 7) // 8 + 1) * height), 1)
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", rows) + png_chunk(b"IEND", b"")


def lossless_forms(bgr):
    """By file name."""
    return {
        "plain.png": saved(bgr, "PNG"),
        "alpha.png": saved(bgr, "PNG", "RGBA"),
        "turned.png": saved(bgr, "PNG", orientation=6),
        **{f"{bits} bits.png": encoded(deep(bgr, bits), ".png") for bits in (8, 10, 12, 14, 16)},
        "12 bits.tif": encoded(deep(bgr, 12), ".tif"),
        "12 bits.ppm": encoded(deep(bgr, 12), ".ppm"),
        "12 bits declared.ppm": encoded(deep(bgr, 12), ".ppm").replace(b"65535", b"4095", 1),
        "float.tiff": encoded(bgr.astype(np.float32) / 255, ".tif"),
        "float 255.tiff": encoded(bgr.astype(np.float32), ".tif"),
        "lzw.tif": saved(bgr, "TIFF", compression="tiff_lzw"),
        "turned.tif": saved(bgr, "TIFF", orientation=8),
        "turned.webp": saved(bgr, "WEBP", orientation=7, lossless=True, method=0),
        "plain.bmp": saved(bgr, "BMP"),
        "plain.ppm": saved(bgr, "PPM"),
        "UPPER.PNG": saved(bgr, "PNG"),
        "really a png.jpg": saved(bgr, "PNG"),
        "no suffix": saved(bgr, "PNG"),
        "写真 [1] é.png": saved(bgr, "PNG"),
    }


def lossy_forms(bgr):
    return {
        **{f"exif {n}.jpg": saved(bgr, "JPEG", orientation=n, quality=97) for n in STORED},
        "444.jpg": saved(bgr, "JPEG", quality=97, subsampling=0),
        "422.JPG": saved(bgr, "JPEG", quality=97, subsampling=1),
        "restarts.jpg": saved(bgr, "JPEG", quality=97, restart_marker_rows=1),
        "progressive.jpg": saved(bgr, "JPEG", quality=97, progressive=True),
        "cmyk.jpg": saved(bgr, "JPEG", "CMYK", quality=97),
        "rgb.jpg": saved(bgr, "JPEG", quality=97, keep_rgb=True),
        "trailer.jpg": saved(bgr, "JPEG", quality=97) + b"the video of a motion photo",
        "really a jpeg.png": saved(bgr, "JPEG", quality=97),
        "lossy.webp": saved(bgr, "WEBP", quality=97),
        "turned.avif": saved(bgr, "AVIF", orientation=6, quality=97, speed=10),
    }


def damaged_jpegs(file):
    middle = len(file) // 2
    return {
        "header only.jpg": file[:100],
        "half.jpg": file[:middle],
        "nearly all.jpg": file[:-10],
        "half and zeros.jpg": file[:middle] + bytes(len(file) - middle),
    }


def garbled_jpegs(file):
    """Damage that shows only in the compressed data."""
    middle = len(file) // 2
    return {
        "half, zeros and the end.jpg": file[:middle] + bytes(len(file) - middle) + file[-2:],
        "hole.jpg": file[:middle] + bytes(2048) + file[middle + 2048 :],
        "half and the end.jpg": file[:middle] + file[-2:],
        "noise.jpg": file[:middle] + np.random.default_rng(0).bytes(4096) + file[middle + 4096 :],
    }


def format_suite():
    """The third-party files from the test suites of image formats."""
    rows = [line.split("\t") for line in data("formats", "index.tsv").read_text().splitlines()[1:]]
    return [data("formats", row[0]) for row in rows]


def write_all(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return [folder / name for name in files]


def png_of(rows, width, bits, colour_type, *chunks):
    """A PNG of any kind, from the bytes of its rows."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, len(rows), bits, colour_type, 0, 0, 0))
    pixels = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *chunks, pixels, png_chunk(b"IEND", b"")])


def tiff_of(samples, extra_band):
    """An uncompressed TIFF of grey or RGB samples and one more band: 0 is no alpha, 1 premultiplied, 2 plain alpha."""
    height, width, bands = samples.shape
    tags = {256: width, 257: height, 258: 8 * samples.itemsize, 259: 1, 262: 2 if bands > 2 else 1, 273: 8}
    tags |= {277: bands, 278: height, 279: samples.nbytes, 338: extra_band, 339: 3 if samples.dtype.kind == "f" else 1}
    entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items()]
    directory = b"".join([struct.pack("<H", len(tags)), *entries, bytes(4)])
    return b"II*\0" + struct.pack("<I", 8 + samples.nbytes) + samples.tobytes() + directory
