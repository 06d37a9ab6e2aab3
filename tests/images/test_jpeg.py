import io
import random
import struct

import pytest
from PIL import Image

from pipeline.images.jpeg import exif_orientation, gpu_header
from tests.images import forms
from tests.images.forms import saved
from tests.support import SCENES

SCENE = forms.scene(240, 320)


def test_headers_agree_with_pillow():
    files = [path.read_bytes() for path in SCENES]
    files += [saved(SCENE, "JPEG", orientation=orientation) for orientation in forms.STORED]
    files += [saved(SCENE, "JPEG", "L"), saved(SCENE, "JPEG", subsampling=1), saved(SCENE, "JPEG") + b"trailer"]
    for file in files:
        image = Image.open(io.BytesIO(file))
        assert gpu_header(file) == (*image.size, image.getexif().get(0x0112) or 1)


def test_only_plain_complete_files_go_to_the_hardware():
    plain = saved(SCENE, "JPEG", quality=95)
    thumbnail = b"\xff\xe1" + struct.pack(">H", 8) + b"\xff\xd8..\xff\xd9"
    files = {
        **forms.damaged_jpegs(plain),
        "an end marker only in the metadata": plain[:2] + thumbnail + plain[2:-500],
        "progressive": saved(SCENE, "JPEG", progressive=True),
        "cmyk": saved(SCENE, "JPEG", "CMYK"),
        "rgb": saved(SCENE, "JPEG", keep_rgb=True),
        "tiny": saved(SCENE[:1, :1], "JPEG"),
        "png": saved(SCENE, "PNG"),
        "empty": b"",
        "arithmetic": plain.replace(b"\xff\xc0\0\x11\x08", b"\xff\xc9\0\x11\x08"),
        "12 bits": plain.replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"),
    }
    assert gpu_header(plain) == (320, 240, 1)
    assert [name for name, file in files.items() if gpu_header(file)] == []


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("stored", "meant"), [(0, 1), (3, 3), (8, 8), (9, 1)])
def test_exif_in_either_byte_order(order, stored, meant):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x0112] = order, "maker", stored
    assert exif_orientation(exif.tobytes()) == meant


def test_the_parser_survives_any_header():
    chance, file = random.Random(0), saved(forms.scene(32, 48), "JPEG", orientation=6)
    assert not any(gpu_header(file[:length]) for length in range(len(file)))
    accepted = 0
    for _ in range(5000):
        mutated = bytearray(file)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(chance.choice([60, 700]))
            mutated[at : at + chance.randint(0, 2)] = bytes([chance.choice([0, 255, chance.randrange(256)])])
        if header := gpu_header(bytes(mutated)):
            assert min(header) >= 1 and header.orientation <= 8
            accepted += 1
    assert 100 < accepted < 4000
