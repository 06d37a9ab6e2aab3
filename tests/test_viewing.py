"""Drawing, cropping and recording the results of a detector."""

import gc
import json
import math
import pickle
import weakref

import cv2
import numpy as np
import pytest
from PIL import Image

from pipeline import Detections, Detector, ImageError
from pipeline.cli import main
from pipeline.viewing import originals
from tests.support import DEMO, ROOT, SCENES


@pytest.fixture(scope="module")
def detector(exported):
    with Detector(exported(DEMO)) as detector:
        yield detector


@pytest.fixture
def scene():
    return cv2.imread(str(SCENES[0]))


def assert_crops(found, pixels):
    assert len(found) > 0
    for crop, (left, top, right, bottom) in zip(found.crops(), found.xyxy, strict=True):
        assert np.array_equal(crop, pixels[int(top) : math.ceil(bottom), int(left) : math.ceil(right)])


def test_the_record_and_the_drawing_are_those_of_detect(detector, scene, tmp_path):
    path = tmp_path / "scene.png"
    cv2.imwrite(str(path), scene)
    words = ["detect", path, "--model", detector.model, "--out", tmp_path / "a.jsonl", "--draw", tmp_path / "drawn"]
    assert main(list(map(str, words))) == 0
    found = detector(path)
    assert found.to_dict() == json.loads((tmp_path / "a.jsonl").read_text())
    assert np.array_equal(found.plot(), cv2.imread(str(tmp_path / "drawn" / "scene.png")))


def test_every_form_of_an_image_can_be_drawn_and_cropped(detector, scene, tmp_path):
    path = tmp_path / "turned.png"
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(scene[..., ::-1])).save(path, exif=exif)
    untouched = scene.copy()
    forms = [path, bytearray(path.read_bytes()), Image.open(path), scene, cv2.cvtColor(scene, cv2.COLOR_BGR2BGRA)]
    results = [*map(detector, forms), *detector(forms), *(detector.submit(form).result() for form in forms)]
    results += [*detector.stream(forms), *detector.stream(iter(forms), keep_frames=True)]
    for found in results:
        assert_crops(found, scene)
        assert_crops(found[1:], scene)
        assert np.array_equal(found.plot(), results[0].plot())
    assert (results[0].plot() != scene).any() and np.array_equal(scene, untouched)


def test_heic_can_be_drawn(detector):
    found = detector(ROOT / "tests" / "images" / "transparent.heic")
    assert found.plot().shape == (found.height, found.width, 3)


def test_a_file_is_read_again_at_the_detectors_bit_depth(exported, scene, tmp_path):
    cv2.imwrite(str(tmp_path / "deep.png"), scene.astype(np.uint16) << 4)
    with Detector(exported(DEMO), bit_depth=12) as detector:
        (found,) = detector.stream(tmp_path)
    assert np.abs(pickle.loads(pickle.dumps(found))[[]].plot().astype(int) - scene).max() <= 1


def test_frames_can_be_drawn_only_if_they_were_kept(detector, scene, tmp_path):
    clips = pytest.importorskip("tests.video.clips")
    clips.write(tmp_path / "clip.mp4", [scene] * 2)
    _, kept = detector.stream(tmp_path / "clip.mp4", keep_frames=True)
    assert_crops(kept, kept.image)
    _, bare = detector.stream(tmp_path / "clip.mp4")
    with pytest.raises(ImageError, match="keep_frames=True"):
        bare.plot()
    assert bare._repr_jpeg_() is None
    assert np.array_equal(bare.plot(kept.image), kept.plot())


def test_a_generators_images_are_kept_only_on_request(detector, scene):
    def camera():
        buffer = scene.copy()
        yield buffer
        buffer[...] = 0
        yield buffer

    first, _ = detector.stream(camera(), keep_frames=True)
    assert_crops(first, scene)
    first, _ = detector.stream(camera())
    with pytest.raises(ImageError, match="keep_frames=True"):
        first.crops()


def test_other_pixels_are_never_drawn_in_silence(detector, scene, tmp_path):
    path = tmp_path / "scene.png"
    cv2.imwrite(str(path), scene)
    of_array = detector.submit(scene).result()
    of_file = detector(path)
    scene[...] = scene[::-1].copy()
    with pytest.raises(ImageError, match="has been changed since"):
        of_array.plot()
    cv2.imwrite(str(path), scene[:100])
    with pytest.raises(ImageError, match=r"is 640x100, but .* 640x480"):
        of_file.crops()
    path.unlink()
    with pytest.raises(ImageError, match=r"scene\.png are not at hand: cannot read it"):
        of_file.plot()


def test_collected_results_hold_only_the_latest_images(detector, scene, monkeypatch):
    monkeypatch.setattr(originals, "MAX_KEPT_BYTES", 4 * scene.nbytes)
    still_held = detector(scene)
    results = []
    images = []
    for _ in range(12):
        image = scene.copy()
        images.append(weakref.ref(image))
        results.append(detector(image))
    gc.collect()
    assert sum(image() is not None for image in images) <= 4
    assert_crops(results[-2], scene)
    assert_crops(still_held, scene)
    with pytest.raises(ImageError, match="this one is gone"):
        results[0].plot()


def test_results_that_were_dropped_push_out_no_image(detector, scene, monkeypatch):
    monkeypatch.setattr(originals, "MAX_KEPT_BYTES", 4 * scene.nbytes)
    kept = detector(scene.copy())
    for _ in range(12):
        detector(scene.copy())
    assert_crops(kept, scene)


def test_a_pickled_result_leaves_its_pixels_behind(detector, scene):
    pickled = pickle.dumps(detector(scene))
    assert len(pickled) < 2000
    assert np.array_equal(pickle.loads(pickled).plot(scene), detector(scene).plot())


def test_a_box_without_area_gives_one_pixel():
    boxes = np.float32([[4, 3, 4, 3], [1, 1, 1, 1]])
    found = Detections(boxes, np.float32([0.9, 0.8]), np.int32([0, 0]), ("dot",), 4, 3)
    assert [crop[..., 0].tolist() for crop in found.crops(np.arange(12, dtype=np.uint8).reshape(3, 4))] == [
        [[11]],
        [[5]],
    ]


def test_a_notebook_gets_a_picture_of_moderate_size(detector, scene):
    jpeg = detector(cv2.resize(scene, (2560, 1920)))._repr_jpeg_()
    assert cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR).shape == (960, 1280, 3)
