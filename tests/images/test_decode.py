import io
import os
import random
import re
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import cv2
import numpy as np
import pi_heif
import pytest
from PIL import Image, ImageOps

from pipeline import ImageError
from pipeline.concurrency import Budget
from pipeline.images import decode as decoding
from pipeline.images.decode import decode, from_array, from_pil, read
from tests.images import forms
from tests.images.forms import by_opencv, deep, encoded, saved
from tests.support import ROOT, SCENES

SCENE = forms.scene()
JPEG = saved(forms.scene(240, 320), "JPEG", quality=95)


def distance(a, b):
    assert a.shape == b.shape and a.dtype == np.uint8
    return np.abs(a.astype(int) - b)


@pytest.mark.parametrize(("name", "file"), forms.lossless_forms(SCENE).items(), ids=lambda x: x if x == str(x) else "")
def test_lossless_forms_give_the_very_pixels(name, file, capfd):
    assert distance(decode(file), SCENE).max() == 0
    if name not in ("12 bits.ppm", "12 bits declared.ppm", "float.tiff", "float 255.tiff"):  # beyond Pillow
        assert distance(from_pil(Image.open(io.BytesIO(file))), SCENE).max() == 0
    assert capfd.readouterr().err == ""


def test_lossy_forms_give_the_picture():
    for name, file in {**forms.lossy_forms(SCENE), "j2": saved(SCENE, "JPEG2000")}.items():
        assert distance(decode(file), SCENE).mean() < 3, name
        assert distance(from_pil(Image.open(io.BytesIO(file))), SCENE).mean() < 3, name


def test_photos_have_opencvs_pixels():
    for file in [*map(read, map(str, SCENES)), encoded(SCENE, ".jpg", cv2.IMWRITE_JPEG_SAMPLING_FACTOR, 0x411111)]:
        assert np.array_equal(decode(file), by_opencv(file))


def test_every_file_of_the_format_suite_is_right_or_has_a_reason(capfd):
    refused = {}
    for path in forms.format_suite():
        try:
            image = decode(read(str(path)))
        except ImageError as error:
            refused[path.name] = str(error)
            continue
        if path.suffix == ".heic":
            assert distance(image[..., ::-1], np.array(pi_heif.open_heif(path).to_pillow())).max() <= 1
        elif path.name == "rgb32f_color.tiff":
            assert distance(image, cv2.imread(str(path), cv2.IMREAD_UNCHANGED).clip(0, 1) * 255).max() <= 0.51
        elif path.name in ("hopper_orientation_6.webp", "rot1mir0.avif", "rgb16-565.bmp"):  # OpenCV is off on these
            assert distance(image[..., ::-1], np.array(ImageOps.exif_transpose(Image.open(path)))).max() == 0
        elif path.name in ("tbbn0g04.png", "tbwn0g16.png"):  # their transparent grey is white
            assert distance(image, cv2.imread(str(path))).max() <= 1
        elif Image.open(path).has_transparency_data:
            shown = Image.alpha_composite(
                Image.new("RGBA", image.shape[1::-1], "white"), Image.open(path).convert("RGBA")
            )
            assert distance(image[..., ::-1], np.array(shown)[..., :3]).max() <= 3, path
        else:
            assert distance(image, cv2.imread(str(path))).max() <= 2, path
    assert sorted(refused) == ["16bit.cropped.tif", "testorig12.jpg"]
    assert "bit_depth" in refused["16bit.cropped.tif"] and "12-bit JPEG" in refused["testorig12.jpg"]
    assert capfd.readouterr().err == ""


def test_dark_deep_images_are_refused_until_their_depth_is_given():
    dark = SCENE // 3
    for bits in (10, 12):
        file = encoded(deep(dark, bits), ".png")
        with pytest.raises(ImageError, match="bit_depth"):
            decode(file)
        assert distance(decode(file, bits), dark).max() == 0
    with pytest.raises(ImageError, match="more than 10 bits"):
        decode(encoded(deep(SCENE, 12), ".png"), 10)
    assert distance(decode(saved(SCENE, "PNG"), 12), SCENE).max() == 0
    assert distance(from_array(deep(SCENE // 9, 16)), SCENE // 9).max() == 0


def test_a_hot_pixel_does_not_turn_12_bit_data_black():
    samples = deep(SCENE, 12)
    samples[5, 5] = 65535
    with pytest.raises(ImageError, match="bit_depth"):
        from_array(samples)


@pytest.mark.parametrize(
    ("tag", "value", "cause"), [(284, 2, "separate colour planes"), (262, 5, "CMYK"), (262, 1, "3 bands")]
)
def test_deep_tiffs_that_opencv_misreads_are_refused(tag, value, cause):
    file = encoded(deep(SCENE, 16), ".tif")
    at = file.rindex(struct.pack("<HHI", tag, 3, 1)) + 8
    with pytest.raises(ImageError, match=cause):
        decode(file[:at] + bytes([value]) + file[at + 1 :])


def test_arrays_work_as_files_do():
    grey = SCENE[..., 1]
    opaque = cv2.cvtColor(SCENE, cv2.COLOR_BGR2BGRA)
    assert from_array(SCENE) is SCENE
    for array in (grey, grey[..., None], opaque, opaque[::-1], deep(grey, 12)):
        assert np.array_equal(from_array(array), decode(encoded(np.ascontiguousarray(array), ".png")))
    assert np.array_equal(from_array(grey), np.dstack([grey] * 3))
    assert np.array_equal(from_array(np.dstack([SCENE, grey])), SCENE)
    assert np.array_equal(from_array(SCENE / 255), SCENE)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (SCENE.transpose(2, 0, 1), "channels last"),
        (SCENE[None], "one image"),
        (SCENE[:0], "no pixels"),
        (SCENE.ravel(), "one image"),
        (SCENE.astype(complex), "complex"),
        (SCENE / 127.5 - 1, "normalisation"),
        (SCENE * np.nan, "NaN"),
        (SCENE / 30, "what white is"),
    ],
)
def test_ambiguous_arrays_are_refused(array, cause):
    with pytest.raises(ImageError, match=cause):
        from_array(array)


def test_one_lazy_pil_image_serves_many_threads():
    image = Image.open(SCENES[0])
    with ThreadPoolExecutor(8) as pool:
        assert all(np.array_equal(got, cv2.imread(str(SCENES[0]))) for got in pool.map(from_pil, [image] * 8))


def test_damaged_files_are_refused_in_silence(capfd):
    whole = {**forms.lossless_forms(SCENE), **forms.lossy_forms(SCENE), "gif": saved(SCENE, "GIF")}
    files = {name: file[: len(file) * 3 // 4] for name, file in whole.items()}
    files |= forms.damaged_jpegs(JPEG) | forms.garbled_jpegs(JPEG)
    files["png"] = whole["plain.png"][:500] + b"?" + whole["plain.png"][501:]
    files["heic"] = (ROOT / "tests" / "images" / "transparent.heic").read_bytes()[:-100]
    for name, file in files.items():
        with pytest.raises(ImageError, match="truncated or damaged"):
            pytest.fail(f"{name} gave {decode(file).shape}")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("file", "cause"), [(b"", "empty"), (b"<html>404</html>", "web page"), (b"text", "not a JPEG")]
)
def test_other_content_is_named(file, cause):
    with pytest.raises(ImageError, match=cause):
        decode(file)


def test_a_flipped_bit_in_any_chunk_of_a_png_fails_its_checksum():
    file = cv2.imencode(".png", np.random.default_rng(0).integers(0, 256, (99, 99, 3), np.uint8))[1].tobytes()
    starts = [found.start() for found in re.finditer(b"IDAT", file)]
    assert len(starts) > 2 and decode(file).shape == (99, 99, 3)
    for at in (20, 29, *(start + 9 for start in starts), *(start - 5 for start in starts), len(file) - 1):
        with pytest.raises(ImageError, match="checksum"):
            decode(file[:at] + bytes([file[at] ^ 16]) + file[at + 1 :])


def test_harmless_flaws_are_accepted_but_hide_no_damage(capfd):
    scan = JPEG.index(b"\xff\xda")
    for flawed in (
        JPEG[:scan] + b"\0\0\0" + JPEG[scan:],
        JPEG[: scan + 11] + b"\0\0\0" + JPEG[scan + 14 :],  # as some phones write a scan's header
        JPEG.replace(b"JFIF\0\1", b"JFIF\0\2"),
        JPEG[:-2] + bytes(700) + JPEG[-2:],
    ):
        assert np.array_equal(decode(flawed), decode(JPEG))
        with pytest.raises(ImageError):
            decode(flawed[:5000] + flawed[-2:])
    png = saved(SCENE, "PNG")
    assert np.array_equal(decode(png[:33] + forms.png_chunk(b"iCCP", b"bad\0\0profile") + png[33:]), SCENE)
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("ignore")
def test_mutated_files_give_an_image_or_an_image_error():
    chance, small = random.Random(0), forms.scene(24, 32)
    decoded = 0
    for file in [*forms.lossless_forms(small).values(), *forms.lossy_forms(small).values()] * 10:
        mutated = bytearray(file)
        mutated[chance.randrange(min(len(file), 300))] ^= 1 << chance.randrange(8)
        with suppress(ImageError):
            image = decode(bytes(mutated))
            assert image.dtype == np.uint8 and image.shape[2] == 3
            decoded += 1
    assert 20 < decoded < 390


def test_the_pixel_limit_is_checked_from_the_header_under_a_memory_cap(tmp_path):
    frame = JPEG.index(b"\xff\xc0") + 5
    files = {
        "a.png": forms.black_png(20000, 20000),
        "b.jpg": JPEG[:frame] + struct.pack(">HH", 20000, 20000) + JPEG[frame + 4 :],
        "c.bmp": (bmp := saved(SCENE, "BMP"))[:18] + struct.pack("<II", 20000, 20000) + bmp[26:],
        "d.ppm": b"P6 20000 20000 255\n...",
        "legal.png": forms.black_png(16320, 12240),  # a 200-megapixel phone's
    }
    program = """if True:
        import resource, sys, cv2, PIL.Image
        from pipeline.images.decode import ImageError, decode, read
        PIL.Image.init()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 150_000_000,) * 2)
        for path in sys.argv[1:]:
            try:
                decode(read(path))
            except ImageError as error:
                print(error)
    """
    words = [sys.executable, "-c", program, *forms.write_all(tmp_path, files)]
    *huge, legal = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(huge) == 4 and all("20000x20000 pixels, over the limit of 250 megapixels" in line for line in huge)
    assert "not enough memory" in legal


def test_the_budget_admits_only_what_fits():
    budget, entered = Budget(10), threading.Event()

    def enter():
        with budget.hold(20):
            entered.set()

    with budget.hold(6), budget.hold(4):
        threading.Thread(target=enter).start()
        assert not entered.wait(0.1)
    assert entered.wait(30)


def test_read_names_what_is_wrong(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe.jpg")
    (tmp_path / "large.jpg").write_bytes(bytes(101))
    monkeypatch.setattr(decoding, "MAX_BYTES", 100)
    for name, cause in {
        "gone": "No such file",
        "": "folder",
        "pipe.jpg": "pipe",
        "large.jpg": "limit",
        "\0": "null",
    }.items():
        with pytest.raises(ImageError, match=cause):
            read(f"{tmp_path}/{name}")


def test_imaging_libraries_are_not_imported_until_needed():
    program = "import sys, pipeline.images.pages, pipeline.sources, pipeline.outputs.records; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True).stdout.split()
    assert "numpy" in loaded and not {"cv2", "PIL", "simplejpeg", "pi_heif"} & set(loaded)
