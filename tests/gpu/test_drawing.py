"""Drawings from the GPU, against those of OpenCV."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import simplejpeg
from PIL import Image

from pipeline import Detections
from pipeline.files import sha256
from pipeline.images.pictures import DeviceImage
from pipeline.outputs.drawing.annotate import annotate, pen_width, whole_boxes
from pipeline.ownership import read_manifest
from tests.support import DEMO, SCENES, cli

pytestmark = pytest.mark.gpu
NAMES = ("cat", "собака", "a long name with spaces")


def made_up(seed, width, height, count, source=None):
    """Boxes of any size, many of which touch the image's edges."""
    random = np.random.default_rng(seed)
    corners = np.sort(random.uniform(-0.2, 1.2, (count, 2, 2)), axis=1).clip(0, 1) * (width, height)
    scores = np.sort(random.uniform(0.25, 1, count))[::-1].astype(np.float32)
    classes = random.integers(0, len(NAMES), count, np.int32)
    return Detections(corners.reshape(-1, 4).astype(np.float32), scores, classes, NAMES, width, height, source)


def assert_looks_like(jpeg, photo, found):
    """Compared with the CPU's drawing as a JPEG, everywhere. A missing line or label would differ by far more."""
    _, theirs = cv2.imencode(".jpg", annotate(photo, found))
    expected = cv2.imdecode(theirs, cv2.IMREAD_COLOR)
    difference = cv2.blur(cv2.absdiff(simplejpeg.decode_jpeg(jpeg, "BGR", strict=True), expected), (9, 9))
    assert difference.mean() < 3
    assert difference.max() < 45
    if len(found):
        assert cv2.blur(cv2.absdiff(photo, expected), (9, 9)).max() > 100


@pytest.fixture(params=["HARDWARE", "CUDA"])
def drawers(request):
    from pipeline.backends.tensorrt.drawing import open_drawers
    from pipeline.gpu import nvjpeg
    from pipeline.gpu.cuda import Gpu

    codec = nvjpeg.Codec(Gpu(), getattr(nvjpeg, request.param))
    if not codec.available:
        pytest.skip("needs a hardware JPEG decoder")
    return open_drawers(codec, 1)


@pytest.mark.parametrize(("width", "height", "count"), [(640, 480, 40), (2001, 1203, 300), (30, 11, 3), (64, 64, 0)])
def test_the_kernel_paints_what_opencv_does_but_for_corners(width, height, count):
    from pipeline.backends.tensorrt.drawing import add_drawing
    from pipeline.gpu.cuda import Gpu
    from pipeline.gpu.kernels.paint import Painting, PaintKernel
    from pipeline.gpu.memory import ArrayLayout, PackedArrays

    gpu = Gpu()
    photo = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    results = [made_up(seed, width, height, count) for seed in range(3)]
    with gpu.current():
        stream = gpu.stream()
        images = PackedArrays(gpu, [ArrayLayout(photo.shape, np.uint8)] * len(results))
        painting = Painting()
        for rgb, pointer, found in zip(images.host, images.pointers, results, strict=True):
            rgb[:] = photo[..., ::-1]
            add_drawing(painting, DeviceImage(pointer, width, height, 3 * width, 3, 1), found)
        images.upload(stream)
        kernel = PaintKernel(gpu, stream)
        kernel.start(painting)
        images.download(stream)
        stream.synchronize()

    reach = (pen_width(width, height) + 1) // 2
    for rgb, found in zip(images.host, results, strict=True):
        difference = cv2.absdiff(rgb[..., ::-1].copy(), annotate(photo, found))
        for box in whole_boxes(found):
            for x in box[::2]:
                for y in box[1::2]:
                    difference[max(0, y - reach) : y + reach + 1, max(0, x - reach) : x + reach + 1] = 0
        assert difference.max() <= 1


def test_files_of_any_size_and_sampling_are_drawn(drawers, tmp_path):
    scene = cv2.GaussianBlur(cv2.imread(str(SCENES[0])), (0, 0), 2)
    sizes = [(640, 480), (333, 251), (4000, 3000), (97, 75)] + [(500, 375)] * 20
    results = []
    for number, size in enumerate(sizes):
        path = tmp_path / f"{number}.jpg"
        sampling = ["420", "444", "422", "Gray"][number % 4]
        path.write_bytes(simplejpeg.encode_jpeg(cv2.resize(scene, size), 95, "BGR", sampling))
        results.append(made_up(number, *size, 0 if number == 5 else 4, str(path)))
    drawings = drawers(results)
    assert sorted(drawings) == list(range(len(sizes)))
    for index, found in enumerate(results):
        assert_looks_like(drawings[index], cv2.imread(found.source), found)


def test_what_the_gpu_cannot_draw_is_left_to_the_cpu(drawers, tmp_path):
    photo = Image.open(SCENES[0]).resize((320, 320))
    upside_down = Image.Exif()
    upside_down[0x0112] = 3
    photo.save(tmp_path / "good.jpg")
    photo.save(tmp_path / "turned.jpg", exif=upside_down)
    photo.save(tmp_path / "misnamed.jpg", "PNG")
    photo.resize((320, 200)).save(tmp_path / "replaced.jpg")
    whole = (tmp_path / "good.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2] + whole[-2:])
    names = ("turned", "misnamed", "replaced", "good", "cut", "gone")
    results = [made_up(0, 320, 320, 2, str(tmp_path / f"{name}.jpg")) for name in names]
    posed = replace(results[3], keypoints=np.zeros((2, 17, 3), np.float32))
    assert list(drawers([*results, posed])) == [3]
    assert drawers([posed]) == {}


def test_a_large_job_draws_on_the_gpu_and_owns_its_drawings(exported, built, tmp_path):
    photos = tmp_path / "photos"
    (photos / "below").mkdir(parents=True)
    for number in range(300):
        folder = photos / "below" if number % 2 else photos
        (folder / f"{number}.jpg").write_bytes(SCENES[number % len(SCENES)].read_bytes())
    cv2.imwrite(str(photos / "50.png"), cv2.imread(str(SCENES[0])))
    (photos / "51.jpg").write_bytes(b"no picture")
    done = cli("detect", photos, "--model", built(exported(DEMO)), "--draw", tmp_path / "drawn")
    assert done.returncode == 1 and "on the CPU" not in done.stderr

    records = [record for record in map(json.loads, done.stdout.splitlines()) if "error" not in record]
    entries = read_manifest(tmp_path / "drawn")
    assert len(records) == len(entries) == 301
    assert all(entry.sha256 == sha256(tmp_path / "drawn" / name) for name, entry in entries.items())
    for record in records:
        drawing = cv2.imread(record["source"].replace(str(photos), str(tmp_path / "drawn")))
        changed = cv2.absdiff(drawing, cv2.imread(record["source"])).max(axis=2) > 25
        edges = [changed[round(box[1]) : round(box[3]), round(box[0])] for box in boxes_of(record)]
        assert np.concatenate(edges).mean() > 0.7

    small = cli("detect", photos / "0.jpg", "--model", built(exported(DEMO)), "--draw", tmp_path / "small")
    assert small.returncode == 0
    assert sha256(tmp_path / "small/0.jpg") != entries["0.jpg"].sha256  # another encoder


def boxes_of(record):
    return [detection["box"] for detection in record["detections"]]
