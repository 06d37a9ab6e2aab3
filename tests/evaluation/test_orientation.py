"""Labels that were drawn before EXIF rotation, with Pillow as the reference for each turn."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from pycocotools import mask as coco_masks

from pipeline.errors import ImageError
from pipeline.evaluation.dataset import Label, Sample
from pipeline.evaluation.orientation import align_with_labels
from pipeline.results import Detections


def save(path, pixels, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(path, exif=exif)
    return path


def found_in(pixels):
    """The object is all that is not black, and its keypoint the brightest pixel."""
    rows, columns = np.nonzero(pixels)
    box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    y, x = np.unravel_index(pixels.argmax(), pixels.shape)
    height, width = pixels.shape
    found = Detections(np.array([box], "f4"), np.ones(1, "f4"), np.zeros(1, "i4"), ("a",), width, height)
    found.keypoints = np.array([[[x + 0.5, y + 0.5, 0.75]]], "f4")
    found.corners = np.repeat(found.keypoints[..., :2], 4, axis=1)
    found.rle = [coco_masks.encode(np.asfortranarray(pixels > 0, np.uint8))["counts"].decode()]
    return found


@pytest.fixture
def stored():
    pixels = np.zeros((30, 40), np.uint8)
    pixels[3:12, 5:22] = np.random.default_rng(0).integers(0, 2, (9, 17))
    pixels[4, 9] = 255
    return pixels


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_detections_are_turned_to_the_stored_grid(tmp_path, stored, orientation):
    path = save(tmp_path / "a.png", stored, orientation)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    turned = align_with_labels(Sample(path, 0, [], (40, 30)), found_in(upright))
    expected = found_in(stored)
    for name in ("width", "height", "xyxy", "keypoints", "corners", "rle"):
        assert np.array_equal(getattr(turned, name), getattr(expected, name)), name


@pytest.mark.parametrize(
    ("orientation", "box", "cause"),
    [(1, [0, 0, 5, 5], "it is 30x40, but its labels are for 40x30"), (6, [0, 30, 5, 9], "labels lie outside")],
)
def test_labels_that_fit_neither_grid_are_refused(tmp_path, stored, orientation, box, cause):
    sample = Sample(save(tmp_path / "a.png", stored, orientation), 0, [Label(0, box, 1)], (40, 30))
    with pytest.raises(ImageError, match=cause):
        align_with_labels(sample, found_in(stored.T))
