"""Whole JPEGs with flaws give the intact file's pixels, as OpenCV decodes it. Those that lack data are refused."""

import re

import cv2
import numpy as np
import pytest

from pipeline import ImageError
from pipeline.images.decode import decode
from pipeline.images.jpeg import layout
from tests.images import forms
from tests.images.forms import by_opencv, encoded, saved
from tests.support import SCENES

PHOTO = cv2.imread(str(SCENES[0]))
SMALL = cv2.resize(PHOTO, (72, 56), interpolation=cv2.INTER_AREA)
END = b"\xff\xd9"
TRAILER = b"\0\0\x01\x0a\x0e\0\0\0Image_UTC_Data1577836800000SEFHk\0\0\0\x01\0\0\0SEFT"


def without_tables(file):
    """As a frame of Motion JPEG."""
    tables = [(start, end) for marker, start, end in layout(file).segments if marker == 0xC4]
    return file[: tables[0][0]] + file[tables[-1][1] :]


KINDS = {
    "baseline": lambda bgr: saved(bgr, "JPEG", quality=90),
    "optimised": lambda bgr: saved(bgr, "JPEG", quality=90, optimize=True, subsampling=0),
    "grey": lambda bgr: saved(bgr, "JPEG", "L", quality=90),
    "restarts": lambda bgr: saved(bgr, "JPEG", quality=90, restart_marker_blocks=2),
    "progressive": lambda bgr: saved(bgr, "JPEG", quality=90, progressive=True),
    "progressive with restarts": lambda bgr: saved(bgr, "JPEG", quality=90, progressive=True, restart_marker_rows=1),
    "4:1:1": lambda bgr: encoded(bgr, ".jpg", cv2.IMWRITE_JPEG_SAMPLING_FACTOR, 0x411111),
    "motion jpeg": lambda bgr: without_tables(saved(bgr, "JPEG", quality=90)),
}


def noise(size, seed=0):
    """Bytes without a marker."""
    return np.random.default_rng(seed).integers(0, 255, size, np.uint8).tobytes()


def scan_start(file):
    return layout(file).segments[-1][2]


def before_markers(file, surplus):
    """With the surplus before every marker that follows the first scan's header."""
    start = scan_start(file)
    return file[:start] + re.sub(rb"\xff[\xc4\xd0-\xda]", lambda marker: surplus + marker[0], file[start:])


def refused(file):
    try:
        decode(file)
    except ImageError as error:
        assert "truncated or damaged" in str(error)
        return True
    return False


@pytest.mark.parametrize("kind", KINDS)
def test_whole_files_give_the_intact_pixels(kind, capfd):
    file = KINDS[kind](PHOTO)
    flawed = {
        "no end marker": file[:-2],
        "half an end marker": file[:-1],
        "zeros in its place": file[:-2] + bytes(5000),
        "erased flash in its place": file[:-2] + b"\xff" * 5000,
        "a trailer in its place": file[:-2] + TRAILER,
        "binary data in its place": file[:-2] + np.random.default_rng(0).bytes(5000),
        "another picture in its place": file[:-2] + saved(SMALL, "JPEG"),
        "zeros before it": file[:-2] + bytes(3000) + END,
        **{f"{size} bytes before it": file[:-2] + noise(size) + END for size in (1, 9, 40, 20_000)},
        **{f"{size} bytes before each marker": before_markers(file, noise(size)) for size in (1, 40)},
    }
    intact = by_opencv(file)
    assert [name for name, content in flawed.items() if refused(content)] == []
    assert [name for name, content in flawed.items() if not np.array_equal(decode(content), intact)] == []
    assert capfd.readouterr().err == ""


def test_a_cmyk_file_is_repaired_too():
    file = saved(SMALL, "JPEG", "CMYK")
    assert np.array_equal(decode(file[:-2] + TRAILER), decode(file))
    assert refused(file[:-3])


@pytest.mark.parametrize("kind", KINDS)
def test_every_cut_is_refused(kind):
    file = KINDS[kind](SMALL)
    end = len(file) - 2
    assert [cut for cut in range(3, end) if not refused(file[:cut])] == []
    assert [cut for cut in range(3, end - 8, 7) if not refused(file[:cut].ljust(len(file), b"\0"))] == []


@pytest.mark.parametrize("kind", ["restarts", "progressive", "progressive with restarts"])
def test_surplus_bytes_hide_no_later_cut(kind):
    file = KINDS[kind](SMALL)
    first = re.compile(rb"\xff[\xc4\xd0]").search(file, scan_start(file)).start()
    file = file[:first] + noise(20) + file[first:]
    assert not refused(file)
    assert [cut for cut in range(first, len(file) - 2) if not refused(file[:cut])] == []


def test_surplus_bytes_hide_no_lost_interval():
    file = before_markers(KINDS["restarts"](PHOTO), noise(3))
    restarts = [found.start() for found in re.finditer(rb"\xff[\xd0-\xd7]", file)]
    for lost in (1, 2, 8):
        assert refused(file[: restarts[20]] + file[restarts[20 + lost] :])
    assert refused(file[: restarts[20] + 4] + file[restarts[21] :])


@pytest.mark.parametrize("kind", ["baseline", "optimised", "grey", "motion jpeg"])
def test_garbled_data_does_not_pass_for_surplus_bytes(kind):
    file = KINDS[kind](PHOTO)
    for at in range(2000, len(file) - 3000, 1500):
        assert refused(file[:at] + file[at - 900 :]), "a piece is doubled"
        assert refused(file[:at] + noise(4 * len(file), at)), "the rest is other data"
    assert all(map(refused, forms.garbled_jpegs(file).values()))
