"""`Detector(tile=...)` on both back ends, with the demo model on a drawn picture."""

import io
import json
import subprocess
import sys
import threading
import tracemalloc
from contextlib import closing

import cv2
import numpy as np
import pytest
import simplejpeg
from PIL import Image

from pipeline import Detector, batching
from pipeline.backends import open_backend, tiled
from pipeline.backends.base import BackendOptions
from pipeline.errors import ImageError, QueueFullError
from pipeline.results import Failure
from tests.support import DEMO, ROOT, assert_same, data, iou
from tests.video import clips

WIDTH = 760
HEIGHT = 610
BACKGROUND = 200
PEOPLE = ["000000010764.jpg", "000000296222.jpg", "000000386912.jpg"]  # each has a large one in its middle


@pytest.fixture(scope="module")
def drawing():
    """BGR pixels with circles and squares, many on seams, and their labels as rows of x1, y1, x2, y2 and class."""
    rng = np.random.default_rng(0)
    pixels = np.full((HEIGHT, WIDTH, 3), BACKGROUND, np.uint8)
    labels = []
    for number, (row, column) in enumerate(np.ndindex(4, 5)):
        x, y = (np.array([column, row]) * 150 + rng.integers(50, 110, 2)).tolist()
        radius = int(rng.integers(26, 34))
        kind = number % 2
        if kind == 0:
            cv2.circle(pixels, (x, y), radius, (30, 40, 220), cv2.FILLED, cv2.LINE_AA)
        else:
            pixels[y - radius : y + radius, x - radius : x + radius] = (150, 30, 20)
        labels.append([x - radius, y - radius, x + radius, y + radius, kind])
    return pixels, np.array(labels)


@pytest.fixture(scope="module")
def detector(demo_model):
    with Detector(demo_model, tile=True, conf=0.5) as opened:
        yield opened


def assert_finds(found, labels):
    """Each label once, and nothing else."""
    overlaps = iou(labels[:, :4], found.xyxy) * (labels[:, 4:] == found.class_id)
    assert overlaps.max(axis=1).min() > 0.75
    assert len(found) == len(labels)


def jpeg(pixels, orientation=1):
    """A JPEG that shows `pixels` once it is turned as its EXIF orientation says."""
    turns = Image.Transpose
    undo = [None, turns.FLIP_LEFT_RIGHT, turns.ROTATE_180, turns.FLIP_TOP_BOTTOM]
    undo += [turns.TRANSPOSE, turns.ROTATE_90, turns.TRANSVERSE, turns.ROTATE_270]
    image = Image.fromarray(pixels[..., ::-1])
    if orientation > 1:
        image = image.transpose(undo[orientation - 1])
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = io.BytesIO()
    image.save(file, "JPEG", quality=95, exif=exif)
    return file.getvalue()


def test_objects_on_seams_come_out_once_and_whole(detector, drawing):
    pixels, labels = drawing
    found = detector(pixels)
    assert (found.width, found.height, found.truncated) == (WIDTH, HEIGHT, False)
    assert_finds(found, labels)


def test_every_orientation_gives_the_upright_objects(detector, drawing):
    pixels, labels = drawing
    results = list(detector.stream([jpeg(pixels, orientation) for orientation in range(1, 9)]))
    assert len(results) == 8
    for found in results:
        assert_finds(found, labels)


def test_every_kind_of_input_keeps_its_place_and_its_pixels(detector, drawing, tmp_path):
    pixels, labels = drawing
    cv2.imwrite(str(tmp_path / "drawing.png"), pixels)
    good = [jpeg(pixels), tmp_path / "drawing.png", pixels, Image.fromarray(pixels[..., ::-1])]
    bad = [tmp_path / "missing.jpg", b"no image", np.zeros((3, 9, 9)), object()]
    inputs = [item for pair in zip(good, bad, strict=True) for item in pair]
    for results in (list(detector.stream(inputs)), list(detector.stream(iter(inputs)))):
        assert [isinstance(result, Failure) for result in results] == [False, True] * 4
        for found in results[::2]:
            assert_finds(found, labels)


def test_submitted_pictures_keep_their_own_classes_and_pixels(detector, drawing):
    pixels, labels = drawing
    buffer = pixels.copy()
    futures = [detector.submit(buffer, classes=classes) for classes in [0, [0, 1]] * 4]
    buffer[:] = 0
    for future, expected in zip(futures, [labels[labels[:, 4] == 0], labels] * 4, strict=True):
        assert_finds(future.result(), expected)


def test_pictures_that_share_launches_keep_their_own_classes(demo_model, drawing):
    pixels, labels = drawing
    min_scores = np.where([[1, 0, 0, 0], [0, 0, 1, 0], [1, 1, 0, 0]], 0.5, np.inf).astype(np.float32)
    with closing(open_backend(demo_model, BackendOptions(tile=True, batch=5))) as backend:
        found = backend.run([pixels, b"no image", pixels], min_scores, alone=True)
    assert_finds(found.image(0), labels[labels[:, 4] == 0])
    assert isinstance(found.image(1), Failure)
    assert_finds(found.image(2), labels)


def test_a_thread_that_outlives_the_main_one_can_use_tiles(exported, drawing):
    pixels, labels = drawing
    program = """if True:
        import sys, threading
        from pipeline import Detector
        picture = sys.stdin.buffer.read()
        def detect():
            threading.main_thread().join()
            detector = Detector(sys.argv[1], tile=True, conf=0.5, batch=2)
            print([len(found) for found in detector([picture] * 2)])
        threading.Thread(target=detect).start()
    """
    words = [sys.executable, "-c", program, exported(DEMO)]
    done = subprocess.run(words, cwd=ROOT, input=jpeg(pixels), capture_output=True, timeout=900)
    assert done.stdout, done.stderr.decode()
    assert json.loads(done.stdout) == [len(labels)] * 2


def test_a_class_that_is_left_out_does_not_pass_for_another(detector, drawing):
    pixels, labels = drawing
    assert_finds(detector(pixels, classes="square"), labels[labels[:, 4] == 1])


def test_video_frames_are_tiled(detector, drawing, tmp_path):
    pixels, labels = drawing
    clips.write(tmp_path / "clip.mp4", [pixels] * 3)
    frames = list(detector.stream(tmp_path / "clip.mp4"))
    assert [found.frame for found in frames] == [0, 1, 2]
    for found in frames:
        assert_finds(found, labels)


def test_a_picture_that_fits_into_a_tile_gives_what_it_gives_without_tiles(demo_model, detector, drawing):
    small = drawing[0][:192, 20:276]
    with Detector(demo_model, conf=0.5) as plain:
        expected = plain(small)
    assert len(expected) > 1
    assert_same(detector(small), expected)


def test_the_limit_on_objects_counts_for_each_tile(demo_model, drawing):
    with Detector(demo_model, tile=True, max_det=1) as limited:
        found = limited(drawing[0])
    assert 5 < len(found) <= 13
    assert not found.truncated


def test_ctrl_c_does_not_wait_for_the_remaining_tiles(exported):
    with pytest.raises(KeyboardInterrupt), Detector(exported(DEMO), tile=32) as detector:
        future = detector.submit(np.zeros((2000, 2000, 3), np.uint8))
        raise KeyboardInterrupt
    assert "interrupted" in str(future.exception())


def test_a_picture_with_too_many_tiles_fails_alone(demo_model):
    with Detector(demo_model, tile=32, tile_overlap=0.9) as detector:
        with pytest.raises(ImageError, match="tiles, over the limit"):
            detector(np.zeros((600, 600, 3), np.uint8))
        results = detector.stream([np.zeros((600, 600, 3), np.uint8), np.zeros((32, 34, 3), np.uint8)])
        assert [isinstance(result, Failure) for result in results] == [True, False]


def test_pictures_wait_for_memory_before_they_are_decoded(exported, drawing, monkeypatch):
    pixels, labels = drawing
    monkeypatch.setattr(tiled, "HOST_BYTES", pixels.size)
    monkeypatch.setattr(tiled, "GROUP_BYTES", pixels.size)
    steps = []
    for name in ("load_pixels", "merge_views"):

        def noted(*arguments, name=name, function=getattr(tiled, name)):  # noqa: B008
            steps.append(name)
            return function(*arguments)

        monkeypatch.setattr(tiled, name, noted)
    with Detector(exported(DEMO), tile=True, conf=0.5, batch=2) as detector:
        for found in detector.stream([jpeg(pixels)] * 4):
            assert_finds(found, labels)
    assert steps == ["load_pixels", "merge_views"] * 4


@pytest.fixture
def held_back(exported, monkeypatch):
    """A detector with room for the copies of two pictures, a picture, and the event before which none is merged."""
    picture = np.full((100, 400, 3), BACKGROUND, np.uint8)
    monkeypatch.setattr(batching, "MAX_COPIED_BYTES", 2 * picture.size)
    go = threading.Event()
    merge_views = tiled.merge_views

    def merge_later(*arguments):
        assert go.wait(20)
        return merge_views(*arguments)

    monkeypatch.setattr(tiled, "merge_views", merge_later)
    with Detector(exported(DEMO), tile=True, batch=4) as detector:
        yield detector, picture, go
        go.set()


def test_submitted_arrays_wait_for_memory(held_back):
    detector, picture, go = held_back
    futures = [detector.submit(picture, block=False) for _ in range(2)]
    with pytest.raises(QueueFullError, match="of pixels are waiting"):
        detector.submit(picture, block=False)
    futures.append(detector.submit(jpeg(picture), block=False))  # a file waits for memory when it is decoded
    go.set()
    futures += [detector.submit(picture) for _ in range(6)]
    assert [future.result(20).width for future in futures] == [400] * 9


def test_a_generator_is_read_no_further_ahead_than_memory_allows(held_back):
    detector, picture, go = held_back
    were_held_back = []

    def pictures():
        for _ in range(9):
            were_held_back.append(not go.is_set())
            yield picture

    threading.Timer(0.5, go.set).start()
    assert [found.width for found in detector.stream(pictures())] == [400] * 9
    assert sum(were_held_back) <= 2


def test_250_megapixels_stay_within_the_memory_bound(demo_model, drawing, monkeypatch):
    pixels, labels = drawing
    picture = np.full((12_500, 20_000, 3), BACKGROUND, np.uint8)
    picture[-4 * HEIGHT :, -4 * WIDTH :] = cv2.resize(pixels, None, fx=4, fy=4)
    file = simplejpeg.encode_jpeg(picture, 90, "BGR", "420")
    del picture

    gpu_bytes = []
    with Detector(demo_model, tile=1024, conf=0.5, classes=0) as detector:
        if demo_model.suffix == ".engine":
            from pipeline.gpu.memory import Buffer

            allocate = Buffer.__init__

            def counted(buffer, gpu, size):
                gpu_bytes.append(size)
                allocate(buffer, gpu, size)

            monkeypatch.setattr(Buffer, "__init__", counted)
        tracemalloc.start()
        try:
            found = detector(file)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    corner = np.array([20_000 - 4 * WIDTH, 12_500 - 4 * HEIGHT] * 2 + [0])
    assert_finds(found, labels[labels[:, 4] == 0] * [4, 4, 4, 4, 1] + corner)
    assert peak < 900e6  # its pixels take 750e6
    assert sum(gpu_bytes) < 200e6


@pytest.mark.gpu
def test_an_array_on_the_gpu_is_cut_where_it_lies(exported, tuned, drawing):
    torch = pytest.importorskip("torch")
    pixels, labels = drawing
    planes = torch.from_numpy(np.ascontiguousarray(pixels.transpose(2, 0, 1))).cuda()
    with Detector(tuned(exported(DEMO)), tile=True, conf=0.5) as detector:
        assert_finds(detector(planes.permute(1, 2, 0)), labels)


def on_seams(model):
    """Each sure object of some photos: as found in its photo alone, as found with tiles, and the photo's left edge.

    For the tiles, the photos lie in a strip, each with a seam through its middle.
    """
    strip = np.full((640, 128 + 512 * 12, 3), 114, np.uint8)
    lefts = [256, 2304, 4352]
    for name, left in zip(PEOPLE, lefts, strict=True):
        photo = cv2.imread(str(data("coco-val", "images", name)))
        strip[: photo.shape[0], left : left + photo.shape[1]] = photo
    with Detector(model, conf=0.8) as plain:
        alone = [plain(strip[:, left : left + 640]) for left in lefts]
    with Detector(model, tile=True) as detector:
        tiled_result = detector(strip)
    pairs = []
    for found, left in zip(alone, lefts, strict=True):
        for index in range(len(found)):
            nearest = iou(found.xyxy[index] + [left, 0, left, 0], tiled_result.xyxy).argmax()
            pairs.append((found[[index]], tiled_result[[nearest]], left))
    assert len(pairs) >= 3
    return pairs


def test_masks_on_seams_are_those_of_the_photo_alone(runnable):
    overlaps = []
    for expected, found, left in on_seams(runnable("yolov8n-seg.pt")):
        mask = found.mask[0]
        shared = (mask[:, left : left + 640] & expected.mask[0]).sum()
        overlaps.append(shared / (mask.sum() + expected.mask.sum() - shared))
    assert np.median(overlaps) > 0.85


def test_keypoints_on_seams_are_those_of_the_photo_alone(runnable):
    errors = []
    for expected, found, left in on_seams(runnable("yolo11n-pose.pt")):
        visible = expected.keypoints[0, :, 2] > 0.8
        distances = np.linalg.norm(found.keypoints[0, :, :2] - [left, 0] - expected.keypoints[0, :, :2], axis=1)
        errors.append(distances[visible].mean() / np.linalg.norm(expected.xyxy[0, 2:] - expected.xyxy[0, :2]))
    assert np.median(errors) < 0.04
