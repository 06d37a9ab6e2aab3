"""The kernel that checks JPEG data, against libjpeg-turbo."""

import io

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from pipeline.images.jpeg import gpu_header, layout
from tests.support import SCENES, photos

pytestmark = pytest.mark.gpu


def by_kernel(files):
    from pipeline.gpu.cuda import Gpu
    from pipeline.gpu.kernels.scan import ScanKernel
    from pipeline.gpu.memory import PinnedBuffer

    gpu = Gpu()
    sizes = np.array([len(file) for file in files])
    with gpu.current():
        buffer = PinnedBuffer(gpu, int(sizes.sum()))
        buffer.host[:] = np.frombuffer(b"".join(files), np.uint8)
        kernel = ScanKernel(gpu, gpu.stream())
        kernel.start(buffer, np.cumsum(sizes) - sizes, sizes)
        return list(map(bool, kernel.result(True)))


def by_libjpeg(file):
    try:
        return simplejpeg.decode_jpeg(file) is not None
    except ValueError:
        return False


def forms():
    photo, flat = Image.open(SCENES[1]), Image.new("RGB", (900, 700), "grey")
    for image in (photo, photo.convert("L"), photo.resize((17, 23)), photo.resize((2001, 1499)), flat):
        for options in (
            {"subsampling": 0, "quality": 100},
            {"subsampling": 1, "optimize": True},
            {"subsampling": 2, "quality": 5},
            {"restart_marker_blocks": 1},
            {"restart_marker_rows": 2, "quality": 95},
        ):
            image.save(file := io.BytesIO(), "JPEG", **options)
            yield file.getvalue()


def test_whole_files_pass():
    files = [file for file in forms() if gpu_header(file)]
    files.append(files[0] + b"trailer\xff\xd9")
    assert len(files) > 20 and all(by_kernel(files))


def test_other_encoders_files_pass():
    files = [file for file in (path.read_bytes() for path in photos(404)) if gpu_header(file)]
    assert len(files) > 395 and all(by_kernel(files))


def test_whatever_libjpeg_finds_damaged_is_caught():
    random, damaged = np.random.default_rng(0), []
    for file in [*forms(), *(path.read_bytes() for path in SCENES[:15])]:
        start = layout(file).segments[-1][2]
        at = int(random.integers(start, len(file) - 3))
        junk = random.bytes(300).replace(b"\xff", b"a")
        damaged += [file[:at] + file[-2:], file[:-3] + file[-2:], file[:at] + junk + file[at + 300 :]]
        damaged += [file[:at] + file[at + 1000 :], file[:at] + bytes(2000) + file[at + 2000 :]]
    damaged = [file for file in damaged if gpu_header(file) and not by_libjpeg(file)]
    assert len(damaged) > 100 and not any(by_kernel(damaged))


def test_no_damage_to_a_header_crashes_it():
    random, whole = np.random.default_rng(0), list(forms())[11]
    files = []
    for at in random.integers(2, layout(whole).segments[-1][2], 3000):
        files.append(whole[:at] + random.bytes(1) + whole[at + 1 :])
    *verdicts, last = by_kernel([*filter(gpu_header, files), whole])
    assert last and 100 < verdicts.count(False) < len(verdicts)
