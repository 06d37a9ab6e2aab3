import io
import os
import struct
from contextlib import suppress

import cv2
import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from pipeline import ImageError
from pipeline.images.decode import decode
from pipeline.images.pages import has_pages, read_pages
from tests.images import forms

COLOURS = [(250, 10, 10), (10, 250, 10), (10, 10, 250)]  # RGB
PICTURES = [Image.new("RGB", (48, 32), colour) for colour in COLOURS]


def animation(kind, pictures=PICTURES, **options):
    file = io.BytesIO()
    pictures[0].save(file, kind, save_all=True, append_images=pictures[1:], **options)
    return file.getvalue()


def tiff_of(*pages):
    """Each page is a picture and its tags."""
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for picture, tags in pages:
            picture.save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
    return file.getvalue()


@pytest.fixture
def written(tmp_path):
    def write(content, name="file"):
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_each_frame_of_an_animation_comes_with_its_time(kind, written):
    path = written(animation(kind, duration=[40, 200, 40]))
    times, frames = zip(*read_pages(path), strict=True)
    assert has_pages(path)
    assert times == (0, 0.04, 0.24)
    for frame, colour in zip(frames, COLOURS, strict=True):
        assert frame.shape == (32, 48, 3)
        assert np.abs(frame - np.array(colour[::-1])).max() <= 4


def test_frames_without_a_delay_last_a_tenth_of_a_second(written):
    assert [time for time, _ in read_pages(written(animation("GIF")))] == [0, 0.1, 0.2]


def test_the_fallback_picture_of_an_animated_png_is_no_frame(written):
    frames = read_pages(written(animation("PNG", default_image=True)))
    assert [tuple(frame[0, 0, ::-1]) for _, frame in frames] == COLOURS[1:]


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}])
def test_the_pages_of_a_tiff_may_differ_in_size(options, written):
    pictures = [PICTURES[0], PICTURES[1].resize((24, 16)), PICTURES[2].convert("L")]
    path = written(animation("TIFF", pictures, **options))
    numbers, pages = zip(*read_pages(path), strict=True)
    assert has_pages(path)
    assert numbers == (0, 1, 2)
    for page, picture in zip(pages, pictures, strict=True):
        assert np.array_equal(page[..., ::-1], picture.convert("RGB"))


def test_deep_pages_follow_the_rules_of_single_pictures(tmp_path):
    scenes = [forms.scene() // 3, forms.scene()[::-1] // 3]
    path = str(tmp_path / "stack.tif")
    cv2.imwritemulti(path, [forms.deep(scene, 12) for scene in scenes])
    assert np.array_equal([page for _, page in read_pages(path, 12)], scenes)
    with pytest.raises(ImageError, match="bit_depth"):
        next(read_pages(path))


def test_thumbnails_levels_and_second_views_are_no_pages(written):
    small = PICTURES[0].resize((24, 16))
    files = {kind: forms.saved(forms.scene(), kind) for kind in ("GIF", "PNG", "WEBP", "AVIF", "TIFF", "JPEG")}
    files["mpo"] = animation("MPO")
    files["thumbnail"] = tiff_of((PICTURES[0], {}), (small, {254: 1}))
    files["mask"] = tiff_of((PICTURES[0], {}), (PICTURES[0].convert("1"), {254: 4}))
    unmarked = tiff_of((PICTURES[0], {321: 16}), (small, {}))  # Pillow writes no tile width, so another tag becomes it
    files["unmarked pyramid"] = unmarked.replace(struct.pack("<HHI", 321, 3, 1), struct.pack("<HHI", 322, 3, 1))
    files["empty"] = b""
    assert [name for name, file in files.items() if has_pages(written(file))] == []

    with_thumbnails = tiff_of((PICTURES[0], {}), (small, {254: 1}), (PICTURES[1], {}), (small, {254: 1}))
    assert [tuple(page[0, 0, ::-1]) for _, page in read_pages(written(with_thumbnails))] == COLOURS[:2]


def test_what_is_no_file_has_no_pages(tmp_path):
    os.mkfifo(tmp_path / "pipe.gif")
    assert not any(has_pages(f"{tmp_path}/{name}") for name in ("pipe.gif", "gone.gif", "", "\0"))


def test_a_jpeg_is_not_opened(monkeypatch):
    monkeypatch.setattr(os, "open", lambda *_: pytest.fail("opened"))
    assert not has_pages("photo.JPG")


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.filterwarnings("ignore")
def test_no_cut_loses_frames_in_silence(kind, written):
    """A cut file is read as the detector would read it. It may end early only with an error."""
    file = animation(kind, [picture.resize((8, 8)) for picture in PICTURES])
    silent = []
    for cut in range(1, len(file)):
        path = written(file[:cut])
        with suppress(ImageError):
            frames = list(read_pages(path)) if has_pages(path) else [decode(file[:cut])]
            if len(frames) < len(PICTURES):
                silent.append(cut)
    assert len(silent) == (2 if kind == "GIF" else 0)  # exactly between frames, as a whole GIF may end
