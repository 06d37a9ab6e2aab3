"""Transparent files are laid on white. The reference is the formula, in floating point."""

import io
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from pipeline import Detector, ImageError
from pipeline.images.decode import decode, from_array, from_pil
from pipeline.images.pages import read_pages
from tests.images import forms
from tests.images.forms import deep, encoded, png_chunk, png_of, tiff_of
from tests.support import SCENES, assert_same

BGR = forms.scene()
GREY = BGR[..., 1:2]
ALPHA = np.broadcast_to(np.linspace(-99, 354, 128).clip(0, 255).astype(np.uint8)[::-1, None], GREY.shape)
BGRA = np.dstack([BGR, ALPHA])
RGBA = np.dstack([BGR[..., ::-1], ALPHA])
GREY_ALPHA = np.dstack([GREY, ALPHA])
PREMULTIPLIED = np.dstack([np.rint(BGR[..., ::-1] * (ALPHA / 255)).astype(np.uint8), ALPHA])


def over_white(colours, alpha=ALPHA):
    return np.broadcast_to(colours * (alpha / 255) + (255 - alpha), BGR.shape)


def by_pillow(samples, kind, **options):
    file = io.BytesIO()
    Image.fromarray(samples).save(file, kind, **options)
    return file.getvalue()


def assert_close(image, expected, tolerance=1):
    assert image.shape == expected.shape and image.dtype == np.uint8
    assert np.abs(image - expected.astype(float)).max() <= tolerance


WITH_ALPHA = {
    "png": (by_pillow(RGBA, "PNG"), BGR),
    "grey png": (by_pillow(GREY_ALPHA, "PNG"), GREY),
    "16-bit png": (encoded(deep(BGRA, 16), ".png"), BGR),
    "12-bit png": (encoded(deep(BGRA, 12), ".png"), BGR),
    "12-bit png with 16-bit alpha": (encoded(np.dstack([deep(BGR, 12), deep(ALPHA, 16)]), ".png"), BGR),
    "16-bit grey png": (png_of(deep(GREY_ALPHA, 16).astype(">u2"), 128, 16, 4), GREY),
    "webp": (by_pillow(RGBA, "WEBP", lossless=True), BGR),
    "jpeg 2000": (by_pillow(RGBA, "JPEG2000"), BGR),
    "tiff": (by_pillow(RGBA, "TIFF", compression="tiff_lzw"), BGR),
    "grey tiff": (by_pillow(GREY_ALPHA, "TIFF"), GREY),
    "premultiplied tiff": (tiff_of(PREMULTIPLIED, 1), BGR),
    "16-bit tiff": (tiff_of(deep(RGBA, 16), 2), BGR),
    "premultiplied 16-bit tiff": (tiff_of(deep(PREMULTIPLIED, 16), 1), BGR),
}


@pytest.mark.parametrize("name", WITH_ALPHA)
def test_alpha_is_laid_on_white(name, capfd):
    file, colours = WITH_ALPHA[name]
    assert_close(decode(file), over_white(colours), 1.5)
    assert_close(from_pil(Image.open(io.BytesIO(file))), over_white(colours), 1.5)
    assert capfd.readouterr().err == ""


def test_alpha_of_lossy_and_floating_point_files():
    assert_close(decode(by_pillow(RGBA, "AVIF", quality=100, subsampling="4:4:4", speed=10)), over_white(BGR), 4)
    assert_close(decode(tiff_of(RGBA.astype(np.float32) / 255, 2)), over_white(BGR))


@pytest.mark.parametrize("name", ["tiff", "premultiplied tiff"])
def test_alpha_of_tiffs_past_pillows_limit(name, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    file, colours = WITH_ALPHA[name]
    assert_close(decode(file), over_white(colours), 1.5)


def test_a_deep_grey_tiff_is_refused_rather_than_read_without_its_alpha():
    with pytest.raises(ImageError, match="grey and alpha"):
        decode(tiff_of(deep(GREY_ALPHA, 16), 2))


def test_alpha_of_heic():
    """The file is blue, in three upright stripes whose alpha is 0, 128 and 255. It was written with pillow-heif."""
    image = decode(Path(__file__).with_name("transparent.heic").read_bytes())
    assert_close(image[8, [3, 18, 33]], np.array([[255, 255, 255], [227, 127, 127], [200, 0, 0]]))


@pytest.mark.parametrize("mode", ["RGBA", "RGBa", "LA", "La"])
def test_pil_images_in_memory(mode):
    grey = mode.startswith("L")
    image = Image.fromarray(GREY_ALPHA if grey else RGBA).convert(mode)
    assert_close(from_pil(image), over_white(GREY if grey else BGR), 2)


@pytest.mark.parametrize(
    ("bits", "colour_type", "row", "key", "visible"),
    [
        (2, 0, np.uint8([0b01_10_0000]), [1], [170] * 3),
        (8, 0, np.uint8([7, 8]), [7], [8] * 3),
        (16, 0, np.array([7, 51400], ">u2"), [7], [200] * 3),
        (8, 2, np.uint8([1, 2, 3, 3, 2, 1]), [1, 2, 3], [1, 2, 3]),
        (16, 2, np.array([1, 2, 3, 51400, 514, 257], ">u2"), [1, 2, 3], [1, 2, 200]),
    ],
)
def test_the_transparent_colour_of_a_png(bits, colour_type, row, key, visible):
    file = png_of([row], 2, bits, colour_type, png_chunk(b"tRNS", struct.pack(f">{len(key)}H", *key)))
    assert decode(file).tolist() == [[[255] * 3, visible]]
    if bits >= 8:  # Pillow overlooks the key of fewer bits
        assert from_pil(Image.open(io.BytesIO(file))).tolist() == [[[255] * 3, visible]]


@pytest.mark.parametrize(("kind", "transparency", "second"), [("GIF", 0, 0), ("PNG", 0, 0), ("PNG", b"\0\x80", 127)])
def test_transparent_entries_of_a_palette(kind, transparency, second):
    image = Image.frombytes("P", (3, 1), b"\0\1\2")
    image.putpalette([9, 9, 9, 0, 0, 0, 10, 20, 30])
    file = io.BytesIO()
    image.save(file, kind, transparency=transparency)
    expected = [[[255] * 3, [second] * 3, [30, 20, 10]]]
    assert decode(file.getvalue()).tolist() == from_pil(Image.open(file)).tolist() == expected


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_every_frame_is_laid_on_white(kind, tmp_path):
    frames = [Image.new("RGBA", (32, 16)) for _ in range(2)]
    for number, frame in enumerate(frames):
        frame.paste((0, 0, 0, 255), (16 * number, 0, 16 * number + 16, 16))
    options = {"disposal": 2} if kind == "GIF" else {"lossless": True}
    frames[0].save(tmp_path / "a", kind, save_all=True, append_images=frames[1:], **options)
    assert [frame[0, [0, 31], 0].tolist() for _, frame in read_pages(str(tmp_path / "a"))] == [[0, 255], [255, 0]]


def test_a_fourth_channel_that_is_not_alpha_is_dropped(capfd):
    unused = np.dstack([BGR, np.zeros_like(GREY)])
    stray_key = png_chunk(b"tRNS", b"\0")
    assert np.array_equal(from_array(unused), BGR)
    for file in (
        encoded(unused, ".bmp"),
        tiff_of(RGBA, 0),
        tiff_of(deep(RGBA, 16), 0),
        png_of(BGR[..., ::-1], 128, 8, 2, stray_key),
    ):
        assert np.array_equal(decode(file), BGR)
    assert capfd.readouterr().err == ""


def test_the_model_sees_black_shapes_on_a_transparent_ground(demo_model):
    with Detector(demo_model) as detector:
        scene = cv2.imread(str(SCENES[0]))
        alpha = np.zeros(scene.shape[:2], np.uint8)
        cv2.circle(alpha, (200, 240), 70, 255, cv2.FILLED)
        found = detector(encoded(np.dstack([np.zeros_like(scene), alpha]), ".png"))
        assert found.class_name == ["circle"]
        assert_same(found, detector(np.dstack([~alpha] * 3)))
